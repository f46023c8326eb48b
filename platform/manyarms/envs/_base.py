"""What the bundled environments share."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import gymnasium
import numpy as np

from manyarms_models.state import State


class BanditEnv(gymnasium.Env[Any, Any], ABC):
    """Every episode is one decision. `step` reports the expected reward lost to it as `regret`."""

    action_space: gymnasium.spaces.Discrete

    def __init__(self, observation_space: gymnasium.Space[Any], arms: int, noise: float) -> None:
        self.observation_space = observation_space
        self.action_space = gymnasium.spaces.Discrete(arms)
        self._noise = noise
        self._observation: Any = None
        self._expected = np.zeros(arms)

    @abstractmethod
    def draw(self) -> tuple[Any, np.ndarray]:
        """The next observation, and every arm's expected reward there."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._observation, self._expected = self.draw()
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if not 0 <= action < len(self._expected):
            raise ValueError(f"Unknown arm {action!r}. The arms are 0 to {len(self._expected) - 1}.")
        expected = self._expected.tolist()
        reward = expected[action] + (self._noise * self.np_random.standard_normal() if self._noise else 0.0)
        return copy.copy(self._observation), reward, True, False, {"regret": max(expected) - expected[action]}

    def get_state(self) -> State:
        rng = self.np_random.bit_generator.state
        return {"rng": rng, "observation": self._observation, "expected": self._expected}

    def set_state(self, state: State) -> None:
        self.np_random.bit_generator.state = state["rng"]
        self._observation = state["observation"]
        self._expected = state["expected"]
