"""Checking callers' arrays, and bringing them to the one form that the kernels take."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from manyarms_models.compiling import compiled

LARGEST = 1e15
"""The squares of `MAX_WIDTH` such numbers still add up in float32."""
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


def as_numbers(name: str, given: Any, dtype: np.dtype) -> np.ndarray:
    """A contiguous array of finite numbers. It may be the caller's own: never write to it."""
    array = _as_array(name, given, "biuf", "real numbers")
    if array.dtype != dtype or not array.flags.c_contiguous:
        with np.errstate(over="ignore"):
            converted = array.astype(dtype, order="C")
    else:
        converted = array
    if (position := _first_unusable(converted.reshape(-1))) >= 0:
        index = [int(axis) for axis in np.unravel_index(position, array.shape)]
        raise ValueError(
            f"{name}{index or ''} is {array[tuple(index)]}; it must be finite and within ±{LARGEST:g}."
        )
    return converted


def as_rows(name: str, given: Any, width: int, dtype: np.dtype) -> tuple[np.ndarray, bool]:
    """One vector or a batch of them as (rows, width), and whether it was a batch."""
    array = as_numbers(name, given, dtype)
    if array.ndim not in (1, 2) or array.shape[-1] != width:
        raise ValueError(f"{name} has shape {array.shape}; it must be ({width},), or (rows, {width}).")
    return array.reshape(-1, width), array.ndim == 2


def as_values(name: str, given: Any, rows: int, dtype: np.dtype) -> np.ndarray:
    array = as_numbers(name, given, dtype)
    if array.size != rows or array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {array.shape}; give one number for each of the {rows} row(s).")
    return array.reshape(rows)


def as_indices(name: str, given: Any, count: int, rows: int | None = None) -> np.ndarray:
    """Numbers of slots or actions, each below `count`. With `rows`, a single one stands for every row."""
    array = _as_array(name, given, "iu", "whole numbers")
    if array.ndim > 1 or (array.ndim == 1 and rows not in (None, len(array))):
        wanted = "a list" if rows is None else f"one for each of the {rows} row(s)"
        raise ValueError(f"{name} has shape {array.shape}; give one number, or {wanted}.")
    if (unknown := array[(array < 0) | (array >= count)]).size:
        known = f"they go from 0 to {count - 1}" if count else "there are none yet"
        raise ValueError(f"Unknown {name} {unknown[0]}: {known}.")
    return np.full(array.size if rows is None else rows, array, np.int64)


def as_extras(given: Any, rows: int, *, batch: bool) -> Texts | None:
    """Each row's extra data as JSON text, which no later change to the caller's objects can reach."""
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


def _as_array(name: str, given: Any, kinds: str, what: str) -> np.ndarray:
    if isinstance(given, torch.Tensor):
        given = (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    try:
        array = np.asarray(given)
        if array.dtype.kind in kinds or not array.size:
            return array
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} must hold {what} only, in rows of equal length.")


def _plain(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else item


def _for_json(item: Any) -> Any:
    if (plain := _plain(item)) is item:
        raise TypeError(f"it holds a {type(item).__name__}")
    return plain


@compiled
def _first_unusable(numbers: np.ndarray) -> int:
    for position in range(len(numbers)):
        if not abs(numbers[position]) <= LARGEST:
            return position
    return -1
