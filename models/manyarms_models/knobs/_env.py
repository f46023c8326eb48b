"""Knobs as a Gymnasium environment, and the PPO engines that use its spaces."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from manyarms_models import checks
from manyarms_models.knobs._engines import Engine, History, SurrogateEngine
from manyarms_models.knobs._knobs import Knob
from manyarms_models.knobs._space import Config, KnobSpace
from manyarms_models.knobs._surrogate import gaussian_ranks

_MAX_LEVELS = 32
_ROLLOUT = 5
_EPOCHS = 4
_SIMULATED_ROLLOUTS = 10
_SIMULATED_STEPS = 128


class Levels:
    """The knobs as a `MultiDiscrete` space. An ordered knob gets up to 32 values, evenly spaced."""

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
        """Return the action nearest to each point."""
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

    Examples:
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
            seed: If given, the last action is forgotten.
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
            # Before any success the scale is unknown, so a failure gets a reward below that of any plausible
            # value.
            value = None
            reward = -math.asinh(1e300) if self._lowest is None else self._lowest - 1
        else:
            reward = math.asinh(self._sign * value)
            self._lowest = reward if self._lowest is None else min(self._lowest, reward)
            if self.best_value is None or self._sign * value > self._sign * self.best_value:
                self.best_config = config
                self.best_value = value
        return self._levels.observations(self._last), reward, True, False, {"config": config, "value": value}


def _policy(levels: Levels, **options: float) -> Any:
    ppo = import_module("manyarms_models.rllib._ppo")  # an optional backend: the other engines need no Ray
    return ppo.OneStepPPO(levels.observation_space, levels.action_space, **options)


class SurrogatePPO(SurrogateEngine):
    """An engine that trains a fresh PPO policy before each real trial, on rewards from the surrogate."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._levels = Levels(space)
        self._policy = _policy(self._levels, lr=0.05, clip=0.5, seed=seed)

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        levels = self._levels
        acquisition, best = self._fit(history)
        observation = levels.observations(levels.actions(best[:1]))
        observations = np.tile(observation, (_SIMULATED_STEPS, 1))
        points = []
        worth = []
        self._policy.reset()
        with self._policy.seeded(int(rng.integers(2**63))):
            for _ in range(_SIMULATED_ROLLOUTS):
                actions = self._policy.act(observation, _SIMULATED_STEPS)
                points.append(self.space.projected(levels.points(actions), rng))
                worth.append(acquisition(points[-1]))
                self._policy.learn(observations, actions, gaussian_ranks(-worth[-1]), epochs=1)
        return np.vstack(points)[np.argsort(-np.concatenate(worth), kind="stable")]


class DirectPPO(Engine):
    """A-Tune's method: PPO learns from real trials alone, five at a time. It needs very many trials."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._levels = Levels(space)
        self._policy = _policy(self._levels, lr=5e-4, clip=0.3, seed=seed)
        self._learnt = 0

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        actions = self._levels.actions(history.points)
        observations = self._levels.observations(np.vstack([np.zeros_like(actions[:1]), actions]))
        with self._policy.seeded(int(rng.integers(2**63))):
            # The policy follows from the history, so a restored engine catches up here.
            while (end := self._learnt + _ROLLOUT) <= len(actions):
                rollout = slice(self._learnt, end)
                self._learnt = end
                rewards = gaussian_ranks(history.costs[:end])[rollout]
                self._policy.learn(observations[rollout], actions[rollout], rewards, _EPOCHS)
            return self.space.projected(self._levels.points(self._policy.act(observations[-1], 64)), rng)
