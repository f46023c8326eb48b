"""`budget` bounds the mean cost of a decision, for every kind."""

import itertools
import pickle
import runpy
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms import AutoBandit, DiscreteBandit, EpisodicBandit, ItemBandit, ParametricBandit
from tests.support import ROOT

EXAMPLES = {"hard": [0.0, 1.0]}
POLICIES = {
    "auto": lambda budget: AutoBandit(2, EXAMPLES, budget=budget, seed=0),
    "ucb": lambda budget: DiscreteBandit(2, EXAMPLES, budget=budget, seed=0),
    "thompson": lambda budget: DiscreteBandit(2, EXAMPLES, kind="thompson", budget=budget, seed=0),
    "episodic": lambda budget: EpisodicBandit(2, EXAMPLES, capacity=500, budget=budget, seed=0),
    "parametric": lambda budget: ParametricBandit(4, budget=budget, seed=0),
    "items": lambda budget: ItemBandit(bits=10, budget=budget, seed=0),
}
kinds = pytest.mark.parametrize("kind", POLICIES)


def candidates_at(hard):
    return [{"id": 0, "features": [1.0, hard, 0.0, 0.0]}, {"id": 1, "features": [0.0, 0.0, 1.0, hard]}]


def route(policy, steps, cost_of=lambda arm, hard: float(arm), delay=0):
    """Arm 1 is always better, and the more so the harder the request. Return each hardness, arm and cost."""
    rng = np.random.default_rng(0)
    late = deque()
    played = []
    for hard in rng.random(steps).tolist():
        context = {"hard": hard}
        candidates = candidates_at(hard) if isinstance(policy, ParametricBandit) else [{"id": 0}, {"id": 1}]
        (arm,) = policy.choose_among(context, candidates)
        played.append((hard, arm, cost_of(arm, hard)))
        late.append(
            (context, candidates[arm], (1.0 if arm else 0.9 - 0.8 * hard) + rng.normal(0, 0.1), played[-1][2])
        )
        if len(late) > delay:
            context, candidate, reward, cost = late.popleft()
            policy.update(context, candidate, reward)
            policy.update_cost(context, candidate, cost)
    return np.transpose(played)


@kinds
def test_the_budget_is_spent_where_it_gains_most(kind):
    policy = POLICIES[kind](0.3)
    hard, arms, costs = route(policy, 1500)
    assert costs.mean() == pytest.approx(0.3, rel=0.04)
    assert hard[500:][arms[500:] == 1].mean() > 0.72  # 0.5 at random, and 0.85 at best
    assert policy.spending() == (0.3, pytest.approx(costs.mean()), True)


@pytest.mark.parametrize("budget", [0.0004, 0.002])
def test_costs_may_be_late_tiny_and_depend_on_the_context(budget):
    policy = POLICIES["ucb"](budget)
    *_, costs = route(policy, 8000, lambda arm, hard: (0.0001 + 0.002 * arm) * (1 + hard), delay=200)
    assert costs.mean() == pytest.approx(budget, rel=0.03)


@kinds
@pytest.mark.parametrize("nth", [0, 100])
def test_one_huge_cost_does_not_starve_the_dear_arm(kind, nth):
    pulls = itertools.count()
    policy = POLICIES[kind](0.3)
    _, arms, _ = route(policy, 1200, lambda arm, hard: 1e6 if arm and next(pulls) == nth else float(arm))
    assert arms[600:].mean() == pytest.approx(0.8 * 0.3, abs=0.04)  # a fifth of the budget repays it
    assert policy.spending().feasible


def test_large_costs_that_recur_count_in_full():
    pulls = itertools.count(1)
    *_, costs = route(POLICIES["ucb"](0.3), 8000, lambda arm, hard: 20.0 * (arm and next(pulls) % 20 == 0))
    assert costs.mean() == pytest.approx(0.3, rel=0.05)


def test_a_budget_that_does_not_bind_changes_no_choice():
    _, arms, _ = route(POLICIES["ucb"](5.0), 500)
    assert arms[200:].mean() > 0.95


@pytest.mark.parametrize("kind", ["ucb", "items"])
def test_a_budget_that_no_arm_can_meet_is_reported_and_the_cheapest_is_played(kind):
    policy = POLICIES[kind](0.5)
    _, arms, _ = route(policy, 400, lambda arm, hard: 1.0 + arm)
    assert not policy.spending().feasible
    assert arms[200:].mean() < 0.08


@pytest.mark.parametrize("kind", ["auto", "ucb", "thompson"])
def test_probabilities_are_the_frequencies_of_choices(kind):
    bandit = POLICIES[kind](0.3)
    route(bandit, 300)
    chances = bandit.probabilities(contexts := [{"hard": hard} for hard in np.linspace(0, 1, 41).tolist()])
    row = np.abs(chances[:, 1] - 0.5).argmin()
    assert 0.02 < chances[row, 1] < 0.98
    assert bandit.choose([contexts[row]] * 1500).mean() == pytest.approx(chances[row, 1], abs=0.04)


@kinds
def test_a_copy_keeps_the_price_and_goes_on_alike(kind):
    policy = POLICIES[kind](0.3)
    route(policy, 60)
    copies = [policy.copy(), pickle.loads(pickle.dumps(policy))]
    expected = route(policy, 40)
    for copy in copies:
        assert_equal(route(copy, 40), expected)
        assert_allclose(copy.spending(), policy.spending())


def test_arms_come_and_go_under_a_budget():
    bandit = AutoBandit(["small", "large"], {}, budget=0.5, seed=0)
    costs = {"small": 0.0, "large": 2.0, "medium": 1.0}
    spent = []
    for step in range(900):
        if step == 200:
            bandit.add_arm("medium")
            bandit.remove_arm("large")
        arm = bandit.choose({})
        bandit.learn({}, arm, float(arm != "small"), cost=costs[arm])
        spent.append(costs[arm])
    assert np.mean(spent) == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("cost", [-1, float("nan"), "1", [1, 1]])
def test_a_bad_cost_is_refused_and_changes_nothing(cost):
    bandit = POLICIES["auto"](0.3)
    before = bandit.get_state()
    with pytest.raises(ValueError, match="cost"):
        bandit.learn({"hard": 0.5}, 1, 1.0, cost=cost)
    assert_equal(bandit.get_state(), before)


def test_the_routing_example_beats_random_routing_within_its_budget():
    example = runpy.run_path(str(ROOT / "experiments" / "routing.py"))
    assert np.mean(example["rewards"]) > example["at_random"] + 0.07
    assert example["router"].spending().mean_cost == pytest.approx(0.3, rel=0.03)


def test_under_a_budget_a_reward_without_its_cost_is_refused():
    for kind, decision in {
        "ucb": ({"hard": 0.5}, 0),
        "parametric": ([1.0] * 4,),
        "items": ({}, {"id": 0}),
    }.items():
        bandit = POLICIES[kind](0.3)
        with pytest.raises(ValueError, match="cost=0"):
            bandit.learn(*decision, 1.0)
        assert bandit.learnt == 0
