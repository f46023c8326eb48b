import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from manyarms.bandits.live import bandit as live_module
from manyarms.bandits.live import database, ledger
from manyarms.bandits.live.bandit import Status
from manyarms.bandits.live.log import StoreLog
from manyarms.bandits.live.store import Store
from tests.platform.bandits.live.support import STORE, query

ARMS = ("a", "b", "c")
X = np.random.default_rng(0).normal(size=(400, 2))


def new(**options):
    return DiscreteBandit(ARMS, 2, **{"kind": "thompson", "epsilon": 0.1, "seed": 0} | options)


def learnt(bandit):
    return bandit.regression.get_arrays()


def taught_by_the_log(**options):
    """A bandit that learnt each logged reward once, by plain SQL."""
    bandit = new(**options)
    rows = query("SELECT context, arm, value FROM rewards JOIN decisions ON id = decision ORDER BY sequence")
    for context, arm, value in rows:
        bandit.learn(np.frombuffer(context), arm, value)
    return bandit


def test_rewards_late_out_of_order_and_twice_are_learnt_once():
    expected = new()
    with LiveBandit(STORE, new()) as live:
        decisions = [live.decide(x) for x in X[:50]]
        for index in np.random.default_rng(0).permutation(40):
            assert live.reward(np.int64(decisions[index].id), X[index, 0]) is True
            assert live.reward(decisions[index].id, 99) is False
            expected.learn(X[index], decisions[index].arm, X[index, 0])
        assert_equal(learnt(live.snapshot()), learnt(expected))
        assert live.status() == Status(ARMS, decisions=50, rewarded=40, defaulted=0, waiting=10)


@pytest.mark.parametrize("kind", ["ucb", "thompson"])
def test_a_propensity_is_how_often_that_arm_is_chosen(kind):
    bandit = new(kind=kind, epsilon=0.3)
    bandit.learn(X[:6], list("abcabc"), X[:6, 1] / 5)
    with LiveBandit(STORE, bandit) as live:
        decisions = pd.DataFrame([live.decide([1, 1], allowed=iter("ac")) for _ in range(2000)])
    assert set(decisions.arm) == {"a", "c"}
    for arm, own in decisions.groupby("arm"):
        assert set(own.propensity) == {bandit.probabilities([1, 1], ["a", "c"])[ARMS.index(arm)]}
        assert len(own) / 2000 == pytest.approx(own.propensity.iloc[0], abs=0.04)


def test_an_unanswered_decision_takes_the_default_when_its_window_ends(clock, monkeypatch):
    monkeypatch.setattr(ledger, "_DEFAULTS_PER_BATCH", 3)
    with LiveBandit(STORE, new(), window=60, default_reward=-1) as live:
        early = [live.decide(x) for x in X[:10]]
        clock.now += 59
        late = live.decide(X[10])
        assert live.reward(early[4].id, 1)
        assert live.status().defaulted == 0
        clock.now += 1
        assert not live.reward(early[0].id, 1)
        assert live.status() == Status(ARMS, decisions=11, rewarded=1, defaulted=9, waiting=1)
    clock.now += 60
    with LiveBandit(STORE) as live:  # the store remembers its window and its default
        assert not live.reward(late.id, 1)
        assert_equal(learnt(live.snapshot()), learnt(taught_by_the_log()))
    assert query("SELECT value, count(*) FROM rewards GROUP BY value") == [(-1, 10), (1, 1)]


def test_an_endless_window(clock):
    with LiveBandit(STORE, new(), window=math.inf) as live:
        decision = live.decide(X[0])
    clock.now += 1e9
    with LiveBandit(STORE) as live:
        assert live.reward(decision.id, 1)


def test_reopening_changes_no_choice():
    def play(live, contexts):
        for x in contexts:
            decision = live.decide(x)
            live.reward(decision.id, x[0] * (decision.arm == "b"))
            yield decision

    with LiveBandit("unbroken", new(forgetting=0.99)) as live:
        unbroken = list(play(live, X[:90]))
    broken = []
    for part in np.split(X[:90], 3):
        with LiveBandit(STORE, new(forgetting=0.99), fsync=True) as live:
            broken += play(live, part)
    assert broken == unbroken
    assert [path.name for path in Path().glob("store.sqlite-*")] == []


