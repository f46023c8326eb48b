"""The dictionary's limits, and checks on its slots and extra data."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from manyarms_models import checks

LARGEST = 1e15
"""The largest magnitude accepted, so that a sum of `MAX_WIDTH` squares stays finite in float32."""
MAX_WIDTH = 2**16
_MAX_BYTES = 2**34
_BOOKKEEPING_BYTES = 12

Texts = list[str | None]


def check_size(entries: int, key_width: int, number_bytes: int = 4) -> None:
    """Refuse a store of more than 16 GiB, before any of it is allocated."""
    if key_width > MAX_WIDTH:
        raise ValueError(f"The keys are {key_width:,} wide; they may be at most {MAX_WIDTH:,}.")
    if (size := entries * ((key_width + 1) * number_bytes + _BOOKKEEPING_BYTES)) > _MAX_BYTES:
        raise ValueError(
            f"{entries:,} keys of width {key_width:,} need {size // 2**30:,} GiB, "
            f"and the limit is {_MAX_BYTES // 2**30}. Lower the capacity or the width."
        )


as_numbers = partial(checks.as_floats, limit=LARGEST)
as_values = partial(checks.as_values, limit=LARGEST)


def as_rows(name: str, given: Any, width: int, dtype: np.dtype) -> tuple[np.ndarray, bool]:
    """Convert one vector or a batch to (rows, width), and tell whether it was a batch."""
    array = checks.as_features(name, given, width, dtype=dtype, limit=LARGEST)
    return array.reshape(-1, width), array.ndim == 2


def as_indices(name: str, given: Any, count: int, rows: int | None = None) -> np.ndarray:
    """Check slot or action numbers, which must be below `count`. A single number is repeated `rows` times."""
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold whole numbers only.")
    if array.ndim > 1 or (array.ndim == 1 and rows not in (None, len(array))):
        wanted = "a list" if rows is None else f"one for each of the {rows} row(s)"
        raise ValueError(f"{name} has shape {array.shape}; give one number, or {wanted}.")
    if (unknown := array[(array < 0) | (array >= count)]).size:
        known = f"they go from 0 to {count - 1}" if count else "there are none yet"
        raise ValueError(f"Unknown {name} {unknown[0]}: {known}.")
    return np.full(array.size if rows is None else rows, array, np.int64)


def as_extras(given: Any, rows: int, *, batch: bool) -> Texts | None:
    """Convert each row's extra data to JSON text, so that the caller's later changes do not affect it."""
    if given is None:
        return None
    items = _plain(given) if batch else [given]
    if isinstance(items, str | bytes) or not isinstance(items, Sequence) or len(items) != rows:
        raise ValueError(f"extras must be a list with one item for each of the {rows} key(s).")
    texts: Texts = []
    for row, item in enumerate(items):
        try:
            texts.append(None if item is None else json.dumps(item, default=_for_json))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(
                f"extras[{row}] cannot be stored: {error}. Give JSON values or arrays."
            ) from None
    return texts


def _plain(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else item


def _for_json(item: Any) -> Any:
    if (plain := _plain(item)) is item:
        raise TypeError(f"it holds a {type(item).__name__}")
    return plain
