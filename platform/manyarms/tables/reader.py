"""The one reader of tables: CSV and its relatives, JSON lines, Parquet, xlsx and data frames.

The format is told from the content. A table that is read whole is read as a single piece.
"""

import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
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
    require_whole_fit,
    text_blocks,
    text_head,
    whole_file,
)
from manyarms.tables.parquet import open_parquet
from manyarms.tables.tables import LARGEST, NUMBER, Table, as_float_array, has_decimal_commas
from manyarms.tables.workbooks import require_sheets, sheet_text

Used: TypeAlias = Callable[[Table], Collection[str]]
"""Names the columns that will be read, given a table without rows. The others may be left out.

A dict also says of each column whether it holds numbers. Text then comes parsed where it can be, as floats
and as categories, which is many times faster.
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
    for table in table_pieces(path, sheet, None):
        _refuse_subtotals(table)
        return table
    raise InputError(f"{path}: the table has no rows.")


def table_pieces(
    path: File, sheet: str | None, used: Used | None, size: int | None = None
) -> Iterator[Table]:
    """Yield consecutive rows, a few megabytes at a time, numbered as in the file. No piece is empty.

    Args:
        path: The file, or a part of it.
        sheet: A workbook's sheet, if several hold a table.
        used: Chooses the columns. With `None` there is one piece, of every row and column.
        size: Makes the pieces of a text file smaller than usual, in bytes.
    """
    file = FilePart.of(path)
    container = container_at(file)
    require_sheets(container, file, sheet)
    workbook = sheet_text(whole_file(file), file.name, sheet) if container == "workbook" else None
    head = text_head(file) if container == "text" else workbook

    def read(used: Used | None) -> Iterator[Table]:
        if head is None:
            return _parquet_pieces(file, used)
        blocks = text_blocks(file, size) if workbook is None else iter([workbook.encode()])
        if re.match(r'\s*\[\s*\{\s*"', head):
            raise InputError(f"{file}: this is a JSON array. Save it as JSON lines, CSV or Parquet.")
        if re.match(r'(\s*(#|//|```).*\n)*\s*\{\s*"', head):  # a comment above is then refused by its row
            return _json_pieces(file, head, blocks, used)
        return _delimited_pieces(file, head[: 2**22], blocks, used)

    for table in read(used):
        if len(table.cells):
            # Text is read again as text, since a row of totals may be known by a cell that was not used.
            again = used if table.has_nulls else lambda header: list(header.cells)
            _refuse_totals(table, None if file.start else partial(read, again))
            if not (named := table.with_cells(_named_columns(table.cells, file))).cells.empty:
                yield named


def frame_pieces(frame: pd.DataFrame | pa.Table, name: str, first: int, used: Used) -> Iterator[Table]:
    """Yield the pieces of a table in memory, whose first row has the number `first`."""
    is_arrow = isinstance(frame, pa.Table)
    header = _as_cells(frame.slice(0, 0) if is_arrow else frame.iloc[:0], 1)
    wanted = used(Table(name, _named_columns(header, name)))
    rows = _rows_per_piece(len(wanted))
    if is_arrow:
        frame = frame.select([column for column in frame.column_names if column.strip() in wanted])
    for start in range(0, len(frame), rows):
        piece = frame.slice(start, rows) if is_arrow else frame.iloc[start : start + rows]
        yield Table(name, _as_cells(piece, first + start), has_nulls=True)


def _delimited_pieces(
    file: FilePart, head: str, blocks: Iterator[bytes], used: Used | None
) -> Iterator[Table]:
    text = DelimitedText(head, file)
    if used is None:
        large = iter(lambda: b"".join(itertools.islice(blocks, _BLOCKS_AT_ONCE)), b"")
        if parts := list(map(text.cells, text.rows(large, has_header=True))):
            cells = pd.concat(parts)
            yield Table(file.name, cells, bool(has_decimal_commas(cells, text.delimiter)))
        return
    wanted = used(Table(file.name, _named_columns(pd.DataFrame(columns=text.header), file)))
    numeric = wanted if isinstance(wanted, Mapping) else {}
    comma: bool | None = None  # unknown until a number shows its decimal mark
    for block in text.rows(blocks, has_header=not file.start):
        cells = None
        if numeric and not _may_end_in_totals(block):
            cells = text.typed_cells(block, numeric, "," if comma else ".")
        if cells is None:
            cells = text.cells(block)
            comma = has_decimal_commas(cells[list(wanted)], text.delimiter) if comma is None else comma
        elif comma is None and any(_has_fraction(cells[name]) for name in numeric if numeric[name]):
            comma = False
        yield Table(file.name, cells, bool(comma))


def _has_fraction(numbers: pd.Series) -> bool:
    return bool((np.floor(numbers.to_numpy()) < numbers.to_numpy()).any())


def _may_end_in_totals(block: bytes) -> bool:
    last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
    return bool(re.search(rb"(?i)\b(total|sum|summe|gesamt|average|mean)\b", last_line))


def _parquet_pieces(file: FilePart, used: Used | None) -> Iterator[Table]:
    with open_parquet(file) as parquet:
        if used is None:
            yield Table(file.name, _as_cells(parquet.read(), 1), has_nulls=True)
            return
        wanted = used(Table(file.name, _named_columns(_as_cells(parquet.schema.empty_table(), 1), file)))
        columns = [name for name in parquet.names if name.strip() in wanted]
        texts = [name for name in columns if "string" in str(parquet.schema.field(name).type)]
        has_lists = any("list" in str(parquet.schema.field(name).type) for name in columns)
        rows = _rows_per_piece(parquet.values_per_row // 4 if has_lists else len(wanted))
        for first, batch in parquet.batches(columns, rows, texts):
            yield Table(file.name, _as_cells(batch, first), has_nulls=True)


def _json_pieces(file: FilePart, head: str, blocks: Iterable[bytes], used: Used | None) -> Iterator[Table]:
    """Read a record from each line. A nested field is the column `outer.inner`."""
    wanted = used and list(used(Table(file.name, _records(file, head.encode(), 1, None).iloc[:0])))
    first = 1
    for block in blocks if used else [b"".join(blocks)]:
        yield Table(file.name, _records(file, block, first, wanted), has_nulls=True)
        first += block.count(b"\n")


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


def _refuse_totals(piece: Table, read_again: Callable[[], Iterator[Table]] | None) -> None:
    """Refuse a piece that ends in a row of totals.

    Such a row shows two of three signs: a word such as Total that its column does not otherwise hold, a gap
    in a column that has no other, and a column's sum or mean.

    Args:
        piece: Consecutive rows of a table.
        read_again: Reads the table from its start, which is needed only if the piece shows a word or a gap.
            Without it, that alone is refused, and the caller must read the whole file to be sure.
    """
    cells = piece.cells
    for position in range(len(cells) - 1, -1, -1)[:_MAX_ROWS_OF_TOTALS]:
        row = cells.iloc[position]
        signs = {at: cell for at, cell in enumerate(row) if isinstance(cell, str) and _is_sign(cell, piece)}
        if any(not (cells.iloc[:position, at] == cell).any() for at, cell in signs.items()):
            last = _as_text(cells.iloc[[position]]).iloc[0]
            if read_again is None or _is_totals(last, piece.has_nulls, read_again()):
                raise InputError(f"{piece.name}, row {row.name}: this is a row of totals. Remove it.")
        if not any(signs.values()):
            break


def _refuse_subtotals(table: Table) -> None:
    """Refuse a table in which the rows that say "total" hold the sums of the rows between them."""
    texts = table.cells.select_dtypes(["string", "object", "category"])
    for _, column in _as_text(texts).items():
        rows = np.flatnonzero(column.str.contains("total", case=False, regex=False))
        if len(rows) < 2 or rows[0] < 2:
            continue
        for _, other in _as_text(table.cells).items():
            numbers = _numbers(other)
            totals = numbers[rows]
            sums = np.diff(numbers.cumsum()[rows], prepend=0) - totals
            if len(set(totals)) > 1 and np.allclose(sums, totals, 1e-4, 0):
                row = table.cells.index[rows[0]]
                raise InputError(f"{table.name}, row {row}: this is a row of subtotals. Remove all of them.")


def _is_sign(cell: str, piece: Table) -> bool:
    return bool(_TOTAL.fullmatch(cell)) if cell else not piece.has_nulls


def _is_totals(last: pd.Series, has_nulls: bool, pieces: Iterator[Table]) -> bool:
    rows = 0
    repeated = np.zeros(len(last), bool)
    sums, largest, nonzero = np.zeros((3, len(last)))
    for piece in pieces:
        cells = _as_text(piece.cells if piece.cells.shape[1] == len(last) else piece.cells[last.index])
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
    # Numbers of both signs may add up to one of them by chance, but hardly to one beyond them all.
    summed = (nonzero >= _MIN_SUMMED) & np.isclose(sums, totals, 1e-4, 0) & (worded | (abs(totals) > largest))
    if worded and any(map(_MEAN.fullmatch, last)):
        summed |= (nonzero >= _MIN_SUMMED) & np.isclose(sums / max(rows, 1), totals, 5e-3, 0)
    return rows >= _MIN_SUMMED and worded + gapped + bool(summed.any()) >= 2


def _as_text(cells: pd.DataFrame) -> pd.DataFrame:
    """Convert every cell to text. Lists, records and bytes become what Python prints for them."""
    printed = cells.apply(lambda column: column.map(str) if column.dtype == object else column)
    return printed.astype("string[pyarrow]").fillna("")


def _numbers(cells: pd.Series) -> np.ndarray:
    """Parse cells as floats, with 0 for every cell that is no number."""
    text = cells.str.lower().str.replace(",", ".")
    return as_float_array(text.where(text.str.fullmatch(NUMBER), "0")).clip(-LARGEST, LARGEST)
