"""What the bundled environments share."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from manyarms_models.state import State


class Rollout(NamedTuple):
    """Some steps of a bandit problem, with what every arm would earn.

    Attributes:
        observations: An array with a row for each step, or a dict of such arrays.
        rewards: Shaped (steps, arms).
        expected: The same without noise.
    """

    observations: Any
    rewards: np.ndarray
    expected: np.ndarray

    def outcomes(self, arms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward and the regret of playing these arms."""
        steps = np.arange(len(arms))
        return self.rewards[steps, arms], self.expected.max(axis=1) - self.expected[steps, arms]


class BanditEnv(gymnasium.Env[Any, Any], ABC):
    """Every episode is one decision. `step` reports the expected reward lost to it as `regret`.

    A subclass implements `draw`.

    Args:
        observation_space: The space of what `draw` observes.
        arms: The number of actions.
        noise: The standard deviation of the normal noise on rewards.
    """

    action_space: gymnasium.spaces.Discrete

    def __init__(self, observation_space: gymnasium.Space[Any], arms: int, noise: float) -> None:
        self.observation_space = observation_space
        self.action_space = gymnasium.spaces.Discrete(arms)
        self._noise = noise
        self._observation: Any = None
        self._expected = np.zeros(arms)

    @abstractmethod
    def draw(self) -> tuple[Any, np.ndarray]:
        """Draw the next decision from `np_random`.

        Returns:
            The observation, and every arm's expected reward there.
        """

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

    def rollout(self, steps: int) -> Rollout:
        """Advance as that many calls of `step` and `reset` would. No action changes what comes next.

        Args:
            steps: How many decisions, from the current one on.

        Returns:
            Their observations and rewards.

        Raises:
            gymnasium.error.ResetNeeded: Before the first `reset`.
        """
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before rollout.")
        noise, drawn, drawn_expected = self._draw_many(steps)
        observations, self._observation = _shift(self._observation, drawn)
        expected, self._expected = _shift(self._expected, drawn_expected)
        return Rollout(observations, expected + self._noise * noise if self._noise else expected, expected)

    def _draw_many(self, steps: int) -> tuple[np.ndarray, Any, np.ndarray]:
        """Each step's standard normal noise, (steps, 1), and the `draw` that follows it, stacked."""
        draws = [(self.np_random.standard_normal(int(self._noise > 0)), *self.draw()) for _ in range(steps)]
        noise, observations, expected = zip(*draws, strict=True)
        space = self.observation_space
        return (
            np.array(noise),
            concatenate(space, observations, create_empty_array(space, steps)),
            np.array(expected),
        )

    def get_state(self) -> State:
        """Capture where the environment stands.

        Returns:
            JSON values and numpy arrays, for `set_state`.
        """
        rng = self.np_random.bit_generator.state
        return {"rng": rng, "observation": self._observation, "expected": self._expected}

    def set_state(self, state: State) -> None:
        """Go back to an earlier point.

        Args:
            state: What `get_state` gave.
        """
        self.np_random.bit_generator.state = state["rng"]
        self._observation = state["observation"]
        self._expected = state["expected"]


def _shift(current: Any, drawn: Any) -> tuple[Any, Any]:
    """The current value with all drawn ones but the last, and that last."""
    if isinstance(drawn, dict):
        pairs = {key: _shift(current[key], drawn[key]) for key in drawn}
        return {key: pairs[key][0] for key in pairs}, {key: pairs[key][1] for key in pairs}
    return np.concatenate([current[None], drawn[:-1]]), drawn[-1].copy()
