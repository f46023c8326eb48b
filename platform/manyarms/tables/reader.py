"""The one reader of tables: delimited text, gzipped or not, Parquet and xlsx.

The format is told from the content. Reading a table whole is reading it in a single piece.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from manyarms.core.read_cache import read_once
from manyarms.errors import InputError
from manyarms.tables.delimited import DelimitedText
from manyarms.tables.files import container_at, piece_size, require_whole_fit, text_chunks, whole_file
from manyarms.tables.parquet import open_parquet
from manyarms.tables.tables import Table, has_decimal_commas
from manyarms.tables.totals import refusing_totals
from manyarms.tables.workbooks import require_sheets, sheet_text


@read_once
def read_table(path: Path, sheet: str | None = None) -> Table:
    """All rows and columns. An unnamed first column is an index, and is left out."""
    require_whole_fit(path)
    for table in table_pieces(path, sheet, None):
        return table
    raise InputError(f"{path}: the table has no rows.")


def table_pieces(
    path: Path, sheet: str | None, used: Callable[[Table], list[str]] | None, size: int | None = None
) -> Iterator[Table]:
    """Consecutive rows, a few megabytes at a time, numbered as in the whole file. No piece is empty.

    Args:
        path: The file.
        sheet: A workbook's sheet, if several hold a table.
        used: From a piece, names the columns that will be read; others may be left out.
            With `None` there is one piece, of every row and column.
        size: Makes the pieces of text smaller than usual, in bytes.
    """

    def columns_used(cells: pd.DataFrame) -> list[str]:
        return list(cells.columns) if used is None else used(Table(str(path), _named_columns(cells, path)))

    container = container_at(path)
    require_sheets(container, path, sheet)
    if container == "parquet":
        with open_parquet(path) as file:
            read_cells = partial(file.cells, used and columns_used)
            for cells in refusing_totals(iter(read_cells()), read_cells, path, typed=True):
                if not (named := _named_columns(cells, path)).empty:
                    yield Table(str(path), named)
        return

    def read() -> DelimitedText:
        if container == "workbook":
            return DelimitedText(iter([sheet_text(whole_file(path), path, sheet)]), path)
        return DelimitedText(text_chunks(path, size), path)

    text = read()
    decimal_comma: bool | None = None
    pieces = text.cells(used and piece_size(size))
    for cells in refusing_totals(pieces, lambda: read().cells(piece_size(size)), path):
        if not (named := _named_columns(cells, path)).empty:
            if decimal_comma is None:  # until a number shows its mark
                decimal_comma = has_decimal_commas(named[columns_used(named)], text.delimiter)
            yield Table(str(path), named, bool(decimal_comma))


def _named_columns(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    kept = []
    for position, name in enumerate(cells.columns):
        if name and not re.fullmatch(r"Unnamed: 0(\.\d+)?", name):
            kept.append(position)
        elif not name and kept and (cells.iloc[:, position] != "").any():
            raise InputError(f"{path}: column {position + 1} has values but no name. Name it in the header.")
    cells = cells.iloc[:, kept]
    for name in cells.columns[cells.columns.duplicated()]:
        raise InputError(f"{path}: two columns are named {name}. Rename one.")
    return cells
