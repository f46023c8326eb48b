import json
import math
from collections import Counter
from typing import get_args

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms import FedExPolicy
from manyarms_models.federated import SearchSpace
from manyarms_models.federated.fedex import Schedule
from tests.support import FIXTURES

SCHEDULES = get_args(Schedule)
VECTORS = json.loads((FIXTURES / "fedex" / "vectors.json").read_text())
SPACE = {"lr": [0.01, 0.1, 1.0], "epochs": [1, 2]}
THREE = {"lr": [1, 2, 3]}
NAN = float("nan")
INF = float("inf")


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_it_replays_federatedscope(case):
    def close(actual, expected):
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)

    policy = FedExPolicy(VECTORS["spaces"][case["space"]], first_baseline="zero", **case["options"])
    close([policy.entropy, policy.mle], [case["initial"]["entropy"], case["initial"]["mle"]])
    for expected in case["rounds"]:
        policy.update(expected["arms"], expected["before"], expected["after"], expected["val_total"])
        close(np.concatenate(policy.theta), np.concatenate(expected["theta"]))
        for name, trace in policy.traces.items():
            close(trace[-1], expected[name])
        assert policy.stopped == expected["stop"]
    assert {name: len(trace) for name, trace in policy.traces.items()} == {
        "entropy": 13,
        "mle": 13,
        "global": 12,
        "refine": 12,
    }


def play(policy, loss, rounds, clients=12):
    for _ in range(rounds):
        draws = [policy.sample() for _ in range(clients)]
        policy.update(
            [d.arms for d in draws], [1.0] * clients, [loss(d.config) for d in draws], [5] * clients
        )


@pytest.mark.parametrize("sched", SCHEDULES)
def test_it_finds_the_best_configuration(sched):
    policy = FedExPolicy(SPACE, sched=sched)
    play(
        policy,
        lambda config: 0.3 * abs(math.log10(config["lr"]) + 1) + 0.3 / config["epochs"],
        60,
        clients=30,
    )
    assert policy.best_config == {"epochs": 2, "lr": 0.1}
    assert policy.mle > 0.7


def test_a_late_swing_moves_the_best_configuration_but_not_the_usual_one():
    policy = FedExPolicy({"lr": [1, 2]}, gamma=1)
    for losses in [[0, 1]] * 2 + [[0.5, 0.5]] * 9 + [[1, 0]] * 3:
        policy.update([0, 1], [1, 1], losses, [1, 1])
    assert (policy.best_config, policy.usual_config) == ({"lr": 2}, {"lr": 1})


def test_entropy_never_lists_the_grid():
    policy = FedExPolicy({f"p{index}": list(range(10)) for index in range(30)})
    assert policy.entropy == pytest.approx(30 * math.log(10))
    assert policy.mle == pytest.approx(1e-30, rel=1e-9, abs=0)


@pytest.mark.parametrize("diff", [False, True])
@pytest.mark.parametrize("bad", [NAN, INF, -INF, 1e300])
@pytest.mark.parametrize("sched", SCHEDULES)
def test_a_diverged_client_is_penalised_counted_and_kept_out_of_the_baseline(sched, bad, diff):
    policy = FedExPolicy(THREE, sched=sched, diff=diff, cutoff=1e-6)
    policy.update([[0], [1], [2]], [1, 1, 1], [bad, 0.4, 0.6], [1, 1, 1])
    (theta,) = policy.theta
    assert theta[0] < theta[2] < theta[1]
    assert (policy.diverged, policy.stopped, policy.traces["refine"]) == (1, False, [0.5])
    policy.update([[1]], [1], [0.5], [1])  # exactly the baseline, if that left the diverged client out
    assert_allclose(policy.theta[0], theta)


def test_a_round_in_which_all_diverge_moves_away_from_their_choices():
    policy = FedExPolicy(THREE)
    policy.update([[0], [0]], [1, 1], [NAN, NAN], [1, 1])
    assert policy.theta[0][0] < 1 / 3
    assert policy.theta[0].sum() == pytest.approx(1)


@pytest.mark.parametrize("sched", SCHEDULES)
@pytest.mark.parametrize(
    "feedback",
    [
        ([[0], [1]], [1, 1], [0.5, 0.5], [1, 1]),
        ([[0], [1]], [1, 1], [0.1, 0.9], [0, 0]),
        ([[0], [0], [0]], [1, 1, 1], [0.1, 0.7, 0.3], [3, 7, 11]),
        ([], [], [], []),
    ],
    ids=["zero gradient", "no validation rows", "zero but for rounding", "no clients"],
)
def test_a_round_that_says_nothing_takes_no_step(sched, feedback):
    policy = FedExPolicy(THREE, sched=sched)
    policy.update(*feedback)
    assert_allclose(policy.theta[0], 1 / 3)


def test_the_first_round_does_not_punish_what_it_tried():
    by_round = FedExPolicy(THREE)
    by_zero = FedExPolicy(THREE, first_baseline="zero")
    for policy in (by_round, by_zero):
        policy.update([[0], [1]], [2, 2], [1.0, 1.5], [1, 1])
    assert (by_round.best_config, by_zero.best_config) == ({"lr": 1}, {"lr": 3})


