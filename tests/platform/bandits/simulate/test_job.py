import statistics
from pathlib import Path

import numpy as np
import pytest

import manyarms
from manyarms import InputError, RunError
from manyarms.bandits.simulate.job import BanditJob
from manyarms.bandits.simulate.settings import BanditSettings
from tests.support import DIGITS, crash, lacks_cuda, needs_cuda, outside_data, reproducible, rows_of

ENV = """
import gymnasium, numpy as np
from gymnasium.spaces import Box, Discrete

class Counting(gymnasium.Env):
    '''It keeps a counter and a generator of its own, reuses its array and reports no regret.'''
    observation_space, action_space = Box(-9, 9, (2,), np.float64), Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.steps, self.rng, self.x = fault, 0, np.random.default_rng(SEED), np.zeros(2)

    def reset(self, *, seed=None, options=None):
        self.x[:] = self.rng.normal(size=2)
        return {"nan": self.x * np.nan, "shape": np.ones((2, 2))}.get(self.fault, self.x), {}

    def step(self, arm):
        self.steps += 1
        reward = np.nan if self.fault == "reward" else GAIN * self.x[arm] + 1e-3 * (self.steps % 7)
        return (self.x, reward, True, {}) if self.fault == "old" else (self.x, reward, True, False, {})

class Global(Counting):
    def __init__(self):
        super().__init__()
        self.rng, self.gain = np.random, np.random.rand()

    def step(self, arm):
        return self.x, self.gain * self.x[arm : arm + 1], True, False, {}

class OldReset(Counting):
    def reset(self):
        return self.x

class NoInfo(Counting):
    def reset(self, **options):
        return self.x

class ForRLlib(Counting):
    def __init__(self, config):
        super().__init__(config["fault"])
"""


def own_env(name="Counting", seed=0, gain=1, **options):
    Path("mine.py").write_text(f"SEED, GAIN = {seed}, {gain}\n{ENV}")
    return DIGITS | {"data": {"env": f"mine:{name}", "options": options}}


def mistakes(data, steps, seed):
    job = BanditJob(
        BanditSettings(**DIGITS | {"data": data, "steps": steps, "seed": seed, "baseline": False})
    )
    job.start(None)
    while not job.finished:
        job.step()
    return job.result()["regret"]


@pytest.mark.parametrize(
    ("name", "steps", "most"), [("digits", 1797, 270), ("mushroom", 8124, 32), ("shuttle", 10_000, 700)]
)
def test_mistakes_on_real_tables(name, steps, most):
    data = (
        {"builtin": name}
        if name == "digits"
        else {"table": outside_data(f"tables/{name}.csv.gz"), "label": "label"}
    )
    assert statistics.mean(mistakes(data, steps, seed) for seed in range(10)) <= most


@pytest.mark.parametrize("kind", ["ucb", "thompson"])
@pytest.mark.parametrize("env", ["Linear", "Parametric", "Wheel"])
def test_regret_is_far_below_a_random_policys(run, env, kind):
    result = run(
        DIGITS, {"data": {"env": f"manyarms/{env}-v0"}, "steps": 2000, "policy": {"kind": kind, "alpha": 1}}
    )
    assert result["regret"] < 0.4 * result["random_regret"]


def test_the_figures_of_a_table_add_up(run):
    result = run(DIGITS, {"steps": None, "policy.kind": "random"})
    rows = rows_of(result)
    assert result["steps"] == sum(result["pulls"].values()) == rows[-1]["step"] == 1797
    assert result["regret"] == pytest.approx(1797 * (1 - result["mean_reward"]))
    assert [result["mean_reward"], result["random_mean_reward"]] == pytest.approx([0.1, 0.1], abs=0.03)
    assert sum(row["recent_pulls"]["3"] for row in rows) == result["pulls"]["3"]


def test_a_batch_is_decided_before_any_of_it_is_learnt(run):
    assert run(DIGITS, {"batch": 300})["mean_reward"] < 0.2 < 0.4 < run(DIGITS, {"batch": 7})["mean_reward"]


