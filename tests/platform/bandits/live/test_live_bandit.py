import math
import os
import pickle
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import manyarms
from manyarms import DiscreteBandit, InputError, LiveBandit
from manyarms.bandits.live import bandit as live_module
from manyarms.bandits.live import decision_log
from manyarms.bandits.live.database import connect
from manyarms.bandits.live.log import StoreLog
from manyarms.bandits.live.opening import FORMAT
from manyarms.bandits.live.status import Status
from tests.platform.bandits.live.support import (
    ARMS,
    STORE,
    X,
    assert_same_knowledge,
    linear,
    query,
    taught_by_the_log,
)


@pytest.mark.parametrize("kind", ["ucb", "thompson"])
def test_a_propensity_is_how_often_that_arm_is_chosen(kind):
    bandit = linear(kind=kind, epsilon=0.3)
    bandit.learn(X[:6], list("abcabc"), X[:6, 1] / 5)
    with LiveBandit(STORE, bandit, fsync=False) as live:
        decisions = pd.DataFrame([live.decide([1, 1], allowed=iter("ac")) for _ in range(2000)])
    assert set(decisions.arm) == {"a", "c"}
    for arm, own in decisions.groupby("arm"):
        assert set(own.propensity) == {bandit.probabilities([1, 1], ["a", "c"])[ARMS.index(arm)]}
        assert len(own) / 2000 == pytest.approx(own.propensity.iloc[0], abs=0.04)


def test_reopening_changes_no_choice():
    def play(live, contexts):
        for x in contexts:
            decision = live.decide(x)
            live.reward(decision.id, x[0] * (decision.arm == "b"))
            yield decision

    with LiveBandit("unbroken", linear(forgetting=0.99)) as live:
        unbroken = list(play(live, X[:90]))
    broken = []
    for part in np.split(X[:90], 3):
        with LiveBandit(STORE, linear(forgetting=0.99)) as live:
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
        assert live.snapshot().expected_rewards(context).tolist() == bandit.expected_rewards(context).tolist()
    assert query("SELECT context ->> 'land', context ->> 'new' FROM decisions") == [("é", 1), (None, None)]


def test_a_row_of_a_dataframe_serves_as_fields_or_a_vector_and_the_log_keeps_one_form():
    frame = pd.DataFrame({"age": [20, 40], "score": [0.5, 1.5]})
    with LiveBandit("fields", DiscreteBandit(ARMS, frame)) as named, LiveBandit(STORE, linear()) as plain:
        for row in (frame.iloc[1], frame.iloc[[1]]):
            named.decide(row)
            plain.decide(row)
        with pytest.raises(ValueError, match="named fields"):
            named.decide([40, 1.5, 1])
        with pytest.raises(ValueError, match="text, a number or None"):
            named.decide({"age": 1, "score": 1, "when": object()})
    assert query("SELECT context ->> 'age', context ->> 'score' FROM decisions", "fields") == [(40, 1.5)] * 2
    assert query("SELECT context FROM decisions") == [(np.array([40, 1.5]).tobytes(),)] * 2


def test_arms_change_durably_and_a_removed_arms_reward_is_only_logged(store):
    with LiveBandit(store, linear()) as live:
        gone = live.decide(X[0], allowed=["a"])
        live.remove_arm("a")
        live.add_arm(7)
        assert live.reward(gone.id, 1)
        assert live.reward(live.decide(X[0], allowed=[7]).id, 1)
        live.backup("as if killed")
    with LiveBandit("as if killed", linear()) as live:
        assert live.status() == Status(("b", "c", 7), decisions=2, rewarded=2, defaulted=0, waiting=0)
        assert live.snapshot().pulls.tolist() == [0, 0, 1]


def test_a_successor_learns_from_the_first_decision_that_waits(store, clock):
    successor = DiscreteBandit(["a", "z"], 2, kind="greedy")
    with LiveBandit(store, linear()) as live:
        before, waiting, clicked, last = (live.decide(x, allowed=["a"]) for x in X[:4])
        clock.now += 10
        live.reward(before.id, 5)
        live.reward(clicked.id, 1)
        live.switch(successor)
        live.reward(waiting.id, 0)
        successor.learn(X[1:3], ["a", "a"], [0, 1])
        assert_same_knowledge(live.snapshot(), successor)
        live.switch(DiscreteBandit(["a"], 5))
        assert live.reward(last.id, 1)
        assert (live.snapshot().learnt, live.status().skipped) == (0, 1)


