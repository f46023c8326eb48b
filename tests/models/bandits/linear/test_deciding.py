"""Probabilities, restricted and ranked choices, weights, forgetting, changing arms and merging."""

import copy

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from scipy import integrate
from scipy.stats import norm

import manyarms
from manyarms import DiscreteBandit, ParametricBandit
from manyarms_models.bandits.linear import KINDS
from manyarms_models.bandits.linear._posterior import Buffers
from manyarms_models.bandits.linear._regression import TorchPosterior
from manyarms_models.bandits.linear._thompson import normal_argmax_probabilities
from manyarms_models.linear import BanditShape

ARMS = ["a", "b", "c", "d", "e"]
DRAWS = 20_000


def rows(count, seed=0, features=3, arms=ARMS):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, features)), rng.choice(arms, count), rng.normal(0, 0.3, count)


def trained(**options):
    bandit = DiscreteBandit(ARMS, 3, **{"alpha": 1.0, "seed": 0} | options)
    bandit.learn(*rows(20, arms=ARMS[:3]))  # d and e stay tied
    return bandit


def assert_frequencies(chosen, options, chances, slack=0.0):
    seen = np.array([np.mean(chosen == option) for option in options])
    assert chances.sum() == pytest.approx(1)
    assert (np.abs(seen - chances) <= slack + 4.5 * np.sqrt(chances * (1 - chances) / len(chosen))).all()


@pytest.mark.parametrize("allowed", [None, ["e", "a", "b"]])
@pytest.mark.parametrize("epsilon", [0, 0.3])
@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_are_the_frequencies_of_choices_and_of_first_ranks(kind, epsilon, allowed):
    bandit = trained(kind=kind, epsilon=epsilon)
    x = np.array([0.5, -1.0, 0.25])
    before = bandit.get_state()
    chances = bandit.probabilities(x, allowed)
    assert_equal(bandit.get_state(), before)
    assert_frequencies(bandit.choose(np.tile(x, (DRAWS, 1)), allowed), ARMS, chances)
    assert_frequencies(bandit.rank(np.tile(x, (DRAWS, 1)), 1, allowed)[:, 0], ARMS, chances)
    assert_frequencies(np.array([bandit.choose(x, allowed) for _ in range(500)]), ARMS, chances)
    assert min(chances[ARMS.index(arm)] for arm in allowed or ARMS) >= epsilon / len(allowed or ARMS) - 1e-15


@pytest.mark.parametrize("allowed", [None, [0, 1, 4]])
@pytest.mark.parametrize("kind", KINDS)
def test_parametric_probabilities_are_the_frequencies_of_choices(kind, allowed):
    bandit = ParametricBandit(3, kind=kind, alpha=1.0, epsilon=0.1, seed=0)
    x, _, rewards = rows(6)
    bandit.learn(x, rewards)
    items = x[[0, 1, 2, 3, 0]]
    chances = bandit.probabilities(items, allowed)
    assert chances[0] == chances[4]
    assert_frequencies(bandit.choose(np.tile(items, (DRAWS, 1, 1)), allowed), range(5), chances, slack=0.003)
    assert sorted(bandit.rank(items, allowed=allowed)) == (allowed or [0, 1, 2, 3, 4])


@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(-6, 1)), min_size=2, max_size=2))
def test_two_thompson_arms_match_the_closed_form_however_unequal_their_deviations(arms):
    means = np.array(arms).T[0].copy()
    deviations = 10 ** np.array(arms).T[1]
    expected = norm.cdf((means[0] - means[1]) / np.hypot(*deviations))
    assert normal_argmax_probabilities(means[None], deviations[None])[0, 0] == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.parametrize("arms", [5, 200])
def test_many_thompson_arms_match_adaptive_quadrature(arms):
    rng = np.random.default_rng(0)
    means = rng.normal(0, 0.2, arms)
    deviations = rng.uniform(0.2, 1, arms)
    best = deviations.argmax()

    def density(z):
        return (
            norm.pdf(z)
            * np.delete(norm.cdf(means[best] + deviations[best] * z, means, deviations), best).prod()
        )

    expected = integrate.quad(density, -9, 9, epsabs=1e-12)[0]
    assert normal_argmax_probabilities(means[None], deviations[None])[0, best] == pytest.approx(
        expected, abs=1e-8
    )


def test_thompson_scores_that_do_not_vary():
    chances = normal_argmax_probabilities(
        np.array([[1.0, 1.0, 0.5, 0.0, -np.inf]]), np.array([[0, 0, 0, 2.0, 1.0]])
    )
    assert_allclose(chances[0], [norm.cdf(0.5) / 2, norm.cdf(0.5) / 2, 0, norm.sf(0.5), 0], atol=1e-10)
    assert_allclose(trained(kind="thompson").probabilities(np.zeros(3)), 0.2)
    x = rows(9)[0]
    assert_equal(trained(kind="thompson", alpha=0).probabilities(x), trained(kind="greedy").probabilities(x))


