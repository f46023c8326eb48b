"""Vowpal Wabbit's formats, against its own parser."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import vowpalwabbit

from manyarms import InputError
from manyarms.bandits.logs.dsjson import JsonLog
from manyarms.bandits.logs.log import Fields
from manyarms.bandits.logs.vowpal import VowpalLog, dialect_of

FILE = Path("log")
LABEL = {"_label_cost": -2, "_label_probability": 0.25, "_label_Action": 2, "_labelIndex": 1, "a": [2, 1]}
MULTI = [{"i": {"id": "x"}}, {"i": {"id": "y"}}]


def opened(text, arm=None):
    FILE.write_text(text)
    dialect = dialect_of(FILE)
    return JsonLog(FILE, arm) if dialect == "dsjson" else VowpalLog(FILE, dialect, arm)


def event(context=None, **keys):
    return json.dumps(LABEL | {"c": (context or {}) | {"_multi": MULTI}, "p": [0.25, 0.75]} | keys)


def ours(log):
    rows = []
    for batch in log.batches(Fields(None)):
        for arm, reward, propensity, values in zip(
            batch.arms, batch.rewards, batch.propensities, batch.context.to_numpy(), strict=True
        ):
            rows.append((batch.names[arm], -reward, propensity, sorted(values[values != 0])))
    return rows


def theirs(options, texts):
    """Each labelled decision's arm, cost, probability and the values of its context."""
    workspace = vowpalwabbit.Workspace(f"{options} --quiet --noconstant --chain_hash")
    rows = []
    for text in texts:
        parsed = workspace.parse(text)
        examples = parsed if isinstance(parsed, list) else [parsed]
        shared = any(cost.probability == -1 for cost in examples[0].get_label().costs)
        values = (
            sorted(value for _, value in examples[0].iter_features()) if shared or "--cb " in options else []
        )
        for place, example in enumerate(examples[shared:]):
            for cost in [cost for cost in example.get_label().costs if cost.probability > 0][:1]:
                rows.append(
                    (cost.action if "--cb " in options else place, cost.cost, cost.probability, values)
                )
    return rows


@pytest.mark.parametrize(
    ("options", "separator", "texts"),
    [
        (
            "--cb 4",
            "\n",
            [
                "1:2:0.5 | a b:0.5 city:paris e:nan",
                "| no label",
                "3:-1:0.25 'tag |user:2 a:3 c |x :7 :8",
                "1 2:0:1 4 tag| a:-1e2 url:http://x",
                "1:3 2:1:0.5 3:4:0.25 | a:+2 b:0",
                "2 | only offered",
                "0:1:0.5 | a",
                "2:1:0.2",
            ],
        ),
        (
            "--cb_adf",
            "\n\n",
            [
                "shared |u city:paris age:3\n|a x\n0:-1:0.25 |a y\n|a z",
                "shared |u b\n|a x\n|a y",
                "7:0.5:0.75 first|a x\nsecond|a y",
                "shared | s\nx | a\ny:1:0.5 | b",
                "shared | s:2\n0:3 | a\n1:1:0.5 | b",
            ],
        ),
        (
            "--cb_adf --dsjson",
            "\n",
            [
                event(
                    {"u": {"a": 3, "t": True, "f": False, "n": None, "v": [4, 2.5], "_x": 4, "_text": "a b"}}
                ),
                event({"l": [{"z": 7}, {"y": "text"}]}, _labelIndex=0, pdrop=0.5),
                event(_skipLearn=True),
                json.dumps({"a": [1, 2], "c": {"_multi": MULTI}, "p": [0.5, 0.5]}),
            ],
        ),
        (
            "--cb 4 --json",
            "\n",
            [
                json.dumps({"_label_Action": 2, "_label_Cost": 1, "_label_Probability": 0.5, "age": 3}),
                json.dumps({"_label": "3:-1:0.25", "u": {"city": "Rome"}}),
                json.dumps({"_label": {"Action": 1, "Cost": 2, "Probability": 0.5}, "age": 4}),
                json.dumps({"age": 5}),
            ],
        ),
        (
            "--cb_adf --json",
            "\n",
            [
                json.dumps({"u": 2, "_multi": [{"a": 1, "_label": "0:1:0.5"}, {"b": 1}]}),
                json.dumps({"_multi": MULTI, "_labelIndex": 1, "_label_Cost": 1, "_label_Probability": 0.5}),
                json.dumps({"_multi": MULTI}),
            ],
        ),
    ],
    ids=["cb", "cb_adf", "dsjson", "json without _multi", "json"],
)
def test_a_log_is_read_as_vowpal_wabbit_reads_it(options, separator, texts):
    log = opened(separator.join(texts))
    expected = theirs(options, texts)
    assert ours(log) == expected
    assert 1 < len(expected) < len(texts)
    assert sum(count for what, (count, _) in log.notes.items() if "left out" in what) == len(texts) - len(
        expected
    )


def test_the_leading_action_of_a_file_for_eval_is_not_an_offer():
    log = opened("".join(f"2 {arm}:1:0.25 | u\n" for arm in (1, 2, 3)))
    assert next(log.batches(Fields())).offered is None
    assert "--eval" in log.remarks()[0]
    pairs = opened("2 1:1:0.5 | u\n1 3:1:0.5 | u\n")
    assert next(pairs.batches(Fields())).offered.sum(axis=1).tolist() == [2, 2]


