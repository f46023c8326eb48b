"""The verdict, on problems whose true returns have a closed form."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from manyarms import Transitions
from manyarms_models.offline import HeldOutEvaluator, LoggedReturns, compare_episodes
from manyarms_models.offline._coverage import LoggingPolicy
from manyarms_models.offline._simulator import Regression, _fit_dynamics
from manyarms_models.spaces import Bounds
from tests.offline import LENGTH, Always, corridor_log


def evaluator(log, actions=2, gamma=0.9, seed=0):
    return HeldOutEvaluator(log, actions, holdout=0.4, gamma=gamma, seed=seed)


def policy(act):
    return SimpleNamespace(act=act)


def episodes(observations, actions, rewards, *, terminal=True):
    """From arrays (episodes, steps, ...), of which `observations` has one more step."""
    last = np.zeros(rewards.shape, bool)
    last[:, -1] = True
    seen, following = (part.reshape(rewards.size, -1) for part in (observations[:, :-1], observations[:, 1:]))
    ends = (last.ravel() & terminal, last.ravel() & (not terminal))
    flat = actions.reshape(rewards.size, *actions.shape[2:])
    return Transitions(np.float32(seen), flat, np.float32(rewards.ravel()), np.float32(following), *ends)


def walks(act, count=300, steps=20, seed=0):
    """A point on a line, which a continuous action moves. It should stay near 0."""
    rng = np.random.default_rng(seed)
    places = rng.uniform(-1, 1, (count, steps + 1, 1))
    actions = np.empty((count, steps, 1), np.float32)
    for step in range(steps):
        actions[:, step] = act(places[:, step])
        places[:, step + 1] = places[:, step] + 0.2 * actions[:, step]
    return episodes(places, actions, -np.abs(places[:, 1:, 0]), terminal=False)


def test_it_finds_the_values_of_policies_that_did_not_make_the_log():
    held_out = evaluator(corridor_log(2000), actions=3)
    logged = 0.04 * sum(0.54**step for step in range(LENGTH)) + 0.6 * 0.54 ** (LENGTH - 1)
    for action, value, verdict in [(1, 0.9 ** (LENGTH - 1), "better"), (0, 0.1, "worse")]:
        assert held_out.returns(Always(action), fresh=False) == pytest.approx(value)
        comparison = held_out.compare(Always(action))
        assert (comparison.verdict, comparison.coverage) == (verdict, 1)
        assert comparison.interval[0] < value - logged < comparison.interval[1]
    with pytest.raises(ValueError, match="from 0 to 2"):
        held_out.returns(Always(3), fresh=False)


def test_an_action_that_was_never_logged_is_undecided_and_ranks_last():
    held_out = evaluator(corridor_log(), actions=3)
    comparison = held_out.compare(Always(2))
    assert (comparison.verdict, comparison.coverage) == ("undecided", 0)
    assert "leaves what the log covers" in comparison.reason
    assert comparison.interval[0] < 0 < comparison.interval[1]
    assert (held_out.returns(Always(2), fresh=False) == 0).all()


def test_a_policy_is_followed_for_as_long_as_the_log_s_episodes_were():
    log = episodes(np.ones((50, 3)), np.zeros((50, 2), int), -np.ones((50, 2)), terminal=False)
    assert evaluator(log).returns(Always(0), fresh=False) == pytest.approx(-1.9)
    assert evaluator(log).compare(Always(0)).verdict == "undecided"
    flagged = replace(log, terminals=log.timeouts, timeouts=log.terminals)
    assert evaluator(flagged).returns(Always(0), fresh=False) == pytest.approx(-1.9)
    ends = np.resize([True, True, False, False, False, True], 100)
    ending = replace(log, terminals=ends, timeouts=log.terminals)
    ending.terminals[-1] = True  # half of the steps end an episode, of one length or another
    assert evaluator(ending).returns(Always(0), fresh=False).mean() == pytest.approx(-1 / 0.55, rel=0.25)


def test_continuous_actions_get_a_verdict_where_the_log_covers_them():
    rng = np.random.default_rng(0)
    bounds = Bounds(-np.ones(1), np.ones(1))
    broad = evaluator(walks(lambda x: rng.uniform(-1, 1, x.shape)), bounds)
    assert broad.compare(policy(lambda x: -2 * x)).verdict == "better"
    narrow = evaluator(walks(lambda x: -0.3 * x), bounds)
    for unseen in (lambda x: -5 * x, lambda x: x):  # the first is better, and the second far worse
        assert narrow.compare(policy(unseen)).verdict == "undecided"
    home, away = (
        narrow.returns(policy(act), fresh=False).mean() for act in (lambda x: -0.3 * x, lambda x: x)
    )
    assert home == pytest.approx(narrow.logged_reward(), rel=0.15)
    assert away < 1.5 * home


@pytest.mark.slow
def test_the_interval_holds_the_truth_among_noise_and_irrelevant_features():
    held = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        seen = rng.normal(size=(2000, 2, 6))
        actions = rng.integers(2, size=(2000, 1))
        rewards = 0.5 * (actions == (seen[:, :1, 0] > 0)) + rng.normal(size=(2000, 1))
        held_out = evaluator(episodes(seen, actions, rewards), seed=seed)
        for feature, gain in [(0, 0.25), (1, 0)]:
            low, high = held_out.compare(policy(lambda x, at=feature: x[:, at] > 0)).interval
            held.append(low < gain < high)
            assert high - low < 1
    assert np.mean(held) >= 0.9


@pytest.mark.parametrize(("signal", "verdict"), [(0, "undecided"), (1, "better")])
def test_a_table_of_the_training_rows_is_credited_with_their_signal_and_not_their_noise(signal, verdict):
    """With a few rows for each state and action, many have none among the held-out ones."""
    rng = np.random.default_rng(0)
    states = rng.integers(300, size=6000)
    actions = rng.integers(3, size=6000)
    rewards = signal * rng.normal(size=(300, 3))[states, actions] + (1 - signal) * rng.normal(size=6000)
    digits = np.column_stack([states % 10, states // 10 % 10, states // 100])
    held_out = evaluator(episodes(np.stack([digits] * 2, axis=1), actions[:, None], rewards[:, None]), 3)
    rows = held_out.training_rows
    table = np.zeros((300, 3))
    np.add.at(table, (states[rows], actions[rows]), rewards[rows])
    comparison = held_out.compare(policy(lambda x: table[(x @ [1, 10, 100]).astype(int)].argmax(axis=1)))
    assert comparison.verdict == verdict


@pytest.mark.parametrize("features", [2, 8])
def test_a_log_that_follows_a_rule_does_not_cover_the_action_that_the_rule_withholds(features):
    seen = np.random.default_rng(0).normal(size=(1500, 2, features))
    actions = (seen[:, :1, 0] > 0).astype(int)
    held_out = evaluator(episodes(seen, actions, actions))
    comparison = held_out.compare(Always(1))
    assert (comparison.verdict, comparison.coverage) == ("undecided", pytest.approx(0.5, abs=0.1))
    assert held_out.returns(policy(lambda x: x[:, 0] > 0), fresh=False).mean() > 0.4


def test_rounding_in_a_state_that_repeats_is_not_carried_into_the_next():
    states = np.tile(np.arange(41) % 8, (12, 1))
    log = episodes(np.eye(8)[states], np.zeros((12, 40), int), np.ones((12, 40)), terminal=False)
    step = evaluator(log)._tester.step
    following = step(np.eye(8) * (1 + 8e-6), np.zeros(8, int), np.random.default_rng(0))[0]
    assert following == pytest.approx(np.roll(np.eye(8), 1, axis=1), abs=1e-6)


def test_a_rare_jump_does_not_bend_the_dynamics_elsewhere():
    rng = np.random.default_rng(0)
    places = rng.uniform(-1, 1, 3000)
    following = np.where(places < -0.99, 1, 0.9 * places)
    log = episodes(np.column_stack([places, following]), np.zeros((3000, 1), int), np.zeros((3000, 1)))
    asked = np.linspace(-0.95, 1.1, 50)[:, None]
    assert _fit_dynamics(log, rng)(asked, np.zeros(50, int)) == pytest.approx(0.9 * asked, abs=0.02)


@pytest.mark.parametrize(("error", "verdict"), [(0.1, "better"), (0.3, "undecided")])
def test_an_unfaithful_simulator_decides_only_a_gap_far_beyond_its_error(monkeypatch, error, verdict):
    monkeypatch.setattr("manyarms_models.offline._held_out._MAX_REPRODUCTION_ERROR", 0)
    held_out = evaluator(corridor_log(500), actions=3)
    low = held_out.compare(Always(1)).interval[0]
    held_out._reproduction_error = 2 * error * low
    assert held_out.compare(Always(1)).verdict == verdict


@pytest.mark.parametrize("explores", [False, True])
def test_a_rule_on_the_day_of_the_week_is_no_exploration(explores):
    rng = np.random.default_rng(0)
    days = rng.integers(5000, size=(600, 1))
    actions = (days % 7 >= 5) ^ (explores & (rng.random(days.shape) < 0.2))
    log = episodes(np.tile(days, 2), actions.astype(int), np.zeros(days.shape))
    assert LoggingPolicy(log, rng).is_deterministic != explores


def test_an_action_borrows_its_dynamics_from_the_others_where_it_was_not_logged():
    rng = np.random.default_rng(0)
    places = rng.uniform(-3, 3, 2000)
    actions = np.where(places > 0, 1, rng.integers(2, size=2000))
    following = np.sin(2 * places) + 0.5 * actions
    log = episodes(np.column_stack([places, following]), actions[:, None], np.zeros((2000, 1)))
    unseen = np.linspace(0.5, 2.5, 9)

    def error(rows):
        predicted = Regression(rows, rows.next_observations, rng)(unseen[:, None], np.zeros(9, int))
        return np.abs(predicted[:, 0] - np.sin(2 * unseen)).max()

    assert error(log) < error(log[actions == 0]) / 4


def test_a_log_whose_return_cannot_be_reproduced_is_undecided():
    """Nothing that is observed tells the time, and the rewards come late."""
    actions = np.random.default_rng(0).integers(2, size=(300, 20))
    rewards = 0.1 * actions + (np.arange(20) >= 15)
    comparison = evaluator(episodes(np.ones((300, 21)), actions, rewards, terminal=False)).compare(Always(1))
    assert (comparison.verdict, comparison.coverage) == ("undecided", 1)
    assert "misses the log's own return" in comparison.reason


def test_a_gain_that_only_the_discount_makes_is_undecided():
    comparison = evaluator(corridor_log(2000, onward=0.9), gamma=0.1).compare(Always(0))
    assert comparison.interval[0] > 0
    assert (comparison.verdict, "without the discount" in comparison.reason) == ("undecided", True)


def test_whole_episodes_are_held_out_and_those_of_the_verdict_choose_nothing():
    log = corridor_log(100)
    held_out = evaluator(log)
    parts = [held_out.training_rows, held_out._selecting, held_out._testing]
    assert sorted(np.concatenate(parts)) == list(range(len(log)))
    numbers = np.cumsum(log.terminals) - log.terminals
    assert [len(set(numbers[rows])) for rows in parts] == [60, 20, 20]
    log.rewards[held_out._testing] += 5
    assert held_out.returns(Always(0), fresh=False) == pytest.approx(0.1)
    assert held_out.returns(Always(0), fresh=True) == pytest.approx(5.1)


def test_a_tiny_log_is_undecided_or_refused():
    assert "too few episodes" in evaluator(corridor_log(3)).compare(Always(1)).reason
    with pytest.raises(ValueError, match="it takes three"):
        evaluator(corridor_log(2))


def played(returns, steps=1, **ending):
    rewards = np.repeat(np.array(returns, float)[:, None] / steps, steps, axis=1)
    return episodes(np.ones((len(returns), steps + 1)), np.zeros(rewards.shape, int), rewards, **ending)


@pytest.mark.parametrize(("shift", "verdict"), [(1, "better"), (0, "undecided"), (-1, "worse")])
def test_fresh_episodes_give_welch_s_interval(shift, verdict):
    rng = np.random.default_rng(1)
    fresh = rng.normal(shift, 1, 200)
    logged = rng.normal(0, 2, 300)
    comparison = compare_episodes(fresh, played(logged), None)
    assert comparison.verdict == verdict
    expected = stats.ttest_ind(fresh, logged, equal_var=False).confidence_interval()
    assert comparison.interval == pytest.approx(expected, abs=0.005)


def test_a_few_equal_episodes_are_not_taken_for_certainty():
    assert compare_episodes(np.zeros(3), played([1, *[0] * 9] * 50), None).verdict == "undecided"
    assert compare_episodes(np.full(3, 0.1), played([0.1] * 5), None).verdict == "undecided"


def test_episodes_that_were_cut_short_are_not_compared():
    log = played([10] * 5, steps=10, terminal=False)
    assert compare_episodes(np.full(5, 20.0), log, step_limit=10).verdict == "better"
    assert "max_episode_steps" in compare_episodes(np.full(5, 20.0), log, step_limit=20).reason


def visits(lengths, ended):
    """Episodes that pay 1 a step."""
    last = np.zeros(sum(lengths), bool)
    last[np.cumsum(lengths) - 1] = True
    terminals = last & np.repeat(ended, lengths)
    ones = np.ones((len(last), 1), np.float32)
    return Transitions(ones, np.zeros(len(last), int), ones[:, 0], ones, terminals, last & ~terminals)


def test_episodes_that_were_cut_at_random_do_not_bias_the_logged_return():
    rng = np.random.default_rng(0)
    lengths, cuts = rng.choice([5, 5, 50], 3000), rng.integers(1, 150, 3000)
    log = visits(np.minimum(lengths, cuts), lengths <= cuts)
    assert lengths[lengths <= cuts].mean() < 17.5  # what dropping them would give
    assert LoggedReturns.of(log, 60).returns.mean() == pytest.approx(20, abs=0.7)
    assert compare_episodes(rng.choice([5.0, 5, 50], 3000), log, 60).verdict == "undecided"
    assert LoggedReturns.of(visits([3, 1, 9], [True] * 3), 5).returns == pytest.approx([3, 1, 5])


def test_steps_past_the_logger_s_limit_widen_the_interval():
    log = visits([10, 10, 15] * 100, [True, True, False] * 100)
    assert compare_episodes(np.full(30, 20.0), log, 45).verdict == "undecided"
    assert compare_episodes(np.full(30, 25.0), log, 45).verdict == "better"  # the log earns 21.7 at most
    assert compare_episodes(np.full(30, 9.0), log, 45).verdict == "worse"


RULES = {
    "sum": lambda x: x.sum(axis=1) > 0,
    "ring": lambda x: np.square(x[:, :3]).sum(axis=1) > 2.4,
    "xor": lambda x: x[:, 0] * x[:, 1] > 0,
    "rare": lambda x: x.sum(axis=1) > 4,
    "argmax": lambda x: (x[:, :4] + x[:, 4:]).argmax(axis=1),
    "dose": lambda x: np.float32(np.tanh(x[:, :1] * 2 + x[:, 1:2] * x[:, 2:3])),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_fixed_rule_is_told_from_one_that_explores(rule):
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(2400, 2, 8))
    actions = RULES[rule](seen[:, 0]) * 1
    explored = np.where(
        rng.random(actions.shape) < 0.15, rng.choice(np.unique(actions), actions.shape), actions
    )
    logs = (episodes(seen, each[:, None], np.zeros((2400, 1))) for each in (actions, explored))
    assert [LoggingPolicy(log, rng).is_deterministic for log in logs] == [True, False]


def test_a_gain_counts_only_where_the_rule_left_the_choice_to_chance():
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(4000, 2, 3))
    actions = (seen[:, :1, 0] > 0.4) & (rng.random((4000, 1)) < 0.5)
    held_out = evaluator(episodes(seen, actions.astype(int), 1.0 * actions))
    assert held_out.compare(policy(lambda x: x[:, 0] > 0.45)).verdict == "better"
    assert held_out.compare(policy(lambda x: x[:, 0] > 0)).verdict == "undecided"
