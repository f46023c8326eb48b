"""Checks on arguments. Each returns the value in plain form or raises `ValueError`."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

LARGEST = 1e50
"""Inputs beyond this are refused, so that their products stay finite."""

_FLOAT64: np.dtype = np.dtype(np.float64)
_MAX_DENSE_ENTRIES = 2**29


def whole_number(name: str, value: object, *, at_least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(f"{name} is {value!r}; it must be a whole number, {at_least} or more.")
    return int(value)


def number(name: str, value: object, *, at_least: float = -math.inf, at_most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; it must be a finite number.")
    if float(value) < at_least:
        raise ValueError(f"{name} is {value!r}; it must be {at_least:g} or more.")
    if float(value) > at_most:
        raise ValueError(f"{name} is {value!r}; it must be at most {at_most:g}.")
    return float(value)


def one_of(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(options)}.")
    return value


def seed_or_entropy(seed: object) -> int:
    """Return the given seed, or a new random one for `None`."""
    if seed is None:
        return int(np.random.default_rng().integers(2**63))
    return whole_number("seed", seed, at_least=0)


def actions(chosen: np.ndarray, observations: int, count: int) -> np.ndarray:
    """Check that a policy's `act` returned one of `count` discrete actions for each observation."""
    whole = chosen.shape == (observations,) and chosen.dtype.kind in "iub"
    if not whole or chosen.min() < 0 or chosen.max() >= count:
        raise ValueError(
            f"For {observations} observations act gave {chosen!r}. "
            f"It must give a whole number from 0 to {count - 1} for each."
        )
    return chosen


def as_floats(name: str, values: Any, dtype: np.dtype = _FLOAT64, limit: float = LARGEST) -> np.ndarray:
    """Convert an array, list, tensor, DataFrame or sparse matrix to a contiguous array of finite numbers.

    Args:
        name: What to call the values in an error.
        values: Real numbers, in rows of equal length.
        dtype: The result's type.
        limit: The largest magnitude that is accepted.

    Returns:
        An array that may be the caller's own: never write to it.

    Raises:
        ValueError: If a value is not a number, is not finite, or lies beyond `limit`.
    """
    array = values
    if type(values) is not np.ndarray or values.dtype is not dtype or not values.flags.c_contiguous:
        values = _to_numpy(name, values)
        if values.dtype.itemsize > dtype.itemsize:
            _require_within(name, values, limit)  # check before the cast, which could overflow
        array = np.asarray(values, dtype, order="C")
    if not float(np.vdot(array, array)) <= limit * limit:  # one fast pass accepts nearly every valid input
        _require_within(name, array, limit)
    return array


def as_features(
    name: str,
    values: Any,
    features: int,
    ranks: tuple[int, ...] = (1, 2),
    dtype: np.dtype = _FLOAT64,
    limit: float = LARGEST,
) -> np.ndarray:
    """Like `as_floats`, for an array with one of `ranks` axes, of which the last holds the features."""
    array = as_floats(name, values, dtype, limit)
    if array.ndim not in ranks or array.shape[-1] != features:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise ValueError(
            f"{name} has shape {array.shape}; it must be {wanted} with {features} features on the last axis."
        )
    return array


def as_values(
    name: str, values: Any, rows: int, dtype: np.dtype = _FLOAT64, limit: float = LARGEST
) -> np.ndarray:
    """Like `as_floats`, for one number a row. The result has the shape (rows,)."""
    array = as_floats(name, values, dtype, limit)
    if array.size != rows or array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {array.shape}; give one for each of the {rows} row(s).")
    return array.reshape(rows)


def as_reward(reward: Any, limit: float = LARGEST) -> float:
    """Convert one reward to a float.

    Args:
        reward: A number, or an array or tensor that holds one.
        limit: The largest magnitude that is accepted.

    Returns:
        The reward.

    Raises:
        ValueError: If it is not one finite number within `limit`.
    """
    if isinstance(reward, (float, int)) and abs(reward) <= limit:
        return float(reward)
    return float(as_values("reward", reward, 1, limit=limit)[0])


def _to_numpy(name: str, values: Any) -> np.ndarray:
    """Convert values, such as a tensor or a sparse matrix, to numpy without importing their library."""
    if hasattr(values, "toarray") or getattr(values, "is_sparse", False) is True:
        if math.prod(values.shape) > _MAX_DENSE_ENTRIES:
            raise ValueError(
                f"{name} has shape {values.shape}, over 4 GiB when dense. Give fewer rows per call."
            )
        values = values.toarray() if hasattr(values, "toarray") else values
    if hasattr(values, "detach"):
        values = values.detach().cpu().to_dense()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biuf":
            return array
        if array.dtype.kind == "O":
            return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise ValueError(
            f"{name} has named fields, which need a bandit built with features=EXAMPLE_CONTEXTS."
        )
    raise ValueError(f"{name} must hold real numbers only, in rows of equal length.")


def _require_within(name: str, array: np.ndarray, limit: float) -> None:
    if not (usable := np.abs(array) <= np.float64(limit)).all():
        index = np.argwhere(~usable)[0].tolist()
        raise ValueError(
            f"{name}{index or ''} is {array[tuple(index)]}; it must be finite and within ±{limit:g}."
        )