def test_fields_are_logged_whole_and_learnt_through_the_encoding():
    bandit = DiscreteBandit(ARMS, {"age": [20, 40], "land": ["de", "fr"]})
    with LiveBandit(STORE, bandit) as live:
        for context in ({"age": np.int8(3), "land": "é", "new": np.True_}, pd.Series({"age": np.nan})):
            decision = live.decide(context)
            live.reward(decision.id, 1)
            bandit.learn(context, decision.arm, 1)
        assert_equal(learnt(live.snapshot()), learnt(bandit))
    assert query("SELECT context ->> 'land', context ->> 'new' FROM decisions") == [("é", 1), (None, None)]


def test_a_row_of_a_dataframe_serves_as_fields_or_a_vector_and_the_log_keeps_one_form():
    frame = pd.DataFrame({"age": [20, 40], "score": [0.5, 1.5]})
    with LiveBandit("fields", DiscreteBandit(ARMS, frame)) as named, LiveBandit(STORE, new()) as plain:
        for row in (frame.iloc[1], frame.iloc[[1]]):
            named.decide(row)
            plain.decide(row)
        with pytest.raises(ValueError, match="named fields"):
            named.decide([40, 1.5, 1])
        with pytest.raises(ValueError, match="text, a number or None"):
            named.decide({"age": 1, "score": 1, "when": object()})
    assert query("SELECT context ->> 'age', context ->> 'score' FROM decisions", "fields") == [(40, 1.5)] * 2
    assert query("SELECT context FROM decisions") == [(np.array([40, 1.5]).tobytes(),)] * 2


def test_arms_change_durably_and_a_removed_arms_reward_is_only_logged():
    with LiveBandit(STORE, new()) as live:
        gone = live.decide(X[0], allowed=["a"])
        live.remove_arm("a")
        live.add_arm(7)
        assert live.reward(gone.id, 1)
        assert live.reward(live.decide(X[0], allowed=[7]).id, 1)
        live.backup("as if killed")
    with LiveBandit("as if killed", new()) as live:
        assert live.status() == Status(("b", "c", 7), decisions=2, rewarded=2, defaulted=0, waiting=0)
        assert live.snapshot().regression.counts.tolist() == [0, 0, 1]


def test_a_successor_learns_the_rewards_that_were_still_to_come():
    successor = DiscreteBandit(["a", "z"], 2, kind="greedy")
    with LiveBandit(STORE, new()) as live:
        before, first, second = (live.decide(x, allowed=["a"]) for x in X[:3])
        live.reward(before.id, 5)
        live.switch(successor)
        live.reward(first.id, 1)
        successor.learn(X[1], "a", 1)
        assert_equal(learnt(live.snapshot()), learnt(successor))
        live.switch(DiscreteBandit(["a"], 5))
        assert live.reward(second.id, 1)
        assert live.snapshot().regression.counts.sum() == 0


