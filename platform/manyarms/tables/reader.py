"""The one reader of tables: CSV and its relatives, JSON lines, Parquet, xlsx and data frames.

The format is told from the content. A table that is read whole is read as a single piece.
"""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from manyarms.core.read_cache import read_once
from manyarms.errors import InputError
from manyarms.tables.delimited import DelimitedText
from manyarms.tables.files import (
    File,
    FilePart,
    container_at,
    open_parquet,
    require_whole_fit,
    text_blocks,
    text_head,
    whole_file,
)
from manyarms.tables.tables import LARGEST, NUMBER, Table
from manyarms.tables.workbooks import require_sheets, sheet_text

Columns: TypeAlias = Mapping[str, bool | None]
"""The columns to read, and whether each holds numbers, or `None` if that is not known.

If all are known, text comes parsed where it can be, as floats and as categories, which is many times faster.
"""

_CELLS_PER_PIECE = 2**19
_MAX_ROWS_PER_PIECE = 2**17
_BLOCKS_AT_ONCE = 32
_MEAN = re.compile(r"average:?|mean:?", re.IGNORECASE)
_TOTAL = re.compile(rf"(grand |sub)?totals?:?|sum:?|summe|gesamt|all|{_MEAN.pattern}", re.IGNORECASE)
_MIN_SUMMED = 5
_MAX_ROWS_OF_TOTALS = 4


@read_once
def read_table(path: Path, sheet: str | None = None) -> Table:
    """Read all rows and columns. An unnamed first column is an index, and is left out."""
    require_whole_fit(path)
    for table in TableFile(path, sheet).pieces(None):
        _refuse_subtotals(table)
        return table
    raise InputError(f"{path}: the table has no rows.")


