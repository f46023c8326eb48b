"""A buffer of an arm's latest rows, and a Gaussian process on the rows nearest to a context."""

import math

import numpy as np
from numpy import uint64

from manyarms_models.bandits.auto._statistics import Scaler
from manyarms_models.compiling import in_place, inlined
from manyarms_models.state import State

_MIN_WEIGHT = 1e-60  # forgetting stops here, so that no mean divides by 0
_STORED = ("x", "rewards", "weights", "links")
_NEIGHBOURS = 20
_LENGTH = 0.5  # the kernel's length scale is this times √features
_NUGGET = 0.3


class ArmRows:
    """A ring buffer of one arm's latest rows, which doubles in size until it reaches `capacity`.

    The last axis of each array is the slot.

    Attributes:
        seen: How many rows were ever added.
        x: Raw features, (features, slots).
        z: The asinh of their standardised values.
        links: For each tree, the next row in the same leaf, or -1.
    """

    def __init__(self, features: int, capacity: int, trees: int) -> None:
        self.capacity = capacity
        self.seen = 0
        self.x = np.zeros((features, 0))
        self.z = np.zeros((features, 0), np.float32)
        self.rewards = np.zeros(0)
        self.weights = np.zeros(0)
        self.links = np.zeros((trees, 0), np.int16)

    def __len__(self) -> int:
        return min(self.seen, self.capacity)

    def add(self, x: np.ndarray, z: np.ndarray, reward: float, weight: float) -> None:
        slot = self.seen % self.capacity
        if slot == len(self.rewards):
            extra = min(max(16, slot), self.capacity - slot)
            for name in (*_STORED, "z"):
                array = getattr(self, name)
                room = np.zeros((*array.shape[:-1], extra), array.dtype)
                setattr(self, name, np.concatenate([array, room], axis=-1))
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

    def refit(self, scaler: Scaler, features: np.ndarray | None, discount: float) -> None:
        self.z[:, : len(self)] = scaler.transform(self.x[:, : len(self)].T, features)[1].T
        self.weights = np.maximum(self.weights * discount, _MIN_WEIGHT)

    def get_state(self) -> State:
        return {"seen": self.seen} | {name: getattr(self, name)[..., : len(self)].copy() for name in _STORED}

    def set_state(self, state: State) -> None:
        self.seen = state["seen"]
        for name in _STORED:
            setattr(self, name, np.array(state[name], order="C"))
        self.z = np.zeros(self.x.shape, np.float32)  # `refit` fills it


class LocalProcess:
    """A Gaussian process on an arm's nearest rows, with the kernel exp(-‖z - z′‖ / length).

    It holds only scratch space.
    """

    def __init__(self, features: int, capacity: int) -> None:
        squares = np.empty(capacity, np.float32)
        # The int32 view sorts alike, and its minimum vectorises.
        self._distances = squares, squares.view(np.int32)
        self._slots = np.empty(_NEIGHBOURS, np.int64)
        self._near = np.zeros((_NEIGHBOURS, features))
        matrix = np.zeros((_NEIGHBOURS + 2, _NEIGHBOURS))
        self._matrix = matrix, matrix.ravel()

    def predict(self, rows: ArmRows, z: np.ndarray, varying: int, prior: float) -> float:
        """Return the posterior mean at `z`. `varying` is the number of features that are not constant."""
        near = self._near
        size = _nearest(rows.z, len(rows), rows.seen, z, *self._distances, self._slots, near)
        length = _LENGTH * math.sqrt(varying or 1)
        return _posterior_mean(
            near.dot(near.T), self._slots, size, rows.rewards, rows.weights, length, prior, *self._matrix
        )


