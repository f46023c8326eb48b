"""Expiry and erasure."""

import threading
from pathlib import Path

import pytest
from numpy.testing import assert_equal

from manyarms import DiscreteBandit, InputError, ItemBandit, LiveBandit
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.replica import Replica
from tests.platform.bandits.live.support import ITEMS, STORE, item, query, shop

DAY = 86_400


def in_any_file(text):
    return any(text.encode() in path.read_bytes() for path in Path().glob(f"{STORE}*"))


def let_pass(live, clock, hours):
    for _ in range(hours):
        clock.now += 3600
        live._replica._purge()  # which PostgreSQL's background thread would do a moment later


def visit(live, user, *also_taught):
    ranking = live.rank({"user": {"id": user}}, ITEMS)
    live.reward(ranking.id, len(user))
    for bandit in also_taught:
        bandit.learn({"user": {"id": user}}, item(ranking.items[0]), len(user))


def test_old_decisions_and_their_items_are_deleted_but_stay_learnt(store, clock):
    with shop(store, keep_days=1) as live:
        old = live.rank({}, ITEMS).id
        live.reward(old, 1)
        let_pass(live, clock, 12)
        live.reward(live.rank({}, ITEMS[:2]).id, 1)
        let_pass(live, clock, 14)
        assert (live.status().rewarded, live.snapshot().learnt) == (2, 2)
        with pytest.raises(InputError, match="no decision"):
            live.reward(old, 1)
    assert query("SELECT (SELECT count(*) FROM decisions), (SELECT count(*) FROM items)", store) == [(1, 2)]


def test_a_jump_of_the_clock_deletes_nothing_until_it_has_lasted(clock):
    with shop(keep_days=30) as live:
        visit(live, "early")
        for _ in range(2):
            clock.now += 365 * DAY
            for _ in range(30):
                clock.now += 60
                visit(live, "future")
            clock.now -= 365 * DAY
            visit(live, "later")
    clock.now += 365 * DAY
    shop().close()
    clock.now -= 365 * DAY
    with shop() as live:
        assert live.status().decisions == query("SELECT count(*) FROM decisions")[0][0] == 63
        clock.now += 40 * DAY
        for _ in range(4):
            live.status()
            clock.now += 3600
    assert query("SELECT count(*) FROM decisions") == [(0,)]


def test_an_erased_user_is_unlearnt_and_all_else_is_kept(store, clock):
    expected = ItemBandit(bits=10, epsilon=0.3, seed=0)
    expected.learn({"user": {"id": "from before"}}, ITEMS[0], 3)
    with LiveBandit(store, expected, keep_days=1) as live:
        visit(live, "expired", expected)
        let_pass(live, clock, 26)
        for _ in range(2):
            visit(live, "zoé-4711")
            visit(live, "bob", expected)
        erasure = live.erase("user.id", "zoé-4711")
        assert (erasure, erasure.older_knowledge) == (2, True)
        assert "older knowledge" in repr(erasure)
        assert_equal(live.snapshot().get_posterior(), expected.get_posterior())
    assert len(query("SELECT context FROM decisions", store)) == 2
    with LiveBandit(store) as live:
        assert_equal(live.snapshot().get_posterior(), expected.get_posterior())
        live.refit()
        assert (live.snapshot().learnt, live.erase("user.id", "bob").older_knowledge) == (2, False)


def test_an_erased_value_is_in_no_file_whichever_way_the_pages_were_rearranged():
    users = [f"zoé-{number:04}-{'x' * (number * 7 % 90)}" for number in range(30)]
    with shop(fsync=False, baseline_share=0.1) as live:
        for number in range(900):
            visit(live, users[number * number % 31 % 30])
        for user in users:
            logged = in_any_file(user[3:])
            assert bool(live.erase("user.id", user)) == logged
            assert not in_any_file(user[3:])
    assert query("SELECT count(*) FROM units") == [(0,)]


def test_a_unit_is_stored_only_as_a_hash_and_can_be_erased():
    with shop() as live:
        for unit in ("mallory", "bob"):
            live.reward(live.rank({}, ITEMS, unit=unit).id, 1)
        assert not in_any_file("mallory")
        assert (live.erase("unit", "mallory"), live.snapshot().learnt) == (1, 1)


def test_a_value_goes_from_the_items_and_from_the_bandits_categories():
    with LiveBandit(STORE, DiscreteBandit(list("ab"), {"town": ["Oslo", "Tromsdalen"]})) as live:
        live.reward(live.decide({"town": "Tromsdalen"}).id, 1)
        only_a = [{"excluded": ["b"]}]
        live.rank({"town": "Oslo"}, [{"id": "a"}, {"id": "b", "town": "Tromsdalen"}], slots=only_a)
        assert live.erase("town", "Tromsdalen") == 1
        assert not in_any_file("Tromsdalen")
        assert live.decide({"town": "Oslo"}).id == 3


def test_an_erasure_that_is_cut_short_after_its_commit_is_completed_by_the_next_opening(monkeypatch):
    with shop() as live:
        for user in ("gone", "kept"):
            visit(live, user)
        with monkeypatch.context() as patch:
            patch.setattr(Replica, "_reload", lambda _: None)
            live.erase("user.id", "gone")
            live.backup("as if killed")
    with LiveBandit("as if killed") as live:
        assert live.snapshot().learnt == 1


def test_calls_go_on_while_the_log_is_learnt_again(store, monkeypatch):
    began, release = threading.Event(), threading.Event()
    catch_up = Learner.catch_up

    def slowly(learner, log, *arguments):
        if log is not live._replica.log:
            began.set()
            assert release.wait(20)
        return catch_up(learner, log, *arguments)

    with shop(store) as live:
        visit(live, "gone")
        monkeypatch.setattr(Learner, "catch_up", slowly)
        eraser = threading.Thread(target=live.erase, args=("user.id", "gone"))
        eraser.start()
        assert began.wait(20)
        visit(live, "meanwhile")
        assert live.status().rewarded == 2
        release.set()
        eraser.join()
        assert live.snapshot().learnt == 1


def test_an_erasure_names_the_other_bandits_that_hold_the_value():
    with shop() as first, shop(name="second") as second, shop(name="third"):
        for live in (first, second):
            live.rank({"user": "u7"}, ITEMS)
        assert [live.erase("user", "u7").other_bandits for live in (first, second)] == [("second",), ()]
