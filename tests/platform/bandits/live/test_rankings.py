import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from manyarms import DiscreteBandit, ItemBandit, LiveBandit, ParametricBandit
from manyarms_models.bandits.kinds import KINDS, make_bandit
from tests.platform.bandits.live.support import ITEMS, STORE, item, query, shop
from tests.promises.samples import VISITORS


def test_each_slot_is_learnt_as_the_plain_bandit_would_and_outlives_a_crash(store, clock):
    expected = ItemBandit(bits=10, epsilon=0.3, seed=0)
    with shop(store) as live:
        for visitor in VISITORS:
            ranking = live.rank({"user": visitor}, ITEMS, slots=2)
            clock.now += 1
            assert live.reward(ranking.id, {1: 1 + visitor["age"], 0: visitor["age"]})
            for slot in (0, 1):
                expected.learn({"user": visitor}, item(ranking.items[slot]), slot + visitor["age"], slot)
        live.backup("crashed")
    for path in (store, "crashed"):
        with LiveBandit(path) as live:
            assert_equal(live.snapshot().get_posterior(), expected.get_posterior())


@pytest.mark.parametrize("share", [0, 0.4])
def test_propensities_are_how_often_a_slate_and_a_position_come(share):
    with shop(epsilon=0.6, baseline_share=share, fsync=False, window=math.inf) as live:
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


def test_a_repeated_event_id_gives_the_stored_answer_and_logs_nothing(store):
    with shop(store) as live, LiveBandit("arms", DiscreteBandit(9, 1, kind="random")) as arms:
        first = live.rank({}, ITEMS, slots=3, event_id="page/1")
        decision = arms.decide([1], event_id="7")
    with shop(store) as live, LiveBandit("arms") as arms:
        assert live.rank({}, ITEMS, slots=3, event_id="page/1") == first
        assert arms.decide([1], event_id="7") == decision
        assert (live.status().decisions, arms.status().decisions) == (3, 1)
        assert arms.reward(decision.id, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"context": {"user": "u2"}}, "another context"),
        ({"items": ITEMS[:2]}, "other items"),
        ({"slots": 2}, "fewer slots"),
        ({"unit": "u2"}, "another unit"),
    ],
)
def test_an_event_id_that_comes_with_another_request_is_refused(store, change, cause):
    request = {"context": {"user": "u1", "age": 3}, "items": ITEMS, "unit": "u1", "event_id": "page"}
    with shop(store) as live:
        first = live.rank(**request)
        assert live.rank(**request | {"context": {"age": 3.0, "user": "u1"}, "items": ITEMS[::-1]}) == first
        with pytest.raises(ValueError, match=f"'page' was already used, with {cause}"):
            live.rank(**request | change)
        assert live.status().decisions == 1


def test_a_successor_skips_a_reward_whose_slot_it_cannot_read():
    with LiveBandit(STORE, DiscreteBandit(list("abcd"), {})) as live:
        id = live.rank({"trace": 2**255}, ITEMS, slots=[{"features": {"v": [0.5] * 5001}}]).id
        live.switch(ItemBandit(bits=8))
        assert live.reward(id, 1)
        assert live.status().skipped == 1


@pytest.mark.parametrize(("items", "slots"), [(1, 1), (40, [{"features": {"at": at}} for at in range(30)])])
def test_a_ranking_that_would_take_seconds_is_refused(items, slots):
    candidates = [{"id": id, "v": ["x"] * (1200 // items)} for id in range(items)]
    with shop() as live, pytest.raises(ValueError, match="limit"):
        live.rank({"v": [0.5] * 1000}, candidates, slots=slots)


def test_the_status_and_a_new_arm_cost_the_same_in_a_large_store():
    def work(path, arms, decisions):
        with LiveBandit(path, DiscreteBandit(arms, 8)) as live:
            for _ in range(decisions):
                live.decide(np.ones(8))
            steps = []
            live._replica.log.db._connection.set_progress_handler(lambda: steps.append(1), 1)
            before = Path(f"{path}-wal").stat().st_size
            live.status()
            live.add_arm("new")
            return len(steps), Path(f"{path}-wal").stat().st_size - before

    small, large = work("small", 2, 10), work("large", 300, 300)
    assert large[0] <= 1.5 * small[0]
    assert large[1] <= 4 * small[1]


def test_an_item_is_stored_once_for_each_version(store):
    for _ in range(2):
        with shop(store) as live:
            for price in (1, 1, 2, 1):
                live.rank({}, [ITEMS[0] | {"price": price}, ITEMS[1]])
    assert query("SELECT count(*) FROM items", store) == [(3,)]


def test_an_optional_field_may_be_left_out_beside_fields_that_are_only_logged():
    examples = {"age": [18, 70, None], "device": ["phone", None], "land": ["de"]}
    with LiveBandit(STORE, DiscreteBandit(2, examples)) as live:
        live.reward(live.decide({"land": "de", "device_id": "d1", "tags": ["a"], "geo": {"x": 1}}).id, 1)
        with pytest.raises(ValueError, match="lacks 'land'"):
            live.decide({"country": "de"})
    assert query("SELECT context ->> '$.tags[0]' FROM decisions") == [("a",)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_with_arms_ranks_and_is_refitted(kind):
    with LiveBandit(STORE, make_bandit(kind, list("abcd"), VISITORS, {}, seed=0), window=math.inf) as live:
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
