import itertools
import math
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import manyarms
from manyarms import KnobEnv, KnobTuner, Options, Range, SpaceExhausted
from manyarms_models.knobs import Chain, KnobSpace, Surrogate, pareto_indices
from manyarms_models.knobs._surrogate import capped_scores

ENGINES = ["bandit", "ppo", "ppo_direct", "random"]
KNOBS = {
    "threads": [1, 2, 4, 8, 16, 32],
    "buffer": Range(1, 10**6),
    "codec": list("abcd"),
    "inert": [False, True],
}


def seconds(config):
    return (
        1
        + math.log2(config["threads"] / 8) ** 2
        + math.log10(config["buffer"] / 300) ** 2
        + 3 * (config["codec"] != "c")
    )


def search(tuner, objective, trials):
    for _ in range(trials):
        config = tuner.ask()
        tuner.tell(config, objective(config))
    return tuner


def everything(tuner):
    configs = []
    with pytest.raises(SpaceExhausted):  # noqa: PT012
        while True:
            configs.append(tuner.ask())
            if len(configs) % 3:  # the rest stay pending
                tuner.tell(configs[-1], None if len(configs) % 2 else len(configs))
    return configs


@pytest.mark.parametrize(("engine", "seeds"), [("bandit", 8), ("ppo", 1)])
def test_an_engine_is_far_better_than_random_search(engine, seeds):
    def regret(engine, seeds):
        return np.mean(
            [
                search(KnobTuner(KNOBS, engine=engine, seed=s), seconds, 30).best_value - 1
                for s in range(seeds)
            ]
        )

    assert regret(engine, seeds) < 0.25 * regret("random", 30)


def test_it_maximises_and_learns_which_knobs_matter():
    tuner = search(KnobTuner(KNOBS, goal="maximize"), lambda config: -seconds(config), 40)
    assert (tuner.best_config["threads"], tuner.best_config["codec"]) == (8, "c")
    importance = tuner.importance()
    assert importance["inert"] < 0.05 < min(importance["threads"], importance["buffer"])


def test_the_first_trials_cover_every_option_and_a_smooth_optimum_is_found_closely():
    tuner = KnobTuner({"a": list("abcde"), "b": list("vwxyz")}, random_starts=5)
    assert sorted("".join(value for _ in range(5) for value in tuner.ask().values())) == list("abcdevwxyz")
    bowl = KnobTuner({"x": Range(0.0, 1.0), "y": Range(0.0, 1.0)})
    assert search(bowl, lambda c: (c["x"] - 0.3) ** 2 + (c["y"] - 0.8) ** 2, 40).best_value < 2e-4


def test_the_surrogate_extends_a_valley_that_runs_across_the_axes():
    space = KnobSpace({name: Range(0.0, 1.0) for name in "wxyz"})
    points = space.random(300, np.random.default_rng(0))
    scores = -np.square((points - 0.4) @ [1, -1, 1, 0.5])
    scores /= scores.std()
    surrogate = Surrogate(space)
    surrogate.fit(points[:25], scores[:25], points[:0], steps=60)
    assert np.square(surrogate.predict(points[25:])[0] - scores[25:]).mean() < 0.02


def test_a_sentinel_cost_does_not_flatten_the_other_scores():
    scores = capped_scores(np.array([*range(20), 1e300, np.nan]))
    assert scores[0] - scores[19] > 0.1
    assert scores[-1] == scores[-2] == scores.min()


def test_failures_teach_it_to_stay_away():
    tuner = search(KnobTuner(KNOBS), lambda config: None if config["codec"] in "ab" else seconds(config), 50)
    assert sum(value is None for _, value in tuner.trials[10:]) < 8  # random search would fail 20 times


@pytest.mark.parametrize("engine", ENGINES)
def test_every_allowed_configuration_comes_exactly_once(engine):
    knobs = {"a": Range(1, 6), "b": [1, 2, 3], "only": ["x"]}
    configs = everything(KnobTuner(knobs, engine=engine, constraints=["a % b == 0"], random_starts=3))
    expected = [(a, b, "x") for a, b in itertools.product(range(1, 7), (1, 2, 3)) if a % b == 0]
    assert sorted(tuple(config.values()) for config in configs) == expected


