import math

import numpy as np
import pytest

import manyarms
from manyarms import DiscreteBandit, LiveBandit
from manyarms.bandits.live.units import find_unit
from manyarms_models.estimators.intervals import mixture_radius
from tests.platform.bandits.live.support import ITEMS, STORE, query, shop


def offering_the_new(store=STORE, **options):
    """The baseline is the arm `old`."""
    bandit = DiscreteBandit(["old", "new"], {}, kind="greedy", alpha=0, seed=0)
    bandit.learn({}, "new", 100.0, weight=1e6)
    return LiveBandit(store, bandit, baseline_share=0.5, fsync=False, **options)


def test_the_confidence_sequence_holds_at_every_look_where_a_fixed_interval_does_not():
    steps = np.arange(1, 5001)
    means = np.random.default_rng(0).normal(size=(600, 5000)).cumsum(axis=1) / steps
    radii = np.array([mixture_radius(1 / step, 0.01, 0.05) for step in steps])
    assert 0.01 < (abs(means) > radii).any(axis=1).mean() < 0.05
    assert (abs(means) > 1.96 / np.sqrt(steps)).any(axis=1).mean() > 0.4


def test_the_lift_is_the_difference_between_the_two_sides_events(store):
    rng = np.random.default_rng(0)
    with shop(store, epsilon=0.05, baseline_share=0.3, fsync=False) as live:
        for visit in range(300):
            ranking = live.rank({}, ITEMS, slots=2)
            live.reward(ranking.id, {0: 0, 1: 0})
            if visit % 7 == 0:
                live.status()  # the zeros are counted, and then replaced
            live.reward(
                ranking.id,
                {at: rng.random() < 0.2 + 0.7 * (id == "d") for at, id in enumerate(ranking.items)},
            )
        page = manyarms.report(store).read_text()
        lift = live.status().lift
        live.backup("copy")
    events = query(
        "SELECT max(baseline), sum(value) FROM decisions JOIN rewards ON id = decision GROUP BY id - slot",
        store,
    )
    sides = [np.array([value for baseline, value in events if baseline == side]) for side in (0, 1)]
    assert lift.value == pytest.approx(sides[0].mean() - sides[1].mean())
    assert (lift.bandit_events, lift.baseline_events, lift.unit) == (*map(len, sides), None)
    error = math.sqrt(sum(side.var(ddof=1) / len(side) for side in sides))
    assert 2.8 * error < lift.high - lift.value < 5 * error
    assert lift.low > 0
    assert query("SELECT DISTINCT arm FROM decisions WHERE baseline = 1 AND slot = 0", store) == [("a",)]
    assert f"{lift.value:+.3g} per event" in page
    with LiveBandit("copy") as live:
        assert live.status().lift == lift


def test_an_event_counts_once_it_and_all_before_it_are_complete(clock):
    with offering_the_new(window=60) as live:
        decisions = [live.decide({}) for _ in range(200)]
        for decision in decisions[1:]:
            live.reward(decision.id, decision.arm == "new")
        assert live.status().lift is None
        clock.now += 61
        lift = live.status().lift
    assert lift.bandit_events + lift.baseline_events == 200
    assert 0.5 < lift.low < 1 <= lift.high


@pytest.mark.parametrize(
    ("call", "unit"),
    [
        (lambda user: ({}, user), "unit"),
        (lambda user: ({"userId": user}, None), "userId"),
        (lambda user: ({"page": {"id": 1}, "customer": {"id": f"u{user}"}}, None), "customer.id"),
    ],
)
def test_a_user_stays_on_one_side_and_counts_once(store, call, unit):
    rng = np.random.default_rng(0)
    spends = rng.exponential(size=40)
    arms = {}
    with offering_the_new(store) as live:
        for visit in range(8):
            for user, spend in enumerate(spends):
                context, given = call(user)
                decision = live.decide(context, unit=given)
                live.reward(decision.id, spend)
                assert arms.setdefault(user, decision.arm) == decision.arm or visit == 0
            lift = live.status().lift
    sides = [np.array([spends[user] for user, own in arms.items() if own == arm]) for arm in ("new", "old")]
    error = math.sqrt(sum(side.var(ddof=1) / len(side) for side in sides))
    assert (lift.unit, lift.value) == (unit, pytest.approx(sides[0].mean() - sides[1].mean()))
    assert 2.8 * error < lift.high - lift.value < 5 * error


def test_another_baseline_share_starts_the_comparison_again():
    with offering_the_new() as live:
        for _ in range(50):
            live.reward(live.decide({}).id, 1)
    with LiveBandit(STORE, baseline_share=0.4) as live:
        for _ in range(20):
            live.reward(live.decide({}).id, 2)
        lift = live.status().lift
    assert (lift.bandit, lift.baseline, lift.bandit_events + lift.baseline_events) == (2, 2, 20)


@pytest.mark.parametrize(
    ("context", "field"),
    [
        ({"customer_id": "acme", "page": {"user_id": 1}, "userId": 7}, "userId"),
        ({"account_id": "acme", "author": {"uid": 3}}, None),
        ({"user_id": "Anonymous", "visitor_id": "v1"}, "visitor_id"),
    ],
)
def test_the_evident_user_does_not_depend_on_the_order_of_the_fields(context, field):
    for ordered in (context, dict(reversed(context.items()))):
        assert find_unit(None, ordered, "salt")[1] == field
