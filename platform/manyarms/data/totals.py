"""Noticing a row of totals under a table, which would otherwise be read as data."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from manyarms.data.tables import LARGEST, NUMBER, as_float_array
from manyarms.errors import InputError

_TOTAL = r"(grand |sub)?totals?:?|sum:?|summe|gesamt|average:?|mean:?"
_MIN_SUMMED = 5


def refusing_totals(
    pieces: Iterator[pd.DataFrame], read_again: Callable[[], Iterator[pd.DataFrame]], path: Path
) -> Iterator[pd.DataFrame]:
    """The pieces, with an error in place of the last if it ends in totals.

    A last row is one of totals if it shows two of three signs: the word, a gap in a column that has no other,
    and a column's sum. The table is read again only if it may show one of the first two.
    """
    if (cells := next(pieces, None)) is None:
        return
    gaps = 0
    for following in pieces:
        gaps += (cells == "").sum().to_numpy()
        yield cells
        cells = following
    gaps += (cells == "").sum().to_numpy()
    last = cells.iloc[-1]
    gapped = bool(((last == "").to_numpy(bool) & (gaps == 1)).any())
    if (gapped or _says_total(last).any()) and _is_totals(last, gapped, read_again()):
        raise InputError(f"{path}, row {last.name}: this is a row of totals, not of data. Remove it.")
    yield cells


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
    worded = bool((_says_total(last) & ~repeated).any())
    totals = _numbers(last)
    # Numbers of both signs may add up to one of them by chance, but hardly to one beyond them all.
    summed = (nonzero >= _MIN_SUMMED) & np.isclose(sums, totals, 1e-4, 0) & (worded | (abs(totals) > largest))
    return rows >= _MIN_SUMMED and worded + gapped + bool(summed.any()) >= 2


def _says_total(row: pd.Series) -> np.ndarray:
    return row.str.lower().str.fullmatch(_TOTAL).to_numpy(bool)


def _numbers(cells: pd.Series) -> np.ndarray:
    """With 0 for every cell that is no number."""
    text = cells.str.lower().str.replace(",", ".")
    return as_float_array(text.where(text.str.fullmatch(NUMBER), "0")).clip(-LARGEST, LARGEST)
