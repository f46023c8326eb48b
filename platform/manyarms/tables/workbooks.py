"""A sheet of an xlsx workbook as delimited text, so that its cells are understood as a CSV file's are."""

import csv
import functools
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.tables.files import Container, File, require_fit
from manyarms_models.extras import optional

_MAX_CELLS = 2**27
_SAMPLE_ROWS = 200
_MERGED_DOWN = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):\1(\d+)"')


@functools.lru_cache(maxsize=1)  # a log is read three times, and a workbook slowly
def sheet_text(content: bytes, path: str, sheet: str | None) -> str:
    """Convert a sheet to lines with tabs between cells. `sheet` is needed only if several hold a table."""
    _require_xlsx(content, path)
    openpyxl = optional("openpyxl", f"Reading {path}")

    def opened(*, computed: bool) -> closing[Any]:
        return closing(openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=computed))

    try:
        # openpyxl warns of styles
        with warnings.catch_warnings(action="ignore"), opened(computed=False) as book:
            name = _chosen(book, path, sheet)
            rows = _values(book[name], path)
            if formulas := list(_formulas(rows)):
                with opened(computed=True) as results:
                    rows = _values(results[name], path)
            _fill_merged(rows, book[name], openpyxl.utils.column_index_from_string)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part causes
        raise InputError(f"{path}: the workbook is damaged ({error}).") from None
    if formulas and not any(_is_filled(rows, *place) for place in formulas):
        raise InputError(
            f"{path}, row {formulas[0][0] + 1}: the formulas have no results. Open the workbook and save it."
        )

    text = io.StringIO()
    width = max(map(len, rows), default=0)
    padded = ([*row, *[None] * (width - len(row))] for row in rows)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(padded)
    return text.getvalue()


def require_sheets(container: Container, path: File, sheet: str | None) -> None:
    if sheet is not None and container != "workbook":
        raise SettingError("data.sheet", f"{path} is no workbook, so it has no sheets; remove it.")


def is_workbook(path: Path) -> bool:
    """Tell whether a file is xlsx, and not some other zip archive."""
    return bool(_parts(path))


def _parts(file: Path | io.BytesIO) -> list[zipfile.ZipInfo]:
    """List the members of a workbook's archive. Any other file has none."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.infolist() if "xl/workbook.xml" in archive.namelist() else []
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return []


def _require_xlsx(content: bytes, path: str) -> None:
    if not (parts := _parts(io.BytesIO(content))):
        raise InputError(
            f"{path}: this is a zip archive, or a workbook that is damaged, has a password or is no xlsx. "
            "Save the table as xlsx, CSV or Parquet."
        )
    require_fit(sum(part.file_size for part in parts), path)


def _chosen(book: Any, path: str, wanted: str | None) -> str:
    names = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        for name in names:
            if name.strip().casefold() == wanted.strip().casefold():
                return name
        raise SettingError("data.sheet", f"{path} has no sheet {wanted}. {did_you_mean(wanted, names)}")
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tables = [
        sheet.title
        for sheet in visible
        if sum(sum(value is not None for value in row) > 1 for row in islice(_rows(sheet), _SAMPLE_ROWS)) > 1
    ]
    if len(tables) > 1:
        raise SettingError("data.sheet", f"{path} has tables in the sheets {', '.join(tables)}. Name one.")
    if not tables and len(names) > len(visible):
        raise SettingError(
            "data.sheet", f"no visible sheet of {path} has a table. Name one of {', '.join(names)}."
        )
    return (tables or names)[0]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """Yield each row without the empty cells at its end."""
    sheet.reset_dimensions()  # some programs state a wrong size, and rows beyond it would be dropped
    for cells in sheet.iter_rows(values_only=True):
        row = list(cells)
        while row and row[-1] is None:
            row.pop()
        yield row


def _values(sheet: Any, path: str) -> list[list[Any]]:
    rows = []
    width = 1
    for row in _rows(sheet):
        rows.append(row)
        if len(rows) * (width := max(width, len(row))) > _MAX_CELLS:
            raise InputError(
                f"{path}, row {len(rows)}: by here the sheet spans over {_MAX_CELLS:,} cells, the limit. "
                "Clear any stray cell far from the table."
            )
    return rows


def _fill_merged(rows: list[list[Any]], sheet: Any, column_number: Callable[[str], int]) -> None:
    """Copy the value of a cell that is merged down a column into each of its rows."""
    with sheet._get_source() as source:  # openpyxl tells of merged cells only if it holds every cell's style
        merged = _MERGED_DOWN.findall(source.read())
    for letters, first, last in merged:
        top = int(first) - 1
        column = column_number(letters.decode()) - 1
        if top < len(rows) and _is_filled(rows, top, column):
            # An empty row only makes the first one taller.
            for row in filter(None, rows[top + 1 : int(last)]):
                row += [None] * (column + 1 - len(row))
                row[column] = rows[top][column]


def _formulas(rows: list[list[Any]]) -> Iterator[tuple[int, int]]:
    for number, row in enumerate(rows):
        for column, value in enumerate(row):
            if value.startswith("=") if isinstance(value, str) else type(value).__name__.endswith("Formula"):
                yield number, column


def _is_filled(rows: list[list[Any]], number: int, column: int) -> bool:
    return column < len(rows[number]) and rows[number][column] is not None