def test_a_ranking_follows_the_upper_bounds():
    bandit = DiscreteBandit(ARMS, 3, alpha=0.5)
    x = rows(30, seed=1)[0]
    bandit.learn(*rows(60))
    expected = np.array(ARMS)[(bandit.regression(x) + bandit.regression.get_ucbs(x)).argsort(descending=True)]
    assert_equal(bandit.rank(x, 3), expected[:, :3])
    assert bandit.rank(x[0]) == expected[0].tolist()
    assert bandit.rank(x[0], 4, allowed={"b", "d"}) == [arm for arm in expected[0] if arm in "bd"]


def test_a_mask_allows_other_arms_in_each_row():
    assert trained().choose(rows(5)[0], allowed=np.eye(5, dtype=bool)).tolist() == ARMS
    assert DiscreteBandit(2, 1).choose([1], allowed=[True, False]) == 0


@pytest.mark.parametrize("on_torch", [False, True])
@pytest.mark.parametrize("forgetting", [1.0, 0.9])
@pytest.mark.parametrize("features", [1, 4, 7])
def test_weights_and_forgetting_give_weighted_least_squares(features, forgetting, on_torch):
    (x, arms, rewards) = rows(40, features=features)
    weights = np.arange(40) % 4 * 0.75
    bandit = DiscreteBandit(ARMS, features, ridge=2.0, forgetting=forgetting)
    regression = bandit.regression
    if on_torch:
        regression.posterior = TorchPosterior(Buffers(*map(regression.get_buffer, Buffers._fields)), 2.0)
    bandit.learn(x[:30], arms[:30], rewards[:30], weights[:30])
    for row in zip(x[30:], arms[30:], rewards[30:], weights[30:], strict=True):
        bandit.learn(*row)
    for index, arm in enumerate(ARMS):
        share = (arms == arm) * weights * forgetting ** np.arange(40)[::-1]
        inverse = np.linalg.inv(2 * np.eye(features) + x.T * share @ x)
        assert_allclose(regression.covariance[index], inverse, atol=1e-12)
        assert_allclose(regression.theta[index], inverse @ (x.T * share @ rewards), atol=1e-12)


def test_a_parametric_weight_of_two_is_the_row_twice():
    weighted = ParametricBandit(2)
    repeated = ParametricBandit(2)
    weighted.learn([1, 2], 0.5, weight=2)
    repeated.learn([[1, 2], [1, 2]], [0.5, 0.5])
    assert_allclose(weighted.regression.theta, repeated.regression.theta)


def test_forgetting_survives_large_collinear_features():
    base = np.random.default_rng(0).uniform(1, 2, 100)
    x = 1e9 * np.outer(base, np.arange(1, 9))
    bandit = ParametricBandit(8, forgetting=0.95)
    for row, reward in zip(x, base, strict=True):
        bandit.learn(row, reward)
    assert_allclose(bandit.regression(x), base, rtol=1e-3)


def test_forgetting_follows_a_drift_that_defeats_the_plain_learner():
    def reward_after_the_change(forgetting):
        rng = np.random.default_rng(0)
        earned = []
        bandit = DiscreteBandit(2, 2, alpha=1.0, forgetting=forgetting, seed=0)
        for step in range(4000):
            taste = rng.choice([-1.0, 1.0])
            arm = bandit.choose([taste, 1])
            right = arm == ((taste > 0) == (step < 3000))
            earned.append(rng.random() < (0.9 if right else 0.4))
            bandit.learn([taste, 1], arm, earned[-1])
        return np.mean(earned[3000:])

    assert reward_after_the_change(1.0) < 0.6 < 0.75 < reward_after_the_change(0.99)


def test_arms_come_and_go_while_the_others_keep_what_they_know():
    bandit = trained(alpha=5.0)
    known = dict(zip(bandit.arms, bandit.regression.theta.tolist(), strict=True))
    for arm in "ade":
        bandit.remove_arm(arm)
    bandit.add_arm(7)
    assert bandit.arms == ("b", "c", 7)
    assert bandit.regression.theta.tolist() == [known["b"], known["c"], [0, 0, 0]]
    assert bandit.choose([1, 1, 1]) == 7
    bandit.learn([1, 0, 0], 7, 4.0)
    assert bandit.regression.theta[2].tolist() == pytest.approx([2, 0, 0])


def test_a_changed_bandit_is_saved_with_all_its_options():
    bandit = DiscreteBandit(3, 3, kind="thompson", forgetting=0.95, epsilon=0.2)
    bandit.remove_arm(0)
    bandit.add_arm("new")
    manyarms.save(bandit, "bandit")
    played = []
    for one in (bandit, manyarms.load("bandit")):
        for x in rows(60)[0]:
            played.append(one.choose(x))
            one.learn(x, played[-1], x[0])
    assert played[:60] == played[60:]
    assert set(played) == {1, 2, "new"}


