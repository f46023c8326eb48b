import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from manyarms_models.bandits.linear import DiscreteBandit, OnlineLinearRegression
from manyarms_models.bandits.linear._posterior import Buffers
from manyarms_models.bandits.linear._regression import TorchPosterior
from tests.support import lacks_cuda, needs_cuda


def on_torch(regression):
    """The code that a GPU runs, on the CPU."""
    buffers = Buffers(*(getattr(regression, name) for name in Buffers._fields))
    regression.posterior = TorchPosterior(buffers, regression.lambda_)
    return regression


BACKENDS = [
    pytest.param(lambda regression: regression, id="compiled"),
    pytest.param(on_torch, id="torch"),
    pytest.param(lambda regression: regression.cuda(), id="cuda", marks=needs_cuda),
]


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    features=st.integers(1, 21), arms=st.integers(1, 4), rows=st.integers(1, 60), ridge=st.floats(0.01, 10)
)
def test_it_is_the_closed_form_ridge_solution(backend, features, arms, rows, ridge):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, features))
    y = rng.normal(size=rows)
    played = rng.integers(arms, size=rows)
    regression = backend(OnlineLinearRegression(features, 0.3, ridge, arms=arms))
    regression.posterior.learn_rows(x[:1], y[:1], played[:1])
    regression.partial_fit(x[1:], y[1:], played[1:])

    probes = rng.normal(size=(5, features))
    for arm in range(arms):
        own = played == arm
        precision = ridge * np.eye(features) + x[own].T @ x[own]
        theta = np.linalg.solve(precision, x[own].T @ y[own])
        bonus = 0.3 * np.sqrt(np.einsum("ij,ij->i", probes @ np.linalg.inv(precision), probes))
        assert_allclose(regression.precision[arm].cpu(), precision, atol=1e-10)
        assert_allclose(regression.covariance[arm].cpu(), np.linalg.inv(precision), atol=1e-8)
        assert_allclose(regression(probes)[:, arm].cpu(), probes @ theta, atol=1e-8)
        assert_allclose(regression.get_ucbs(probes)[:, arm].cpu(), bonus, atol=1e-8)
        assert_allclose(regression.get_ucbs(probes[0])[arm].cpu(), bonus[0], atol=1e-8)


def test_a_large_batch_scores_as_its_rows_do():
    rng = np.random.default_rng(0)
    regression = OnlineLinearRegression(40, arms=3)
    x = rng.normal(size=(500, 40))
    regression.partial_fit(x, rng.normal(size=500), rng.integers(3, size=500))
    assert_allclose(regression.get_ucbs(x), np.stack([regression.get_ucbs(row) for row in x]), rtol=1e-11)


@pytest.mark.parametrize(("rows", "tolerance"), [(30, 0), (300, 1e-6)])
def test_a_small_batch_changes_no_bit_and_a_large_one_only_the_rounding(rows, tolerance):
    rng = np.random.default_rng(0)
    x = 1e3 * rng.normal(size=(rows, 5))
    y = rng.normal(size=rows)
    arms = rng.choice(3, size=rows, p=[0.5, 0.05, 0.45])
    batched = OnlineLinearRegression(5, arms=3)
    single = OnlineLinearRegression(5, arms=3)
    batched.partial_fit(x, y, arms)
    for row in zip(x, y, arms, strict=True):
        single.partial_fit(*row)
    for name, array in single.get_arrays().items():
        assert_allclose(batched.get_arrays()[name], array, rtol=tolerance)


def test_a_long_stream_does_not_drift():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200_000, 8))
    y = x @ rng.normal(size=8) + rng.normal(size=len(x))
    regression = OnlineLinearRegression(8)
    regression.partial_fit(x, y)
    assert_allclose(regression.theta, np.linalg.solve(np.eye(8) + x.T @ x, x.T @ y), rtol=1e-10)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scale", [1e3, 1e6, 1e9, 1e30])
def test_large_collinear_features_stay_finite_and_predict(backend, scale):
    rng = np.random.default_rng(0)
    regression = backend(OnlineLinearRegression(4, seed=0))
    base = rng.uniform(1, 2, size=200)
    x = scale * np.column_stack([base, base, 2 * base, base * (1 + 1e-9 * rng.normal(size=200))])
    for row, y in zip(x, base, strict=True):
        regression.partial_fit(row, y)
    assert_allclose(regression(x).cpu(), base, rtol=1e-3)
    assert torch.isfinite(regression.get_ucbs(x)).all()
    assert torch.isfinite(regression.sample_theta()).all()


