import gzip
import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal

from manyarms import InputError
from manyarms.bandits.logs.log import Fields
from manyarms.bandits.logs.tabular import TableLog
from manyarms.bandits.logs.vowpal import VowpalLog, dialect_of
from manyarms.tables import files
from manyarms.tables.delimited import DelimitedText
from tests.support import workbook

FILE = Path("log")
ROLES = {"arm": "arm", "reward": "reward", "propensity": "p"}
HEADER = "arm,reward,p,age,note\n"
GOOD = "1,1,0.5,30,x\n"


def gathered(log, fields):
    """Every row, with its arm and the arms that it offered by name."""
    frames = []
    for batch in log.batches(fields):
        names = np.array(batch.names, dtype=object)
        offered = [[]] * len(batch) if batch.offered is None else [sorted(names[r]) for r in batch.offered]
        outcome = {"arm": names[batch.arms], "reward": batch.rewards, "p": batch.propensities}
        frames.append(batch.context.assign(**outcome, offered=pd.Series(offered, batch.context.index)))
    return pd.concat(frames)


def table(content, names=("age", "note")):
    FILE.write_bytes(content.encode() if isinstance(content, str) else content)
    return gathered(TableLog(FILE, ROLES), Fields(names))


def vowpal(text, arm=None, names=None):
    FILE.write_text(text)
    return gathered(VowpalLog(FILE, dialect_of(FILE), arm), Fields(names)).fillna(0)


@pytest.fixture(params=[2**21, 90], ids=["whole", "in pieces"])
def chunk(request, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", request.param)


FRAME = pd.DataFrame(
    {
        "arm": [3, 10, 3] * 4,
        "reward": [1.5, 0, -2] * 4,
        "p": [0.25, 1, 0.5] * 4,
        "age": [30, np.nan, 41.5] * 4,
        "note": ["café", 'two\n"lines", here', ""] * 4,
    }
)
FORMS = {
    "plain": lambda: FRAME.to_csv(index=False),
    "index, CRLF": lambda: FRAME.to_csv(lineterminator="\r\n"),
    "German": lambda: FRAME.to_csv(index=False, sep=";", decimal=",").encode("cp1252"),
    "UTF-16": lambda: FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "gzip": lambda: gzip.compress(FRAME.to_csv(index=False).encode("utf-8-sig")),
    "title, float arms": lambda: (
        "Clicks\n\n"
        + FRAME.astype({"arm": float}).to_csv(index=False).upper()[:22]
        + FRAME.astype({"arm": float}).to_csv(index=False, header=False)
    ),
    "Parquet": lambda: FRAME.astype({"note": "category"}).set_index("arm").to_parquet(),
    "xlsx": lambda: workbook(log=[list(FRAME), *FRAME.replace({np.nan: None}).to_numpy().tolist()]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_rows(chunk, form):
    rows = table(FORMS[form]()).astype({"arm": float})
    for column in FRAME:
        assert_equal(rows[column].tolist(), FRAME[column].tolist())


CELLS = st.sampled_from(["1", " 2 ", "0.5", "1e-3", "", "NA", "nan", "?", "x", '"3"', '"a,b"', '5"', "true"])


@settings(max_examples=30)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4))
def test_typed_parsing_gives_the_rows_or_the_error_that_parsing_as_text_does(rows):
    def outcome():
        try:
            return table(HEADER + GOOD * 9 + "".join(f"{a},1,0.5,{b},{c}\n" for a, b, c in rows)).to_csv()
        except InputError as error:
            return str(error).partition(" is ")[0]

    with mock.patch.object(DelimitedText, "typed_cells", return_value=None):
        expected = outcome()
    assert outcome() == expected


def test_a_tidy_table_is_parsed_with_types(monkeypatch):
    FILE.write_text(HEADER + GOOD * 5)
    monkeypatch.delattr(DelimitedText, "cells")
    fields = Fields(("age", "note"), texts=frozenset(["note"]), numbers=frozenset(["age"]))
    assert gathered(TableLog(FILE, ROLES), fields).age.tolist() == [30] * 5


def test_true_and_false_are_rewards():
    assert table(HEADER + "a,True,1,1,x\na,FALSE,1,1,x\n").reward.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,1,0,30,x", "p is '0'; it must be above 0 and at most 1"),
        ("1,1,1.2,30,x", "p is '1.2'; it must be above 0"),
        ("1,1,-0.5,30,x", "p is '-0.5'"),
        ("1,1,,30,x", "p is empty; it must be above 0"),
        ("1,1,NaN,30,x", "p is .*; it must be above 0"),
        ("1,1,50%,30,x", "p is '50%'; it must be a plain number"),
        ("1,,0.5,30,x", "reward is empty"),
        ("1,inf,0.5,30,x", "reward is 'inf'"),
        ("1,yes,0.5,30,x", "reward is 'yes'"),
        (",1,0.5,30,x", "arm is empty"),
        ("null,1,0.5,30,x", "arm is 'null'"),
        ("1,1,0.5,old,x", "age is 'old'.*data.categorical"),
        ("1,1,0.5", "it has 3 cell"),
        (HEADER.strip(), "the header is repeated"),
        ('1,1,0.5,30,"open', "a quote opens here"),
    ],
)
def test_a_faulty_row_is_named_however_far_into_the_file(chunk, row, message):
    before = HEADER + (GOOD * 3 + "\n,,,,\n" + '1,1,0.5,30,"a\nb"\n') * 3
    with pytest.raises(InputError, match=f"log, row 20: {message}"):
        table(before + row + "\n" + GOOD * 2)


