"""A/B/n tests and budgets, through a real store."""

import numpy as np
import pytest

import manyarms
from manyarms import DiscreteBandit, LiveBandit
from tests.platform.bandits.live.support import ITEMS, STORE, query, shop
from tests.reading import read_page


def recipe(store=STORE, **options):
    bandit = DiscreteBandit(["a", "b", "c"], {}, kind="thompson", epsilon=0.7, seed=0)
    return LiveBandit(store, bandit, fsync=False, **options)


def test_the_best_arm_is_named_and_each_interval_holds_its_arms_rate(store):
    rng = np.random.default_rng(0)
    rates = {"a": 0.1, "b": 0.6, "c": 0.2}
    with recipe(store) as live:
        assert live.status().winner is None
        for visit in range(900):
            decision = live.decide({})
            live.reward(decision.id, float(rng.random() < rates[decision.arm]))
            if visit % 25 == 0:
                assert live.status().winner in (None, "b")
        status = live.status()
    assert status.winner == "b"
    sql = "SELECT count(*), avg(value) FROM decisions JOIN rewards ON id = decision GROUP BY arm ORDER BY arm"
    for each, (count, mean) in zip(status.rewards, query(sql, store), strict=True):
        assert (each.decisions, each.value) == (count, pytest.approx(mean))
        assert each.low < rates[each.arm] < each.high
    page = read_page(manyarms.report(store))
    assert page.answer == "The arm “b” has won: it earns more than every other arm."
    assert "Arms" in page.charts


def test_a_decision_counts_only_once_all_earlier_ones_have_ended(clock):
    with recipe(window=60) as live:
        decisions = [live.decide({}) for _ in range(10)]
        for decision in decisions[:3] + decisions[4:]:
            live.reward(decision.id, 1.0)
        assert sum(each.decisions for each in live.status().rewards) == 3
        clock.now += 61
        assert sum(each.decisions for each in live.status().rewards) == 10


def test_a_falling_base_rate_does_not_crown_the_arm_that_had_the_good_hours():
    rng = np.random.default_rng(0)
    with recipe() as live:
        for allowed, rate in [(["a"], 0.8), (["a", "b", "c"], 0.1)]:
            for visit in range(600):
                decision = live.decide({}, allowed)
                live.reward(decision.id, float(rng.random() < rate))
                if visit % 25 == 0:
                    assert live.status().winner is None
        first, *others = live.status().rewards
    assert all(first.low > other.high for other in others)


def test_a_few_users_who_come_back_are_not_taken_for_many():
    def winner(users):
        with recipe(f"{users}.sqlite") as live:
            for visit in range(600):
                decision = live.decide({}, unit=visit % users)
                likes = "a" if visit % 6 < 4 else "bc"[visit % 2]
                live.reward(decision.id, float(decision.arm == likes))
                if visit % 50 == 0:
                    live.status()
            return live.status().winner

    assert (winner(600), winner(6)) == ("a", None)


def test_late_costs_hold_the_budget_and_survive_a_restart(store):
    costs = {"small": 0.0, "large": 1.0}
    bandit = DiscreteBandit(list(costs), {}, budget=0.3, seed=0)
    with LiveBandit(store, bandit, fsync=False) as live:
        for _ in range(75):
            for decision in [live.decide({}) for _ in range(20)]:
                live.reward(decision.id, 0.5 + costs[decision.arm] / 2, cost=costs[decision.arm])
        spending = live.status().spending
    assert spending == (0.3, pytest.approx(query("SELECT avg(cost) FROM rewards", store)[0][0]), True)
    assert spending.mean_cost == pytest.approx(0.3, abs=0.03)
    assert "against a budget of 0.3" in read_page(manyarms.report(store)).summary["Spend"]
    with LiveBandit(store) as live:
        assert live.status().spending == spending


def test_a_budget_that_no_arm_meets_is_reported():
    with LiveBandit(STORE, DiscreteBandit(2, {}, budget=0.5, seed=0), fsync=False) as live:
        for _ in range(200):
            decision = live.decide({})
            live.reward(decision.id, 1.0, cost=1.0 + decision.arm)
        assert not live.status().spending.feasible
        assert not live.reward(decision.id, 1.0)  # its cost is known
        with pytest.raises(ValueError, match="cost=0"):
            live.reward(live.decide({}).id, 1.0)


def test_the_page_gives_a_verdict_leaves_the_baseline_out_of_the_items_and_breaks_on_idle_days(clock):
    with shop(epsilon=0.05, baseline_share=0.5, fsync=False) as live:
        live.rank({}, ITEMS)
        assert read_page(manyarms.report(STORE)).answer.endswith("is not known yet.")
        for _ in range(2):
            clock.now += 4 * 86_400
            for _ in range(200):
                ranking = live.rank({}, ITEMS)
                live.reward(ranking.id, 1.0 + (ranking.items[0] == "d"))
        lift = live.status().lift
    page = read_page(manyarms.report(STORE))
    assert page.answer == f"The bandit earns {lift.relative:.1%} more than the baseline."
    shown = {row[0]: int(row[1]) for row in page.tables["Most shown"][1:]}
    assert shown == dict(query("SELECT arm, count(*) FROM decisions WHERE NOT baseline GROUP BY arm"))
    line = next(trace["y"] for trace in page.charts["Reward"]["data"] if trace["name"] == "bandit")
    assert [value is not None for value in line[-5:]] == [True, False, False, False, True]


def play(live, rates, visits, rng):
    for _ in range(visits):
        decision = live.decide({})
        live.reward(decision.id, float(rng.random() < rates[decision.arm]))
        if decision.id % 25 == 0:
            live.status()
    return live.status()


def test_removing_a_beaten_arm_keeps_the_winner_and_removing_the_winner_starts_again():
    rng = np.random.default_rng(0)
    rates = {"a": 0.9, "b": 0.4, "c": 0.1, "new": 0.0}
    with recipe() as live:
        assert play(live, rates, 500, rng).winner == "a"
        live.remove_arm("c")
        assert live.status().winner == "a"
        live.remove_arm("a")
        live.add_arm("new")
        assert live.status().winner is None
        assert play(live, rates, 500, rng).winner == "b"


def test_another_baseline_share_restarts_the_lift_but_not_the_test():
    with recipe(baseline_share=0.2) as live:
        before = play(live, {"a": 0.9, "b": 0.4, "c": 0.1}, 500, np.random.default_rng(0))
    with LiveBandit(STORE, baseline_share=0.3) as live:
        assert (live.status().lift, live.status().rewards, before.winner) == (None, before.rewards, "a")


@pytest.mark.parametrize("sentinel", [999_999, 1e30])
def test_erasing_a_sentinel_takes_it_out_of_the_lift_and_the_test(sentinel):
    rng = np.random.default_rng(0)
    rates = {"a": 0.1, "b": 0.9, "c": 0.4}
    with recipe(baseline_share=0.3) as live:
        before = play(live, rates, 700, rng)
        live.reward(live.decide({}, unit="bot").id, sentinel)
        assert live.status().winner is None
        assert live.erase("unit", "bot") == 1
        if sentinel < 1e9:
            assert (live.status().winner, live.status().lift.low) == (
                "b",
                pytest.approx(before.lift.low, 0.01),
            )
        after = play(live, rates, 700, rng)
    assert after.winner == "b"
    assert 0 < after.lift.low < after.lift.high < 1