def test_a_knob_that_is_not_active_is_left_out_and_causes_no_repeat():
    configs = everything(KnobTuner({"on": [True, False], "size": [1, 2]}, only_if={"size": "on == true"}))
    assert sorted(configs, key=str) == [{"on": False}, {"on": True, "size": 1}, {"on": True, "size": 2}]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_saved_tuner_goes_on_with_the_same_suggestions(engine):
    tuner = search(KnobTuner(KNOBS | {"rate": Range(0.0, 1.0)}, engine=engine), seconds, 12)
    tuner.ask()
    manyarms.save(tuner, "t.safetensors")
    copies = [manyarms.load("t.safetensors"), pickle.loads(pickle.dumps(tuner))]
    assert [search(copy, seconds, 4).trials for copy in copies] == [search(tuner, seconds, 4).trials] * 2


@pytest.mark.parametrize(
    ("rule", "holds"),
    [
        ("vm.ratio * 2 <= `read-ahead` < 9", True),
        ("size > '64k' and size == 131072", True),
        ("codec != 'xz' or vm.ratio % 2 == 0", False),
        ("not codec in ['gz', 'zip']", True),
        ("1 / (vm.ratio - 3) > -1", False),
    ],
)
def test_constraints(rule, holds):
    config = {"vm.ratio": 3, "read-ahead": 8, "size": "128k", "codec": "xz"}
    assert KnobSpace({name: [value] for name, value in config.items()}, [rule]).allows(config) is holds


@pytest.mark.parametrize(
    "rule", ["__import__('os').mkdir('ran') == 1", "a ** a > 1", "b > 1", "a", "a.real > 0", "a <"]
)
def test_a_constraint_that_is_code_is_refused(rule):
    with pytest.raises(ValueError, match="condition"):
        KnobTuner({"a": [1]}, constraints=[rule])
    assert not Path("ran").exists()


def test_ranges_are_exact_lazy_and_logarithmic_where_wide():
    assert [Range(0.1, 0.75, 0.2).value(code) for code in range(4)] == [0.1, 0.3, 0.5, 0.7]
    assert (Range(0.1, 0.75, 0.2).size, Range(0, 2**45).code(2**45)) == (4, 2**45)
    drawn = Range(1, 10**6).codes(np.random.default_rng(0).random(6000)) + 1
    assert_allclose(np.histogram(np.log10(drawn), range(7))[0], 1000, rtol=0.12)
    assert Options(["1M", "4k", "128k"]).values == ["4k", "128k", "1M"]
    assert not Options(["gzip", "xz"]).ordered


@given(
    st.integers(-(2**40), 2**40), st.integers(0, 2**40), st.integers(1, 1000), st.booleans(), st.floats(0, 1)
)
def test_any_position_gives_a_value_of_the_range_that_maps_back(low, span, step, log, position):
    stepped = Range(low, low + span, step, log=log)
    for knob in (stepped, Chain([Range(low - 7, low - 7), stepped])):
        codes = knob.codes(np.array([position]))
        assert low - 7 <= knob.value(codes[0]) <= low + span
        assert knob.code(knob.value(codes[0])) == codes[0] == knob.codes(knob.positions(codes))[0]


def test_the_surrogates_gradient_is_that_of_its_log_posterior():
    from manyarms_models.knobs._surrogate import _PRIOR_DEVIATION

    space = KnobSpace({"x": Range(0.0, 1.0), "y": Range(1, 500), "few": [1, 2, 4], "kind": list("abc")})
    rng = np.random.default_rng(0)
    surrogate = Surrogate(space)
    scores = rng.normal(size=15)
    features = surrogate._encode(space.random(15, rng))

    def log_posterior(parameters):
        surrogate.parameters = parameters
        inverse = surrogate._inverted(surrogate._covariance(features, features))
        prior = np.square((parameters - surrogate._prior) / _PRIOR_DEVIATION).sum()
        return (np.linalg.slogdet(inverse)[1] - len(scores) * np.log(scores @ inverse @ scores) - prior) / 2

    at = surrogate.parameters + rng.normal(size=8)
    numeric = [(log_posterior(at + step) - log_posterior(at - step)) / 2e-5 for step in 1e-5 * np.eye(8)]
    surrogate.parameters = at
    assert_allclose(surrogate._gradient(features, scores), numeric, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "value"),
    [({"a": 3}, 1), ({}, 1), ({"a": 1, "b": 1}, 1), ({"a": 1}, np.ones(2)), ({"a": 1}, "1")],
)
def test_a_bad_report_changes_nothing(config, value):
    tuner = KnobTuner({"a": [1, 2]})
    before = tuner.get_state()
    with pytest.raises(ValueError, match="a|value"):
        tuner.tell(config, value)
    assert_equal(tuner.get_state(), before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Range(2, 1),
        lambda: Range(0.0, 1, log=True),
        lambda: Range(1, 2, 0),
        lambda: Options([1, 1.0]),
        lambda: KnobTuner({"a": "xyz"}),
        lambda: KnobTuner({"a": []}),
    ],
)
def test_a_bad_knob_is_refused(make):
    with pytest.raises(ValueError, match="must|twice|a list"):
        make()


