"""An arm's latest rows, and a Gaussian process on those that lie nearest to a context."""

import math
from collections.abc import Callable

import numpy as np
from numpy import uint64

from manyarms_models.compiling import compiled, inlined
from manyarms_models.state import State

TREES = 48

_MIN_WEIGHT = 1e-60  # forgetting stops here, so that no mean divides by 0
_STORED = ("x", "rewards", "weights", "links")
_NEIGHBOURS = 20
_LENGTH = 0.5  # times √features
_NUGGET = 0.3


class Rows:
    """A ring buffer that doubles until it reaches `capacity`. The last axis of each array is the slot.

    Attributes:
        seen: How many rows were ever added.
        x: Raw features, (features, slots).
        z: The same after `Scaler.squash`.
        links: For each tree, the next row in the same leaf, or -1.
    """

    def __init__(self, features: int, capacity: int) -> None:
        self.capacity = capacity
        self.seen = 0
        self.x = np.zeros((features, 0))
        self.z = np.zeros((features, 0), np.float32)
        self.rewards = np.zeros(0)
        self.weights = np.zeros(0)
        self.links = np.zeros((TREES, 0), np.int16)

    def __len__(self) -> int:
        return min(self.seen, self.capacity)

    def add(self, x: np.ndarray, z: np.ndarray, reward: float, weight: float) -> None:
        slot = self.seen % self.capacity
        if slot == len(self.rewards):
            extra = min(max(16, slot), self.capacity - slot)
            for name in (*_STORED, "z"):
                array = getattr(self, name)
                setattr(
                    self, name, np.concatenate([array, np.zeros((*array.shape[:-1], extra), array.dtype)], -1)
                )
        self.x[:, slot] = x
        self.z[:, slot] = z
        self.rewards[slot] = reward
        self.weights[slot] = max(weight, _MIN_WEIGHT)
        self.seen += 1

    def find(self, x: np.ndarray, reward: float) -> int:
        """Return the slot of the latest row with these features and this reward, or -1."""
        slots = np.flatnonzero((self.rewards[: len(self)] == reward) & (self.x[0, : len(self)] == x[0]))
        slots = slots[(self.x[:, slots] == x[:, None]).all(axis=0)]
        return int(slots[((slots - self.seen) % self.capacity).argmax()]) if len(slots) else -1

    def refit(self, squash: Callable[[np.ndarray], np.ndarray], discount: float) -> None:
        self.z[:, : len(self)] = squash(self.x[:, : len(self)])
        self.weights = np.maximum(self.weights * discount, _MIN_WEIGHT)

    def get_state(self) -> State:
        return {"seen": self.seen} | {name: getattr(self, name)[..., : len(self)].copy() for name in _STORED}

    def set_state(self, state: State) -> None:
        self.seen = state["seen"]
        for name in _STORED:
            setattr(self, name, np.array(state[name], order="C"))
        self.z = np.zeros(self.x.shape, np.float32)  # `refit` fills it


def local_gp(rows: Rows, z: np.ndarray, features: int, prior: float) -> float:
    """Return the posterior mean at z, under the kernel exp(-‖z - z′‖ / length)."""
    length = _LENGTH * math.sqrt(max(features, 1))
    return _posterior_mean(rows.z, rows.rewards, rows.weights, len(rows), rows.seen, z, length, prior)


@compiled
def _nearest(points: np.ndarray, count: int, seen: int, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest slots and their squared distances. At equal distance the latest row wins."""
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
    """Compute prior + kᵀK⁻¹(r - prior) as (L⁻¹k) · (L⁻¹(r - prior)), factorising K = LLᵀ row by row."""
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
