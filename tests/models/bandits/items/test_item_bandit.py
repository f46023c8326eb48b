import datetime
import itertools
import math
import pickle
import subprocess
import sys
import uuid
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

from benchmarks.shop import Ours, Visit, play, shop
from manyarms_models.bandits.exploration import position_probabilities
from manyarms_models.bandits.features import plain_tree
from manyarms_models.bandits.items import ItemBandit

ITEMS = [{"id": f"i{n}", "price": 10.0 * n, "tags": ["a", f"t{n % 2}"]} for n in range(4)]
VISITOR = {"user": {"age": 31, "country": "fr"}, "device": "phone"}


def taught(unit=1.0, shift=0.0, price=lambda price: price, **options):
    rng = np.random.default_rng(0)
    bandit = ItemBandit(seed=0, bits=12, **options)
    items = [item | {"price": price(item["price"])} for item in ITEMS]
    for n in rng.integers(4, size=200):
        bandit.learn(VISITOR, items[n], shift + unit * (n == 2) + unit * rng.normal(0, 0.1))
    return bandit, items


def test_it_earns_far_more_than_random_on_a_changing_catalogue():
    visits = list(shop(seed=100, visits=5000))
    earned = play(Ours(ItemBandit(seed=0)), iter(visits), seed=0)
    assert earned[2500:].mean() > 1.7 * np.mean([visit.means.mean() for visit in visits[2500:]])


def test_an_unseen_item_is_judged_by_its_features_in_the_context():
    rng = np.random.default_rng(0)
    bandit = ItemBandit()
    for n in range(1500):
        weather, kind = rng.integers(2, size=2)
        bandit.learn({"weather": {"rain": f"w{weather}"}}, {"id": n, "kind": f"k{kind}"}, weather == kind)
    new = [{"id": "new0", "kind": "k0"}, {"id": "new1", "kind": "k1"}]
    assert_allclose(
        [bandit.expected_rewards({"weather": {"rain": w}}, new) for w in ("w0", "w1")], np.eye(2), atol=0.2
    )


def test_units_of_rewards_and_features_change_no_preference():
    plain, items = taught()
    raw, raw_items = taught(unit=5000, shift=1e6, price=lambda price: 1.7e9 + 86_400 * price)
    assert_allclose(raw.scores(VISITOR, raw_items) / 5000, plain.scores(VISITOR, items), atol=1e-5)


def test_propensities_are_how_often_a_slate_comes():
    bandit, items = taught(epsilon=0.5)
    rankings = [bandit.rank(VISITOR, items, slots=2) for _ in range(4000)]
    chances = {tuple(ranking.items): math.prod(ranking.propensities) for ranking in rankings}
    assert (len(chances), sum(chances.values())) == (12, pytest.approx(1))
    for slate, count in Counter(tuple(ranking.items) for ranking in rankings).items():
        assert count / 4000 == pytest.approx(chances[slate], abs=0.025)


@pytest.mark.parametrize("scores", [[3, 1, 2, 0, 5], [1, 1, 0, 2, 2], [0, 0, 0, 0, 0]])
def test_position_probabilities_are_sums_over_all_slates(scores):
    scores = np.array(scores, float)
    expected = np.zeros((3, 5))
    for slate in itertools.permutations(range(5), 3):
        left = [~np.isin(range(5), slate[:slot]) for slot in range(3)]
        best = [each & (scores == scores[each].max()) for each in left]
        steps = [
            0.7 * best[slot][item] / best[slot].sum() + 0.3 / left[slot].sum()
            for slot, item in enumerate(slate)
        ]
        expected[range(3), slate] += math.prod(steps)
    assert_allclose(position_probabilities(scores, 3, 0.3), expected)


def test_a_slots_own_effect_is_not_credited_to_its_items():
    """The better item nearly always stands in the slot that gets a fifth of the attention."""
    rng = np.random.default_rng(0)
    bandit = ItemBandit()
    items = [{"id": "worse"}, {"id": "better"}]
    for _ in range(3000):
        for slot, index in enumerate([0, 1] if rng.random() < 0.85 else [1, 0]):
            bandit.learn({}, items[index], rng.random() < [0.4, 0.6][index] * [1, 0.2][slot], slot)
    assert np.argmax(bandit.expected_rewards({}, items)) == 1
    assert bandit.expected_rewards({}, items, slot=1).max() < 0.25 < bandit.expected_rewards({}, items).min()


