"""Refusing rows of totals and subtotals, which would otherwise be read as data."""

import re
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from manyarms.errors import InputError
from manyarms.tables.tables import LARGEST, NUMBER, Table, as_float_array

_MEAN = re.compile(r"average:?|mean:?", re.IGNORECASE)
_TOTAL = re.compile(rf"(grand |sub)?totals?:?|sum:?|summe|gesamt|all|{_MEAN.pattern}", re.IGNORECASE)
_MIN_SUMMED = 5
_MAX_ROWS_OF_TOTALS = 4


def refuse_totals(piece: Table, read_again: Callable[[], Iterator[Table]] | None) -> None:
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


def refuse_subtotals(table: Table) -> None:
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