def test_draws_follow_theta_and_carry_their_probability():
    policy = FedExPolicy(THREE)
    policy.update([[0], [1]], [2, 2], [1.0, 1.5], [1, 1])
    draws = [policy.sample() for _ in range(3000)]
    counts = Counter(draw.config["lr"] for draw in draws)
    assert_allclose([counts[lr] / 3000 for lr in (1, 2, 3)], policy.theta[0], atol=0.025)
    assert all(draw.probabilities == (policy.theta[0][draw.arms[0]],) for draw in draws)


def test_draws_are_keyed_by_seed_round_and_client():
    space = {"x": list(range(1000))}
    policy = FedExPolicy(space, seed=1)
    twin = FedExPolicy(space, seed=1)
    forwards = [policy.sample(client) for client in range(5)]
    twin.sample()
    assert [twin.sample(client) for client in reversed(range(5))][::-1] == forwards
    assert len({draw.arms for draw in forwards}) == 5
    assert FedExPolicy(space, seed=2).sample(0) != forwards[0]
    policy.update([], [], [], [])
    assert policy.sample(0) != forwards[0]


def test_importance_weights_use_the_probability_that_was_drawn_with():
    policy = FedExPolicy({"lr": [1, 2]}, sched="constant", eta0=1.0, first_baseline="zero")
    policy.update([[0]], [1], [0.1], [1], probabilities=[[0.05]])
    assert policy.theta[0][0] == pytest.approx(1 / (1 + math.exp(0.1 / 0.05)))


def test_a_choice_whose_probability_has_underflowed_does_no_harm():
    policy = FedExPolicy(THREE, sched="constant", first_baseline="zero")
    for loss in (1e40, 1e45, 1.0):
        policy.update([[0]], [1], [loss], [1])
    assert np.isfinite(policy.theta[0]).all()
    assert math.isfinite(policy.entropy)


def test_a_stopped_policy_gives_its_likeliest_configuration():
    policy = FedExPolicy(SPACE, cutoff=0.5)
    play(policy, lambda config: config["lr"] + config["epochs"], 30)
    assert policy.stopped
    assert {policy.sample().arms for _ in range(50)} == {(0, 0)}


def test_state_is_complete_and_checked_against_the_space():
    policy = FedExPolicy(SPACE, sched="adaptive", gamma=0.5, seed=3)
    play(policy, lambda config: config["lr"], 3)
    policy.sample()
    state = policy.get_state()
    twin = FedExPolicy.from_state(state)
    for one in (policy, twin):
        play(one, lambda config: config["lr"], 3)
    assert_equal(twin.get_state(), policy.get_state())
    with pytest.raises(ValueError, match="choices"):
        FedExPolicy.from_state(state, space={"lr": list(range(9)), "epochs": [1, 2]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arms": [[0, 3]]}, r"arms\[0\]\[1\] is 3"),
        ({"arms": [[-1, 0]]}, "is -1"),
        ({"arms": [[0.5, 0]]}, "whole number"),
        ({"arms": [[0]]}, "shape"),
        ({"after": [1, 2]}, "after has shape"),
        ({"before": ["x"]}, "numbers"),
        ({"counts": [-1]}, "counts"),
        ({"counts": [NAN]}, "counts"),
        ({"probabilities": [[0, 1]]}, "above 0"),
    ],
)
def test_bad_feedback_changes_nothing(change, message):
    policy = FedExPolicy(SPACE)
    before = policy.get_state()
    with pytest.raises(ValueError, match=message):
        policy.update(**{"arms": [[0, 0]], "before": [1], "after": [1], "counts": [1]} | change)
    assert_equal(policy.get_state(), before)


@pytest.mark.parametrize(
    "options",
    [{"sched": "fast"}, {"gamma": 2}, {"cutoff": -1}, {"eta0": NAN}, {"first_baseline": 0}, {"diff": "no"}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FedExPolicy(SPACE, **options)


def test_the_form_of_a_space_is_told_by_all_of_it():
    assert SearchSpace({"armour.lr": [1, 2], "arm0": [3]}).sizes == (1, 2)
    assert list(SearchSpace(VECTORS["spaces"]["flat"]).factors[0].labels) == VECTORS["factor_order"]["flat"]


@pytest.mark.parametrize(
    "space",
    [{}, [], {"lr": []}, {"lr": 0.1}, {"lr": [1, 1.0]}, {"arm0": {}, "lr": [1]}, {"arm1": {}, "arm01": {}}],
)
def test_bad_spaces(space):
    with pytest.raises(ValueError, match="space|lr|arms"):
        SearchSpace(space)


def test_ratio_scores_each_client_against_its_own_loss_before():
    arms = [0, 1, 0, 1]
    before = np.array([100, 1, 4, 0.5])
    after = np.array([50, 0.9, 1, 0.6])
    by_ratio, by_hand, negative = (
        FedExPolicy({"lr": [1, 2]}, sched="auto", ratio=on) for on in (True, False, True)
    )
    for _ in range(2):
        by_ratio.update(arms, before, after, [3, 1, 2, 2])
        by_hand.update(arms, before, after / before, [3, 1, 2, 2])
        negative.update(arms, -before, after - 2 * before, [3, 1, 2, 2])  # the same falls
    assert_allclose([by_ratio.theta, negative.theta], [by_hand.theta] * 2)
    assert FedExPolicy.from_state(by_ratio.get_state()).best_config == {"lr": 1}
    with pytest.raises(ValueError, match="choose one"):
        FedExPolicy({"lr": [1]}, ratio=True, diff=True)
