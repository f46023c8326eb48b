"""What Neural Episodic Control trains its encoder on."""

from typing import NamedTuple

import numpy as np

from manyarms_models.state import State

_MAX_BYTES = 2**34


class Experience(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    returns: np.ndarray


class Replay:
    """The latest `capacity` steps, in a ring."""

    def __init__(self, capacity: int, features: int) -> None:
        if capacity * (4 * features + 12) > _MAX_BYTES:
            raise ValueError(
                f"A replay of {capacity:,} steps with {features:,} features needs more than "
                f"{_MAX_BYTES // 2**30} GiB. Lower its capacity."
            )
        self._capacity = capacity
        self._added = 0
        self._rows = Experience(
            np.zeros((capacity, features), np.float32),
            np.zeros(capacity, np.int64),
            np.zeros(capacity, np.float32),
        )

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, steps: Experience) -> None:
        count = len(steps.actions)
        places = (self._added + np.arange(count))[-self._capacity :] % self._capacity
        for column, added in zip(self._rows, steps, strict=True):
            column[places] = added[-self._capacity :]
        self._added += count

    def sample(self, count: int, rng: np.random.Generator) -> Experience:
        places = rng.integers(len(self), size=count)
        return Experience(*(column[places] for column in self._rows))

    def get_state(self) -> State:
        return {"added": self._added, "rows": [column[: len(self)].copy() for column in self._rows]}

    def set_state(self, state: State) -> None:
        self._added = state["added"]
        for column, stored in zip(self._rows, state["rows"], strict=True):
            column[: len(self)] = stored
