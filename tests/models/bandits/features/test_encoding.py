from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import manyarms
from manyarms import DiscreteBandit, ParametricBandit
from manyarms_models.bandits.features import Encoding, FieldSurvey

EXAMPLES = [{"age": 20, "land": "de"}, {"age": 40, "land": "fr"}, {"age": None}]
CONTEXTS = [
    ({"age": 50, "land": "fr"}, [2, 0, 0, 1, 1]),
    ({"land": "de", "age": Decimal(10), "session": "other fields are ignored"}, [-2, 0, 1, 0, 1]),
    ({"age": np.float32(30), "land": "unseen"}, [0, 0, 0, 0, 1]),
    ({"age": float("nan"), "land": None}, [0, 1, 0, 0, 1]),
    ({"age": pd.NA, "land": pd.NA}, [0, 1, 0, 0, 1]),
    ({}, [0, 1, 0, 0, 1]),
]


@pytest.mark.parametrize(
    "examples",
    [
        EXAMPLES,
        pd.DataFrame(EXAMPLES),
        pd.DataFrame(EXAMPLES).convert_dtypes(),
        pd.DataFrame(EXAMPLES).astype({"land": "category"}),
        {"age": [20, 40], "land": ["fr", "de", None]},
    ],
)
def test_every_form_of_examples_and_of_contexts_gives_the_same_features(examples):
    encoding = Encoding.of(examples)
    (contexts, expected) = zip(*CONTEXTS, strict=True)
    assert_equal([encoding.encode(context) for context in contexts], np.array(expected))
    assert_equal(encoding.encode(list(contexts)), expected)
    frame = pd.DataFrame(list(contexts), index=[5] * len(contexts))
    assert_equal(encoding.encode(frame), expected)
    assert_equal(encoding.encode(frame.iloc[0]), expected[0])


def test_codes_are_one_category_as_text_whole_numbers_or_floats():
    encoding = Encoding.of(pd.DataFrame({"zone": pd.Categorical([7, 12])}))
    assert_equal(
        encoding.encode([{"zone": "7"}, {"zone": 7}, {"zone": 7.0}, {"zone": "7.0"}]), [[0, 1, 1]] * 4
    )
    assert_equal(encoding.encode(pd.DataFrame({"zone": [7, None]})), [[0, 1, 1], [0, 0, 1]])


def test_a_survey_in_pieces_finds_the_mean_and_deviation_of_the_whole():
    values = 1e9 + np.arange(100.0) ** 2
    survey = FieldSurvey()
    for piece in np.split(values, [1, 1, 30]):
        survey.add("x", pd.Series(piece))
        survey.add("constant", pd.Series(np.full(len(piece), 0.1)))
    x, constant, _ = survey.encoding().recipe
    assert_allclose([x["mean"], x["scale"], constant["scale"]], [values.mean(), values.std(), 1])


def test_a_bandit_learns_from_fields_and_is_saved_with_their_encoding():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.uniform(20, 60, 600), "land": rng.choice(["de", "fr"], 600)})
    best = np.where(frame.land == "de", "beer", np.where(frame.age > 40, "wine", "cider"))
    bandit = DiscreteBandit(["beer", "wine", "cider"], frame, kind="thompson", seed=0)
    for context, right in zip(frame.to_dict("records"), best, strict=True):
        arm = bandit.choose(context)
        bandit.learn(context, arm, arm == right)
    manyarms.save(bandit, "bandit")
    choices = manyarms.load("bandit").choose(frame)
    assert_equal(choices, bandit.choose(frame))
    assert (choices == best).mean() > 0.85
    assert bandit.choose({"land": "es"}) in bandit.arms


def test_candidates_may_have_fields():
    items = [{"price": 5, "shelf": "top"}, {"price": 9, "shelf": "low"}]
    ranker = ParametricBandit(items, kind="greedy", alpha=0)
    ranker.learn(items[1], 1.0)
    assert ranker.choose(items) == ranker.choose(pd.DataFrame(items)) == 1


def test_bandits_with_different_encodings_do_not_merge():
    with pytest.raises(ValueError, match="different features"):
        DiscreteBandit(2, {"age": [1, 2]}).merge(DiscreteBandit(2, {"age": [1, 3]}))


@pytest.mark.parametrize(
    ("context", "message"),
    [
        ({"age": "old"}, "age is 'old'; it must be a number"),
        ({"age": float("inf")}, "age is inf"),
        ({"age": 10**400}, "finite"),
        ({"land": ["de"]}, "must be text"),
        ({"age": 3, "lnad": "de"}, "unknown field 'lnad' and lacks 'land'"),
        (pd.DataFrame({"Age": [3], "land": ["de"]}), "unknown field 'Age' and lacks 'age'"),
        (pd.DataFrame({"age": ["3"]}), "must be a number"),
        (pd.DataFrame({"age": [np.inf]}), "age is inf"),
        (pd.DataFrame([[1, 2]], columns=["age", "age"]), "Two columns"),
    ],
)
def test_a_bad_context_is_named(context, message):
    with pytest.raises(ValueError, match=message):
        DiscreteBandit(2, EXAMPLES).choose(context)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (["age", "land"], "example contexts"),
        (None, "example contexts"),
        ({"age": 30}, "list of values"),
        ({"land": "de"}, "list of values"),
        ({"age": [1, "n/a"]}, "mix text"),
        ({"age": [None]}, "no value"),
        ({0: [1]}, "name that is text"),
        ({"id": list(map(str, range(1001)))}, "like an id"),
    ],
)
def test_bad_examples_are_named(examples, message):
    with pytest.raises(ValueError, match=message):
        DiscreteBandit(2, examples)


@pytest.mark.parametrize("sentinel", [-9999, -999, 99_999])
def test_a_sentinel_among_a_few_examples_does_not_set_the_scale(sentinel):
    assert Encoding.of({"age": [20, sentinel, 40, None]}).encode({"age": 50}).tolist() == [2, 1]


@pytest.mark.parametrize("examples", [[0, 9999], [1, 5, 10_000], [300, 500, 999], [-999, -400, 700]])
def test_examples_that_mark_a_wide_range_all_count(examples):
    assert Encoding.of({"x": examples}).recipe[0]["mean"] == pytest.approx(np.mean(examples))


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ({"age": 31}, "json_normalize"),
        (pd.Timestamp("2027-01-01"), "such as the hour"),
        (np.timedelta64(3, "D"), "such as the hour"),
        (["red", "sale"], "each tag a field"),
        ({"red"}, "each tag a field"),
    ],
)
def test_a_value_that_is_not_flat_is_refused_with_advice(value, advice):
    for refused in (
        lambda: Encoding.of([{"x": value}]),
        lambda: Encoding.of(pd.DataFrame({"x": [value]})),
        lambda: Encoding.of({"x": [1.0]}).encode({"x": value}),
        lambda: Encoding.of({"x": ["a"]}).encode({"x": value}),
    ):
        with pytest.raises(ValueError, match=f"{advice}.*ItemBandit"):
            refused()
