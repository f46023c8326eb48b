"""Columns: one field of all rows, stored as an array or as sequences of unequal length."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from manyarms.errors import SettingError

_MAX_CLASSES = 2**20
IGNORED = -100
"""The target of a padded position, as in torch."""


@dataclass(frozen=True)
class Ragged:
    """Sequences stored end to end. Indexing by row numbers pads them to the longest of those rows."""

    values: np.ndarray  # (all positions, ...)
    lengths: np.ndarray
    fill: int = 0

    @classmethod
    def of(cls, column: "Column") -> Self:
        """Convert a column. An array's second axis holds the positions."""
        if isinstance(column, np.ndarray):
            return cls(column.reshape(-1, *column.shape[2:]), np.full(len(column), column.shape[1]))
        return cls(column.values, column.lengths)

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that padding all rows would give."""
        return (len(self), int(self.lengths.max()), *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        return self.values.ndim + 1

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        positions = np.arange(self.lengths[rows].max(initial=0))
        real = positions < self.lengths[rows, None]
        padded = np.full((*real.shape, *self.values.shape[1:]), self.fill, self.dtype)
        padded[real] = self.values[(self._starts[rows, None] + positions)[real]]
        return padded


Column = np.ndarray | Ragged


def values_of(column: Column) -> np.ndarray:
    """Return all of a column's numbers, with no padding."""
    return column.values if isinstance(column, Ragged) else column


def as_column(rows: Any) -> Column:
    """Convert an array or tensor of rows, or a list of rows, or raise `ValueError`."""
    if isinstance(rows, np.ndarray) and rows.dtype == object:
        rows = list(rows)
    if not isinstance(rows, list | tuple):
        if (array := as_array(rows)).ndim == 0:
            raise ValueError("expected rows, but got a single number")
        return array
    arrays = [as_array(row) for row in rows]
    shapes = {array.shape for array in arrays}
    if len(shapes) <= 1:
        return as_array(arrays)
    if () in shapes or len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(
            f"its rows have shapes such as {min(shapes)} and {max(shapes)}; only the first axis may vary"
        )
    if 0 in (lengths := [len(array) for array in arrays]):
        raise ValueError(f"example {lengths.index(0)} is an empty sequence")
    return Ragged(as_array(np.concatenate(arrays)), np.array(lengths))


def as_array(values: Any) -> np.ndarray:
    """Convert numbers to an array in single precision, or raise `ValueError`."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        held = {"U": "text", "S": "text", "O": "gaps or other objects"}.get(array.dtype.kind, array.dtype)
        raise ValueError(f"it holds {held}, not numbers")
    return array.astype({"f": np.float32, "c": np.complex64}.get(array.dtype.kind, array.dtype), copy=False)


def is_continuous(column: Column) -> bool:
    """Tell whether a column holds real or complex numbers, rather than integers."""
    return column.dtype.kind in "fc"


def as_classes(y: Column, key: str) -> tuple[Column, int]:
    """Convert targets to class numbers, and count the classes. `key` is the setting to name in errors."""
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        y = y[:, 0]
    values = values_of(y)
    valid = ((values >= 0) | (values == IGNORED) & (y.ndim > 1)) & (values % 1 == 0)
    if not valid.all() or values.max() >= _MAX_CLASSES:
        advice = "Number classes from 0, or give floats to regress."
        raise SettingError(key, f"its targets run from {values.min()} to {values.max()}. {advice}")
    whole = values.astype(np.int64)
    classes = max(2, int(values.max()) + 1)
    return Ragged(whole, y.lengths, IGNORED) if isinstance(y, Ragged) else whole, classes


def concatenate(columns: Sequence[Column]) -> Column:
    """Join columns whose rows differ at most in length."""
    arrays = [column for column in columns if isinstance(column, np.ndarray)]
    if len(arrays) == len(columns) and len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    parts = list(map(Ragged.of, columns))
    return Ragged(np.concatenate([p.values for p in parts]), np.concatenate([p.lengths for p in parts]))


def side_by_side(columns: Iterable[Column]) -> np.ndarray:
    """Flatten the columns and concatenate them, into one float vector for each row."""
    flat = [np.asarray(column).reshape(len(column), -1) for column in columns]
    return np.concatenate(flat, axis=1, dtype=np.float32)


def first_non_finite(column: Column) -> int | None:
    """Find the first row that holds NaN or infinity."""
    if (finite := np.isfinite(values_of(column))).all():
        return None
    index = np.argwhere(~finite)[0, 0]
    return int(column.lengths.cumsum().searchsorted(index, "right") if isinstance(column, Ragged) else index)