def test_a_value_that_only_starts_like_a_number_is_remarked():
    log = opened("1:1:0.5 | price:1,5")
    assert list(next(log.batches(Fields(None))).context) == ["price=1,5"]
    assert "only start like a number" in str(log.notes)


def test_an_action_is_the_same_item_in_any_place():
    log = opened("shared |u age:3\n0:1:0.5 |a x k=v\n|a y\n\n|a y\n0:1:0.5 |a  x k=v\n|a y\n\n")
    first, second = next(log.batches(Fields(None, nested=True, by_place=True))).offers.itertuples()
    assert first.context == {"u": {"age": 3}}
    assert first.items == second.items[1::-1]
    assert first.items[0]["a"] == {"words": "x", "k": "v"}
    assert len({item["id"] for item in second.items}) == 3


def test_personalizers_log_gives_the_fields_that_its_requests_had():
    actions = [
        {"_tag": id, "i": {"constant": 1, "id": id}, "j": [{"price": 5}, {"new": True}]} for id in "xy"
    ]
    log = opened(event(c={"FromUrl": [{"device": "phone"}, {"age": 3}], "_multi": actions}), arm="id")
    offers = next(log.batches(Fields(None, nested=True, by_place=True))).offers
    assert offers["context"][0] == {"device": "phone", "age": 3}
    assert offers["items"][0] == [{"id": id, "price": 5, "new": True} for id in "xy"]
    assert ours(log)[0][0] == "y"


def test_each_slot_of_an_event_is_a_row_among_the_actions_left():
    outcomes = [
        {"_label_cost": -1, "_a": [2, 1, 0], "_p": [0.5, 0.25, 0.25]},
        {"_label_cost": 0, "_a": 0, "_p": 0.5},
    ]
    log = opened(json.dumps({"c": {"_multi": [*MULTI, {"z": 1}], "_slots": [{}, {}]}, "_outcomes": outcomes}))
    batch = next(log.batches(Fields()))
    assert [sorted(np.array(batch.names)[row]) for row in batch.offered] == [[0, 1, 2], [0, 1]]
    assert ours(log) == [(2, -1, 0.5, []), (0, 0, 0.5, [])]
    assert batch.slots["follows"].tolist() == [False, True]


@pytest.mark.parametrize("slot", [{"_inc": [0, 2]}, {"sj": [{"size": 1}, {"_inc": [0, 2]}]}])
def test_a_slot_offers_only_the_actions_that_it_includes(slot):
    outcomes = [{"_label_cost": -1, "_a": [2, 0], "_p": [0.5, 0.5]}]
    log = opened(json.dumps({"c": {"_multi": [*MULTI, {"z": 1}], "_slots": [slot]}, "_outcomes": outcomes}))
    batch = next(log.batches(Fields()))
    assert sorted(np.array(batch.names)[batch.offered[0]]) == [0, 2]


@pytest.mark.parametrize("first", ["# exported on Monday", "```json", event()[20:]])
def test_events_are_found_after_a_line_that_is_none(first):
    log = opened(f"{first}\n{event()}\n")
    assert ours(log) == [(1, -2, 0.25, [])]
    assert log.notes == {"line(s) are no JSON object, and were left out.": (1, 1)}


def test_a_table_with_events_in_its_cells_is_no_json_log():
    pd.DataFrame({"arm": [1], "note": [f"sent:\n{json.dumps({'_multi': MULTI})}"]}).to_csv(FILE)
    assert dialect_of(FILE) is None


def test_a_log_that_went_through_pandas_reads_the_same():
    """Where any event lacks a key, pandas writes null for it, and the others' whole numbers as floats."""
    slots = [{"_label_cost": -1, "_a": 0, "_p": 0.5}]
    unlabelled = {"c": {"_multi": MULTI}}
    texts = [event({"age": 3}), json.dumps(unlabelled), json.dumps(unlabelled | {"_outcomes": slots})]
    clean = opened("\n".join(texts))
    expected = ours(clean), clean.notes
    log = opened(pd.DataFrame(map(json.loads, texts)).to_json(orient="records", lines=True))
    assert (ours(log), log.notes) == expected
    assert len(expected[0]) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"_labelIndex": 2}, "_labelIndex is 2"),
        ({"_labelIndex": 0.5}, "_labelIndex is 0.5"),
        ({"_labelIndex": True}, "_labelIndex is True"),
        ({"_label_probability": 0}, "the probability is 0"),
        ({"_label_cost": [1]}, "the cost is"),
        ({"c": {"_multi": 3}}, "_multi must be a list"),
        ({"c": {}}, "the event has a label, but only some events list actions"),
        ({"pdrop": 2}, "pdrop is 2.0"),
        ({"_original_label_cost": 0}, "the event is from apprentice mode"),
        ({"_label_ca": {"cost": 1}}, "this is a log of continuous actions"),
        ({"_outcomes": [{}], "c": {"_multi": [{"_slot_id": 0}]}}, "this is a log of slates"),
    ],
)
def test_a_faulty_event_is_named(keys, message):
    with pytest.raises(InputError, match=f"line 2: {message}"):
        ours(opened(f"{event()}\n{event(**keys)}"))
