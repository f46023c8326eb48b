"""Finding the delimiter and the header of a table of text, under whatever titles it has."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path

from manyarms.errors import InputError

_DELIMITERS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_SAMPLE_ROWS = 200
_MAX_HEADINGS = 10
_NUMERAL = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)


def find_layout(text: str, path: Path) -> tuple[str, int, list[str]]:
    """From the start of the text, the delimiter, and the header's row number and cells."""
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        raise InputError(f"{path}: this is JSON. Save the table as CSV, Parquet or xlsx.")
    declared = re.match(r"sep=(.)\r?\n", text)
    best: tuple[int, str, int, list[str]] | None = None
    for delimiter in declared[1] if declared else _DELIMITERS:
        rows = []
        with suppress(csv.Error):  # at a very long cell, the rows above it must do
            for row in islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), _SAMPLE_ROWS):
                rows.append([cell.strip() for cell in row])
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
