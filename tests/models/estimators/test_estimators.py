import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import Ridge

from manyarms_models.estimators import Evidence, RewardSums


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
        "dm": (target, 100),
        "dr": (robust, size),
        "gain": (robust - r, size),
    }
    assert total.effective_sample_size == pytest.approx(size)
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


def test_each_fold_is_predicted_by_a_ridge_regression_on_the_others():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(90, 2)), np.ones(90)])
    folds = rng.integers(3, size=90)
    arms = rng.integers(2, size=90)
    rewards = 5 + rng.normal(size=90)
    sums = RewardSums(3, 3, 3)  # the last arm has no rows
    for rows in np.split(np.arange(90), [40]):
        sums.add(x[rows], folds[rows], arms[rows], rewards[rows])
    expected = np.empty((90, 3))
    for fold in range(3):
        expected[folds == fold] = mean = rewards[folds != fold].mean()
        for arm in range(2):
            rows = (folds != fold) & (arms == arm)
            ridge = Ridge(fit_intercept=False).fit(x[rows], rewards[rows] - mean)
            expected[folds == fold, arm] += ridge.predict(x[folds == fold])
    model = sums.fit()
    chances = rng.dirichlet(np.ones(3), 90)
    assert_allclose(model.predict(x, folds, arms), expected[np.arange(90), arms])
    assert_allclose(model.expect(x, folds, chances), (chances * expected).sum(axis=1))
    assert_allclose(model.expect(x, folds, chances[0]), expected @ chances[0])
