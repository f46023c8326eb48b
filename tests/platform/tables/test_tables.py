import gzip
import io
import re
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from sklearn.datasets import load_digits
from typer.testing import CliRunner

import manyarms
from manyarms import InputError
from manyarms.cli import app
from manyarms.tables import files
from manyarms.tables.labelled import Encoded, Labelled, LabelledSettings
from manyarms.tables.reader import read_table
from tests.support import workbook

CLEAN = "size,colour,label\n1.5,red,1\n2.5,grün,2\n-4,red,10\n"
ROWS = [["size", "colour", "label"], [1.5, "red", 1], [2.5, "grün", 2], [-4, "red", 10]]


def load(content, **options):
    Path("t").write_bytes(content.encode() if isinstance(content, str) else content)
    labelled = Labelled.load(LabelledSettings(table="t", **options), {"label": "label"})
    return labelled.encode(), *labelled.labels()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        pytest.param(gzip.compress(CLEAN.encode()), id="gzip"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        pytest.param(CLEAN.replace("-", "−"), id="a typeset minus"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("label", " Label "),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace(",1\n", ",1.0\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Sales, by colour\n\n" + CLEAN.replace("\n", ",\n").replace(",\n", "\n"),
        "Sales,,\n" + CLEAN,
        ",size,colour,label\n0,1.5,red,1\n1,2.5,grün,2\n2,-4,red,10\n",
        pd.DataFrame(
            {"size": [1.5, 2.5, -4], "colour": ["red", "grün", "red"], "label": [1, 2, 10]}
        ).to_parquet(),
        pytest.param(workbook(rows=ROWS), id="xlsx"),
        pytest.param(workbook(notes=[["Read me"]], rows=[["Sales"], [], *ROWS, [], [None]]), id="titled"),
        pytest.param(workbook(rows=[[None, *map(str, row)] for row in ROWS]), id="as text, from column B"),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_files_as_people_save_them(content):
    encoded, labels, names = load(content, standardize=False)
    assert_equal(encoded.features, [[1.5, 0, 1], [2.5, 1, 0], [-4, 0, 1]])
    assert (labels.tolist(), names) == ([0, 1, 2], [1, 2, 10])


SHUFFLED = np.random.default_rng(0).permutation(300)


@pytest.mark.parametrize(
    ("name", "values", "is_id"),
    [
        ("n", np.arange(300), True),
        ("record", SHUFFLED + 5000, True),
        ("stamp", np.cumsum(SHUFFLED + 1), True),
        ("PatientID", np.arange(300) // 3 * 7, True),
        ("price", SHUFFLED * 37, False),
        ("age", np.sort(SHUFFLED % 70), False),
        ("paid", SHUFFLED // 3, False),
        ("time", np.linspace(0, 1, 300), False),
    ],
)
def test_a_numeric_id_is_no_feature_unless_the_settings_say_so(name, values, is_id):
    content = pd.DataFrame({name: values, "x": 0.5, "label": np.arange(300) // 100}).to_csv(index=False)
    with pytest.warns(UserWarning, match=f"left out {name}") if is_id else nullcontext():
        assert load(content)[0].encoding.fields == (["x"] if is_id else [name, "x"])
    for options in ({"numeric": name}, {"encoding_version": 2}):
        assert load(content, **options)[0].encoding.fields == [name, "x"]


def test_a_table_that_is_too_wide_for_its_bandit_is_refused_before_its_rows_are_encoded(monkeypatch):
    codes = {f"c{n}": [f"k{row % 900}" for row in range(2000)] for n in range(8)}
    pd.DataFrame(codes | {"y": np.arange(2000) % 12}).to_csv("t.csv", index=False)
    monkeypatch.delattr(Encoded, "features")
    with pytest.raises(InputError, match="7,201 features"):
        manyarms.check({"job": "bandit", "data": {"table": "t.csv", "label": "y"}, "policy": {"kind": "ucb"}})


def test_control_characters_of_a_label_are_spelt_out_in_the_summary():
    Path("t.csv").write_text(
        "x,y\n" + '1,"a\x1b[2J\nMean reward 9"\n' * 30 + '2,"a\x1b[2J\nMean reward 98"\n'
    )
    Path("run.yaml").write_text("job: bandit\ndata: {table: t.csv, label: y}\npolicy: {kind: greedy}\n")
    printed = CliRunner().invoke(app, ["run", "run.yaml"]).stdout
    assert "a\\x1b[2J\\nMean reward 9" in printed


@pytest.mark.parametrize("word", ["„Gruß“", "«IRMÃ»", "SÃO"])
def test_windows_text_that_resembles_utf8_is_read_as_it_is(word):
    assert load(f"size,label\n1,{word}\n2,a\n".encode("cp1252"))[2] == sorted([word, "a"])


def test_numbers_are_standardised_and_missing_values_filled_and_counted():
    encoded, _, _ = load("a,same,b,label\n1,0.1,x,p\nNA,0.1,?,q\n5,0.1,,p\n")
    assert_allclose(encoded.features, [[-1, 0, 0, 1], [0, 0, 1, 0], [1, 0, 1, 0]], atol=1e-12)
    assert encoded.missing == 3


def test_names_that_look_like_numbers_or_gaps_stay_names():
    encoded, _, names = load(",,drive,label\n0,0,2wd,NA\n0,1,4wd,EU\n")
    assert (names, encoded.remarks) == (["EU", "NA"], "; one-hot: drive")


def test_the_built_in_digits_are_scikit_learns():
    labelled = Labelled.load(LabelledSettings(builtin="digits"), {})
    theirs = load_digits()
    assert_equal(labelled.encode().features, theirs.data / 16)
    assert_equal(labelled.labels()[0], theirs.target)
    assert labelled.inputs == theirs.feature_names


def test_values_that_differ_only_in_case_get_a_warning_and_accents_one_form():
    with pytest.warns(UserWarning, match="label has both 'Yes' and 'yes'"):
        encoded, _, names = load("x,label\n\u00e9,yes\ne\u0301,Yes\n\u00e9,no\n")
    assert (encoded.features.shape[1], len(names)) == (1, 3)


def test_columns_can_be_dropped_or_declared_categorical():
    encoded, _, _ = load("id,zip,label\n1,10,p\n2,20,q\n3,10,p\n", drop="ID", categorical=["zip"])
    assert_equal(encoded.features, [[1, 0], [0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,label\n1,a\n\n2,b\noops,a\n", "row 5: x is 'oops'; the column is mostly numbers"),
        ('x,label\n"1,234",a\n"2,345",b\n', "row 2: x is '1,234'"),
        ("x,label\n2١.5,a\n3,b\n", "row 2: x is '2١.5'"),
        ("x,label\n$5,a\n$6,b\n", "row 2: x is '\\$5'"),
        ("x;y;label\n1,5;1.234;a\n2,5;3;b\n", "row 2: y is '1.234'"),
        ("x,label\n1,a\ninf,b\n", "row 3: x is 'inf'; it must be finite"),
        ("x,label\n1,a\n2,\n", "row 3: label is empty"),
        ("x,y,label\n1,2,a\n3,b\n4,5,b\n", "row 3: it has 2 cell"),
        ("x,label\n1,a\n2,b\nx,label\n3,a\n", "row 4: the header is repeated"),
        ('x,label\n1,a\n2,"b\n3,a\n4,b\n', "row 3: a quote opens"),
        ('x,note,label\n1,"a,p\n2,b,q\n3,c",p\n4,d,q\n', "row 2: a quote opens here and takes in the next 2"),
        ("x,label\n1,a\n2,?\n3,b\n", "row 3: label is '\\?'"),
        ("x,label\nNone,a\n-,b\nNone,a\n2.5,b\n", "row 2: x is 'None'; the column is mostly numbers"),
        ("x,label\n" + "".join(f"{n % 30} kg,{n % 2}\n" for n in range(200)), "row 2: x is '0 kg'"),
        (pd.DataFrame({"x": [[1], [2]], "label": [0, 1]}).to_parquet(), "x holds lists"),
        (
            pd.DataFrame({"x": [b"\xff", b"a"], "label": [0, 1]}).to_parquet(),
            "x holds lists, records or bytes",
        ),
        ("x,x,label\n1,2,a\n", "two columns are named x"),
        ("x,lable\n1,a\n", "no column label. Did you mean lable"),
        ("x,label\n1,a\n2,a\n", "1 different value"),
        ("x,label\n", "no rows"),
        ("", "found no table"),
        (b"\x1f\x8bnot gzip", "damaged"),
        (b"PAR1 not parquet", "damaged"),
        (b"PK\x03\x04 cut short", "a zip archive, or a workbook that is damaged"),
        (b"\xd0\xcf\x11\xe0 xls", "is no xlsx"),
        (b"\x00\x01\x02", "not a text file"),
        ("id,label\n" + "".join(f"u{n},{n % 2}\n" for n in range(200)), "like an id"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_could_be_misread_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_a_workbook_with_several_tables_needs_its_sheet_named():
    content = workbook(Old=ROWS[:3], New=ROWS)
    with pytest.raises(InputError, match="data.sheet: .* tables in the sheets Old, New"):
        load(content)
    with pytest.raises(InputError, match="no sheet Newer. Did you mean New"):
        load(content, sheet="Newer")
    assert load(content, sheet="new")[2] == [1, 2, 10]
    with pytest.raises(InputError, match="is no workbook"):
        load(CLEAN, sheet="New")


def edited_sheet(content, old, new):
    edited = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(edited, "w") as copy:
        for name in source.namelist():
            part, count = re.subn(old, new, source.read(name)) if "sheet1" in name else (source.read(name), 1)
            assert count
            copy.writestr(name, part)
    return edited.getvalue()


def test_formulas_give_their_results_and_never_pass_for_missing_values():
    content = workbook(rows=[["x", "label"], ["=1+2", "a"], [5, "b"]])
    with pytest.raises(InputError, match="row 2: the formulas have no results"):
        load(content)
    saved = edited_sheet(content, rb"</f><v ?(/>|></v>)", b"</f><v>3</v>")
    assert_equal(load(saved, standardize=False)[0].features, [[3], [5]])


def test_a_sheet_is_read_whole_whatever_size_it_states_and_errors_count_its_rows():
    content = edited_sheet(workbook(rows=ROWS), b"<sheetViews>", b'<dimension ref="A1:B2"/><sheetViews>')
    assert load(content)[2] == [1, 2, 10]
    with pytest.raises(InputError, match="row 6: size is '#DIV/0!'"):
        load(workbook(rows=[*ROWS, [], ["#DIV/0!", "red", 1]]))
    with pytest.raises(InputError, match="the workbook is damaged"):
        load(edited_sheet(content, b"</sheetData>", b"<"))


def test_a_missing_extra_names_its_command(monkeypatch):
    content = workbook(rows=ROWS[:3])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match=re.escape("pip install 'manyarms[xlsx]'")):
        load(content)


def test_what_unpacks_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 20_000)
    rows = [["x", "label"], *[[1, "a"], [2, "b"]] * 4000]
    frame = pd.DataFrame(rows[1:], columns=rows[0])
    text = frame.to_csv(index=False).encode()
    for content in (gzip.compress(text), frame.to_parquet(), workbook(rows=rows[:1000])):
        with pytest.raises(InputError, match="it unpacks to over"):
            load(content)
    with pytest.raises(InputError, match="it is larger than"):
        load(text)


def test_a_far_corner_of_a_sheet_is_refused_before_it_is_filled_in():
    with pytest.raises(InputError, match="the sheet spans over"):
        load(workbook(rows=[*ROWS, [None] * 16_000 + ["stray"], *[[]] * 9000, ["stray"]]))


@given(
    rows=st.lists(
        st.tuples(st.floats(-1e20, 1e20), st.text('xy,;"\n\t', min_size=1).map("<,;\t,;\t{}>".format)),
        min_size=1,
    ),
    delimiter=st.sampled_from(",;\t"),
)
def test_what_pandas_writes_reads_back_exactly(rows, delimiter):
    pd.DataFrame(rows, columns=["number", "text"]).to_csv("t.csv", sep=delimiter, index=False)
    table = read_table(Path("t.csv"))
    assert_equal(table.numbers("number"), np.array([number for number, _ in rows]))
    assert table.texts("text").tolist() == [text for _, text in rows]