def test_logging_and_the_baseline_change_no_decision(run):
    plain = run(DIGITS)
    other = run(DIGITS, {"log_every": 170, "baseline": False})
    assert (plain["pulls"], plain["regret"], other["random_regret"]) == (
        other["pulls"],
        other["regret"],
        None,
    )
    assert run(DIGITS, {"seed": 1})["pulls"] != plain["pulls"]


def test_the_trained_bandit_takes_the_tables_names(run):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x},{'high' if x > 50 else 'low'}\n" for x in range(101)))
    run(DIGITS, {"data": {"table": "t.csv", "label": "y"}})
    bandit = manyarms.load("run-0/policy.safetensors")
    assert bandit.choose([[1.5, 1], [-1.5, 1]]).tolist() == ["high", "low"]
    assert (bandit.choose({"x": 95}), bandit.choose({"x": 5})) == ("high", "low")


def test_your_own_environment_learns_in_batches_and_resumes_exactly(run):
    experiment = own_env() | {"batch": 5}
    result = run(experiment)
    assert result["regret"] is None
    assert result["mean_reward"] > 0.4 > 0.2 > result["random_mean_reward"]
    theta = manyarms.load("run-0/policy.safetensors").regression.theta
    np.testing.assert_allclose(theta, np.eye(2), atol=0.05)
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)


def test_an_environment_on_numpys_global_generator_repeats_and_leaves_it_alone(run):
    experiment = own_env("Global")
    before = np.random.get_bit_generator()
    result = run(experiment)
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)
    assert run(experiment, {"seed": 1})["mean_reward"] != result["mean_reward"]
    assert np.random.get_bit_generator() is before


def test_a_key_added_to_the_options_is_a_change():
    folder = crash(own_env(), "out")
    file = folder / "experiment.yaml"
    file.write_text(file.read_text().replace("options: {}", "options: {fault: none}"))
    with pytest.raises(InputError, match="data.options is .*but the run began with"):
        manyarms.resume(folder)


def test_an_environment_that_has_changed_is_refused():
    folder = crash(own_env(), "out")
    own_env(gain=2)
    with pytest.raises(InputError, match="environment has changed"):
        manyarms.resume(folder)


def test_an_environment_that_never_repeats_still_resumes():
    folder = crash(own_env(seed=None), "out")
    with pytest.warns(UserWarning, match="does not repeat"):
        assert manyarms.resume(folder)["steps"] == 300


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan", "is nan"), ("shape", "its shape"), ("reward", "reward nan"), ("old", "step must return")],
)
def test_an_environment_that_gives_nonsense_stops_the_run(run, fault, message):
    with pytest.raises(RunError, match=message):
        run(own_env("ForRLlib", fault=fault))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": {"env": "Pendulum-v1"}}, "action space is Box"),
        ({"data": {"env": "FrozenLake-v1"}}, "observation space is Discrete"),
        ({"data": {"env": "manyarms/Wheeel-v0"}}, "Wheel"),
        ({"data": {"env": "absent:Env"}}, "no module absent"),
        ({"data": {"env": "mine:Countng"}}, "Did you mean Counting"),
        ({"data": {"env": "mine:OldReset"}}, "reset must take"),
        ({"data": {"env": "mine:NoInfo"}}, "reset must return"),
        ({"data": {"env": "manyarms.envs:WheelBanditEnv", "options": {"bias": "no"}}}, "bias is 'no'"),
        ({"data.options": {"falut": 1}}, "falut"),
        ({"data": {"env": "manyarms/Wheel-v0", "options": {"delta": 2}}}, "delta is 2"),
        ({"data": {"env": "manyarms/Wheel-v0", "options": {"detla": 1}}}, "detla"),
        ({"engine": "rllib", "policy.kind": "random"}, "no random bandit"),
        pytest.param({"device": "cuda"}, "no such GPU", marks=lacks_cuda),
    ],
)
def test_what_cannot_be_played_is_refused_before_anything_starts(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(own_env(), overrides)
    assert not Path("run-0").exists()


@needs_cuda
def test_it_learns_on_a_gpu(run):
    assert run(DIGITS, {"device": "cuda"})["mean_reward"] > 0.4
