"""Compiled CPU loops. Arguments are checked, contiguous float64 arrays.

A symmetric matrix is *packed*: its upper triangle, row by row, in one vector. That halves the memory
traffic that bounds a bandit with many arms, and makes xᵀMx one dot product with the packed x xᵀ.

Inner loops count with unsigned integers, which spares numba's test for negative indices and lets
them vectorise.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np
from numpy import uint64

LARGEST = 1e50
"""Inputs beyond this are refused, so that their products stay finite."""

# A Sherman-Morrison step loses about log10(xᵀA⁻¹x) digits, and rounding builds up over many steps.
_LARGEST_STABLE_VARIANCE = 1e6
_UPDATES_BETWEEN_SOLVES = 8192

_F = TypeVar("_F", bound=Callable[..., object])


def _compiled(function: _F) -> _F:
    # Sums may be reordered, but NaN and infinity keep their meaning.
    options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return cast(_F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder that numba's cache can be written to
        return cast(_F, numba.njit(**options)(function))


@_compiled
def all_usable(values: np.ndarray) -> bool:
    usable = True
    for value in values.flat:
        usable &= abs(value) <= LARGEST
    return usable


@_compiled
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@_compiled
def _pack_square(x: np.ndarray, packed: np.ndarray) -> None:
    """Write x xᵀ with its off-diagonal doubled, since each such entry stands for two."""
    size, start = uint64(len(x)), uint64(0)
    for i in range(size):
        twice = 2.0 * x[i]
        for j in range(size - i):
            packed[start + j] = twice * x[i + j]
        packed[start] = x[i] * x[i]
        start += size - i


@_compiled
def unpack(packed: np.ndarray, size: int) -> np.ndarray:
    matrix = np.empty((size, size))
    position = 0
    for i in range(size):
        for j in range(i, size):
            matrix[i, j] = matrix[j, i] = packed[position]
            position += 1
    return matrix


@_compiled
def _variances(x: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    rows, features = x.shape
    arms, width = inverse.shape
    variance = np.empty((rows, arms))
    if rows == 1:
        square = np.empty(width)
        _pack_square(x[0], square)
        for arm in range(arms):
            variance[0, arm] = _dot(inverse[arm], square)
    elif arms == 1:
        projected = x @ unpack(inverse[0], features)
        for row in range(rows):
            variance[row, 0] = _dot(projected[row], x[row])
    else:
        block = max(16, 2**17 // width)  # a megabyte of squares stays in cache
        squares = np.empty((min(block, rows), width))
        for first in range(0, rows, block):
            count = min(block, rows - first)
            for row in range(count):
                _pack_square(x[first + row], squares[row])
            np.dot(squares[:count], inverse.T, variance[first : first + count])
    return variance


@_compiled
def means(x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """xᵀθ, shaped (rows, arms)."""
    if len(x) > 1:
        return x @ theta.T
    mean = np.empty((len(x), len(theta)))
    for row in range(len(x)):
        for arm in range(len(theta)):
            mean[row, arm] = _dot(x[row], theta[arm])
    return mean


@_compiled
def deviations(x: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """√(xᵀA⁻¹x), shaped (rows, arms)."""
    deviation = _variances(x, inverse)
    for row in range(deviation.shape[0]):
        for arm in range(deviation.shape[1]):
            # Rounding can push a tiny variance below zero.
            deviation[row, arm] = np.sqrt(max(deviation[row, arm], 0.0))
    return deviation


@_compiled
def scores(x: np.ndarray, theta: np.ndarray, inverse: np.ndarray, bonus: float | np.ndarray) -> np.ndarray:
    """xᵀθ + bonus · σ(x), shaped (rows, arms). `bonus` is one number, or one for each score."""
    return means(x, theta) + bonus * deviations(x, inverse)


@_compiled
def correlate(noise: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Each row of `noise` times the Cholesky factor of a packed covariance.

    Collinear features leave A⁻¹ singular to within rounding. Such directions get no noise, not an error.
    """
    size = noise.shape[1]
    root = unpack(covariance, size)
    for i in range(size):
        for j in range(i):
            rest = root[i, j] - _dot(root[i, :j], root[j, :j])
            root[i, j] = rest / root[j, j] if root[j, j] else 0.0
        pivot = root[i, i] - _dot(root[i, :i], root[i, :i])
        root[i, i] = np.sqrt(pivot) if pivot > 1e-14 * abs(root[i, i]) else 0.0
        root[i, i + 1 :] = 0.0
    return noise @ root.T


@_compiled
def sole_best(values: np.ndarray) -> int:
    """The index of the largest value, or -1 if several share it."""
    best, tied = 0, False
    for i in range(1, len(values)):
        if values[i] > values[best]:
            best, tied = i, False
        elif values[i] == values[best]:
            tied = True
    return -1 if tied else best


@_compiled
def sole_bests(values: np.ndarray) -> np.ndarray:
    best = np.empty(len(values), np.int64)
    for row in range(len(values)):
        best[row] = sole_best(values[row])
    return best


@_compiled
def update(
    x: np.ndarray,
    reward: float,
    arm: int,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    count: np.ndarray,
) -> bool:
    """Learn one row by Sherman-Morrison. True means the arm must be solved afresh from its sums."""
    gram, moment, inverse, theta = gram[arm], moment[arm], inverse[arm], theta[arm]
    size, start = uint64(len(x)), uint64(0)
    gain = np.zeros(len(x))  # A⁻¹x
    for i in range(size):
        value, along_row = x[i], 0.0
        diagonal = inverse[start] * value
        for j in range(size - i):
            entry = inverse[start + j]
            along_row += entry * x[i + j]
            gain[i + j] += entry * value
        gain[i] += along_row - diagonal
        for j in range(size - i):
            gram[start + j] += value * x[i + j]
        moment[i] += reward * value
        start += size - i
    count[arm] += 1

    variance = _dot(x, gain)
    if not 0.0 <= variance <= _LARGEST_STABLE_VARIANCE or count[arm] % _UPDATES_BETWEEN_SOLVES == 0:
        return True
    error, shrink, start = reward - _dot(x, theta), 1.0 / (1.0 + variance), uint64(0)
    for i in range(size):
        step = gain[i] * shrink
        theta[i] += step * error
        for j in range(size - i):
            inverse[start + j] -= step * gain[i + j]
        start += size - i
    return False


@_compiled
def update_rows(
    x: np.ndarray,
    rewards: np.ndarray,
    arms: np.ndarray,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    count: np.ndarray,
) -> int:
    """Learn rows in order, up to the first whose arm must be solved afresh. Gives that row, or -1."""
    for row in range(len(x)):
        if update(x[row], rewards[row], arms[row], gram, moment, inverse, theta, count):
            return row
    return -1
