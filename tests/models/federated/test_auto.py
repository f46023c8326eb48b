import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms_models.federated import AutoFedPolicy

OPTIMA = np.random.default_rng(0).normal(1, 0.3, (12, 40))


class Quadratic:
    """Clients with the loss curvature · mean((w − own optimum)²) + offset, who take three gradient steps."""

    def __init__(self, curvature=1.0, offset=0.0):
        self.curvature = curvature
        self.offset = offset

    def losses(self, weights, clients=slice(None)):
        return self.curvature * np.square(weights - OPTIMA[clients]).mean(axis=1) + self.offset

    def train(self, weights, lr, clients=slice(3)):
        shrink = (1 - lr * self.curvature) ** 3
        return (1 - shrink) * (OPTIMA[clients].mean(axis=0) - weights)

    def started(self, rounds=60, **options):
        policy = AutoFedPolicy(rounds)
        policy.start(np.zeros(40), self.train, lambda weights: self.losses(weights).mean(), **options)
        return policy

    def run(self, policy, rounds):
        decisions = []
        for _ in range(rounds):
            cohort = np.random.default_rng(policy.rounds).choice(12, 4, replace=False)
            losses = (self.losses(weights, cohort) for weights in (policy.live, policy.averaged))
            decisions.append(policy.update(self.train(policy.live, policy.lr, cohort), *losses, [1] * 4))
        return decisions


@pytest.mark.parametrize(("curvature", "offset"), [(1, 0), (0.05, 0), (300, 0), (1e7, 0), (1, -1), (1, -100)])
def test_it_reaches_the_optimum_whatever_the_losss_scale_and_sign(curvature, offset):
    problem = Quadratic(curvature, offset)
    policy = problem.started()
    assert 0.003 < policy.lr * curvature < 1  # gradient descent is stable under 2
    problem.run(policy, 60)
    assert np.square(policy.averaged - OPTIMA.mean(axis=0)).mean() < 0.01


@pytest.mark.parametrize(("rounds", "first", "third"), [(20, 1, 3 / 4), (50, 0.2, 0.2)])
def test_the_server_follows_the_formulas_and_buffers_take_the_plain_update(rounds, first, third):
    policy = Quadratic().started(rounds=rounds, buffers=np.arange(40) == 39)
    lr = policy.lr
    update = np.ones(40)
    assert policy.update(update, [1], [1], [1]) == (0, "step")
    assert_allclose(policy.live, [1.8] * 39 + [1])
    assert policy.update(update, [0.5], [1], [1]) == (1, "average")
    assert_allclose(policy.averaged, first * np.array([1.8] * 39 + [1]))
    assert_allclose(policy.live, [1.8 + 1 + 0.8 * 1.8] * 39 + [2])
    assert policy.lr == pytest.approx(lr * math.exp(0.2))
    assert policy.update(update, [1.2], [1], [1]).vote == -1
    averaged, live = policy.averaged, policy.live
    assert policy.update(update, [0.5], [1], [1], trained=[2]).vote == -1
    assert_allclose(policy.averaged, averaged + third * (live - averaged))
    assert policy.update(None, [], [], []) == (0, "step")


@pytest.mark.parametrize(
    ("update", "live"),
    [(1, 5), (1, math.nan), (1, math.inf), (math.nan, 1)],
    ids=["high", "nan", "inf", "update"],
)
def test_a_round_that_diverges_is_rolled_back(update, live):
    problem = Quadratic()
    policy = problem.started()
    problem.run(policy, 5)
    averaged = policy.averaged
    lr = policy.lr
    assert policy.update(np.full(40, update), [live], [1], [1]).action == "roll_back"
    assert_equal([policy.live, policy.averaged], [averaged, averaged])
    assert policy.lr < lr
    policy.update(np.zeros(40), [1], [1], [1])
    assert_equal(policy.live, averaged)  # no momentum is left