class TableFile:
    """A table in a file, or in a part of one. `sheet` is needed only if several sheets hold a table."""

    def __init__(self, path: File, sheet: str | None = None) -> None:
        self._file = file = FilePart.of(path)
        container = container_at(file)
        require_sheets(container, file, sheet)
        self._sheet = sheet_text(whole_file(file), file.name, sheet) if container == "workbook" else ""
        self._head = text_head(file) if container == "text" else self._sheet[: 2**22]
        self._read = self._parquet_pieces if container == "parquet" else self._delimited_pieces
        if re.match(r'\s*\[\s*\{\s*"', self._head):
            raise InputError(f"{file}: this is a JSON array. Save it as JSON lines, CSV or Parquet.")
        if re.match(
            r'(\s*(#|//|```).*\n)*\s*\{\s*"', self._head
        ):  # a comment above is then refused by its row
            self._read = self._json_pieces

    def column_names(self) -> list[str]:
        """List the named columns. In JSON lines, they are the fields of the first records."""
        if self._read == self._parquet_pieces:
            with open_parquet(self._file) as parquet:
                return frame_columns(parquet.schema.empty_table(), self._file)
        if self._read == self._json_pieces:
            return frame_columns(_records(self._file, self._head.encode(), 1, None), self._file)
        return frame_columns(pd.DataFrame(columns=DelimitedText(self._head, self._file).header), self._file)

    def pieces(self, columns: Columns | None, size: int | None = None) -> Iterator[Table]:
        """Yield consecutive rows, a few megabytes at a time, numbered as in the file. No piece is empty.

        Args:
            columns: What is needed. With `None` there is one piece, of every row and column.
            size: Makes the pieces of a text file smaller than usual, in bytes.
        """
        for table in self._read(columns, size):
            if len(table.cells):
                # Reread all of a text file's columns, since an unused column may mark a row of totals.
                again = partial(self._read, columns if table.has_nulls else {}, size)
                _refuse_totals(table, None if self._file.start else again)
                if not (cells := _named_columns(table.cells, self._file)).empty:
                    yield replace(table, cells=cells)

    def _blocks(self, size: int | None) -> Iterator[bytes]:
        return iter([self._sheet.encode()]) if self._sheet else text_blocks(self._file, size)

    def _delimited_pieces(self, columns: Columns | None, size: int | None) -> Iterator[Table]:
        text = DelimitedText(self._head, self._file)
        blocks = self._blocks(size)
        if columns is None:
            large = iter(lambda: b"".join(itertools.islice(blocks, _BLOCKS_AT_ONCE)), b"")
            if parts := list(map(text.cells, text.rows(large, has_header=True))):
                cells = pd.concat(parts)
                yield Table(self._file.name, cells, text.has_decimal_commas(cells))
            return
        point = None  # the decimal mark, which is unknown until a number shows it
        for block in text.rows(blocks, has_header=not self._file.start):
            cells = None
            if columns and None not in columns.values() and not _may_end_in_totals(block):
                cells = text.typed_cells(block, columns, point or ".")
            if cells is None:
                cells = text.cells(block)
                point = point or ("," if text.has_decimal_commas(cells[list(columns)]) else None)
            point = point or ("." if any(_has_points(cells[name]) for name in columns) else None)
            yield Table(self._file.name, cells, point == ",")

    def _parquet_pieces(self, columns: Columns | None, size: int | None) -> Iterator[Table]:
        with open_parquet(self._file) as parquet:
            if columns is None:
                yield Table(self._file.name, _as_cells(parquet.read(), 1), has_nulls=True)
                return
            types = {field.name: str(field.type) for field in parquet.schema if field.name.strip() in columns}
            texts = [name for name, kind in types.items() if "string" in kind]
            has_lists = any("list" in kind for kind in types.values())
            rows = _rows_per_piece(parquet.values_per_row // 4 if has_lists else len(columns))
            for first, batch in parquet.batches(list(types), rows, texts):
                yield Table(self._file.name, _as_cells(batch, first), has_nulls=True)

    def _json_pieces(self, columns: Columns | None, size: int | None) -> Iterator[Table]:
        """Read a record from each line. A nested field is the column `outer.inner`."""
        first = 1
        for block in self._blocks(size) if columns else [b"".join(self._blocks(size))]:
            cells = _records(self._file, block, first, list(columns) if columns else None)
            yield Table(self._file.name, cells, has_nulls=True)
            first += block.count(b"\n")


def frame_columns(frame: pd.DataFrame | pa.Table, name: object) -> list[str]:
    """List the named columns of a table in memory."""
    return _named_columns(_as_cells(getattr(frame, "iloc", frame)[:0], 1), name).columns.tolist()


def frame_pieces(frame: pd.DataFrame | pa.Table, name: str, first: int, columns: Columns) -> Iterator[Table]:
    """Yield the pieces of a table in memory, whose first row has the number `first`."""
    rows = _rows_per_piece(len(columns))
    if isinstance(frame, pa.Table):
        frame = frame.select([column for column in frame.column_names if column.strip() in columns])
    for start in range(0, len(frame), rows):
        piece = getattr(frame, "iloc", frame)[start : start + rows]
        yield Table(name, _as_cells(piece, first + start), has_nulls=True)


def _has_points(column: pd.Series) -> bool:
    """Tell whether a column holds a number with a decimal point. Categories hold none."""
    if column.dtype == float:
        return bool((np.floor(column.to_numpy()) < column.to_numpy()).any())
    return column.dtype != "category" and bool(column.str.match(r"[-+]?[0-9]*\.[0-9]").any())


def _may_end_in_totals(block: bytes) -> bool:
    last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
    return bool(re.search(rb"(?i)\b(total|sum|summe|gesamt|average|mean)\b", last_line))


def _records(file: FilePart, block: bytes, first: int, wanted: list[str] | None) -> pd.DataFrame:
    with suppress(pa.ArrowInvalid):
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(block) + 1, 2**27))
        table = pyarrow.json.read_json(pa.BufferReader(block), options)
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        table = table.select([name for name in table.column_names if not wanted or name.strip() in wanted])
        # Arrow would rewrite dates and skip empty lines, and it takes only one type in a column.
        if table.num_rows == block.count(b"\n") and not any(map(pa.types.is_timestamp, table.schema.types)):
            return _as_cells(table, first).reindex(columns=wanted)
    records = {}
    for number, line in enumerate(io.BytesIO(block), first):
        if line.strip():
            with suppress(ValueError, RecursionError):
                records[number] = json.loads(line)
            if not isinstance(records.get(number), dict):
                raise InputError(f"{file}, row {number}: this is no JSON object. Put one on each line.")
    cells = pd.json_normalize(list(records.values())).set_axis(list(records))
    return cells.rename(columns=str.strip).reindex(columns=wanted)


