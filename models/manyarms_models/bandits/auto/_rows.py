"""An arm's latest rows."""

import numpy as np

from manyarms_models.bandits.auto._scaler import Scaler
from manyarms_models.state import State

TREES = 48
_MIN_WEIGHT = 1e-60  # forgetting stops here, so that no mean divides by 0
_STORED = ("x", "rewards", "weights", "links")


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

    def refit(self, scaler: Scaler, discount: float) -> None:
        self.z[:, : len(self)] = scaler.squash(self.x[:, : len(self)])
        self.weights = np.maximum(self.weights * discount, _MIN_WEIGHT)

    def get_state(self) -> State:
        return {"seen": self.seen} | {name: getattr(self, name)[..., : len(self)].copy() for name in _STORED}

    def set_state(self, state: State, scaler: Scaler) -> None:
        self.seen = state["seen"]
        for name in _STORED:
            setattr(self, name, np.array(state[name], order="C"))
        self.z = scaler.squash(self.x)
