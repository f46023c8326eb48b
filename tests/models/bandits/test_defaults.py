"""With its defaults, no bandit locks on to an arm, and none is harmed for long by one bad value."""

import numpy as np
import pytest

from manyarms import AutoBandit, DiscreteBandit, EpisodicBandit, ItemBandit, ParametricBandit

NAMED = {
    "auto": lambda arms, features, seed: AutoBandit(arms, features, seed=seed),
    "ucb": lambda arms, features, seed: DiscreteBandit(arms, features, seed=seed),
    "thompson": lambda arms, features, seed: DiscreteBandit(arms, features, kind="thompson", seed=seed),
    "episodic": lambda arms, features, seed: EpisodicBandit(arms, features, capacity=500, seed=seed),
}
PROBLEMS = {
    "orders": lambda rng: rng.gamma(4, np.array([200, 300, 240]) / 4, (1200, 3)),
    "losses": lambda rng: rng.normal([-5.0, -4.0, -4.6], 1, (1200, 3)),
    "chances": lambda rng: 0.001 * (rng.random((1200, 3)) < [0.4, 0.7, 0.5]),
}


def play(kind, x, rewards, seed):
    """Return the choices of any kind among arms that each have their own response to x."""
    arms = rewards.shape[1]
    if kind in NAMED:
        return NAMED[kind](arms, x.shape[1], seed).simulate(x, rewards)
    if kind == "parametric":
        crossed = np.einsum("ab,sf->sabf", np.eye(arms), x).reshape(len(x), arms, -1)
        return ParametricBandit(crossed.shape[2], seed=seed).simulate(crossed, rewards)
    bandit = ItemBandit(epsilon=0.05, bits=12, seed=seed)
    items = [{"id": arm} for arm in range(arms)]
    chosen = []
    for context, paid in zip(x, rewards, strict=True):
        chosen += bandit.rank(context, items).items
        bandit.learn(context, items[chosen[-1]], paid[chosen[-1]])
    return np.array(chosen)


kinds = pytest.mark.parametrize("kind", [*NAMED, "parametric", "items"])


@kinds
@pytest.mark.parametrize("problem", PROBLEMS)
def test_it_finds_the_best_arm_though_every_arm_earns_something(kind, problem):
    for seed in range(10 if kind in ("ucb", "thompson", "parametric") else 2):
        chosen = play(kind, np.ones((1200, 1)), PROBLEMS[problem](np.random.default_rng(seed)), seed)
        assert np.mean(chosen[-300:] == 1) > 0.5


@pytest.mark.parametrize("kind", ["ucb", "thompson", "parametric"])
def test_it_finds_the_best_arm_where_clicks_are_rare(kind):
    found = 0
    for seed in range(20):
        clicks = 1.0 * (np.random.default_rng(seed).random((30_000, 3)) < [0.01, 0.025, 0.015])
        found += np.mean(play(kind, np.ones((30_000, 1)), clicks, seed)[-7000:] == 1) > 0.5
    assert found >= 19


@kinds
@pytest.mark.parametrize("step", [0, 2, 300])
@pytest.mark.parametrize("fault", ["huge reward", "huge loss", "sentinel"])
def test_one_bad_value_does_no_lasting_harm(kind, step, fault):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(1200, 2)), np.ones(1200)])
    means = x[:, :2] @ [[1, -1, 0], [0, 0, 1]]
    rewards = means + rng.normal(0, 0.3, means.shape)
    if fault == "sentinel":
        x[step, 0] = -999_999
    else:
        rewards[step] = 1e7 if fault == "huge reward" else -1e7
    assert np.mean((play(kind, x, rewards, 0) == means.argmax(axis=1))[-400:]) > (
        0.8 if kind in ("episodic", "items") else 0.92
    )


@pytest.mark.parametrize("kind", ["auto", "ucb"])
def test_a_sentinel_that_recurs_is_read_as_missing(kind):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(1500, 2)), np.ones(1500)])
    means = x[:, :2] @ [[1, -1, 0], [0, 0, 1]]
    missing = rng.random(1500) < 0.1
    x[missing, 0] = -9999
    right = play(kind, x, means + rng.normal(0, 0.3, means.shape), 0) == means.argmax(axis=1)
    assert np.mean(right[~missing][-400:]) > 0.9


@kinds
def test_rewards_that_stay_large_soon_count_in_full(kind):
    rewards = np.random.default_rng(0).normal([1.0, 0.9], 0.2, (900, 2))
    rewards[300:, 1] += 1000
    rewards[300:, 0] += 500
    assert np.mean(play(kind, np.ones((900, 1)), rewards, 0)[-200:] == 1) > 0.8


@pytest.mark.parametrize("kind", ["auto", "ucb"])
def test_early_losses_do_not_make_the_safe_arm_win_for_ever(kind):
    """As with mushrooms: acting earns 5 in half of the contexts, and risks -35 in the others."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        kinds = np.append(rng.integers(4, size=8), rng.integers(8, size=792))
        acting = np.where((kinds >= 4) | (rng.random(800) < 0.5), 5.0, -35.0)
        acting[:8] = -35
        chosen = play(kind, np.eye(8)[kinds], np.column_stack([np.zeros(800), acting]), seed)
        assert np.mean(chosen[-200:] == (kinds[-200:] >= 4)) > 0.85


def test_choose_and_learn_treat_outliers_as_simulate_does():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    rewards = x @ rng.normal(size=(3, 4))
    x[40::9, 1] = -9999
    rewards[100] = 1e9
    compiled, plain = (DiscreteBandit(4, 3, seed=0) for _ in range(2))
    for context, paid, expected in zip(x, rewards, compiled.simulate(x, rewards), strict=True):
        assert plain.choose(context) == expected
        plain.learn(context, expected, paid[expected])


@pytest.mark.parametrize("kind", ["auto", "ucb"])
def test_an_unlucky_start_does_not_bury_the_best_arm(kind):
    bandit = NAMED[kind](2, 1, 0)
    bandit.learn(np.ones((10, 1)), [0, 1] * 5, [1, 0] * 4 + [0, 0])
    clicks = 1.0 * (np.random.default_rng(1).random((1500, 2)) < [0.6, 0.8])
    assert np.mean(bandit.simulate(np.ones((1500, 1)), clicks)[-300:]) > 0.8


@kinds
@pytest.mark.parametrize("sentinel", [-9999, 99_999])
def test_a_reward_sentinel_that_recurs_does_no_harm(kind, sentinel):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=1000), np.ones(1000)])
    rewards = np.column_stack([x[:, 0] > 0, x[:, 0] <= 0]).astype(float)
    best = rewards.argmax(axis=1)
    rewards[50::60] = sentinel
    assert np.mean((play(kind, x, rewards, 0) == best)[-300:]) > 0.85
