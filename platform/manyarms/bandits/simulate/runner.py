"""Plays a worker's decisions in its environment and counts the outcomes, whichever engine makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyarms.bandits.simulate.problem import Problem
from manyarms.bandits.simulate.resumable_env import Action, ResumableEnv
from manyarms.errors import RunError
from manyarms_models.checks import LARGEST, as_floats
from manyarms_models.state import State

_CELLS_PER_BLOCK = 2**17

Simulation = Callable[[Any, np.ndarray], np.ndarray]
"""Maps each step's observation, and every arm's reward there, to the arms that are chosen."""


@dataclass
class Totals:
    """Sums over some steps. A sum is NaN if it is unknown, because it was not reported or not played."""

    pulls: np.ndarray
    reward: float = 0.0
    regret: float = 0.0
    cost: float = 0.0
    random_reward: float = 0.0
    random_regret: float = 0.0

    @classmethod
    def empty(cls, arms: int) -> "Totals":
        return cls(np.zeros(arms, np.int64))

    @property
    def steps(self) -> int:
        return int(self.pulls.sum())

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class EnvRunner:
    """Beside each decision, a random policy plays a second copy of the environment with the same seed."""

    def __init__(self, problem: Problem, worker: int, state: State | None) -> None:
        self._played = ResumableEnv(problem, worker, state and state["played"])
        has_baseline = problem.settings.baseline
        self._random = ResumableEnv(problem, worker, state and state["random"]) if has_baseline else None
        self._rng = np.random.default_rng(problem.seed(worker, 1))
        if state:
            self._rng.bit_generator.state = state["rng"]
        self._shape = shape = problem.shape
        self._stats = Totals.empty(shape.arms)
        cells = shape.arms * shape.features if shape.parametric else shape.arms + problem.width
        self._costs = problem.costs
        self._block = max(1, _CELLS_PER_BLOCK // cells)
        self.spaces = self._played.env.observation_space, self._played.env.action_space
        self.can_simulate = self._played.is_built_in

    @property
    def observation(self) -> Any:
        """What the next decision is about."""
        self._check(self._played.observation)
        return self._played.observation

    def act(self, action: Action) -> tuple[float, float]:
        """Play an arm or a slate, and return its reward and its cost or NaN.

        A slate counts as a pull of its first candidate.
        """
        reward, regret, cost = self._played.act(action)
        if self._costs is not None:
            cost = float(self._costs[action])
        if not abs(reward) <= LARGEST:
            raise RunError(
                f"The environment gave the reward {reward}; it must be finite and within ±{LARGEST:g}."
            )
        self._stats.pulls[action[0] if isinstance(action, list) else action] += 1
        self._stats.reward += reward
        self._stats.regret += regret
        self._stats.cost += cost
        return reward, cost

    def simulate(self, steps: int, batch: int, simulation: Simulation) -> None:
        """Play a built-in environment in blocks of whole batches, with the outcome that `act` would have."""
        stats = self._stats
        block = batch * max(1, self._block // batch)
        for done in range(0, steps, block):
            rollout = self._played.rollout(min(block, steps - done))
            arms = simulation(rollout.observations, rollout.rewards)
            rewards, regrets = rollout.outcomes(arms)
            stats.pulls += np.bincount(arms, minlength=len(stats.pulls))
            stats.reward = _add_in_order(stats.reward, rewards)
            stats.regret = _add_in_order(stats.regret, regrets)
            stats.cost = np.nan if self._costs is None else _add_in_order(stats.cost, self._costs[arms])

    def take_stats(self) -> Totals:
        """Return the sums since the last call. The random policy plays its steps now."""
        stats = self._stats
        self._stats = Totals.empty(self._shape.arms)
        if self._random is None:
            stats.random_reward = stats.random_regret = np.nan
            return stats
        arms = self._random_actions(stats.steps)
        for done in range(0, len(arms), self._block):
            rewards, regrets = self._random.act_all(arms[done : done + self._block])
            stats.random_reward = _add_in_order(stats.random_reward, rewards)
            stats.random_regret = _add_in_order(stats.random_regret, regrets)
        return stats

    def get_state(self) -> State:
        random = None if self._random is None else self._random.get_state()
        return {"played": self._played.get_state(), "random": random, "rng": self._rng.bit_generator.state}

    def close(self) -> None:
        for copy in filter(None, (self._played, self._random)):
            copy.env.close()

    def _random_actions(self, steps: int) -> np.ndarray:
        shape = self._shape
        if shape.slate:
            return np.array([self._rng.choice(shape.arms, shape.slate, replace=False) for _ in range(steps)])
        return self._rng.integers(shape.arms, size=steps)

    def _check(self, observation: Any) -> None:
        shape = self._shape
        expected = (shape.arms, shape.features) if shape.parametric else (shape.features,)
        try:
            features = as_floats("observation", shape.features_of(observation))
            if features.shape != expected:
                raise ValueError(f"its shape is {features.shape}, but its space says {expected}.")
        except (KeyError, ValueError) as error:
            raise RunError(
                f"The environment gave an observation that the bandit cannot use: {error}"
            ) from None


def _add_in_order(total: float, terms: np.ndarray) -> float:
    """Add the terms one by one. `sum` adds in pairs, so its rounding would depend on the blocks."""
    return float(np.concatenate([[total], terms]).cumsum()[-1])
