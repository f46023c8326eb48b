"""Noticing a row of totals under a table, which would otherwise be read as data."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from manyarms.errors import InputError
from manyarms.tables.tables import LARGEST, NUMBER, as_float_array

_MEAN = r"average:?|mean:?"
_TOTAL = rf"(grand |sub)?totals?:?|sum:?|summe|gesamt|all|{_MEAN}"
_MIN_SUMMED = 5
_MAX_ROWS_OF_TOTALS = 4


def refusing_totals(
    pieces: Iterator[pd.DataFrame],
    read_again: Callable[[], Iterator[pd.DataFrame]],
    path: Path,
    *,
    typed: bool = False,
) -> Iterator[pd.DataFrame]:
    """The pieces, with an error in place of the last if it ends in totals.

    A row at the end is one of totals if it shows two of three signs: the word, a gap in a column that has no
    other, and a column's sum or mean. The table is read again only if it may show one of the first two.
    Cells that are `typed`, and not all text, are not searched for gaps.
    """
    if (cells := next(pieces, None)) is None:
        return
    gaps = np.zeros(cells.shape[1], int)
    for following in pieces:
        gaps += 0 if typed else (cells == "").sum().to_numpy(int)
        yield cells
        cells = following
    gaps += 0 if typed else (cells == "").sum().to_numpy(int)
    for _, row in _as_text(cells.iloc[::-1][:_MAX_ROWS_OF_TOTALS]).iterrows():
        gapped = bool(((row == "").to_numpy(bool) & (gaps == 1)).any())
        worded = _says(_TOTAL, row).any()
        if (gapped or worded) and _is_totals(row, gapped, map(_as_text, read_again())):
            raise InputError(f"{path}, row {row.name}: this is a row of totals, not of data. Remove it.")
        if not worded:
            break
    yield cells


def _as_text(cells: pd.DataFrame) -> pd.DataFrame:
    """Lists, records and bytes become what Python prints for them."""
    return (
        cells.apply(lambda column: column.map(str) if column.dtype == object else column)
        .astype("string[pyarrow]")
        .fillna("")
    )


def _is_totals(last: pd.Series, gapped: bool, pieces: Iterator[pd.DataFrame]) -> bool:
    rows = 0
    repeated = np.zeros(len(last), bool)
    sums, largest, nonzero = np.zeros((3, len(last)))
    for cells in pieces:
        above = cells[cells.index < last.name]
        numbers = np.column_stack([_numbers(column) for _, column in above.items()])
        rows += len(above)
        repeated |= (above == last.tolist()).any().to_numpy()
        sums += numbers.sum(axis=0)
        largest = np.maximum(largest, np.abs(numbers).max(axis=0, initial=0))
        nonzero += np.count_nonzero(numbers, axis=0)
    worded = bool((_says(_TOTAL, last) & ~repeated).any())
    totals = _numbers(last)
    # Numbers of both signs may add up to one of them by chance, but hardly to one beyond them all.
    summed = (nonzero >= _MIN_SUMMED) & np.isclose(sums, totals, 1e-4, 0) & (worded | (abs(totals) > largest))
    if worded and _says(_MEAN, last).any():
        summed |= (nonzero >= _MIN_SUMMED) & np.isclose(sums / max(rows, 1), totals, 5e-3, 0)
    return rows >= _MIN_SUMMED and worded + gapped + bool(summed.any()) >= 2


def _says(words: str, row: pd.Series) -> np.ndarray:
    return row.str.lower().str.fullmatch(words).to_numpy(bool)


def _numbers(cells: pd.Series) -> np.ndarray:
    """With 0 for every cell that is no number."""
    text = cells.str.lower().str.replace(",", ".")
    return as_float_array(text.where(text.str.fullmatch(NUMBER), "0")).clip(-LARGEST, LARGEST)