def test_it_follows_a_change_of_taste():
    before, after = (
        Visit({}, ITEMS, np.array(means)) for means in ([0.6, 0.3, 0.1, 0.1], [0.1, 0.3, 0.1, 0.6])
    )
    earned = play(Ours(ItemBandit(seed=0)), iter([before] * 4000 + [after] * 4000), seed=0, delay=0)
    assert earned[-500:].mean() > 0.5


@pytest.mark.parametrize("kind", [float, int, bool])
def test_a_one_hot_context_is_a_vector(kind):
    bandit = ItemBandit()
    contexts = [{"page": row} for row in np.eye(4, dtype=kind)]
    for page, item in np.random.default_rng(0).integers(4, size=(1000, 2)):
        bandit.learn(contexts[page], ITEMS[item], page == item)
    assert [bandit.expected_rewards(context, ITEMS).argmax() for context in contexts] == [0, 1, 2, 3]


def test_values_from_a_database_count_as_their_plain_twins():
    id = uuid.UUID(int=7)
    given = [
        id,
        np.datetime64("1970-01-02"),
        datetime.date(1970, 1, 3),
        datetime.time(1),
        pd.Timedelta("1min"),
        pd.NaT,
    ]
    assert plain_tree("context", given) == [str(id), 86_400, 172_800, 3600, 60, None]
    rows = [row for _, row in pd.DataFrame(ITEMS).iterrows()]
    bandit, _ = taught()
    for _ in range(2):
        assert_equal(bandit.scores({"user_id": 2**255}, rows), bandit.scores({"user_id": str(2**255)}, ITEMS))


def test_one_huge_reward_does_not_upset_it_but_many_are_believed():
    bandit, items = taught()
    bandit.learn(VISITOR, items[0], 1000.0)
    assert bandit.expected_rewards(VISITOR, items).argmax() == 2
    for _ in range(20):
        bandit.learn(VISITOR, items[0], 1000.0)
    assert bandit.expected_rewards(VISITOR, items).argmax() == 0


def test_an_ignored_field_is_no_feature():
    bandit, items = taught(ignore=["user", "tags"])
    others = [item | {"tags": ["z"]} for item in items]
    assert_equal(bandit.scores({"device": "phone"}, others), bandit.scores(VISITOR, items))


def test_an_item_that_is_changed_in_place_is_read_again():
    bandit, items = taught()
    before = bandit.scores(VISITOR, items)
    items[2]["tags"] = ["t1"]
    assert (bandit.scores(VISITOR, items) != before).tolist() == [False, False, True, False]


def test_a_copy_goes_on_alike_in_another_process():
    bandit, items = taught(epsilon=0.5)
    program = (
        "import pickle, sys; from manyarms_models.bandits.items import ItemBandit;"
        "state, *call = pickle.load(sys.stdin.buffer); copy = ItemBandit.from_state(state);"
        "print([copy.rank(*call, slots=3) for _ in range(9)])"
    )
    given = pickle.dumps([bandit.get_state(), VISITOR, items])
    printed = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True, check=True)
    assert printed.stdout.decode().strip() == str([bandit.rank(VISITOR, items, slots=3) for _ in range(9)])


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bandit: bandit.rank({}, []), "one or more"),
        (lambda bandit: bandit.rank({}, [{"price": 1}]), "whose id"),
        (lambda bandit: bandit.rank({}, ITEMS[:1] * 2), "Two items"),
        (lambda bandit: bandit.rank({}, ITEMS, slots=5), "4 item"),
        (lambda bandit: bandit.rank([1, 2], ITEMS), "give a dict"),
        (lambda bandit: bandit.rank(nested(20), ITEMS), "16 deep"),
        (lambda bandit: bandit.rank({"words": list(map(str, range(6000)))}, ITEMS), "5,000"),
        (lambda bandit: bandit.learn({"age": math.inf}, ITEMS[0], 1), "age is inf"),
        (lambda bandit: bandit.learn({}, ITEMS[0], math.nan), "reward is nan"),
        (lambda bandit: bandit.learn({}, ITEMS[0], 1, slot=-1), "slot"),
        (lambda _: ItemBandit(bits=40), "bits"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    bandit = ItemBandit(bits=8, seed=0)
    with pytest.raises(ValueError, match=message):
        call(bandit)
    assert_equal(bandit.get_state(), ItemBandit(bits=8, seed=0).get_state())
