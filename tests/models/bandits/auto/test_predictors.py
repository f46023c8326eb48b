"""Each predictor against a closed form or brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from manyarms_models.bandits.auto import _forest, _linear, _neighbours, _statistics
from manyarms_models.bandits.auto._model import StackedModel

RNG = np.random.default_rng(0)
X = RNG.normal(size=(230, 4)) * [1, 100, 0.01, 0] + [0, 1e4, 5, 7]
REWARDS = np.sin(X[:, 0]) + (X[:, 1] > 1e4) + 20
WEIGHTS = RNG.uniform(0.5, 2, len(X))
PROBE = X[:2].mean(axis=0)


@pytest.fixture(scope="module")
def model():
    model = StackedModel(1, 4, 1.0, seed=0)
    for x, reward, weight in zip(X, REWARDS, WEIGHTS, strict=True):
        model.learn(x, 0, reward, weight)
    assert model.last_refit < len(X) - 10  # so that rank-one updates follow a refit
    return model


def standardized(model, x):
    seen = slice(model.last_refit)
    mean = np.average(X[seen], axis=0, weights=WEIGHTS[seen])
    deviation = np.sqrt(np.average((X[seen] - mean) ** 2, axis=0, weights=WEIGHTS[seen]))
    return (x - mean)[..., :3] / deviation[:3]


def predictions(model):
    model.refine(prediction := model.screen(PROBE), 0)
    return prediction.full[0, :-1] + model.rewards.origin


def test_the_ridges_are_weighted_least_squares_about_the_mean_reward(model):
    design = np.column_stack([np.ones(len(X)), standardized(model, X)])
    mean = np.average(REWARDS, weights=WEIGHTS)
    for ridge, penalty in enumerate(_linear.PENALTIES):
        precision = np.diag([1] + [3 * penalty] * 3) + design.T * WEIGHTS @ design
        theta = np.linalg.solve(precision, design.T * WEIGHTS @ (REWARDS - mean))
        assert predictions(model)[ridge] == pytest.approx(
            mean + theta @ [1, *standardized(model, PROBE)], abs=1e-8
        )


def test_the_gaussian_process_is_the_exact_one_on_the_nearest_rows(model):
    z = np.arcsinh(standardized(model, np.vstack([X, PROBE])))
    near = cdist(z[-1:], z[:-1])[0].argsort()[: _neighbours._NEIGHBOURS]
    kernel = np.exp(-cdist(z, z[near]) / (_neighbours._LENGTH * np.sqrt(3)))
    mean = min(np.average(REWARDS, weights=WEIGHTS), (REWARDS.min() + REWARDS.max()) / 2)
    noisy = kernel[near] + np.diag(_neighbours._NUGGET / WEIGHTS[near])
    expected = mean + kernel[-1] @ np.linalg.solve(noisy, REWARDS[near] - mean)
    assert predictions(model)[-1] == pytest.approx(expected, abs=1e-5)


def test_every_node_holds_the_rows_that_reach_it_and_none_is_lost(model):
    nodes = model.forest.nodes

    def pairs_below(place, rows):
        node = nodes[place]
        mean = np.average(REWARDS[rows], weights=WEIGHTS[rows]) - model.rewards.origin
        assert_allclose([node["weight"], node["mean"]], [WEIGHTS[rows].sum(), mean], atol=1e-9)
        if node["feature"] < 0:
            return 0
        right = X[rows, node["feature"]] > node["cut"]
        return 1 + pairs_below(node["child"], rows[~right]) + pairs_below(node["child"] + 1, rows[right])

    pairs = sum(1 + pairs_below(root, np.arange(len(X))) for root in model.forest.roots[0])
    free = model.forest.pool[_forest.FREE]
    while free >= 0:
        pairs += 1
        free = nodes[free]["child"]
    assert 2 * pairs == model.forest.pool[_forest.USED]


def test_the_stack_converges_to_the_best_weights_on_the_simplex():
    stacker = _statistics.Stacker(prior := [0.1, 0.2, 0.3, 0.4], prior)
    for age, errors in enumerate(RNG.normal(size=(1500, 4)) * [1, 2, 1, 9] + RNG.normal(size=(1500, 1))):
        stacker.add(errors, 0.0, 0.0, 1.0, age + 1)
    errors = stacker.errors / stacker.total
    penalty = _statistics._PRIOR_STRENGTH / stacker.total * errors.diagonal().min()
    best = minimize(
        lambda w: w @ errors @ w + penalty * (w - prior) @ (w - prior),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
    )
    assert_allclose(stacker.weights, best.x, atol=2e-3)


@pytest.mark.parametrize(("errors", "winner"), [([1.0, 1.2], 0), ([1.2, 1.0], 1)])
def test_the_stack_soon_follows_whichever_of_its_two_priors_predicts_better(errors, winner):
    stacker = _statistics.Stacker([1.0, 0.0], [0.0, 1.0])
    for age in range(100):
        stacker.add(np.multiply(errors, (-1) ** age), 0.0, 0.0, 1.0, age + 1)
    assert stacker.weights[winner] > 0.95