def test_the_environment_has_none_of_a_tunes_faults():
    knobs = {"one": ["x"], "wide": Range(1, 10**6), "rate": Range(0.25, 0.75), "huge": Range(2**33, 2**40)}
    env = KnobEnv(knobs, lambda config: config["wide"] + 5.0 if config["wide"] != 1 else None)
    check_env(env, skip_render_check=True)
    env = KnobEnv(knobs, lambda config: config["wide"] + 5.0 if config["wide"] != 1 else None)
    steps = [env.step(np.minimum(level, env.action_space.nvec - 1)) for level in range(31, -1, -1)]
    assert all(env.observation_space.contains(observation) for observation, *_ in steps)
    first = steps[0][4]["config"]
    last = steps[-1][4]["config"]
    assert (first, last["rate"]) == ({"one": "x", "wide": 10**6, "rate": 0.75, "huge": 2**40}, 0.25)
    assert sum(info["config"]["wide"] < 1000 for *_, info in steps) >= 14
    rewards = [reward for _, reward, *_ in steps]
    assert rewards[:-1] == sorted(rewards[:-1])
    assert rewards[-1] == min(rewards)
    assert (env.best_config["wide"], env.best_value) == (2, 7)


def test_a_condition_does_not_hold_for_an_option_that_is_no_number():
    tuner = KnobTuner({"threads": ["auto", 2, 8]}, constraints=["threads <= 4"])
    assert tuner.ask() == {"threads": 2}
    with pytest.raises(SpaceExhausted):
        tuner.ask()


def test_ppo_learns_on_one_thread_and_gives_the_rest_back(monkeypatch):
    module = pytest.importorskip("manyarms_models.rllib._ppo")
    threads = module.torch.get_num_threads
    seen = []
    monkeypatch.setattr(module.OneStepPPO, "learn", lambda *_, **__: seen.append(threads()))
    before = threads()
    tuner = KnobTuner({"x": [1, 2, 3]}, engine="ppo", random_starts=0)
    for value in range(3):
        tuner.tell(tuner.ask(), value)
    assert (set(seen), threads()) == ({1}, before)


@pytest.mark.parametrize(
    ("names", "condition", "count"),
    [
        ("abc", "a + b + c == 1", 66),
        ("ab", "a + b <= 0.3", 10),
        ("a", "a % 0.2 == 0", 6),
        ("a", "a // 0.1 == 3", 1),
    ],
)
def test_conditions_hold_as_in_decimals(names, condition, count):
    knobs = {name: Range(0.0, 1.0, 0.1) for name in names}
    assert len(everything(KnobTuner(knobs, constraints=[condition], engine="random"))) == count


@pytest.mark.parametrize(
    ("condition", "count"),
    [("schedule == 'step'", 4), ("not schedule == 'flat'", 4), ("schedule == 'step' or sgd == 0", 5)],
)
def test_a_knob_may_depend_on_a_conditional_one(condition, count):
    knobs = {"drop": [0.1, 0.5], "schedule": ["flat", "step"], "sgd": [0, 1]}
    assert len(everything(KnobTuner(knobs, only_if={"drop": condition, "schedule": "sgd == 1"}))) == count
    with pytest.raises(ValueError, match="circle"):
        KnobTuner(knobs, only_if={"drop": condition, "schedule": "drop > 0"})


def test_whatever_it_accepts_survives_save_load_and_pickle():
    knobs = {
        "shape": [(3, 3), [3, 3], {1: "a"}, None, b"x"],
        "limit": [1.5, math.inf],
        "size": Range(1, 9).with_options(["auto", -1]),
        "rate": Range(0.1, 0.9).with_options([None]),
    }
    tuner = KnobTuner(knobs, constraints=["limit > 1"], only_if={"rate": "size != 'auto'"}, random_starts=4)
    for n in range(12):
        tuner.tell(tuner.ask(), n % 5, excess=[n % 3 - 1], metrics=[n % 5, -n])
    tuner.hint(tuner.ask() | {"size": 10}, 0.0)
    manyarms.save(tuner, "t.safetensors")
    copies = [manyarms.load("t.safetensors"), pickle.loads(pickle.dumps(tuner)), tuner]
    outcomes = [(copy.trials, copy.best_config, [copy.ask() for _ in range(3)]) for copy in copies]
    assert outcomes[0] == outcomes[1] == outcomes[2]


