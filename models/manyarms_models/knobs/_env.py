"""Knobs as a Gymnasium environment."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from manyarms_models import checks
from manyarms_models.knobs._base import Knob
from manyarms_models.knobs._space import Config, KnobSpace

_MAX_LEVELS = 32


class Levels:
    """A `MultiDiscrete` choice of knobs' values. One with over 32 gets that many, even on its own scale."""

    def __init__(self, space: KnobSpace) -> None:
        self._codes = [
            np.unique(knob.codes(np.linspace(0, 1, _MAX_LEVELS)))
            if knob.ordered and knob.size > _MAX_LEVELS
            else np.arange(float(knob.size))
            for knob in space.knobs
        ]
        self._sizes = np.array(list(map(len, self._codes)))
        self.action_space = gymnasium.spaces.MultiDiscrete(self._sizes)
        self.observation_space = gymnasium.spaces.Box(0.0, 1.0, self._sizes.shape, np.float32)

    def points(self, actions: np.ndarray) -> np.ndarray:
        return np.column_stack([codes[column] for codes, column in zip(self._codes, actions.T, strict=True)])

    def actions(self, points: np.ndarray) -> np.ndarray:
        """The nearest to each point."""
        pairs = zip(self._codes, points.T, strict=True)
        return np.column_stack([np.abs(column[:, None] - codes).argmin(axis=1) for codes, column in pairs])

    def observations(self, actions: np.ndarray) -> np.ndarray:
        return (actions / np.maximum(self._sizes - 1, 1)).astype(np.float32)


class KnobEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An episode is one trial. The action picks each knob's value, and the observation is the last action.

    The reward is asinh of the objective's value, negated when minimising: like a logarithm, but for any sign.
    A failed or forbidden configuration earns 1 less than the lowest reward so far.

    Args:
        knobs: As for `KnobTuner`.
        objective: Gives a configuration's value, or `None` if it failed.
        goal: `minimize` or `maximize`.
        constraints: As for `KnobTuner`.

    Raises:
        ValueError: If a knob has no values, or a condition cannot be read.

    Example:
        >>> env = KnobEnv({"threads": [1, 2, 4]}, lambda config: 8 / config["threads"])
        >>> env.step(np.array([2]))[-1]
        {'config': {'threads': 4}, 'value': 2.0}
    """

    def __init__(
        self,
        knobs: Mapping[str, Knob | Iterable[Any]],
        objective: Callable[[Config], float | None],
        *,
        goal: str = "minimize",
        constraints: Sequence[str] = (),
    ) -> None:
        self._sign = 1 if checks.one_of("goal", goal, ("minimize", "maximize")) == "maximize" else -1
        self._space = KnobSpace(knobs, constraints)
        self._objective = objective
        self._levels = Levels(self._space)
        self.action_space = self._levels.action_space
        self.observation_space = self._levels.observation_space
        self._last = np.zeros(len(self._space.names), np.int64)
        self._lowest: float | None = None
        self.best_config: Config | None = None
        self.best_value: float | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: With one, the last action is forgotten.
            options: Not used.

        Returns:
            The last action, scaled from 0 to 1, and an empty dict.
        """
        super().reset(seed=seed)
        if seed is not None:
            self._last = np.zeros_like(self._last)
        return self._levels.observations(self._last), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Run one trial, which ends the episode.

        Args:
            action: The index of each knob's value.

        Returns:
            Gymnasium's five values. The last holds the trial's `config` and `value`.

        Raises:
            ValueError: If the action is not in `action_space`.
        """
        if not self.action_space.contains(np.asarray(action)):
            raise ValueError(f"The action {action!r} is not in {self.action_space}.")
        self._last = np.array(action)
        config = self._space.config(self._levels.points(self._last[None])[0])
        value = self._objective(config) if self._space.allows(config) else None
        if value is None or not math.isfinite(value):
            # Before any success the scale is unknown, so the reward is one that no value could undercut.
            value = None
            reward = -math.asinh(1e300) if self._lowest is None else self._lowest - 1
        else:
            reward = math.asinh(self._sign * value)
            self._lowest = reward if self._lowest is None else min(self._lowest, reward)
            if self.best_value is None or self._sign * value > self._sign * self.best_value:
                self.best_config = config
                self.best_value = value
        return self._levels.observations(self._last), reward, True, False, {"config": config, "value": value}
