"""Any environment as an endless stream of decisions that can be put down and picked up."""

import copy
import warnings
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from manyarms.experiment.errors import InputError
from manyarms.jobs.bandit.problem import Env
from manyarms_models.state import State


class Episodes:
    """Resets the environment whenever an episode ends, so there is always an `observation` to decide on.

    An environment with `get_state` and `set_state` is stored by them. Any other is stored as the actions it
    was given, and restored by giving them again to a new copy, which needs nothing of it but that it repeats.
    """

    env: Any
    observation: Any

    def __init__(self, make: Callable[[], tuple[Env, int]], state: State | None) -> None:
        self._make = make
        self._begin()
        if state is None:
            return
        if "actions" in state:
            self._replay(state["actions"], state["total"])
        else:
            self.env.set_state(copy.deepcopy(state["env"]))
            self.observation = state["observation"]

    def act(self, arm: int) -> tuple[float, float | None]:
        """Play an arm. Gives the reward, and the regret if the environment tells it."""
        observation, reward, terminated, truncated, info = self.env.step(arm)
        self.observation = self.env.reset()[0] if terminated or truncated else observation
        if self._actions is not None:
            self._actions.append(arm)
            self._total += float(reward)
        regret = info.get("regret")
        return float(reward), None if regret is None else float(regret)

    def get_state(self) -> State:
        if self._actions is not None:
            return {"actions": np.array(self._actions), "total": self._total}
        return copy.deepcopy({"env": self.env.get_state(), "observation": self.observation})

    def _begin(self) -> None:
        self.env, seed = self._make()
        self.env.observation_space.seed(seed)
        self.observation = self.env.reset(seed=seed)[0]
        stores_itself = hasattr(self.env, "get_state") and hasattr(self.env, "set_state")
        self._actions = None if stores_itself else array("B" if self.env.action_space.n <= 256 else "I")
        self._total = 0.0

    def _replay(self, actions: np.ndarray, total: float) -> None:
        def play_all() -> float:
            return sum((self.act(arm)[0] for arm in actions.tolist()), 0.0)

        first = play_all()
        if np.isclose(first, total, rtol=1e-9, atol=0):
            return
        self.env.close()
        self._begin()
        if play_all() == first:
            raise InputError(
                "The environment has changed since the run began: the same actions earn other rewards. "
                "Put it back, or start a new run."
            )
        warnings.warn(
            "The environment does not repeat itself from reset(seed=...), so the run goes on, "
            "but not exactly as an unbroken one would.",
            stacklevel=2,
        )
