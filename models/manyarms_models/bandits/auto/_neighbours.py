"""A Gaussian process on the rows that lie nearest to a context."""

import math

import numpy as np
from numpy import uint64

from manyarms_models.bandits.auto._rows import Rows
from manyarms_models.compiling import compiled, inlined

_NEIGHBOURS = 20
_LENGTH = 0.5  # times √features
_NUGGET = 0.3


def local_gp(rows: Rows, z: np.ndarray, features: int, prior: float) -> float:
    """The posterior mean at z, under the kernel exp(-‖z - z′‖ / length)."""
    length = _LENGTH * math.sqrt(max(features, 1))
    return _posterior_mean(rows.z, rows.rewards, rows.weights, len(rows), rows.seen, z, length, prior)


@compiled
def _nearest(points: np.ndarray, count: int, seen: int, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slots and their squared distances, nearest first. Among equals the latest rows win."""
    squares = np.zeros(count, np.float32)
    for i in range(len(z)):
        column = points[i]
        value = z[i]
        for slot in range(uint64(count)):
            squares[slot] += (column[slot] - value) * (column[slot] - value)
    size = min(count, _NEIGHBOURS)
    slots = np.zeros(size, np.int64)
    best = np.full(size, np.inf, np.float32)
    worst = np.float32(np.inf)
    slot = seen % max(count, 1)
    for _ in range(count):
        slot = (slot if slot else count) - 1
        if squares[uint64(slot)] < worst:
            place = size - 1
            while place and best[place - 1] > squares[slot]:
                best[place] = best[place - 1]
                slots[place] = slots[place - 1]
                place -= 1
            best[place] = squares[slot]
            slots[place] = slot
            worst = best[size - 1]
    return slots, best


@compiled
def _posterior_mean(
    points: np.ndarray,
    rewards: np.ndarray,
    weights: np.ndarray,
    count: int,
    seen: int,
    z: np.ndarray,
    length: float,
    prior: float,
) -> float:
    """prior + kᵀK⁻¹(r - prior), as (L⁻¹k) · (L⁻¹(r - prior)) while K = LLᵀ is factorised row by row."""
    slots, squares = _nearest(points, count, seen, z)
    size = len(slots)
    near = np.empty((size, len(z)), np.float32)
    for i in range(len(z)):
        for p in range(size):
            near[p, i] = points[i, slots[p]]
    factor = np.empty((size + 2, size))
    kernel = factor[size]
    residual = factor[size + 1]
    mean = prior
    for p in range(size):
        for q in range(p):
            square = np.float32(0)
            for i in range(uint64(len(z))):
                square += (near[p, i] - near[q, i]) * (near[p, i] - near[q, i])
            factor[p, q] = _rest(math.exp(-math.sqrt(square) / length), factor, p, q) / factor[q, q]
        noise = max(_NUGGET / weights[slots[p]], 1e-4)  # the floor covers the rounding of float32 distances
        factor[p, p] = math.sqrt(max(_rest(1.0 + noise, factor, p, p), noise))
        kernel[p] = _rest(math.exp(-math.sqrt(squares[p]) / length), factor, size, p) / factor[p, p]
        residual[p] = _rest(rewards[slots[p]] - prior, factor, size + 1, p) / factor[p, p]
        mean += kernel[p] * residual[p]
    return mean


@inlined
def _rest(value: float, factor: np.ndarray, p: int, q: int) -> float:
    for j in range(uint64(q)):
        value -= factor[p, j] * factor[q, j]
    return value
