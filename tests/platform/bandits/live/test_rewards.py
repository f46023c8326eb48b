"""Which rewards count, and when they are learnt."""

import math
from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyarms import DiscreteBandit, ItemBandit, LiveBandit
from manyarms.bandits.live import ledger
from manyarms.bandits.live.status import Status
from tests.platform.bandits.live.support import (
    ARMS,
    ITEMS,
    STORE,
    X,
    assert_same_knowledge,
    linear,
    query,
    shop,
    taught_by_the_log,
)


def test_rewards_out_of_order_and_twice_are_learnt_once(store):
    expected = linear()
    with LiveBandit(store, linear()) as live:
        decisions = [live.decide(x) for x in X[:50]]
        for index in np.random.default_rng(0).permutation(50):
            assert live.reward(np.int64(decisions[index].id), X[index, 0]) is True
            assert live.reward(decisions[index].id, X[index, 0]) is False
            live.snapshot()  # which learns the others as zeros, to be corrected
            expected.learn(X[index], decisions[index].arm, X[index, 0])
        assert_same_knowledge(live.snapshot(), expected)
        assert live.status() == Status(ARMS, decisions=50, rewarded=50, defaulted=0, waiting=0)


def test_a_click_is_not_learnt_before_the_silence_that_came_with_it(store, clock):
    with LiveBandit(store, DiscreteBandit(1, {}, kind="greedy")) as live:
        ids = [live.decide({}).id for _ in range(100)]
        clock.now += 10
        for id in ids[9::10]:
            live.reward(id, 1)
        assert live.snapshot().learnt == 0
        clock.now += 10  # twice the usual delay, and far from the end of the window
        assert live.snapshot().expected_rewards({})[0] == pytest.approx(0.1, abs=0.005)
        for id in ids[::10]:
            assert live.reward(id, 1)
        assert (live.snapshot().learnt, live.status().waiting) == (100, 80)
        assert live.snapshot().expected_rewards({})[0] == pytest.approx(0.2, abs=0.005)


def test_with_only_clicks_reported_late_it_finds_the_best_item_within_the_window(clock):
    rng = np.random.default_rng(1)
    chances = dict(zip("abcd", [0.03, 0.03, 0.03, 0.2], strict=True))
    clicks = deque([None] * 50)
    shown = []
    with LiveBandit(STORE, ItemBandit(seed=0), fsync=False) as live:
        for _ in range(1500):
            clock.now += 0.1
            ranking = live.rank({}, [{"id": id} for id in chances])
            shown += ranking.items
            clicks.append(ranking.id if rng.random() < chances[shown[-1]] else None)
            if (id := clicks.popleft()) is not None:
                live.reward(id, 1)
        assert live.status().defaulted == 0
    assert shown[-500:].count("d") > 400


def test_an_unanswered_decision_takes_the_default_and_a_late_reward_is_counted_once(
    store, clock, monkeypatch
):
    monkeypatch.setattr(ledger, "_SETTLED_PER_TRANSACTION", 3)
    with LiveBandit(store, linear(), window=60, default_reward=-1) as live:
        early = [live.decide(x) for x in X[:10]]
        clock.now += 59
        live.decide(X[10])
        assert live.reward(early[4].id, 1)
        assert live.status().defaulted == 0
        clock.now += 2
        assert [live.reward(early[0].id, 1) for _ in range(2)] == [False, False]
        assert live.status() == Status(ARMS, decisions=11, rewarded=1, defaulted=9, waiting=1, late=1)
    with LiveBandit(store) as live:  # the store remembers its window and its default
        clock.now += 60
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))
    assert query("SELECT value, count(*) FROM rewards GROUP BY value ORDER BY 1", store) == [(-1, 10), (1, 1)]


def test_a_zero_counts_at_once_and_gives_way_to_a_purchase_which_stands(store):
    with LiveBandit(store, linear()) as live:
        id = live.decide(X[0]).id
        assert live.reward(id, 0)
        assert (live.status().rewarded, live.snapshot().learnt) == (1, 1)
        assert [live.reward(id, value) for value in (0, 40, 40, 0, 15, 15)] == [False, True] + [False] * 4
        assert live.status() == Status(ARMS, decisions=1, rewarded=1, defaulted=0, waiting=0, extra=1)
        assert query("SELECT value FROM rewards", store) == [(40,)]
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))


def test_with_an_endless_window_only_rewards_are_learnt_until_it_is_shortened(store, clock):
    with LiveBandit(store, linear(), window=math.inf) as live:
        ids = [live.decide(x).id for x in X[:3]]
        live.reward(ids[1], 1)
        clock.now += 1e9
        assert live.snapshot().learnt == 1
        assert live.reward(ids[0], 1)
    with LiveBandit(store, window=60) as live:
        clock.now += 1
        assert live.status().defaulted == 1
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))


def test_a_deferred_decision_teaches_nothing_until_it_is_activated(store, clock):
    with shop(store, window=60) as live:
        shown, hidden = (live.rank({}, ITEMS, defer=True).id for _ in range(2))
        assert all(live.reward(id, 1) for id in (shown, hidden))
        assert (live.snapshot().learnt, live.status().deferred) == (0, 2)
        assert live.activate(shown)
        clock.now += 61
        assert not live.activate(hidden)
        assert (live.snapshot().learnt, live.status().deferred, live.status().waiting) == (1, 1, 0)


