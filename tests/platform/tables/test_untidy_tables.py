"""Tables as people lay them out, which must not be read as something else."""

import io
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_equal

from manyarms import InputError
from manyarms.tables.labelled import Labelled, LabelledSettings
from manyarms.tables.reader import read_table
from tests.support import workbook

HEADER = ["city", "age", "income", "member"]
ROWS = [[["Oslo", "Rome"][n // 15], 20 + n, 1000.5 + n * n, n % 3 == 0] for n in range(30)]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
AGES = FRAME.age.sum()
INCOMES = FRAME.income.sum()


@pytest.fixture
def features(tmp_path):
    def read(content):
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return Labelled.load(LabelledSettings(table=tmp_path / "t", standardize=False), {}).encode().features

    return read


def edited(rows, edit):
    book = openpyxl.load_workbook(io.BytesIO(workbook(rows=rows)))
    content = io.BytesIO()
    edit(book)
    book.save(content)
    return content.getvalue()


def merged_index():
    FRAME.set_index(["city", "age"]).to_excel(content := io.BytesIO())
    return content.getvalue()


FORMS = {
    "csv": lambda: FRAME.to_csv(index=False),
    "parquet": FRAME.to_parquet,
    "JSON lines": lambda: FRAME.to_json(orient="records", lines=True),
    "parquet, from a csv with an index": lambda: FRAME.assign(**{"Unnamed: 0": range(30)}).to_parquet(),
    "truths, some as text": lambda: workbook(rows=[HEADER, [*ROWS[0][:3], "TRUE"], *ROWS[1:]]),
    "merged cells": merged_index,
    "a header two rows tall": lambda: edited(
        [HEADER, [], *ROWS], lambda book: [book.active.merge_cells(f"{c}1:{c}2") for c in "ABCD"]
    ),
    "group headings": lambda: workbook(rows=[["Place", "Person", None, "Club"], HEADER, *ROWS]),
    "details above": lambda: workbook(rows=[["Report"], ["Years", 2020, 2021], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_features(features, form):
    assert_equal(features(FORMS[form]()), [[city == "Oslo", city == "Rome", *rest] for city, *rest in ROWS])


@pytest.mark.parametrize(
    "last", [["Total", AGES, INCOMES, 10], [None, AGES, INCOMES], ["Average", 34.5, 1285.7]], ids=str
)
def test_a_row_of_totals_is_refused(features, last):
    with pytest.raises(InputError, match="row 32: this is a row of totals"):
        features(workbook(rows=[HEADER, *ROWS, last]))


@pytest.mark.parametrize(
    "last", [["Total", 30, 9.5, True], [None, 30, 9.5], ["Oslo", AGES, 9.5, True]], ids=str
)
def test_one_sign_of_totals_is_not_enough(features, last):
    assert len(features(workbook(rows=[HEADER, *ROWS, last]))) == 31


@pytest.mark.parametrize(("word", "numbers"), [("not asked", 30), ("#VALUE!", 3), ("<NA>", 3), ("\\N", 3)])
def test_numbers_do_not_become_categories_where_a_word_outnumbers_them(features, word, numbers):
    cells = [*range(numbers), *[word] * 60]
    with pytest.raises(InputError, match=f"row {numbers + 2}: x is .*mostly numbers"):
        features("x,y\n" + "".join(f"{cell},1\n" for cell in cells))


def test_totals_are_known_by_a_word_in_the_index(features):
    frame = FRAME[["age", "income"]].copy()
    frame.loc["Total"] = frame.sum()
    with pytest.raises(InputError, match="row 32: this is a row of totals"):
        features(frame.to_csv(sep=";", decimal=","))


@pytest.mark.parametrize("form", ["2024-01-0{}", "0{}.01.2024", "1/{}/2024"])
def test_dates_are_text_however_they_are_written(features, form):
    assert_equal(features(f"day,y\n{form.format(1)},5\n{form.format(2)},6\n"), [[1, 0, 5], [0, 1, 6]])


def test_a_hidden_sheet_is_read_only_by_name(features):
    def hide(book):
        book.active = book.create_sheet("Cover")
        book["rows"].sheet_state = "hidden"

    with pytest.raises(InputError, match="no visible sheet .* Name one of rows, Cover"):
        features(edited([HEADER, *ROWS], hide))


def test_a_json_array_is_named(features):
    with pytest.raises(InputError, match="this is a JSON array"):
        features(FRAME.to_json(orient="records"))


def test_json_lines_keep_dates_as_written_and_name_a_line_that_is_no_record():
    Path("t").write_text('{"day": "2027-01-02", "user": {"id": 7}}\n\n{"user": {"id": "u8"}}\n')
    table = read_table(Path("t"))
    assert table.texts("day").to_dict() == {1: "2027-01-02", 3: ""}
    assert table.texts("user.id").tolist() == ["7", "u8"]
    Path("t").write_text('{"a": 1}\n{"a": \n')
    with pytest.raises(InputError, match="row 2: this is no JSON object"):
        read_table(Path("t"))


def test_subtotals_between_the_rows_are_refused_and_a_category_called_total_is_not(features):
    def grouped(sums):
        return [HEADER, *ROWS[:15], sums(ROWS[:15]), *ROWS[15:], sums(ROWS[15:]), *ROWS[:2]]

    with pytest.raises(InputError, match="row 17: this is a row of subtotals"):
        features(workbook(rows=grouped(lambda rows: ["Oslo Total", sum(row[1] for row in rows), 1, True])))
    assert len(features(workbook(rows=grouped(lambda rows: ["Total loss", *rows[0][1:]])))) == 34
