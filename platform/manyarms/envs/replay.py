"""Restoring an environment that cannot be stored, by giving a new copy the same actions."""

import math
import warnings
from array import array
from collections.abc import Callable, Iterable

import numpy as np


class ActionHistory:
    """The discrete actions that an environment was given, and the sum of the rewards that they earned."""

    def __init__(self, name: str, actions: int) -> None:
        self._name = name
        self._actions = array("B" if actions <= 256 else "I")
        self.total = 0.0

    def __len__(self) -> int:
        return len(self._actions)

    @property
    def actions(self) -> np.ndarray:
        """A copy of the actions, in order."""
        return np.array(self._actions)

    def append(self, action: int, reward: float) -> None:
        """Record one step."""
        self._actions.append(action)
        self.total += reward

    def replay(
        self,
        step: Callable[[int], object],
        actions: Iterable[int],
        total: float,
        confirm: Callable[[bool], bool] = bool,
    ) -> bool:
        """Replay stored actions, and warn if they do not reproduce the earlier run.

        Args:
            step: Takes one action in a new copy of the environment, and appends it to this history.
            actions: The stored actions.
            total: What they earned before.
            confirm: Is given whether they earned the same again, and returns whether to accept the replay.

        Returns:
            Whether the environment repeated itself.
        """
        for action in actions:
            step(action)
        repeated = confirm(math.isclose(self.total, total, rel_tol=1e-9))
        if not repeated:
            warnings.warn(
                f"{self._name} does not repeat itself from reset(seed=...), or it or its data has changed. "
                "The run goes on, but not exactly as an unbroken one would.",
                stacklevel=1,
            )
        return repeated