def test_rewards_are_added_up_until_the_window_ends_and_a_key_counts_once(store, clock):
    with LiveBandit(store, linear(), window=60, combine="sum", default_reward=-1) as live:
        bought, _ignored = (live.decide(x).id for x in X[:2])
        assert [live.reward(bought, 1, key="click") for _ in range(2)] == [True, False]
    with LiveBandit(store) as live:
        clock.now += 30
        live.snapshot()
        assert live.reward(bought, 20)
        clock.now += 31
        assert not live.reward(bought, 1, key="click")
        assert not live.reward(bought, 5)
        assert live.status().late == 1
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))
    assert query("SELECT value, defaulted FROM rewards ORDER BY decision", store) == [(21, 0), (-1, 1)]


def test_a_sum_is_not_lost_to_other_settings(store, clock):
    with shop(store, combine="sum") as live:
        id = live.rank({}, ITEMS).id
        assert all(live.reward(id, 1) for _ in range(2))
    with shop(store, combine="first") as live:
        assert not live.reward(id, 5)
    assert query("SELECT value FROM rewards", store) == [(2,)]
    with shop(store, combine="sum", keep_days=0.001) as live:
        live.reward(live.rank({}, ITEMS).id, 1)
        clock.now += 100
        assert (live.status().rewarded, live.snapshot().learnt) == (2, 2)


def test_a_reward_outside_the_range_is_refused(store):
    with shop(store, reward_range=(0, 100)) as live:
        id = live.rank({}, ITEMS).id
    with shop(store) as live:
        with pytest.raises(ValueError, match="reward_range is 0 to 100"):
            live.reward(id, 5990)
        assert live.reward(id, 59.9)


def test_a_window_that_ends_during_an_outage_stays_open_for_the_retries(store, clock):
    with LiveBandit(store, linear()) as live:
        ids = [live.decide(x).id for x in X[:4]]
    clock.now += 86_400
    LiveBandit(store).close()  # a first start fails at once
    clock.now += 20
    with LiveBandit(store) as live:
        clock.now += 600
        assert live.status().waiting == 4
        assert live.reward(ids[0], 1)
        clock.now += 3600
        assert live.status() == Status(ARMS, decisions=4, rewarded=1, defaulted=3, waiting=0)


def test_a_window_that_ends_while_the_disk_is_full_stays_open_too(clock):
    with LiveBandit(STORE, linear(), window=60) as live:
        id = live.decide(X[0]).id
        live._replica.log.db.query("PRAGMA query_only = 1")
        for _ in range(3):
            clock.now += 100
            with pytest.raises(OSError, match="cannot be written"):
                live.reward(id, 1)
        live._replica.log.db.query("PRAGMA query_only = 0")
        assert live.reward(id, 1)


@pytest.mark.parametrize("period", [600, 7200])
def test_windows_end_in_a_store_that_is_opened_only_now_and_then(clock, period):
    for x in X[:20]:
        with LiveBandit(STORE, linear(), fsync=False) as live:
            live.decide(x)
            status = live.status()
        clock.now += period
    assert status.waiting <= 2 + 3600 // period


@pytest.mark.parametrize("error", [3e7, -3e7])
def test_after_a_wrong_clock_windows_are_as_long_as_before(store, clock, error):
    with LiveBandit(store, linear(), window=60) as live:
        clock.now += error
        live.decide(X[0])
        clock.now -= error
        ids = [live.decide(x).id for x in X[:3]]
        clock.now += 50
        assert live.reward(ids[0], 1)
        clock.now += 11
        assert live.status() == Status(ARMS, decisions=4, rewarded=1, defaulted=3, waiting=0)


STEP = st.tuples(
    st.sampled_from(["decide", "decide", "defer", "reward", "reward", "activate", "wait", "look", "reopen"]),
    st.integers(0, 7),
    st.sampled_from([0, 1, 2.5]),
)


@given(steps=st.lists(STEP, min_size=15, max_size=40), combine=st.sampled_from(["first", "sum"]))
def test_whatever_happens_the_bandit_ends_as_one_that_learnt_the_log_once(
    clock, tmp_path_factory, steps, combine
):
    store = tmp_path_factory.mktemp("any") / "store"
    live = LiveBandit(store, linear(), window=10, combine=combine, fsync=False)
    ids = [live.decide(X[0]).id]
    for action, number, value in steps:
        if action in ("decide", "defer"):
            ids.append(live.decide(X[len(ids)], defer=action == "defer").id)
        elif action == "reward":
            live.reward(ids[-1 - number % len(ids)], value)
        elif action == "activate":
            live.activate(ids[-1 - number % len(ids)])
        elif action == "wait":
            clock.now += number
        elif action == "look":
            live.snapshot()
        else:
            live.close()
            live = LiveBandit(store, default_reward=-value, fsync=False)
    with live:
        clock.now += 100
        status = live.status()
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))
    assert (status.decisions, status.waiting) == (len(ids), 0)
    assert query("SELECT count(*) FROM rewards", store) == [(status.rewarded + status.defaulted,)]
