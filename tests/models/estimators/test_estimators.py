import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import LinearRegression

from manyarms_models.estimators.moments import user_buckets
from manyarms_models.estimators.off_policy import Evidence
from manyarms_models.estimators.reward_model import RewardSums


def evidence(weights, rewards, modelled_target, modelled_logged, clip=None):
    return Evidence.of(
        weights=weights,
        rewards=rewards,
        modelled_target=modelled_target,
        modelled_logged=modelled_logged,
        clip=clip,
    )


@given(cuts=st.lists(st.integers(1, 99), unique=True, max_size=5), clip=st.sampled_from([None, 2.0]))
def test_pieces_add_up_to_the_textbook_formulas_and_intervals(cuts, clip):
    rng = np.random.default_rng(len(cuts))
    columns = np.vstack([rng.exponential(size=100), 100 + rng.normal(size=(3, 100))])
    total = sum((evidence(*piece, clip) for piece in np.split(columns, sorted(cuts), axis=1)), Evidence())
    raw, r, target, logged = columns
    w = np.minimum(raw, clip or np.inf)
    size = w.sum() ** 2 / (w**2).sum()
    snips = w @ r / w.sum()
    robust = target + w * (r - logged)
    expected = {
        "ips": (w * r, size),
        "snips": (snips + w * (r - snips) / w.mean(), size),
        "dr": (robust, size),
        "gain": (robust - r, size),
    }
    assert total.effective_sample_size == pytest.approx(size)
    assert_allclose(total.estimate("dm", 0.9), [target.mean(), np.nan, np.nan])
    assert total.mean("clipped") == pytest.approx((raw > w).mean())
    for name, (terms, sample) in expected.items():
        quantile = stats.t.ppf(0.95, sample - 1)
        skew = stats.skew(terms) / 10
        hall = np.polynomial.Polynomial([skew / 6, 1, skew / 3, skew**2 / 27])
        skewed = [optimize.brentq(hall - end, -50, 50) for end in (quantile, -quantile)]
        reaches = np.array([0, max(quantile, skewed[0]), min(-quantile, skewed[1])])
        assert_allclose(total.estimate(name, 0.9), terms.mean() - reaches * stats.sem(terms), rtol=1e-9)


def test_intervals_hold_when_a_few_rows_carry_the_reward():
    rng = np.random.default_rng(0)
    ours = []
    normal = []
    for _ in range(1000):
        weights = 10.0 * (rng.random(1000) < 0.1)
        rewards = 1.0 * (rng.random(1000) < 0.04)
        value, low, high = evidence(weights, rewards, *np.zeros((2, 1000))).estimate("ips", 0.95)
        ours.append(low <= 0.04 <= high)
        normal.append(abs(value - 0.04) <= 1.96 * np.std(weights * rewards) / np.sqrt(1000))
    assert np.mean(normal) < 0.93 < np.mean(ours)


@pytest.mark.parametrize("name", ["ips", "snips", "dr"])
@pytest.mark.parametrize("earned", [0.0, 1.0])
def test_a_heavy_tailed_interval_allows_for_what_an_absent_row_would_earn(name, earned):
    # A quarter of the target's choices lie in rows so rare that this log has none.
    weights = np.tile([0.0, 1.5], 500)
    rewards = np.repeat([0.0, 1.0], 500)
    rows = evidence(weights, rewards, *np.full((2, 1000), 0.5))
    truth = 0.75 * 0.5 + 0.25 * earned
    plain = rows.estimate(name, 0.95)
    widened = rows.estimate(name, 0.95, heavy_tailed=True)
    assert plain.high < 0.75 * 0.5 + 0.25
    assert widened.low < truth < widened.high
    assert widened.value == plain.value


def test_heavy_tails_widen_no_interval_where_no_weight_is_absent():
    rows = evidence(np.tile([0.0, 2.0], 50), *np.random.default_rng(0).random((3, 100)))
    assert rows.estimate("dr", 0.95, heavy_tailed=True) == pytest.approx(rows.estimate("dr", 0.95))


