import math
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import manyarms
from manyarms import DiscreteBandit, InputError, ItemBandit, LiveBandit, ParametricBandit
from manyarms_models.bandits.kinds import KINDS, make_bandit
from tests.platform.bandits.live.support import ITEMS, STORE, query
from tests.promises.samples import STORED, VISITORS


def shop(path=STORE, epsilon=0.3, **options):
    return LiveBandit(path, ItemBandit(bits=10, epsilon=epsilon, seed=0), **options)


def item(id):
    return ITEMS["abcd".index(id)]


def in_any_file(text):
    return any(text.encode() in path.read_bytes() for path in Path().glob(f"{STORE}*"))


def test_each_slot_is_learnt_as_the_plain_bandit_would_and_outlives_a_crash():
    expected = ItemBandit(bits=10, epsilon=0.3, seed=0)
    with shop() as live:
        for visitor in VISITORS:
            ranking = live.rank({"user": visitor}, ITEMS, slots=2)
            for slot in (1, 0):
                assert live.reward(ranking.id, slot + visitor["age"], slot=slot)
                expected.learn({"user": visitor}, item(ranking.items[slot]), slot + visitor["age"], slot)
        live.backup("crashed")
    for path in (STORE, "crashed"):
        with LiveBandit(path) as live:
            assert_equal(live.snapshot().get_posterior(), expected.get_posterior())


@pytest.mark.parametrize("share", [0, 0.4])
def test_propensities_are_how_often_a_slate_and_a_position_come(share):
    with shop(epsilon=0.6, baseline_share=share) as live:
        live.reward(live.rank({}, ITEMS[2:3]).id, 1)
        live.reward(live.rank({}, ITEMS[1:2]).id, 0)
        rankings = [live.rank({}, ITEMS, slots=2) for _ in range(3000)]
    chances = {tuple(ranking.items): math.prod(ranking.propensities) for ranking in rankings}
    assert sum(chances.values()) == pytest.approx(1)
    for slate, count in Counter(tuple(ranking.items) for ranking in rankings).items():
        assert count / 3000 == pytest.approx(chances[slate], abs=0.03)
    for arm, logged in query("SELECT DISTINCT arm, position_propensity FROM decisions WHERE slot = 1"):
        assert logged == pytest.approx(sum(chance for slate, chance in chances.items() if slate[1] == arm))


def test_slots_have_names_and_exclusions():
    slots = [{"id": "hero", "excluded": ["b"]}, {"id": "side", "excluded": ["b", "c", "d"]}]
    with shop(epsilon=1) as live:
        rankings = [live.rank({}, ITEMS, slots=slots) for _ in range(40)]
        assert {tuple(ranking.items) for ranking in rankings} == {("c", "a"), ("d", "a")}
        assert live.reward(rankings[0].id, {"side": 2.0})
        with pytest.raises(ValueError, match="no slot 'foot'"):
            live.reward(rankings[0].id, {"hero": 1.0, "foot": 1.0})
    assert query("SELECT slot_name, value FROM rewards JOIN decisions ON id = decision") == [("side", 2)]


def test_a_repeated_event_id_gives_the_stored_answer_and_logs_nothing():
    with shop() as live, LiveBandit("arms", DiscreteBandit(9, 1, kind="random")) as arms:
        first = live.rank({}, ITEMS, slots=3, event_id="page/1")
        decision = arms.decide([1], event_id="7")
    with shop() as live, LiveBandit("arms") as arms:
        assert live.rank({"other": 1}, ITEMS[:1], event_id="page/1") == first
        assert arms.decide([2], event_id="7") == decision
        assert (live.status().decisions, arms.status().decisions) == (3, 1)
        assert arms.reward(decision.id, 1)


def test_a_deferred_decision_teaches_nothing_until_it_is_activated(clock):
    with shop(window=60) as live:
        shown, hidden = (live.rank({}, ITEMS, defer=True).id for _ in range(2))
        assert all(live.reward(id, 1) for id in (shown, hidden))
        assert (live.snapshot().learnt, live.status().deferred) == (0, 2)
        assert live.activate(shown)
        clock.now += 61
        assert not live.activate(hidden)
        assert (live.snapshot().learnt, live.status().deferred, live.status().waiting) == (1, 1, 0)


def test_summed_rewards_are_learnt_when_the_window_ends_and_a_key_counts_once(clock):
    with shop(window=60, combine="sum", default_reward=-1) as live:
        bought, _ignored = (live.rank({}, ITEMS).id for _ in range(2))
        assert [live.reward(bought, 1, key="click") for _ in range(2)] == [True, False]
    with shop() as live:
        assert live.reward(bought, 20)
        assert live.snapshot().learnt == 0
        clock.now += 60
        assert not live.reward(bought, 5)
    assert query("SELECT value, defaulted FROM rewards") == [(21, 0), (-1, 1)]


