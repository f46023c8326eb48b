import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from sklearn.datasets import load_digits

from manyarms import InputError
from manyarms.data.labelled import Labelled, LabelledSettings
from manyarms.data.tables import read_table

CLEAN = "size,colour,label\n1.5,red,1\n2.5,grün,2\n-4,red,10\n"


def load(content, **options):
    Path("t").write_bytes(content.encode() if isinstance(content, str) else content)
    labelled = Labelled.load(LabelledSettings(table="t", **options), {"label": "label"})
    return labelled.encode(), *labelled.labels()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        gzip.compress(CLEAN.encode()),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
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
    ],
    ids=lambda content: repr(content[:24]),
)
def test_files_as_people_save_them(content):
    encoded, labels, names = load(content, standardize=False)
    assert_equal(encoded.features, [[1.5, 0, 1], [2.5, 1, 0], [-4, 0, 1]])
    assert (labels.tolist(), names) == ([0, 1, 2], [1, 2, 10])


def test_numbers_are_standardised_and_missing_values_filled_and_counted():
    encoded, _, _ = load("a,same,b,label\n1,0.1,x,p\nNA,0.1,?,q\n5,0.1,,p\n")
    assert_allclose(encoded.features, [[-1, 0, 0, 1], [0, 0, 1, 0], [1, 0, 1, 0]], atol=1e-12)
    assert encoded.missing == 3


def test_names_that_look_like_numbers_or_gaps_stay_names():
    encoded, _, names = load(",,drive,label\n0,0,2wd,NA\n0,1,4wd,EU\n")
    assert (names, encoded.remarks) == (["EU", "NA"], "; one-hot: drive")


def test_the_built_in_digits_are_scikit_learns():
    labelled, theirs = Labelled.load(LabelledSettings(builtin="digits"), {}), load_digits()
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
        (b"\x00\x01\x02", "not a text file"),
        ("id,label\n" + "".join(f"u{n},{n % 2}\n" for n in range(200)), "like an id"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_could_be_misread_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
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