def test_what_the_rows_cannot_give_is_nan():
    unmatched = evidence(np.zeros(5), *np.ones((3, 5)))
    single = evidence(*np.ones((4, 1)))
    assert unmatched.effective_sample_size == unmatched.effective_rewards == 0
    assert math.isnan(unmatched.estimate("snips", 0.95).value)
    assert_allclose(unmatched.estimate("ips", 0.95), [0, np.nan, np.nan])
    assert_allclose(single.estimate("dr", 0.95), [1, np.nan, np.nan])
    assert math.isnan(Evidence().estimate("dr", 0.95).value)


def test_intervals_by_user_are_those_of_the_users_means():
    rng = np.random.default_rng(0)
    means = np.tile([-1.0, 1.0], 20)
    rewards = means.repeat(25) + np.tile(rng.normal(size=25), 40)
    rewards -= rewards.mean()
    users = user_buckets(np.arange(40).repeat(25))
    ones = np.ones(500)
    halves = [
        Evidence.of(
            weights=ones, rewards=rewards[rows], modelled_target=ones, modelled_logged=ones, users=users[rows]
        )
        for rows in rng.permutation(1000).reshape(2, 500)
    ]
    reach = stats.t.ppf(0.975, 39) * stats.sem(means)
    assert_allclose((halves[0] + halves[1]).estimate("ips", 0.95), [0, -reach, reach], atol=1e-9)


def test_a_row_with_a_count_weighs_as_that_many_rows_and_the_baseline_is_not_compared_with():
    rng = np.random.default_rng(0)
    columns = dict(
        zip(("weights", "rewards", "modelled_target", "modelled_logged"), rng.random((4, 50)), strict=True)
    )
    counts = rng.integers(1, 4, 50)
    baseline = rng.random(50) < 0.3
    counted = Evidence.of(**columns, counts=1.0 * counts, baseline=baseline)
    repeated = Evidence.of(**{name: values.repeat(counts) for name, values in columns.items()})
    for name in ("ips", "snips", "dr", "dm"):
        assert counted.estimate(name, 0.9).value == pytest.approx(repeated.estimate(name, 0.9).value)
    own = np.average(columns["rewards"], weights=counts * ~baseline)
    assert counted.estimate("gain", 0.9).value == pytest.approx(repeated.mean("dr") - own)


def fitted(x, folds, arms, rewards, count):
    sums = RewardSums.empty(3, count, x.shape[1])
    for rows in np.array_split(np.arange(len(x)), 2):
        sums.add(x[rows], folds[rows], arms[rows], rewards[rows])
    return sums.fit()


def test_the_reward_model_finds_each_arms_line_and_never_predicts_a_fold_from_itself():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(3000, 2)), np.ones(3000)])
    folds, arms = rng.integers([3, 2], size=(3000, 2)).T
    truth = x @ [[1, -2], [0, 3], [5, 4]]
    rewards = truth[np.arange(3000), arms] + 0.1 * rng.normal(size=3000)
    model = fitted(x, folds, arms, rewards, 3)  # the last arm has no rows
    chances = rng.dirichlet(np.ones(2), 3000)
    assert_allclose(model.predict(x, folds, arms), truth[np.arange(3000), arms], atol=0.1)
    assert_allclose(model.expect(x, folds, chances, np.arange(2)), (chances * truth).sum(axis=1), atol=0.1)
    assert_allclose(model.expect(x, folds, chances[0], np.arange(2)), truth @ chances[0], atol=0.1)
    assert_allclose(model.predict(x, folds, None), model.predict(x, folds, np.full(3000, 2)))
    moved = fitted(x, folds, arms, rewards + 0.05 * (folds == 0), 3)
    assert_allclose(moved.thetas[0], model.thetas[0], atol=1e-4)  # only the choice of a penalty may differ
    assert not np.allclose(moved.thetas[1], model.thetas[1], atol=1e-2)


def test_arms_with_few_rows_borrow_from_the_others():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(900, 5)), np.ones(900)])
    folds, arms = rng.integers([3, 30], size=(900, 2)).T
    rewards = x[:, 0] + rng.normal(size=900)
    alone = np.empty(900)
    for arm in range(30):
        alone[arms == arm] = (
            LinearRegression().fit(x[arms == arm], rewards[arms == arm]).predict(x[arms == arm])
        )
    ours = fitted(x, folds, arms, rewards, 30).predict(x, folds, arms)
    assert np.mean((ours - x[:, 0]) ** 2) < 0.2 * np.mean((alone - x[:, 0]) ** 2)