@in_place
def _nearest(
    points: np.ndarray,
    count: int,
    seen: int,
    z: np.ndarray,
    squares: np.ndarray,
    ranks: np.ndarray,
    slots: np.ndarray,
    near: np.ndarray,
) -> int:
    """Find the rows nearest to `z`, and return their number. In a tie, the latest row wins.

    Their slots are written to `slots`, and their offsets from `z` to `near`.
    """
    last = len(z) - 1
    for i in range(0, len(z), 3):  # three features at a time, which saves most of the writing
        j, k = min(i + 1, last), min(i + 2, last)
        first, second, third = z[i], z[j], z[k]
        has_second, has_third = np.float32(j > i), np.float32(k > j)
        for slot in range(uint64(count)):
            a = points[uint64(i), slot] - first
            b = (points[uint64(j), slot] - second) * has_second
            c = (points[uint64(k), slot] - third) * has_third
            squares[slot] = (squares[slot] if i else np.float32(0)) + a * a + b * b + c * c
    # Split the rows into 20 groups. The largest of the groups' smallest distances bounds the distance of the
    # 20 nearest rows, which avoids most insertions.
    worst = np.int32(0 if count >= _NEIGHBOURS else 2**31 - 2)
    group = count // _NEIGHBOURS
    for start in range(0, _NEIGHBOURS * group, group or 1):
        least = np.int32(2**31 - 2)
        for slot in range(uint64(start), uint64(start + group)):
            least = min(least, ranks[slot])
        worst = max(worst, least)
    worst += np.int32(1)
    size = 0
    newest = seen % count if count else 0
    for start, end in ((0, newest), (newest, count)):
        for slot in range(end - 1, start - 1, -1):
            if ranks[uint64(slot)] < worst:
                # The distance in the high bits, the slot in the low 16.
                key = (np.int64(ranks[uint64(slot)]) << 16) + slot
                size += size < _NEIGHBOURS
                place = size - 1
                while place and slots[uint64(place - 1)] >> 16 > key >> 16:
                    slots[uint64(place)] = slots[uint64(place - 1)]
                    place -= 1
                slots[place] = key
                if size == _NEIGHBOURS:
                    worst = np.int32(slots[size - 1] >> 16)
    for place in range(size):
        slots[place] &= 0xFFFF
    for i in range(uint64(len(z))):
        for place in range(uint64(size)):
            near[place, i] = points[i, uint64(slots[place])] - z[i]
    return size


@in_place
def _posterior_mean(
    products: np.ndarray,
    slots: np.ndarray,
    size: int,
    rewards: np.ndarray,
    weights: np.ndarray,
    length: float,
    prior: float,
    matrix: np.ndarray,
    entries: np.ndarray,
) -> float:
    """Compute prior + kᵀK⁻¹(r - prior) as (L⁻¹k) · (L⁻¹(r - prior)), where K = LLᵀ.

    `products` are the dot products of the nearest points. `matrix` gets K, with k and r - prior below it.
    `entries` is a flat view of it.
    """
    for p in range(uint64(size)):
        for q in range(p):
            matrix[p, q] = products[p, p] + products[q, q] - 2 * products[p, q]
        matrix[size, p] = products[p, p]
    for at in range(uint64(len(entries))):
        entries[at] = _exp(-math.sqrt(abs(entries[at])) / length)
    mean = prior
    for p in range(uint64(size)):
        noise = max(_NUGGET / weights[slots[p]], 1e-4)  # the floor covers the rounding of float32 distances
        matrix[p, p] = 1 + noise
        matrix[size + 1, p] = rewards[slots[p]] - prior
        scale = 0.0
        for row in range(p, uint64(size + 2)):
            rest = matrix[row, p]
            for q in range(p):
                rest -= matrix[row, q] * matrix[p, q]
            if row == p:
                scale = 1 / math.sqrt(max(rest, noise))
            matrix[row, p] = rest * scale
        mean += matrix[size, p] * matrix[size + 1, p]
    return mean


@inlined
def _exp(x: float) -> float:
    """Compute eˣ for x ≤ 0 to 1e-9, as (e^(x / 64))⁶⁴. Unlike `math.exp`, this vectorises."""
    y = max(x, -40.0) / 64
    value = 1 + y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y / 720)))))
    for _ in range(6):
        value *= value
    return value