def test_an_interrupt_between_logging_and_learning_loses_nothing(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with LiveBandit(STORE, new()) as live:
        decision = live.decide(X[0])
        with monkeypatch.context() as patch:
            patch.setattr(DiscreteBandit, "learn", interrupted)
            with pytest.raises(KeyboardInterrupt):
                live.reward(decision.id, 1)
        assert not live.reward(decision.id, 1)
        assert live.snapshot().regression.counts.sum() == 1


def test_a_full_disk_refuses_the_call_and_keeps_log_and_bandit_together():
    with LiveBandit(STORE, new()) as live:
        ids = [live.decide(x).id for x in X]
        live._ledger.store.db.execute("PRAGMA max_page_count = 1")
        full = "store.sqlite: cannot be written: No space left on device. Make room"
        with pytest.raises(OSError, match=full):
            [live.reward(id, 1) for id in ids]
        with pytest.raises(OSError, match=full):
            live.add_arm("long" * 1000)
        live._ledger.store.db.execute("PRAGMA max_page_count = 100000")
        assert 0 < sum(live.reward(id, 1) for id in ids) < len(ids)
        assert live.snapshot().regression.counts.sum() == len(ids)


WRITER = """
import numpy as np
from manyarms import DiscreteBandit, LiveBandit
from manyarms.bandits.live import ledger
ledger._REWARDS_BETWEEN_SNAPSHOTS = 97
live = LiveBandit("store.sqlite", DiscreteBandit(list("abc"), 2, epsilon=0.1), window=0.02)
rng = np.random.default_rng(0)
while True:
    decision = live.decide(rng.normal(size=2))
    print("decided", decision.id, flush=True)
    if decision.id % 3 and live.reward(decision.id, 1):
        print("rewarded", decision.id, flush=True)
"""


def test_another_process_is_refused_and_after_kill_9_everything_acknowledged_is_learnt_once(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.live.store._LOCK_SECONDS", 0)
    with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE, text=True) as writer:
        try:
            lines = [writer.stdout.readline() for _ in range(3000)]
            with pytest.raises(InputError, match="open in another LiveBandit"):
                LiveBandit(STORE)
            assert StoreLog(STORE, None).rewards > 500  # reading is allowed
        finally:
            writer.kill()
        said = [line.split() for line in lines + writer.stdout.readlines() if line.endswith("\n")]
    decided, rewarded = ({int(id) for word, id in said if word == kind} for kind in ("decided", "rewarded"))
    assert StoreLog(STORE, None).rewards >= len(rewarded) > 500
    with LiveBandit(STORE, window=math.inf) as live:
        assert decided <= {id for (id,) in query("SELECT id FROM decisions")}
        assert rewarded <= {id for (id,) in query("SELECT decision FROM rewards WHERE value = 1")}
        assert_equal(learnt(live.snapshot()), learnt(taught_by_the_log()))


def test_an_id_that_a_power_cut_lost_is_never_given_again():
    with LiveBandit(STORE, new()) as live:
        lost = [live.decide(x).id for x in X[:5]]
        live.backup("cut")
    query("DELETE FROM decisions", "cut")  # all that was not flushed
    with LiveBandit("cut") as live:
        assert live.decide(X[0]).id > max(lost)
        with pytest.raises(InputError, match="no decision 1"):
            live.reward(lost[0], 1)


def test_threads_that_race_to_reward_count_each_once():
    with LiveBandit(STORE, new()) as live, ThreadPoolExecutor(8) as pool:
        ids = [decision.id for decision in pool.map(live.decide, X)]
        counted = list(pool.map(lambda id: live.reward(id, id % 2), np.repeat(ids, 3)))
        assert len(set(ids)) == sum(counted) == len(X)
        assert_equal(learnt(live.snapshot()), learnt(taught_by_the_log()))


def test_it_cannot_be_copied_or_used_after_a_fork_or_once_closed(monkeypatch):
    with LiveBandit(STORE, new()) as live:
        with pytest.raises(TypeError, match="actor"):
            pickle.dumps(live)
        with monkeypatch.context() as patch:
            patch.setattr(live_module, "os", SimpleNamespace(getpid=os.getppid))
            with pytest.raises(RuntimeError, match="fork"):
                live.decide(X[0])
    live.close()
    with pytest.raises(ValueError, match="closed"):
        live.decide(X[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda live: live.reward(2, 1), "no decision 2"),
        (lambda live: live.reward(10**30, 1), "no decision"),
        (lambda live: live.reward("1", 1), "whole number"),
        (lambda live: live.reward(True, 1), "whole number"),
        (lambda live: live.reward(1, math.nan), "reward is nan"),
        (lambda live: live.decide([1, 2, 3]), "2 features"),
        (lambda live: live.decide(np.eye(2)), "one context"),
        (lambda live: live.decide({"age": 3}), "has named fields"),
        (lambda live: live.decide([1, 2], allowed=["z"]), "Unknown arm"),
        (lambda live: live.add_arm("a"), "twice"),
        (lambda live: live.switch("ucb"), "takes a bandit"),
        (lambda live: live.backup(STORE), "already exists"),
        (lambda live: live.backup("no/folder"), "cannot be written"),
        (lambda _: LiveBandit("other", new(), window=0), "window is 0"),
        (lambda _: LiveBandit("other", new(), default_reward=math.nan), "default_reward"),
        (lambda _: LiveBandit("other"), "no store yet"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    with LiveBandit(STORE, new()) as live:
        live.decide(X[0])
        with pytest.raises(ValueError, match=message):
            call(live)
        assert live.status() == Status(ARMS, decisions=1, rewarded=0, defaulted=0, waiting=1)
        assert_equal(learnt(live.snapshot()), learnt(new()))
        assert not Path("other").exists()


def a_later_format():
    LiveBandit(STORE, new()).close()
    query(f"PRAGMA user_version = {database.FORMAT + 1}")


def a_damaged_bandit():
    LiveBandit(STORE, new()).close()
    query("UPDATE snapshot SET state = replace(state, '0.25', '0.26')")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda: STORE.write_text("arm,reward\n" * 50), "not a database"),
        (lambda: manyarms.save(new(), STORE), "not a database"),
        (lambda: query("CREATE TABLE customers (name)"), "not a LiveBandit's store"),
        (a_later_format, "Upgrade"),
        (a_damaged_bandit, "damaged"),
    ],
)
def test_another_file_is_refused_and_keeps_its_content(prepare, message):
    def content():
        return STORE.read_bytes()[100:]  # past the counters in SQLite's header

    prepare()
    before = content()
    with pytest.raises(InputError, match=message):
        LiveBandit(STORE, new())
    assert content() == before