def test_a_parquet_row_is_named(monkeypatch):
    monkeypatch.setattr("manyarms.tables.reader._CELLS_PER_PIECE", 12)
    with pytest.raises(InputError, match="row 12: p is empty"):
        table(FRAME.assign(p=[0.5] * 11 + [None]).to_parquet())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress((HEADER + GOOD * 99).encode())[:-9], "gzip file is damaged"),
        (FRAME.to_parquet()[:-9], "Parquet file is damaged"),
        (FRAME.assign(arm=[[1, 2]] * 12).to_parquet(), "lists or records"),
        (b"PK\x03\x04", "workbook"),
        (b"\x00\x01\x02", "not a text file"),
        (b"arm,reward,prob\n1,1,1\n", "has no column p"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named(content, message):
    with pytest.raises(InputError, match=message):
        table(content)


def test_cb_lines_give_rewards_as_negated_costs(chunk):
    rows = vowpal("1:2:0.4 | a b:0.5\n\n3:-1:0.2 'tag |user:2 a:3 a |x :7 :8\n1 2:0:1 4 tag| a\r\n2:1:0.5|")
    assert rows.index.tolist() == [1, 3, 4, 5]
    assert rows[["arm", "reward", "p"]].to_numpy().tolist() == [
        [1, -2, 0.4],
        [3, 1, 0.2],
        [2, 0, 1],
        [2, -1, 0.5],
    ]
    assert rows.offered.tolist() == [[], [], [1, 2, 4], []]
    features = {"a": [1, 0, 1, 0], "b": [0.5, 0, 0, 0], "user^a": [0, 8, 0, 0], "x^0": [0, 7, 0, 0]}
    assert rows[[*features, "x^1"]].to_dict("list") == features | {"x^1": [0, 8, 0, 0]}


ADF = """shared |User name=Tom
|Action story=news
0:-1:0.25 |Action story=sport
|Action story=music


0:0.5:0.75 |Action story=music
|Action story=news
"""


def test_cb_adf_arms_are_places_or_named_by_a_feature(chunk):
    rows = vowpal(ADF)
    assert rows[["arm", "reward", "p", "User^name=Tom"]].to_numpy().tolist() == [
        [1, 1, 0.25, 1],
        [0, -0.5, 0.75, 0],
    ]
    assert [sorted(offered) for offered in rows.offered] == [[0, 1, 2], [0, 1]]
    named = vowpal(ADF, arm="story")
    assert named.arm.tolist() == ["sport", "music"]
    assert sorted(named.offered.iloc[1]) == ["music", "news"]


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        ("| a\n0:1:0.5 | b\n\n0:1:0.5 | a\n| b\n", "cb_adf"),
        ("0:1:0.5 | a\n| b\n", "cb_adf"),
        ("1:1:0.5 | a\n\n2:1:0.5 | b\n", "cb"),
        ("time|arm|reward|propensity\n12:30:05|1|1|1\n", None),
        ("arm,reward\n1,0\n", None),
    ],
)
def test_the_format_is_told_from_the_content(text, dialect):
    FILE.write_text(text)
    assert dialect_of(FILE) == dialect