def test_options_that_are_objects_survive_pickle():
    tuner = pickle.loads(pickle.dumps(KnobTuner({"a": [Range(1, 2), Range(3, 4)]})))
    tuner.tell(tuner.ask(), 1)
    assert tuner.best_value == 1


@pytest.mark.parametrize(
    ("told", "kept"),
    [(math.nan, None), (-math.inf, None), (np.array([0.5]), 0.5), (np.float32(2), 2), (Decimal(3), 3)],
)
def test_a_value_is_any_one_number(told, kept):
    tuner = KnobTuner({"a": [1, 2]})
    tuner.tell({"a": 1}, told)
    assert tuner.trials == [({"a": 1}, kept)]


def test_a_range_with_special_values_has_each_once_and_finds_one_that_is_best():
    configs = everything(KnobTuner({"n": Range(0, 2).with_options([-1, "auto", 0])}))
    assert sorted(str(config["n"]) for config in configs) == ["-1", "0", "1", "2", "auto"]
    tuner = KnobTuner({"n": Range(1, 4096).with_options([-1]), "x": Range(-5.0, 5.0).with_options(["off"])})
    best = search(tuner, lambda c: (c["n"] != -1) + (c["x"] != "off"), 30).best_config
    assert best == {"n": -1, "x": "off"}


def test_it_finds_the_best_within_a_bound():
    """The least x + y outside the unit circle, with both from 0.2, is 0.2 + sqrt(0.96)."""
    tuner = KnobTuner({"x": Range(0.2, 2.0), "y": Range(0.2, 2.0)})
    for _ in range(35):
        x, y = (config := tuner.ask()).values()
        tuner.tell(config, x + y, excess=[1 - math.hypot(x, y)])
    assert 0 <= tuner.best_value - (0.2 + 0.96**0.5) < 0.05
    assert tuner.chances_within_bounds([{"x": 0.3, "y": 0.3}, {"x": 1.5, "y": 0.5}]) == pytest.approx(
        [0, 1], abs=0.05
    )


def test_with_several_metrics_it_covers_their_front():
    """The front is x from 0 to 1 with y = z = 0.5, and the value alone would stay near x = 0.5."""
    tuner = KnobTuner({name: Range(0.0, 1.0) for name in "xyz"})
    close = []
    for _ in range(50):
        x, y, z = (config := tuner.ask()).values()
        waste = 1 + 4 * ((y - 0.5) ** 2 + (z - 0.5) ** 2)
        costs = [(1 + x**2) * waste, (1 + (1 - x) ** 2) * waste]
        tuner.tell(config, sum(costs), metrics=costs)
        close += [x] * (waste < 1.05)
    assert np.diff(sorted([0, 1, *close])).max() < 0.25


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=20))
def test_the_pareto_front_is_that_of_brute_force(rows):
    expected = {r for r in rows if not any(o != r and np.less_equal(o, r).all() for o in rows)}
    assert [rows[index] for index in pareto_indices(np.array(rows))] == sorted(expected)


def test_hints_guide_the_search_and_are_no_trials():
    tuner = KnobTuner({"x": Range(0.0, 1.0), "codec": ["a"]})
    for x in np.linspace(-0.1, 3, 32):
        tuner.hint({"x": x, "codec": "a", "gone": 1}, (x - 0.63) ** 2)
    tuner.hint({"x": 0.1, "codec": "gone"}, -1.0)
    assert (tuner.trials, tuner.best_config) == ([], None)
    assert tuner.ask()["x"] == pytest.approx(0.63, abs=0.05)


def test_noise_gives_no_knob_a_share():
    def blamed(seed):
        rng = np.random.default_rng(seed)
        return any(search(KnobTuner(KNOBS, seed=seed), lambda _: rng.normal(), 25).importance().values())

    assert sum(map(blamed, range(20))) <= 2


def test_a_long_search_fits_no_more_trials_than_a_short_one(monkeypatch):
    tuner = KnobTuner({"x": Range(0.0, 1.0)})
    for x in np.linspace(0, 1, 2000):
        tuner.tell({"x": x}, (x - 0.3) ** 2)
    fitted = []
    fit = Surrogate.fit
    monkeypatch.setattr(
        Surrogate, "fit", lambda self, *given: fitted.append(len(given[0])) or fit(self, *given)
    )
    tuner.ask()
    assert fitted == [120]