def test_a_store_whose_making_was_cut_short_is_made_again():
    Store(STORE, fsync=False).close()
    with LiveBandit(STORE, new()) as live:
        assert live.decide(X[0]).id == 1


def test_the_version_is_the_installed_one():
    assert manyarms.__version__.count(".") >= 2


def test_rewards_that_cannot_be_learnt_are_counted_across_a_crash():
    with manyarms.LiveBandit("live.sqlite", DiscreteBandit(["a", "b"], 1)) as live:
        gone, other_features, fine = (live.decide([1.0], [arm]) for arm in "abb")
        live.remove_arm("a")
        live.reward(gone.id, 1.0)
        live.reward(fine.id, 1.0)
        assert (live.status().skipped, live.snapshot().pulls.tolist()) == (1, [1])
        live.switch(DiscreteBandit(["b"], 2))
        live.reward(other_features.id, 1.0)
        live.backup("crashed.sqlite")
    for store in ("live.sqlite", "crashed.sqlite"):
        with manyarms.LiveBandit(store) as live:
            assert (live.status().rewarded, live.status().skipped) == (3, 2)


def test_a_reward_that_the_bandit_cannot_take_is_refused_before_it_is_logged():
    with manyarms.LiveBandit("live.sqlite", manyarms.EpisodicBandit(2, 1)) as live:
        decision = live.decide([1.0])
        with pytest.raises(ValueError, match="reward is 1e"):
            live.reward(decision.id, 1e20)
        assert live.reward(decision.id, 1.0)
    with pytest.raises(ValueError, match="default_reward"):
        manyarms.LiveBandit("live.sqlite", default_reward=1e20)


def test_a_failure_to_learn_is_not_swallowed(monkeypatch):
    def fail(*_):
        raise ValueError("broken")

    with manyarms.LiveBandit("live.sqlite", DiscreteBandit(2, 1)) as live:
        decision = live.decide([1.0])
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="broken"):  # noqa: PT012
            patch.setattr(DiscreteBandit, "learn", fail)
            live.reward(decision.id, 1.0)
        assert (live.snapshot().pulls.sum(), live.status().skipped) == (1, 0)