def test_a_sum_is_not_lost_to_other_settings(clock):
    with shop(combine="sum") as live:
        id = live.rank({}, ITEMS).id
        assert all(live.reward(id, 1) for _ in range(2))
    with shop(combine="first") as live:
        assert not live.reward(id, 5)
    assert query("SELECT value FROM rewards") == [(2,)]
    with shop(combine="sum", keep_days=0.001) as live:
        live.reward(live.rank({}, ITEMS).id, 1)
        clock.now += 100
        assert (live.status().rewarded, query("SELECT * FROM decisions")) == (2, [])


def test_a_successor_skips_a_reward_whose_slot_it_cannot_read():
    with LiveBandit(STORE, DiscreteBandit(list("abcd"), {})) as live:
        id = live.rank({"trace": 2**255}, ITEMS, slots=[{"features": {"v": [0.5] * 5001}}]).id
        live.switch(ItemBandit(bits=8))
        assert live.reward(id, 1)
        assert live.status().skipped == 1


@pytest.mark.parametrize(("items", "slots"), [(1, 1), (40, [{"features": {"at": at}} for at in range(30)])])
def test_a_ranking_that_would_take_seconds_is_refused(items, slots):
    candidates = [{"id": id, "v": [0.5] * (1200 // items)} for id in range(items)]
    with shop() as live, pytest.raises(ValueError, match="limit"):
        live.rank({"v": [0.5] * 1000}, candidates, slots=slots)


def test_a_reward_outside_the_range_is_refused():
    with shop(reward_range=(0, 100)) as live:
        id = live.rank({}, ITEMS).id
    with shop() as live:
        with pytest.raises(ValueError, match="reward_range is 0 to 100"):
            live.reward(id, 5990)
        assert live.reward(id, 59.9)


def test_the_lift_is_the_difference_between_the_two_sides_events():
    rng = np.random.default_rng(0)
    with shop(epsilon=0.05, baseline_share=0.3) as live:
        for _ in range(600):
            ranking = live.rank({}, ITEMS, slots=2)
            for slot in rng.permutation(2).tolist():
                live.reward(ranking.id, rng.random() < 0.2 + 0.6 * (ranking.items[slot] == "d"), slot=slot)
        lift = live.status().lift
        live.backup("crashed")
    events = "SELECT baseline, sum(value) FROM decisions JOIN rewards ON id = decision GROUP BY id - slot"
    sides = [np.array([value for baseline, value in query(events) if baseline == side]) for side in (0, 1)]
    assert lift.value == pytest.approx(sides[0].mean() - sides[1].mean())
    error = math.sqrt(sum(side.var(ddof=1) / len(side) for side in sides))
    assert lift.high - lift.low == pytest.approx(2 * 1.96 * error, rel=0.05)
    assert lift.low > 0.3
    assert query("SELECT DISTINCT arm FROM decisions WHERE baseline AND slot = 0") == [("a",)]
    with LiveBandit("crashed") as live:
        assert live.status().lift == lift
    page = manyarms.report(STORE).read_text()
    assert f"{lift.value:+.3g} per event" in page
    assert page.count("<img") == 3


def test_the_status_and_a_new_arm_cost_the_same_in_a_large_store():
    def work(path, arms, decisions):
        with LiveBandit(path, DiscreteBandit(arms, 8)) as live:
            for _ in range(decisions):
                live.decide(np.ones(8))
            steps = []
            live._ledger.store.db.set_progress_handler(lambda: steps.append(1), 1)
            before = Path(f"{path}-wal").stat().st_size
            live.status()
            live.add_arm("new")
            return len(steps), Path(f"{path}-wal").stat().st_size - before

    small, large = work("small", 2, 1), work("large", 300, 300)
    assert large[0] <= 1.5 * small[0]
    assert large[1] <= 4 * small[1]


def test_old_decisions_and_their_items_are_deleted_but_stay_learnt(clock):
    with shop(keep_days=2) as live:
        old = live.rank({}, ITEMS).id
        live.reward(old, 1)
        clock.now += 86_400
        live.reward(live.rank({}, ITEMS[:2]).id, 1)
        clock.now += 86_400 + 7300
        assert (live.status().rewarded, live.snapshot().learnt) == (2, 2)
        with pytest.raises(InputError, match="no decision"):
            live.reward(old, 1)
    assert query("SELECT (SELECT count(*) FROM decisions), (SELECT count(*) FROM items)") == [(1, 2)]


def test_an_erased_value_is_in_no_file_and_a_refit_forgets_its_events():
    expected = ItemBandit(bits=10, epsilon=0.3, seed=0)
    with shop() as live:
        for user in ["zoé-4711", "bob", "zoé-4711", "bob"]:
            ranking = live.rank({"user": {"id": user}}, ITEMS, slots=2)
            live.reward(ranking.id, len(user))
            if user == "bob":
                expected.learn({"user": {"id": user}}, item(ranking.items[0]), len(user))
        assert in_any_file("-4711")
        assert live.erase("user.id", "zoé-4711") == 2
        assert not in_any_file("-4711")
        assert (live.snapshot().learnt, live.status().waiting) == (4, 2)
        live.refit()
        assert_equal(live.snapshot().get_posterior(), expected.get_posterior())


def test_a_category_of_the_bandit_is_erased_too():
    with LiveBandit(STORE, DiscreteBandit(2, {"town": ["Oslo", "Tromsdalen"]})) as live:
        live.reward(live.decide({"town": "Tromsdalen"}).id, 1)
        assert live.erase("town", "Tromsdalen") == 1
        assert not in_any_file("Tromsdalen")
        assert live.decide({"town": "Oslo"}).id == 2


def test_an_item_is_stored_once_for_each_version():
    for _ in range(2):
        with shop() as live:
            for price in (1, 1, 2, 1):
                live.rank({}, [ITEMS[0] | {"price": price}, ITEMS[1]])
    assert query("SELECT count(*) FROM items") == [(3,)]


def test_a_restored_backup_gives_no_id_of_its_original_or_of_another_copy():
    with shop() as live:
        live.backup("one")
        lost = live.rank({}, ITEMS).id
    shutil.copy("one", "other")
    with shop("one") as one, shop("other") as other:
        ids = [copy.rank({}, ITEMS).id for copy in (one, other)]
        assert min(ids) > lost + 10**12
        assert abs(ids[0] - ids[1]) > 1000
        with pytest.raises(InputError, match="no decision"):
            one.reward(lost, 99)


def test_an_optional_field_may_be_left_out_beside_fields_that_are_only_logged():
    examples = {"age": [18, 70, None], "device": ["phone", None], "land": ["de"]}
    with LiveBandit(STORE, DiscreteBandit(2, examples)) as live:
        live.reward(live.decide({"land": "de", "device_id": "d1", "tags": ["a"], "geo": {"x": 1}}).id, 1)
        with pytest.raises(ValueError, match="lacks 'land'"):
            live.decide({"country": "de"})
    assert query("SELECT context ->> '$.tags[0]' FROM decisions") == [("a",)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_with_arms_ranks_and_is_refitted(kind):
    with LiveBandit(STORE, make_bandit(kind, list("abcd"), VISITORS, {}, seed=0)) as live:
        ranking = live.rank(VISITORS[0], ITEMS[1:], slots=3)
        assert sorted(ranking.items) == list("bcd")
        live.reward(ranking.id, {0: 1, 2: 0})
        live.refit()
        assert live.snapshot().pulls.tolist() == [arm in ranking.items[::2] for arm in "abcd"]


def test_a_parametric_bandit_is_live():
    rows = np.eye(3)
    expected = ParametricBandit(3, epsilon=0.5, seed=0)
    with LiveBandit(STORE, expected) as live:
        for _ in range(20):
            decision = live.decide(rows, allowed=[1, 2])
            assert decision.propensity == expected.probabilities(rows, [1, 2])[decision.arm] > 0
            live.reward(decision.id, decision.arm)
            expected.learn(rows[decision.arm], decision.arm)
    with LiveBandit(STORE) as live:
        assert_equal(live.snapshot().expected_rewards(rows), expected.expected_rewards(rows))


KILLED_MIGRATION = """
import os
from manyarms import LiveBandit
from manyarms.bandits.live import database

def upgrade_and_die(db, upgrade=database.upgrade):
    upgrade(db)
    db.execute("CREATE TABLE spilled AS SELECT zeroblob(9000000)")  # more than the cache holds
    os.kill(os.getpid(), 9)

database.upgrade = upgrade_and_die
LiveBandit("store.sqlite")
"""


def test_a_kill_during_the_migration_loses_nothing():
    shutil.copy(STORED / "store-1" / "live.sqlite", STORE)
    everything = (
        "SELECT id, arm, propensity, context, value FROM decisions LEFT JOIN rewards ON id = decision"
    )
    before = query(everything)
    assert "8: 6 rewarded" in manyarms.report(STORE).read_text()
    assert subprocess.run([sys.executable, "-c", KILLED_MIGRATION]).returncode == -9
    assert query("PRAGMA user_version") == [(1,)]
    with LiveBandit(STORE) as live:
        assert (live.status().rewarded, live.snapshot().pulls.sum()) == (6, 14)
    assert (query("PRAGMA user_version"), query(everything)) == ([(2,)], before)
