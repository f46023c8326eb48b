"""Reading delimited text or a workbook a few megabytes at a time, for tables that are too long to hold."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from manyarms.data.delimited import split_cells
from manyarms.data.files import container_at, text_chunks, whole_file
from manyarms.data.tables import Table, has_decimal_commas, named_columns
from manyarms.data.workbooks import sheet_text
from manyarms.errors import InputError

_MAX_LINES_PER_ROW = 1000
_HEADING_ROWS = 2


def table_pieces(
    path: Path, sheet: str | None, used: Callable[[Table], list[str]], size: int | None = None
) -> Iterator[Table]:
    """Consecutive rows, none empty, numbered as in the whole file.

    `used` names the columns of the first piece that decide whether commas are decimal. `size` makes the
    pieces smaller than usual, in characters.
    """
    heading = ""
    shift = 0
    decimal_comma = None
    for text in _texts(path, sheet, size):
        # Each piece of text after the first is split under a copy of the header, and then renumbered.
        with _rows_shifted(shift):
            cells, delimiter = split_cells(heading + text, path)
        if cells.empty:
            shift += text.count("\n") - (0 if heading else _HEADING_ROWS)
            heading = heading or _heading(list(cells.columns), delimiter)
            continue
        cells.index += shift
        if heading and heading != _heading(list(cells.columns), delimiter):
            raise InputError(f"{path}, row {cells.index[0] - 1}: it does not fit the header.")
        heading = _heading(list(cells.columns), delimiter)
        blank_lines = text[len(text.rstrip(f" \t\n{delimiter}")) :].count("\n")
        shift = cells.index[-1] + blank_lines - 1 - _HEADING_ROWS
        table = Table(str(path), named_columns(cells, path))
        if decimal_comma is None:
            decimal_comma = has_decimal_commas(table.cells[used(table)], delimiter)
        yield replace(table, decimal_comma=decimal_comma)


def _texts(path: Path, sheet: str | None, size: int | None) -> Iterator[str]:
    if container_at(path) == "workbook":
        yield sheet_text(whole_file(path), path, sheet)
    else:
        yield from _whole_rows(text_chunks(path, size))


def _heading(header: list[str], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerow(header)
    return f"sep={delimiter}\n{text.getvalue()}"


def _whole_rows(chunks: Iterator[str]) -> Iterator[str]:
    """A chunk that ends inside a quoted cell hands the start of that row on to the next."""
    rest = ""
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [""])):
        text = rest + chunk
        end = len(text)
        quotes = text.count('"') if following else 0
        for _ in range(_MAX_LINES_PER_ROW):
            if quotes % 2 == 0:
                break
            start = text.rfind("\n", 0, end - 1) + 1
            quotes -= text.count('"', start, end)
            end = start
        else:
            end = len(text)  # the odd quote is a stray one, as in 5" disk
        if end:
            yield text[:end]
        rest = text[end:]


@contextmanager
def _rows_shifted(shift: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not shift:
            raise
        message = re.sub(r", row (\d+):", lambda row: f", row {int(row[1]) + shift}:", str(error))
        raise InputError(re.sub(r"the header in row \d+", "the header", message)) from None