CB = "1:1:0.5 | a\n2:1:0.5 | a\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CB + "1:1:0 | a", "line 3: the probability is 0; it must be above 0"),
        (CB + "1:1:1.5 | a", "line 3: the probability is 1.5"),
        (CB + "1:1 | a", "line 3: the label 1:1 needs a propensity"),
        (CB + "1:nan:0.5 | a", "line 3: the cost is 'nan'"),
        (CB + "1:1:0,5 | a", "line 3: the probability is '0,5'"),
        (CB + "one:1:0.5 | a", "line 3: .* whole numbers"),
        (CB + "1:1:0.5 | a:inf", "line 3: a is 'inf'"),
        ("ca 18.5:1:0.2 | a", "line 1: this is a log of continuous actions"),
        ("slates shared 0.8 | a\nslates action 0 | b", "line 1: this is a log of slates"),
        (ADF + "0:1:0.5 | a", "line 9: a second decision starts here"),
        (ADF + "SHARED | a", "line 9: 'SHARED' is neither one label nor shared"),
        (ADF + "shared | a", "line 9: a second decision starts here"),
        (CB + "1:1:0.5 | " + " ".join(map(str, range(1001))), "line 3: .*data.context"),
    ],
    ids=itertools.count(),
)
def test_a_faulty_line_is_named(text, message):
    with pytest.raises(InputError, match=message.replace("|", r"\|")):
        vowpal(text)


WORDS = st.sampled_from(["a", "b:2", "a:-1e1", "c:paris", "k=v", "é", "u:x:y", "e:nan", ":7", "p:1,5", "z:"])
SECTIONS = st.builds(
    "{} {}".format, st.sampled_from(["", "", "u", "u:2"]), st.lists(WORDS, max_size=2).map("  ".join)
)
LINES = st.tuples(
    st.sampled_from(["", " ", " 'tag"]), st.lists(SECTIONS, min_size=1, max_size=2).map("|".join)
)


@pytest.mark.parametrize("dialect", ["cb", "cb_adf"])
def test_parsing_whole_blocks_gives_what_parsing_lines_does(dialect):
    were_plain = set()

    @given(st.lists(LINES, min_size=1, max_size=3), st.sampled_from([None, ("a", "u^b", "c=paris")]))
    def compare(lines, names):
        form = (
            "{0}:-1:0.5{1}|{2}\n"
            if dialect == "cb"
            else "shared |{2}\n" + "| x\n" * len(lines) + "{0}:2:1{1}| y\n\n"
        )
        FILE.write_text("".join(form.format(number, *line) for number, line in enumerate(lines)))
        log = VowpalLog(FILE, dialect, None)
        fields = Fields(names, unit="k")
        were_plain.add(log._plain_batch(1, FILE.read_bytes(), fields) is not None)
        quick, users = gathered(log, fields), next(log.batches(fields)).units
        with mock.patch.object(VowpalLog, "_plain_batch", return_value=None):
            pd.testing.assert_frame_equal(
                quick, gathered(log, fields), check_like=True, check_column_type=False
            )
            assert_equal(users, next(log.batches(fields)).units)

    compare()
    assert were_plain == {True, False}


def test_an_action_needs_the_feature_that_names_it():
    with pytest.raises(InputError, match="line 2: the action has no feature item=NAME"):
        vowpal(ADF, arm="item")


@pytest.mark.parametrize("words", [["Total"], ["All"], ["Total", "Mean"], ["Average"]])
@pytest.mark.parametrize("form", ["to_csv", "to_parquet"])
def test_rows_of_totals_are_refused_in_every_form(words, form):
    rows = pd.DataFrame({"arm": list("ab") * 20, "reward": [0.0, 1.0] * 20, "p": 0.5})
    figures = {"Total": 20, "All": 20, "Mean": 0.5, "Average": 0.5}
    totals = pd.DataFrame({"arm": words, "reward": [figures[word] for word in words], "p": 0.5})
    with pytest.raises(InputError, match="row of totals"):
        table(getattr(pd.concat([rows, totals]), form)(index=False), ())
