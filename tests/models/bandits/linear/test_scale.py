"""`alpha="auto"`, the warning that names it, and the compiled loop."""

import copy
import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms import DiscreteBandit, ParametricBandit
from manyarms_models.bandits.linear import KINDS

MEANS = np.array([20, 30, 25, 50, 40])


def problem(parametric, steps, seed=0):
    """A bandit's constructor, each step's features, and each option's reward."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(steps, 4, 3) if parametric else (steps, 3))
    rewards = x @ rng.normal(size=3 if parametric else (3, 4)) + rng.normal(0, 0.1, (steps, 4))
    if parametric:
        return lambda **options: ParametricBandit(3, seed=seed, **options), x, rewards
    return lambda **options: DiscreteBandit(4, 3, seed=seed, **options), x, rewards


def by_hand(bandit, x, rewards, batch):
    chosen = []
    for first in range(0, len(x), batch):
        chosen += [bandit.choose(each) for each in x[first : first + batch]]
        for step in range(first, len(chosen)):
            played = (x[step, chosen[step]],) if x.ndim == 3 else (x[step], chosen[step])
            bandit.learn(*played, rewards[step, chosen[step]])
    return chosen


@pytest.mark.parametrize("parametric", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_loop_makes_the_choices_and_draws_of_a_python_loop(parametric, kind):
    make, x, rewards = problem(parametric, 60)
    x[::7] = 0  # which ties every option
    for alpha, epsilon, forgetting, batch in itertools.product((0.25, "auto"), (0, 0.2), (1, 0.9), (1, 7)):
        compiled = make(kind=kind, alpha=alpha, epsilon=epsilon, forgetting=forgetting)
        plain = copy.deepcopy(compiled)
        assert_equal(compiled.simulate(x, rewards, batch=batch), by_hand(plain, x, rewards, batch))
        assert compiled.rng.random() == plain.rng.random()
        assert_allclose(compiled.expected_rewards(x), plain.expected_rewards(x), atol=1e-10)


@pytest.mark.parametrize("parametric", [False, True])
@pytest.mark.parametrize("kind", ["ucb", "thompson"])
def test_with_auto_the_unit_of_reward_changes_no_choice(parametric, kind):
    make, x, rewards = problem(parametric, 500)
    chosen = [make(kind=kind, alpha="auto").simulate(x, unit * rewards) for unit in (1, 2**-10, 2**20)]
    assert_equal(chosen[1:], [chosen[0]] * 2)
    assert np.mean(chosen[0][250:] == rewards[250:].argmax(axis=1)) > 0.85


@pytest.mark.parametrize("kind", ["ucb", "thompson"])
@pytest.mark.parametrize(("offset", "noise"), [(0, 1), (0, 0), (1000, 1), (-1000, 1)])
def test_auto_finds_the_best_arm_wherever_the_rewards_lie(kind, offset, noise):
    found = 0
    for seed in range(20):
        rewards = MEANS + offset + np.random.default_rng(seed).normal(0, noise, (1000, 5))
        chosen = DiscreteBandit(5, 1, kind=kind, alpha="auto", seed=seed).simulate(
            np.ones((1000, 1)), rewards
        )
        found += np.mean(chosen[-300:] == 3) > 0.9
    assert found >= 19


@pytest.mark.parametrize("parametric", [False, True])
def test_auto_is_stored_and_merged(parametric):
    make, x, rewards = problem(parametric, 40)
    whole, first, second = (make(kind="thompson", alpha="auto") for _ in range(3))
    played = (x[:, 0],) if parametric else (x, np.arange(40) % 4)
    whole.learn(*played, rewards[:, 0] + 5)
    first.learn(*(part[:15] for part in played), rewards[:15, 0] + 5)
    second.learn(*(part[15:] for part in played), rewards[15:, 0] + 5)
    synced = make(kind="thompson", alpha="auto")
    synced.merge_descendants([first.get_posterior(), second.get_posterior()])
    first.merge(second)
    for other in (first, synced, type(whole).from_state(whole.get_state())):
        assert other.alpha == "auto"
        assert_allclose(other.probabilities(x[:2]), whole.probabilities(x[:2]), atol=1e-6)
    with pytest.raises(ValueError, match="merges only with another"):
        first.merge(make(alpha=0.25))


def test_thompsons_probabilities_with_auto_are_how_often_it_chooses():
    bandit = DiscreteBandit(3, 1, kind="thompson", alpha="auto", seed=0)
    bandit.learn(np.ones((4, 1)), [0, 0, 1, 1], [100, 130, 90, 120])
    shares = np.bincount(bandit.choose(np.ones((20_000, 1)))) / 20_000
    assert_allclose(bandit.probabilities([1.0]), shares, atol=0.01)


@pytest.mark.parametrize(
    ("unit", "alpha", "warning"),
    [(40, 0.25, "too little"), (0.005, 0.25, "too much"), (1, 0.25, None), (40, 0, None), (40, "auto", None)],
)
def test_an_alpha_far_from_the_rewards_warns_once(unit, alpha, warning):
    make, x, rewards = problem(False, 400)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        by_hand(make(alpha=alpha), x, unit * rewards, 1)
    assert [warning in str(w.message) and '"auto"' in str(w.message) for w in caught] == [True] * bool(
        warning
    )


@pytest.mark.filterwarnings("error")
def test_a_loaded_bandit_judges_its_alpha_by_enough_new_rewards():
    bandit = DiscreteBandit(2, 1, alpha=0.25, seed=0)
    bandit.learn(np.ones((300, 1)), np.arange(300) % 2, np.linspace(0, 1, 300))
    loaded = DiscreteBandit.from_state(bandit.get_state())
    loaded.learn([1.0], 0, 0.01)
    with pytest.warns(UserWarning, match="too little"):
        loaded.learn(np.ones((99, 1)), [0] * 99, np.full(99, 50.0))


def test_a_bandit_that_is_stuck_on_rewards_near_one_warns():
    with pytest.warns(UserWarning, match="too little"):
        DiscreteBandit(2, 1, alpha=0.25, seed=0).simulate(np.ones((150, 1)), np.tile([1.1, 1.2], (150, 1)))


@pytest.mark.parametrize("offset", [1000, -1e5])
def test_an_offset_that_dwarfs_the_rewards_differences_does_no_harm(offset):
    x = np.column_stack([np.sin(np.arange(600)), np.ones(600)])
    rewards = offset + x[:, :1] * [1, -1]
    chosen = DiscreteBandit(2, 2, seed=0).simulate(x, rewards)
    assert np.mean(chosen[200:] == rewards[200:].argmax(axis=1)) > 0.9