def test_an_interrupt_between_logging_and_learning_loses_nothing(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    with LiveBandit(STORE, linear()) as live:
        decision = live.decide(X[0])
        with monkeypatch.context() as patch:
            patch.setattr(DiscreteBandit, "update", interrupted)
            live.reward(decision.id, 1)
            with pytest.raises(KeyboardInterrupt):
                live.decide(X[1])
        assert not live.reward(decision.id, 1)
        assert live.snapshot().pulls.sum() == 1


def test_a_full_disk_refuses_the_call_and_keeps_log_and_bandit_together():
    with LiveBandit(STORE, linear()) as live:
        ids = [live.decide(x).id for x in X]
        live._replica.log.db.query("PRAGMA max_page_count = 1")
        full = "store.sqlite: cannot be written: No space left on device. Make room"
        with pytest.raises(OSError, match=full):
            [live.reward(id, 1) for id in ids]
        with pytest.raises(OSError, match=full):
            live.add_arm("long" * 1000)
        assert live.snapshot().arms == live.status().arms == ARMS
        live.backup("rescued")
        live._replica.log.db.query("PRAGMA max_page_count = 100000")
        assert 0 < sum(live.reward(id, 1) for id in ids) < len(ids)
        assert live.snapshot().pulls.sum() == len(ids)


WRITER = """
import numpy as np
from manyarms import DiscreteBandit, LiveBandit
from manyarms.bandits.live import replica
replica._CHANGES_BETWEEN_SNAPSHOTS = 97
live = LiveBandit("store.sqlite", DiscreteBandit(list("abc"), 2, epsilon=0.1), window=0.02)
rng = np.random.default_rng(0)
while True:
    decision = live.decide(rng.normal(size=2))
    print("decided", decision.id, flush=True)
    if decision.id % 3 and live.reward(decision.id, 1):
        print("rewarded", decision.id, flush=True)
"""


def test_another_process_is_refused_and_after_kill_9_everything_acknowledged_is_learnt_once(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.live.sqlite._LOCK_SECONDS", 0)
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
    with LiveBandit(STORE) as live:
        while live.status().waiting:
            time.sleep(0.01)
        assert decided <= {id for (id,) in query("SELECT id FROM decisions")}
        assert rewarded <= {id for (id,) in query("SELECT decision FROM rewards WHERE value = 1")}
        assert_same_knowledge(live.snapshot(), taught_by_the_log())


def test_without_fsync_an_id_that_a_power_cut_lost_is_never_given_again():
    with LiveBandit(STORE, linear(), fsync=False) as live:
        for suffix in ("", "-wal"):
            subprocess.run(["cp", f"{STORE}{suffix}", f"cut{suffix}"], check=True)  # all that was flushed
        lost = [live.decide(x).id for x in X[:5]]
    with LiveBandit("cut") as live:
        assert live.decide(X[0]).id > max(lost)
        with pytest.raises(InputError, match="no decision 1"):
            live.reward(lost[0], 1)


class Unreadable:
    def __array__(self, *_, **__):
        raise LookupError("of the user's own making")


@pytest.mark.parametrize(("last", "commits"), [(X[7], 1), ([1.0], 1), (Unreadable(), 7)])
def test_threads_share_a_commit_and_one_bad_call_fails_alone(last, commits, monkeypatch):
    with LiveBandit(STORE, linear()) as live, ThreadPoolExecutor(8) as pool:
        live.status()
        replica = live._replica
        monkeypatch.setattr(replica, "_maintain_inline", lambda: None)
        monkeypatch.setattr(replica, "_commit", commit := mock.Mock(wraps=replica._commit))
        with replica.lock:
            calls = [pool.submit(live.decide, x, event_id=f"e{n}") for n, x in enumerate([*X[:7], last])]
            while len(replica._waiting) < 8:
                time.sleep(0.01)
        assert [call.result().id for call in calls[:7]] == [f"e{n}" for n in range(7)]
        assert (calls[7].exception() is None) == isinstance(last, np.ndarray)
        assert commit.call_count == commits
        assert live.status().decisions == 7 + isinstance(last, np.ndarray)


def test_a_call_that_is_interrupted_while_it_waits_is_not_committed_by_another_thread():
    with LiveBandit(STORE, linear()) as live, ThreadPoolExecutor(1) as pool:
        id = live.decide(X[0]).id
        lock = mock.MagicMock(**{"__enter__.side_effect": KeyboardInterrupt})
        with (
            mock.patch.multiple(live._replica, lock=lock, _maintain_inline=mock.DEFAULT),
            pytest.raises(KeyboardInterrupt),
        ):
            live.reward(id, 1.0)
        pool.submit(live.decide, X[1]).result()
        assert live.status().rewarded == 0


def test_threads_that_race_to_reward_count_each_once(store):
    with LiveBandit(store, linear()) as live, ThreadPoolExecutor(8) as pool:
        ids = [decision.id for decision in pool.map(live.decide, X)]
        counted = list(pool.map(lambda id: live.reward(id, id % 2), np.repeat(ids, 3)))
        assert len(set(ids)) == sum(counted) == len(X)
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))


