"""Splitting CSV and its relatives into cells of text."""

import csv
import io
import re
from collections import Counter
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from manyarms.errors import InputError

_DELIMITERS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_SAMPLE_ROWS = 200
_MAX_HEADINGS = 10
_NUMERAL = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


def split_cells(text: str, path: Path) -> tuple[pd.DataFrame, str]:
    """The trimmed cells under the header, indexed by their row in the file, and the delimiter.

    Titles above the header and empty rows are skipped. A row of another length than the header is an error.
    """
    delimiter, header_row, header = _layout(text, path)
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        ragged.append(row)
        return "skip"

    names = [str(index) for index in range(len(header))]
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text.encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{path}: cannot be read as CSV: {error}") from None
    for row in ragged:
        if row.number > header_row and row.text.strip(f" \t\r\n\x1a{delimiter}"):
            raise InputError(
                f"{path}, row {row.number}: it has {row.actual_columns} cell(s), but the header in row "
                f"{header_row} has {row.expected_columns}. Complete or remove the row, or check its quotes."
            )
    cells = table.to_pandas().apply(lambda column: column.str.strip())
    cells.index = pd.RangeIndex(1, len(cells) + len(ragged) + 1).difference([row.number for row in ragged])
    cells = cells[(cells.index > header_row) & (cells != "").any(axis=1)]
    if len(cells) and cells.iloc[-1].str.contains("\n").any() and text.count('"') % 2:
        raise InputError(f"{path}, row {cells.index[-1]}: a quote opens here and is never closed.")
    if '"' in text:
        _refuse_swallowed_rows(cells, delimiter, path)
    for row_number in cells.index[(cells == header).all(axis=1)][:1]:
        raise InputError(f"{path}, row {row_number}: the header is repeated here. Remove the row.")
    cells.columns = header
    return cells, delimiter


def _refuse_swallowed_rows(cells: pd.DataFrame, delimiter: str, path: Path) -> None:
    """Between two stray quotes in one column, whole rows pass for the lines of a single cell."""
    width = cells.shape[1]
    for position, (_, column) in enumerate(cells.items()):
        for row, cell in column[column.str.contains("\n", regex=False)].items():
            counts = [line.count(delimiter) for line in cell.split("\n")]
            if counts == [width - 1 - position, *[width - 1] * (len(counts) - 2), position]:
                raise InputError(
                    f"{path}, row {row}: a quote opens here and takes in the next {len(counts) - 1} row(s). "
                    "Remove it, or double it inside a quoted cell."
                )


def _layout(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, and the header's row number and cells."""
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        raise InputError(f"{path}: this is JSON. Save the table as CSV, Parquet or xlsx.")
    declared = re.match(r"sep=(.)\r?\n", text)
    best: tuple[int, str, int, list[str]] | None = None
    for delimiter in declared[1] if declared else _DELIMITERS:
        try:
            reader = csv.reader(io.StringIO(text[: 2**22], newline=""), delimiter=delimiter)
            rows = [[cell.strip() for cell in row] for row in islice(reader, _SAMPLE_ROWS)]
        except csv.Error:
            continue
        widths = Counter(len(row) for row in rows if len(row) > 1 and any(row))
        if not widths:
            continue
        width, agreeing = widths.most_common(1)[0]
        index = _below_headings(rows, _header_index(rows, width), width)
        if best is None or agreeing > best[0]:
            best = (agreeing, delimiter, index + 1, rows[index])
    if best is None:
        raise InputError(
            f"{path}: found no table. It needs a header and two or more columns, "
            "separated by commas, semicolons, tabs or bars."
        )
    return best[1:]


def _header_index(rows: list[list[str]], width: int) -> int:
    """A title fills a cell or two of its row, or is of another width and set apart by # or an empty row."""
    filled = [sum(map(bool, row)) for row in rows] + [1]
    most = max(count for count, row in zip(filled, rows, strict=False) if len(row) == width)
    return next(
        index
        for index, row in enumerate(rows)
        if (filled[index] >= min(most, max(2, most // 2 + 1)) or _has_unnamed_index(row, width))
        and (len(row) == width or (filled[index + 1] and not row[0].startswith("#")))
    )


def _below_headings(rows: list[list[str]], index: int, width: int) -> int:
    """A row with gaps is no header if the first full row after it is all words, and has numbers under it.

    It holds details such as `From, 2020, To, 2021`, or headings over groups of columns.
    """
    filled = [sum(map(bool, row)) if len(row) == width else 0 for row in rows]
    fullest = filled.index(max(filled))
    if fullest <= index or len(rows[index]) != width or _has_unnamed_index(rows[index], width):
        return index
    above = rows[fullest : fullest + 1]
    below = rows[fullest + 1 :]
    numeric = [any(_NUMERAL.fullmatch(cell) for row in part for cell in row) for part in (above, below)]
    return fullest if fullest - index <= _MAX_HEADINGS and numeric == [False, True] else index


def _has_unnamed_index(row: list[str], width: int) -> bool:
    """Such a header starts empty and then names every column to the last, which a title does not."""
    names = list(dropwhile(lambda cell: not cell, row))
    return len(row) == width and len(names) >= 2 and all(names)
