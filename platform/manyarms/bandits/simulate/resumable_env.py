"""Any environment as an endless stream of decisions whose state can be saved and restored."""

import copy
import hashlib
import inspect
import math
from collections.abc import Callable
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
from manyarms_models.state import State

_R = TypeVar("_R")

Action = int | list[int]
"""An arm, or the candidates of a slate."""


class ResumableEnv:
    """Resets the environment whenever an episode ends, so there is always an `observation` to decide on.

    An environment with `get_state` and `set_state` is stored by them. Any other is stored as the actions it
    was given, and restored by giving them again to a new copy, which needs nothing of it but that it repeats.
    While it runs, the functions of `np.random` draw from a seeded stream that is its own.
    """

    def __init__(self, problem: Problem, worker: int, state: State | None = None) -> None:
        self._stream = np.random.PCG64(problem.seed())  # the same on every worker, so all play one problem
        self.env = cast(Any, self._on_own_stream(problem.build, worker))
        seed = problem.seed() if problem.rows else problem.seed(worker)  # workers share a table's shuffle
        self._stream = np.random.PCG64([seed, 1])
        self.env.observation_space.seed(seed)
        self.observation = self._on_own_stream(first_observation, self.env, seed, "data.env")
        self._own = cast(Any, self.env.env if isinstance(self.env, FlatEnv) else self.env)
        self.is_built_in = isinstance(self.env, BanditEnv) and type(self.env).__module__.startswith(
            "manyarms.envs."
        )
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
        except (TypeError, ValueError):  # the environment means something else by it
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
        return state if self.is_built_in else copy.deepcopy(state)  # another may reuse its arrays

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