def test_merged_bandits_are_one_that_saw_everything():
    first = DiscreteBandit(["a", "b"], 3, ridge=2)
    second = DiscreteBandit(["c", "a"], 3, ridge=5)
    whole = DiscreteBandit(["a", "b", "c"], 3, ridge=2)
    for seed, part in enumerate((first, second)):
        for bandit in (part, whole):
            bandit.learn(*rows(50, seed, arms=part.arms))
    untouched = second.get_state()
    first.merge(second)
    assert first.arms == whole.arms
    assert_equal(second.get_state(), untouched)
    for name, array in whole.regression.get_arrays().items():
        assert_allclose(first.regression.get_arrays()[name], array, atol=1e-12)


def test_parametric_bandits_merge():
    (x, _, rewards) = rows(30)
    first = ParametricBandit(3)
    second = ParametricBandit(3)
    first.learn(x[:10], rewards[:10])
    second.learn(x[10:], rewards[10:])
    first.merge(second)
    assert_allclose(first.regression.theta, np.linalg.solve(np.eye(3) + x.T @ x, x.T @ rewards))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.choose([1, 2, 3], allowed=[]), "nothing to choose"),
        (lambda b: b.choose([1, 2, 3], allowed=["z"]), "Unknown arm 'z'"),
        (lambda b: b.choose([1, 2, 3], allowed="ab"), "give a list"),
        (lambda b: b.choose([1, 2, 3], allowed=[True]), "mask of shape"),
        (lambda b: b.choose(np.eye(3), allowed=[["a"], ["b"], ["c"]]), "Unknown arm"),
        (lambda b: b.choose({"age": 3}), "EXAMPLE_CONTEXTS"),
        (lambda b: b.rank([1, 2, 3], 0), "k is 0"),
        (lambda b: b.learn([1, 2, 3], "a", 1, weight=-1), "0 or more"),
        (lambda b: b.learn([1, 2, 3], "a", 1, weight=np.nan), "weight is nan"),
        (lambda b: b.learn([1, 2, 3], "a", np.nan), "reward"),
        (lambda b: b.learn(np.eye(3), list("abc"), [1, 1, 1], [1, 1]), "weight has shape"),
        (lambda b: b.add_arm("a"), "named twice"),
        (lambda b: b.add_arm(0.5), "text or a whole number"),
        (lambda b: b.remove_arm("z"), "Unknown arm"),
        (lambda b: b.merge(b), "another DiscreteBandit"),
        (lambda b: b.merge(ParametricBandit(3)), "another DiscreteBandit"),
        (lambda b: b.merge(copy.deepcopy(b)), "forget"),
        (lambda _: trained().merge(DiscreteBandit(["z"], 4)), "different features"),
        (lambda _: DiscreteBandit(1, 1).remove_arm(0), "only arm"),
        (lambda _: DiscreteBandit(2, 1, forgetting=0), "forgetting is 0"),
        (lambda _: DiscreteBandit(2, 1, epsilon=1.5), "epsilon"),
        (lambda _: ParametricBandit(2).choose(np.eye(2), allowed=[2]), "has 2 row"),
        (lambda _: ParametricBandit(2).choose(np.eye(2), allowed=[-1]), "0 or more"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    bandit = trained(kind="thompson", forgetting=0.9, epsilon=0.1)
    before = bandit.get_state()
    with pytest.raises(ValueError, match=message):
        call(bandit)
    assert_equal(bandit.get_state(), before)


def test_item_id_is_the_only_other_key_that_an_observation_may_carry():
    parts = {"item": spaces.Box(-1, 1, (4, 2)), "item_id": spaces.MultiDiscrete([9] * 4)}
    shape = BanditShape.of(spaces.Dict(parts), spaces.Discrete(4))
    assert shape == BanditShape(arms=4, features=2, parametric=True)
    assert_equal(shape.features_of({"item": np.ones((4, 2)), "item_id": np.arange(4)}), np.ones((4, 2)))
    with pytest.raises(ValueError, match="observation space"):
        BanditShape.of(spaces.Dict(parts | {"price": spaces.Box(0, 1, (4,))}), spaces.Discrete(4))


@pytest.mark.parametrize(("arms", "features"), [(10, 33), (34, 20)])
def test_new_arms_tie_in_a_batch_too(arms, features):
    x = np.random.default_rng(0).normal(size=(101, features))
    assert (DiscreteBandit(arms, features).probabilities(x) == 1 / arms).all()


def test_flags_by_name_are_followed_and_a_mask_of_numbers_is_refused():
    bandit = DiscreteBandit([*"abc"], 1)
    flags = {"c": True, "b": False, "a": False}
    for allowed in (flags, pd.Series(flags)):
        assert bandit.probabilities([1], allowed).tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="mask of 0s and 1s"):
        DiscreteBandit(4, 1).choose([1], np.array([0, 0, 1, 1]))


@pytest.mark.parametrize("candidates", [[], None])
def test_choosing_among_no_candidates_is_refused(candidates):
    with pytest.raises(ValueError, match="one or more candidates"):
        ParametricBandit(2).choose_among({}, candidates)
