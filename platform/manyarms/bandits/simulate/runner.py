"""Plays a worker's decisions in its environment and counts the outcomes, whichever engine makes them."""

import copy
import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from manyarms.bandits.simulate.problem import Problem
from manyarms.envs import BanditEnv
from manyarms.envs._base import Rollout
from manyarms.envs.making import Env, FlatEnv, first_observation
from manyarms.envs.replay import ActionHistory
from manyarms.errors import InputError, RunError
from manyarms_models.checks import LARGEST, as_floats
from manyarms_models.state import State

_CELLS_PER_BLOCK = 2**17
_R = TypeVar("_R")

Action = int | list[int]
"""An arm, or the candidates of a slate."""

Simulation = Callable[[Any, np.ndarray], np.ndarray]
"""Maps each step's observation, and every arm's reward there, to the arms that are chosen."""


@dataclass
class Totals:
    """Totals of pulls, reward, regret and cost over some steps. A total that was not measured is NaN."""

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
    """Plays a worker's actions in its environment, and keeps the totals.

    With `baseline`, a random policy plays as many steps in a second copy of the environment with the same
    seed.
    """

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
        """The current observation, checked against the environment's space."""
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
        for each in filter(None, (self._played, self._random)):
            each.env.close()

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


class ResumableEnv:
    """An environment as an endless, resumable stream of decisions. It is reset whenever an episode ends.

    An environment that has `get_state` and `set_state` is saved with those methods. For any other, the
    actions are saved and later replayed in a new copy, which only requires it to be deterministic. While the
    environment's code runs, `np.random` draws from a seeded generator that belongs to this environment.
    """

    def __init__(self, problem: Problem, worker: int, state: State | None = None) -> None:
        self._stream = np.random.PCG64(problem.seed())  # the same on every worker, so all play one problem
        self.env = cast(Any, self._on_own_stream(problem.build, worker))
        seed = problem.seed() if problem.rows else problem.seed(worker)  # workers share a table's shuffle
        self._stream = np.random.PCG64([seed, 1])
        self.env.observation_space.seed(seed)
        self.observation = self._on_own_stream(first_observation, self.env, seed, "data.env")
        self._own = cast(Any, self.env.env if isinstance(self.env, FlatEnv) else self.env)
        self.is_built_in = type(self.env).__module__ == BanditEnv.__module__  # a subclass may change `step`
        stores_itself = hasattr(self._own, "get_state") and hasattr(self._own, "set_state")
        replays = "actions" in state if state else not stores_itself
        actions = self.env.action_space
        self._slate = actions.shape[0] if actions.shape else 0
        options = actions.nvec.max() if self._slate else actions.n
        self._history = ActionHistory("The environment", options) if replays else None
        self._code = _digest_of_source(self.env) if replays else None
        if state is None:
            return
        if "actions" in state:
            self._replay(state)
        else:
            self._own.set_state(copy.deepcopy(state["env"]))
            self.observation = state["observation"]
            self._stream.state = state["stream"]

    def act(self, action: Action) -> tuple[float, float, float]:
        """Play an arm or a slate. Return the reward, the regret and the cost. The last two may be NaN."""
        reward, regret, cost = self._on_own_stream(self._step, action)
        try:
            cost = math.nan if cost is None else _number(cost)
        except (TypeError, ValueError):  # a `cost` that is no number means something else
            cost = math.nan
        if self._history is not None:
            for slot, arm in enumerate(action if isinstance(action, list) else [action]):
                self._history.append(arm, 0.0 if slot else reward)
        return reward, regret, cost

    def rollout(self, steps: int) -> Rollout:
        """Advance a built-in environment by many steps at once."""
        rollout = self.env.rollout(steps)
        self.observation = self.env.get_state()["observation"]
        return rollout

    def act_all(self, arms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Play the arms or slates in turn. Return their rewards and regrets."""
        if self.is_built_in:
            return self.rollout(len(arms)).outcomes(arms)
        rewards, regrets, _ = np.transpose([self.act(arm) for arm in arms.tolist()])
        return rewards, regrets

    def get_state(self) -> State:
        if self._history is not None:
            return {"actions": self._history.actions, "total": self._history.total, "code": self._code}
        state = {"env": self._own.get_state(), "observation": self.observation, "stream": self._stream.state}
        return state if self.is_built_in else copy.deepcopy(state)  # a user's env may reuse its arrays

    def _step(self, action: Action) -> tuple[float, float, Any]:
        answer = self.env.step(np.array(action, self.env.action_space.dtype) if self._slate else action)
        try:
            observation, reward, terminated, truncated, info = answer
            regret = math.nan if info.get("regret") is None else _number(info["regret"])
            outcome = _number(reward), regret, info.get("cost")
        except (AttributeError, TypeError, ValueError):
            raise RunError(
                "The environment's step must return (observation, reward, terminated, truncated, info), "
                f"with one number as the reward and a dict as the info. It returned {answer!r:.300}"
            ) from None
        self.observation = self.env.reset()[0] if terminated or truncated else observation
        return outcome

    def _on_own_stream(self, function: Callable[..., _R], *args: Any) -> _R:
        callers = get_bit_generator()
        set_bit_generator(self._stream)
        try:
            return function(*args)
        finally:
            set_bit_generator(callers)

    def _replay(self, state: State) -> None:
        def confirm(same_rewards: bool) -> bool:
            if not same_rewards and self._code != state["code"]:
                raise InputError(
                    "The environment has changed since the run began: the same actions earn other rewards. "
                    "Put it back, or start a new run."
                )
            return same_rewards

        assert self._history is not None
        actions = state["actions"].reshape(-1, self._slate) if self._slate else state["actions"]
        self._history.replay(self.act, actions.tolist(), state["total"], confirm)


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _digest_of_source(env: Env) -> str | None:
    try:
        return hashlib.sha256(Path(inspect.getfile(type(env.unwrapped))).read_bytes()).hexdigest()
    except (OSError, TypeError):  # a class from a notebook has no file
        return None


def _add_in_order(total: float, terms: np.ndarray) -> float:
    """Add the terms one by one. `sum` adds in pairs, so its rounding would depend on the blocks."""
    return float(np.concatenate([[total], terms]).cumsum()[-1])