def test_a_timestamp_beside_small_features_does_not_stop_learning():
    rng = np.random.default_rng(0)
    x = np.column_stack([1.7e9 + rng.uniform(0, 1e7, 500), rng.normal(size=500)])
    regression = OnlineLinearRegression(2)
    regression.partial_fit(x, 3 * x[:, 1])
    assert regression.theta[1] == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
def test_draws_follow_the_current_posterior_with_alpha_as_a_deviation(backend):
    rng = np.random.default_rng(0)
    regression = backend(OnlineLinearRegression(3, alpha=4.0, seed=0))
    regression.sample_theta()  # a draw before learning must not freeze anything
    x = rng.normal(size=(2000, 3)) @ [[1, 0.9, 0], [0, 0.5, 0], [0, 0, 2]]
    regression.partial_fit(x, x.sum(axis=1))
    draws = np.stack([regression.sample_theta().cpu() for _ in range(4000)])
    expected = 16 * np.linalg.inv(np.eye(3) + x.T @ x)
    assert_allclose(np.cov(draws.T), expected, atol=0.08 * expected.max())
    assert_allclose(draws.mean(axis=0), regression.theta.cpu(), atol=0.02)


def test_each_row_gets_its_own_draw_and_its_candidates_share_it():
    regression = OnlineLinearRegression(2, seed=0)
    assert len(regression(np.ones((50, 2)), sample_theta=True).unique()) == 50
    scores = regression(np.tile([[1.0, 0], [0, 1], [1, 1]], (50, 1, 1)), sample_theta=True)
    assert_allclose(scores[:, 0] + scores[:, 1], scores[:, 2])
    assert len(scores[:, 0].unique()) == 50


def test_copies_that_learn_apart_merge_into_one_learner():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 4))
    y = rng.normal(size=120)
    arms = rng.integers(3, size=120)
    merged, alone = (DiscreteBandit(3, 4, kind="greedy", alpha=0, ridge=2.0) for _ in range(2))
    merged.learn(x[:30], arms[:30], y[:30])
    copies = [copy.deepcopy(merged) for _ in range(3)]
    for index, one in enumerate(copies):
        one.learn(*(column[30 + index :: 3] for column in (x, arms, y)))
    merged.merge_descendants([one.get_posterior() for one in copies])
    alone.learn(x, arms, y)
    for name, array in alone.get_posterior().items():
        assert_allclose(merged.get_posterior()[name], array, atol=1e-11)


def reloaded(regression):
    fresh = OnlineLinearRegression(2)
    fresh.load_state_dict(copy.deepcopy(regression.state_dict()), assign=True)
    return fresh


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda r: pickle.loads(pickle.dumps(r)),
        lambda r: r.float(),
        lambda r: r.half(),
        reloaded,
    ],
)
def test_a_copied_or_cast_module_keeps_float64_and_goes_on_learning(change):
    regression = OnlineLinearRegression(2)
    regression.partial_fit([1, 0], 1 / 3)
    changed = change(regression)
    changed.partial_fit([0, 1], 4)
    assert changed.state_dict()["weights"].dtype == torch.float64
    assert_allclose(changed.state_dict()["weights"][0], [1 / 6, 2], rtol=1e-15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lambda_": 0}, "ridge"),
        ({"lambda_": float("nan")}, "ridge"),
        ({"alpha": -1}, "alpha"),
        ({"arms": 0}, "arms"),
        ({"arms": 10**9}, "GiB"),
        ({"seed": -1}, "seed"),
        ({"device": "tpu"}, "device"),
        pytest.param({"device": "cuda"}, "no such GPU", marks=lacks_cuda),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        OnlineLinearRegression(3, **arguments)


@pytest.mark.parametrize("arm", [-1, 2, 0.5, None, [0, 1]])
def test_an_arm_outside_the_stack_is_refused(arm):
    regression = OnlineLinearRegression(2, arms=2)
    with pytest.raises(ValueError, match="arm"):
        regression.partial_fit([1, 2], 1, arm)
    assert regression.counts.sum() == 0
