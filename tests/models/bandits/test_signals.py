"""Free text, embeddings, titles and revenue."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

from manyarms import AutoBandit, DiscreteBandit, ItemBandit
from manyarms_models.bandits.features import Encoding, is_free_text

LANGUAGES = {
    "English": ("refund parcel password", "my the please about today help again need why still", " "),
    "Russian": ("возврат посылка пароль", "мой пожалуйста сегодня помогите опять нужно почему где", " "),
    "Chinese": ("退款 包裹 密码", "我的 请问 今天 帮助 再次 需要 为什么 还是 关于 谢谢", ""),
    "Thai": ("คืนเงิน พัสดุ รหัสผ่าน", "ของฉัน กรุณา วันนี้ ช่วย อีกครั้ง ต้องการ ทำไม ยัง", ""),
}


def requests(language, count):
    """Return sentences that each hold one of three topics' words, and their topics."""
    topics, fillers, space = LANGUAGES[language]
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=count)
    words = [[topics.split()[label], *rng.choice(fillers.split(), 5)] for label in labels]
    return [{"text": space.join(rng.permutation(each)), "plan": "pro"} for each in words], labels


def embeddings(count, size=128):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=count)
    vectors = 1 + rng.normal(size=(4, size))[labels] + rng.normal(size=(count, size))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels


@pytest.mark.parametrize("kind", [AutoBandit, DiscreteBandit])
@pytest.mark.parametrize("language", LANGUAGES)
def test_sentences_are_read_as_text_in_any_language(kind, language):
    contexts, labels = requests(language, 500)
    bandit = kind(3, contexts[:10], seed=0)
    assert (list(bandit.encoding.free_texts), list(bandit.encoding.texts)) == (["text"], ["plan"])
    assert np.mean((bandit.simulate(contexts, np.eye(3)[labels]) == labels)[-100:]) > 0.85
    assert_equal(bandit.copy().probabilities(pd.DataFrame(contexts[:5])), bandit.probabilities(contexts[:5]))


@pytest.mark.parametrize(
    "values",
    [
        ["United Kingdom", "United States of America", "New Zealand"] * 30,
        ["high school european history", "college computer science"] * 30,
        [f"2027-01-01 10:{minute:02}" for minute in range(60)],
        [f"user{number}@example.com" for number in range(60)],
        ["北京", "上海"] * 30,
    ],
)
def test_categories_codes_and_dates_are_no_free_text(values):
    assert not is_free_text(values)


def test_a_missing_text_or_vector_is_zeros_and_a_vector_of_another_length_is_refused():
    encoding = Encoding.of({"text": ["where is the parcel that I ordered", None], "v": [[1.0, 2.0], None]})
    assert encoding.encode({})[:-1].tolist() == [0] * (encoding.width - 1)
    with pytest.raises(ValueError, match="v has shape .* 2 numbers"):
        encoding.encode({"v": [1.0, 2.0, 3.0]})


def test_an_embedding_and_a_field_beside_it_are_both_learnt():
    vectors, labels = embeddings(900)
    on_phone = np.random.default_rng(1).random(900) < 0.3
    contexts = [
        {"v": v, "device": "phone" if phone else "desk"} for v, phone in zip(vectors, on_phone, strict=True)
    ]
    best = np.where(on_phone, 4, labels)
    chosen = AutoBandit(5, contexts[:50], seed=0).simulate(contexts, np.eye(5)[best])
    assert np.mean((chosen == best)[-200:]) > 0.9


def test_a_late_click_on_a_text_raises_its_estimate():
    contexts, labels = requests("English", 60)
    bandit = AutoBandit(3, contexts, seed=0)
    bandit.learn(contexts, labels, np.arange(60) % 2)
    before = bandit.expected_rewards(contexts[58])
    bandit.revise(contexts[58], {"id": labels[58]}, 0.0, 1.0)
    assert (bandit.expected_rewards(contexts[58]) - before).argmax() == labels[58]