def test_a_dying_model_is_rolled_back_and_a_dead_one_begins_again():
    problem = Quadratic()
    policy = problem.started()
    problem.run(policy, 5)
    assert policy.update(np.arange(40.0) < 20, [0.9], [0.8], [1]).action == "roll_back"
    problem.run(policy, 1)
    lr = policy.lr
    actions = [policy.update(np.arange(40.0) < 1, [0.9], [0.9], [1]).action for _ in range(3)]
    assert actions == ["roll_back", "roll_back", "restart"]
    assert not policy.averaged.any()
    assert policy.lr < lr / 3


def test_sparse_updates_are_no_sign_of_death():
    rng = np.random.default_rng(0)
    policy = AutoFedPolicy(100)
    policy.start(np.zeros(1000), lambda _, lr: lr * (np.arange(1000) < 100), lambda weights: 1.0)
    actions = [
        policy.update(rng.random(1000) < rng.uniform(0.1, 0.5), [1.01], [1], [1]).action for _ in range(100)
    ]
    assert actions.count("roll_back") <= 2


def test_its_state_is_a_snapshot_from_which_it_goes_on_exactly():
    problem = Quadratic()
    policy = problem.started()
    problem.run(policy, 7)
    state = policy.get_state()
    decisions = problem.run(policy, 20)
    restored = AutoFedPolicy.from_state(state)
    assert problem.run(restored, 20) == decisions
    assert_equal(restored.get_state(), policy.get_state())
    assert not AutoFedPolicy.from_state(AutoFedPolicy(5, space={"epochs": [1, 2]}).get_state()).started


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(3), [1], [1], [1]), "has shape"),
        ((None, [1, 2], [1], [1]), "live has shape"),
        ((None, [1], ["a"], [1]), "numbers only"),
        ((None, [1], [1], [-1]), "0 or more"),
    ],
)
def test_bad_reports_change_nothing(arguments, message):
    policy = Quadratic().started()
    before = policy.get_state()
    with pytest.raises(ValueError, match=message):
        policy.update(*arguments)
    assert_equal(policy.get_state(), before)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="Call start first"):
        AutoFedPolicy(5).update(None, [], [], [])
    with pytest.raises(ValueError, match="The space sets lr"):
        AutoFedPolicy(5, space={"lr": [1]})
    with pytest.raises(ValueError, match="must be finite"):
        AutoFedPolicy(5).start([0], lambda weights, lr: weights, lambda weights: math.nan)


def test_a_range_test_that_finds_nothing_says_so_and_takes_a_usual_rate():
    policy = AutoFedPolicy(10)
    with pytest.warns(UserWarning, match="found no rate"):
        policy.start(np.zeros(2), lambda *_: [math.nan] * 2, lambda _: 1.0)
    assert policy.lr == 0.1


def test_a_tiny_loss_whose_first_updates_are_lost_in_rounding_gets_a_high_rate():
    problem = Quadratic(1e-5)

    def train(weights, lr):
        return (weights + problem.train(weights, lr)).astype(np.float32) - weights

    policy = AutoFedPolicy(10)
    weights = np.random.default_rng(0).normal(size=40).astype(np.float32)
    policy.start(weights, train, lambda weights: problem.losses(weights).mean() + 1e-4)
    assert 0.03 < policy.lr * 1e-5 < 1


def test_statistics_that_change_at_any_rate_do_not_mislead_the_range_test():
    problem = Quadratic()
    policy = AutoFedPolicy(10)
    policy.start(
        np.zeros(41),
        lambda weights, lr: [*problem.train(weights[:40], lr), 1],
        lambda weights: problem.losses(weights[:40]).mean() + weights[40],
        buffers=np.arange(41) == 40,
    )
    assert policy.lr == problem.started().lr


@pytest.mark.parametrize(("reach", "chosen"), [(0.9, "first"), (0.1, "second")])
def test_the_first_optimiser_is_kept_unless_another_is_clearly_better(reach, chosen):
    problem = Quadratic(100)
    policy = AutoFedPolicy(10, optimizers=["first", "second"])

    def train(weights, lr):
        return problem.train(weights, lr) * (
            np.arange(40) < 40 * (reach if policy.optimizer == "first" else 1)
        )

    policy.start(np.zeros(40), train, lambda weights: problem.losses(weights).mean())
    assert policy.optimizer == chosen