def test_it_cannot_be_copied_or_used_after_a_fork_or_once_closed(monkeypatch):
    with LiveBandit(STORE, linear()) as live:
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
        (lambda live: live.decide([1, 2], unit=1.5), "user's id"),
        (lambda live: live.reward(1, 1, cost=-1), "cost"),
        (lambda live: live.add_arm("a"), "twice"),
        (lambda live: live.switch("ucb"), "takes a bandit"),
        (lambda live: live.backup("."), "already exists"),
        (lambda live: live.backup("no/folder"), "cannot be written"),
        (lambda _: LiveBandit("other", linear(), window=0), "window is 0"),
        (lambda _: LiveBandit("other", linear(), default_reward=math.nan), "default_reward"),
        (lambda _: LiveBandit("other"), "no store yet"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(store, call, message):
    with LiveBandit(store, linear()) as live:
        live.decide(X[0])
        with pytest.raises(ValueError, match=message):
            call(live)
        assert live.status() == Status(ARMS, decisions=1, rewarded=0, defaulted=0, waiting=1)
        assert live.snapshot().learnt == 0
        assert not Path("other").exists()


def a_later_format():
    LiveBandit(STORE, linear()).close()
    query(f"PRAGMA user_version = {FORMAT + 1}")


def a_damaged_bandit():
    LiveBandit(STORE, linear()).close()
    query("UPDATE snapshots SET content = substr(content, 1, length(content) - 1)")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda: STORE.write_text("arm,reward\n" * 50), "not a database"),
        (lambda: manyarms.save(linear(), STORE), "not a database"),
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
        LiveBandit(STORE, linear())
    assert content() == before


def test_a_store_whose_making_was_cut_short_is_made_again():
    connect(STORE, "create").close()
    with LiveBandit(STORE, linear()) as live:
        assert live.decide(X[0]).id == 1


def test_rewards_that_cannot_be_learnt_are_counted_across_a_crash():
    with manyarms.LiveBandit("live.sqlite", DiscreteBandit(["a", "b"], 1), window=math.inf) as live:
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


def test_bandits_in_one_store_are_apart(store):
    with (
        LiveBandit(store, linear(), name="home") as home,
        LiveBandit(store, DiscreteBandit(2, 1), name="cart") as cart,
    ):
        home.reward(home.decide(X[0], event_id="same").id, 1)
        cart.decide([1], event_id="same")
        assert (home.status().rewarded, cart.status().rewarded, cart.status().arms) == (1, 0, (0, 1))
    with pytest.raises(InputError, match=r"no bandit named 'default'. Its bandits are \['home', 'cart'\]"):
        LiveBandit(store)


def test_a_bandit_is_stored_in_parts_so_that_no_size_is_too_large(store, monkeypatch):
    monkeypatch.setattr(decision_log, "_PART_BYTES", 300)
    with LiveBandit(store, linear()) as live:
        live.reward(live.decide(X[0]).id, 1)
    assert query("SELECT min(part), max(length(content)) FROM snapshots", store) == [(0, 300)]
    with LiveBandit(store) as live:
        assert_same_knowledge(live.snapshot(), taught_by_the_log(store))


def test_an_old_sqlite_is_named(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(InputError, match="SQLite 3.35"):
        LiveBandit(STORE, linear())