def ranked_right(bandit, decisions):
    """Return how often the last fifth of the decisions chose the item that pays."""
    right = []
    for context, items, best in decisions:
        (id,) = bandit.rank(context, items).items
        right.append(id == items[best]["id"])
        bandit.learn(context, next(item for item in items if item["id"] == id), right[-1])
    return np.mean(right[-len(right) // 5 :])


@pytest.mark.parametrize("space", [" ", ""])
def test_new_items_are_judged_by_the_words_of_their_titles(space):
    rng = np.random.default_rng(0)
    kinds, others = (
        (["boots", "hat", "bag"], ["red", "new", "big"])
        if space
        else (["靴子", "帽子", "书包"], ["红色", "新款"])
    )
    decisions = []
    for step, taste in enumerate(rng.integers(3, size=600).tolist()):
        items = [
            {"id": f"{step}-{kind}", "title": space.join([*rng.choice(others, 2), kind, str(step)])}
            for kind in kinds
        ]
        decisions.append(({"segment": f"s{taste}"}, items, taste))
    assert ranked_right(ItemBandit(seed=0), decisions) > 0.85
    assert ranked_right(ItemBandit(text=False, seed=0), decisions) < 0.5


def test_an_item_whose_vector_is_like_the_contexts_is_preferred():
    rng = np.random.default_rng(0)
    decisions = []
    for step in range(200):
        vectors = rng.normal(size=(5, 384))
        items = [{"id": f"{step}-{index}", "embedding": vector} for index, vector in enumerate(vectors)]
        decisions.append(({"query": vectors[step % 5] + rng.normal(size=384)}, items, step % 5))
    assert ranked_right(ItemBandit(seed=0), decisions) > 0.8


def test_revenue_is_the_chance_of_a_purchase_times_its_size():
    rng = np.random.default_rng(0)
    items = [{"id": id, "price": price} for id, price in enumerate([5.0, 20.0, 80.0, 400.0])]
    chances = np.array([0.3, 0.2, 0.1, 0.05])
    bandit = ItemBandit(seed=0)
    for index in rng.integers(4, size=4000).tolist():
        bandit.learn({}, items[index], 100 * items[index]["price"] * (rng.random() < chances[index]))
    assert_allclose(bandit.expected_rewards({}, items), 100 * chances * [5, 20, 80, 400], rtol=0.3)
    assert_equal(bandit.copy().scores({}, items), bandit.scores({}, items))


def test_early_sales_of_cheap_items_do_not_hide_the_dear_ones():
    """Revenue is no field of the item. It rises with the price, though the chance of a sale falls."""
    prices = np.geomspace(4, 400, 20)
    chances = 0.4 * (prices / 4) ** -0.7
    items = [{"id": id, "price": price} for id, price in enumerate(prices.tolist())]
    dearest = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        bandit = ItemBandit(seed=seed)
        for index in rng.integers(10, size=600).tolist():
            bandit.learn({}, items[index], 1.19 * prices[index] * (rng.random() < chances[index]))
        dearest.append(bandit.expected_rewards({}, items)[-1])
    assert np.median(dearest) > 0.5 * 1.19 * prices[-1] * chances[-1]


def test_a_discount_on_one_item_is_learnt_beside_the_price_and_is_stored():
    rng = np.random.default_rng(0)
    items = [{"id": id, "price": price} for id, price in enumerate([5.0, 20.0, 80.0, 80.0])]
    paid = np.array([5.0, 20.0, 80.0, 40.0])
    bandit = ItemBandit(seed=0)
    for index in rng.integers(4, size=3000).tolist():
        bandit.learn({}, items[index], paid[index] * rng.uniform(0.8, 1.2) * (rng.random() < 0.3))
    assert_allclose(bandit.expected_rewards({}, items), 0.3 * paid, rtol=0.25)
    assert_equal(bandit.copy().scores({}, items), bandit.scores({}, items))


def test_clicks_are_learnt_as_they_are_without_the_model_of_sizes():
    rng = np.random.default_rng(0)
    items = [{"id": id, "price": 10.0 + id} for id in range(4)]
    bandits = ItemBandit(seed=0), ItemBandit(revenue=False, seed=0)
    for index, luck in zip(rng.integers(4, size=300).tolist(), rng.random(300), strict=True):
        for bandit in bandits:
            bandit.learn({}, items[index], 2.5 * (luck < 0.1 * index))
    assert_equal(*(bandit.scores({}, items) for bandit in bandits))


@pytest.mark.parametrize(("loss", "best"), [(-80.0, 1), (-9999.0, 1), (-5000.0, 0)])
def test_refunds_and_sentinels_leave_revenue_as_it_is_but_real_losses_count(loss, best):
    rng = np.random.default_rng(0)
    items = [{"id": 0, "price": 5.0}, {"id": 1, "price": 80.0}]
    bandit = ItemBandit(seed=0)
    for step, index in enumerate(rng.integers(2, size=2000).tolist()):
        bandit.learn({}, items[index], items[index]["price"] * (rng.random() < [0.3, 0.1][index]))
        if step % 200 == 199:
            bandit.learn({}, items[1], loss)
    expected = bandit.expected_rewards({}, items)
    assert expected.argmax() == best
    if best:
        assert_allclose(expected, [1.5, 8], rtol=0.3)


@pytest.mark.parametrize(
    "examples", [["lost card", "reset my password"], ["카드를 분실했어요", "암호를 바꾸고 싶어요"]]
)
def test_a_few_short_sentences_are_text(examples):
    assert AutoBandit(2, {"question": examples}).encoding.free_texts