def _rows_per_piece(width: int) -> int:
    return max(1, min(_MAX_ROWS_PER_PIECE, _CELLS_PER_PIECE // max(1, width)))


def _as_cells(rows: Any, first: int) -> pd.DataFrame:
    """Number a frame's or an Arrow table's rows. An index that has a name counts as columns."""
    cells = rows if isinstance(rows, pd.DataFrame) else rows.to_pandas(split_blocks=True, use_threads=False)
    if named := [name for name in cells.index.names if name is not None and name not in cells.columns]:
        cells = cells.reset_index(named)
    cells = cells.copy(deep=False)
    cells.index = pd.RangeIndex(first, first + len(cells))
    cells.columns = [str(name).strip() for name in cells.columns]
    return cells


def _named_columns(cells: pd.DataFrame, path: object) -> pd.DataFrame:
    """Leave out an unnamed index and empty columns, and refuse other unnamed or repeated columns."""
    kept = []
    for position, name in enumerate(cells.columns):
        if name and not re.fullmatch(r"Unnamed: 0(\.\d+)?", name):
            kept.append(position)
        elif not name and kept and (cells.iloc[:, position] != "").any():
            raise InputError(f"{path}: column {position + 1} has values but no name. Name it in the header.")
    cells = cells if len(kept) == cells.shape[1] else cells.iloc[:, kept]
    if not cells.columns.is_unique:
        twice = cells.columns[cells.columns.duplicated()][0]
        raise InputError(f"{path}: two columns are named {twice}. Rename one.")
    return cells


def _refuse_totals(piece: Table, from_start: Callable[[], Iterator[Table]] | None) -> None:
    """Raise an error if a piece of a table ends in a row of totals.

    Such a row shows two of three signs: a word such as "Total" that occurs nowhere else in its column, the
    only empty cell of a column, and a value that is its column's sum or mean.

    Args:
        piece: Consecutive rows of a table.
        from_start: Reads the table again, which is needed only if the piece shows a word or a gap.
            Without it, that alone is refused, and the caller must read the whole file to be sure.
    """
    cells = piece.cells
    for position in range(len(cells) - 1, -1, -1)[:_MAX_ROWS_OF_TOTALS]:
        row = cells.iloc[position]
        signs = {at: cell for at, cell in enumerate(row) if isinstance(cell, str) and _is_sign(cell, piece)}
        if any(not (cells.iloc[:position, at] == cell).any() for at, cell in signs.items()):
            last = cells.iloc[[position]].apply(_as_text).iloc[0]
            if from_start is None or _is_totals(last, piece.has_nulls, from_start()):
                raise InputError(f"{piece.name}, row {row.name}: this is a row of totals. Remove it.")
        if not any(signs.values()):
            break


def _refuse_subtotals(table: Table) -> None:
    """Refuse a table in which the rows that say "total" hold the sums of the rows between them."""
    for name in table.cells.select_dtypes(["string", "object", "category"]):
        if table.plain_numbers(name) is not None:
            continue
        rows = np.flatnonzero(_as_text(table.cells[name]).str.contains("total", case=False, regex=False))
        for _, other in table.cells.items() if len(rows) > 1 and rows[0] > 1 else ():
            numbers = _numbers(_as_text(other))
            totals = numbers[rows]
            sums = np.diff(numbers.cumsum()[rows], prepend=0) - totals
            if len(set(totals)) > 1 and np.allclose(sums, totals, 1e-4, 0):
                row = table.cells.index[rows[0]]
                raise InputError(f"{table.name}, row {row}: this is a row of subtotals. Remove all of them.")


def _is_sign(cell: str, piece: Table) -> bool:
    return bool(_TOTAL.fullmatch(cell)) if cell else not piece.has_nulls


def _is_totals(last: pd.Series, has_nulls: bool, pieces: Iterator[Table]) -> bool:
    """Return whether the row `last` shows two of the three signs of totals, given its table's other rows."""
    rows = 0
    repeated = np.zeros(len(last), bool)
    sums, largest, nonzero = np.zeros((3, len(last)))
    for piece in pieces:
        cells = piece.cells if piece.cells.shape[1] == len(last) else piece.cells[last.index]
        cells = cells.apply(_as_text)
        above = cells[cells.index < last.name]
        numbers = np.column_stack([_numbers(column) for _, column in above.items()])
        rows += len(above)
        repeated |= (cells[cells.index != last.name] == last.tolist()).any().to_numpy()
        sums += numbers.sum(axis=0)
        largest = np.maximum(largest, np.abs(numbers).max(axis=0, initial=0))
        nonzero += np.count_nonzero(numbers, axis=0)
    worded = any(map(_TOTAL.fullmatch, last[~repeated]))
    gapped = not has_nulls and "" in last[~repeated].tolist()
    totals = _numbers(last)
    # Mixed signs may sum to one of the values by chance, so without a word the sum must exceed them all.
    summed = (nonzero >= _MIN_SUMMED) & np.isclose(sums, totals, 1e-4, 0) & (worded | (abs(totals) > largest))
    if worded and any(map(_MEAN.fullmatch, last)):
        summed |= (nonzero >= _MIN_SUMMED) & np.isclose(sums / max(rows, 1), totals, 5e-3, 0)
    return rows >= _MIN_SUMMED and worded + gapped + bool(summed.any()) >= 2


def _as_text(column: pd.Series) -> pd.Series:
    """Convert every cell to text. Lists, records and bytes become what Python prints for them."""
    return (column.map(str) if column.dtype == object else column).astype("string[pyarrow]").fillna("")


def _numbers(cells: pd.Series) -> np.ndarray:
    """Parse cells as floats, with 0 for every cell that is no number."""
    text = cells.str.lower().str.replace(",", ".")
    numbers = pa.array(text.where(text.str.fullmatch(NUMBER), "0")).cast(pa.float64())
    return numbers.to_numpy().clip(-LARGEST, LARGEST)
