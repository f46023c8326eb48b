"""The training episode that is under way, which can be put down and picked up at any step."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from manyarms.envs.making import Env
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import RunError
from manyarms_models.episodic import LARGEST, Transition
from manyarms_models.seeding import seeded_globals
from manyarms_models.state import State

_STARTS_COMPARED = 6


class Episode:
    """An environment cannot be stored. So each episode has a new copy and a seed of its own, and is stored
    as its actions, which bring another copy to the same point.

    The global generators, which an environment may draw from, are seeded anew for each `sitting`.
    """

    def __init__(self, recipe: SequentialEnv, run_seed: int, number: int) -> None:
        self.number = number
        self.total = 0.0
        self.over = False
        self._recipe = recipe
        self._run_seed = run_seed
        self._sittings: list[list[int]] = []
        """The actions of each."""
        self._env: Env = recipe.make()
        with seeded_globals(self._seed(0)):
            self.observation = checked_observation(recipe, self._env.reset(seed=self._seed(1))[0])

    @contextmanager
    def sitting(self) -> Iterator[None]:
        """Every `step` is taken within one."""
        self._sittings.append([])
        with seeded_globals(self._seed(1 + len(self._sittings))):
            yield

    def step(self, action: int) -> Transition:
        before = self.observation
        observation, reward, terminated, truncated, _ = self._env.step(action)
        rewards = np.asarray(reward, float)
        if rewards.size != 1 or not abs(earned := rewards.item()) <= LARGEST:
            raise RunError(
                f"{self._recipe.name} gave the reward {reward}; "
                f"it must be one finite number within ±{LARGEST:g}."
            )
        self.observation = checked_observation(self._recipe, observation)
        self.over = bool(terminated or truncated)
        self.total += earned
        self._sittings[-1].append(action)
        return Transition(before, action, earned, self.observation, bool(terminated), bool(truncated))

    def get_state(self) -> State:
        sittings = [np.array(actions, np.int32) for actions in self._sittings]
        return {
            "number": self.number,
            "sittings": sittings,
            "observation": self.observation,
            "total": self.total,
        }

    def replay(self, state: State) -> bool:
        """Take the stored actions again, and tell whether they led where they did before."""
        for actions in state["sittings"]:
            with self.sitting():
                for action in actions.tolist():
                    self.step(action)
                    if self.over:
                        return False
        return np.array_equal(self.observation, state["observation"]) and self.total == state["total"]

    def close(self) -> None:
        self._env.close()

    def _seed(self, purpose: int) -> int:
        stream = np.random.SeedSequence(self._run_seed, spawn_key=(0, self.number, purpose))
        return int(stream.generate_state(1)[0])


def checked_observation(recipe: SequentialEnv, observation: Any) -> np.ndarray:
    array = np.asarray(observation, float)
    shape = recipe.observation_space.shape
    if array.shape != shape or not (np.abs(array) <= LARGEST).all():
        raise RunError(
            f"{recipe.name} gave the observation {array}; it must have the shape {shape}, "
            f"and be finite and within ±{LARGEST:g}."
        )
    return array.astype(np.float32)


def warn_if_episodes_start_alike(recipe: SequentialEnv) -> None:
    """An environment may vary its starts by a generator or a counter of its own, which each copy restarts."""

    def start(env: Env, seed: int) -> bytes:
        with seeded_globals(seed):
            return np.asarray(env.reset(seed=seed)[0]).tobytes()

    with closing(recipe.make()) as env:
        starts = [start(env, 0) for _ in range(_STARTS_COMPARED)]
    if len(set(starts)) == 1:
        return
    for seed in range(1, _STARTS_COMPARED):
        with closing(recipe.make()) as env:
            if start(env, seed) != starts[0]:
                return
    warnings.warn(
        f"{recipe.name} ignores the seed of its reset, and each episode is played in a new copy, so all "
        "will start alike. Call super().reset(seed=seed) there, and draw from self.np_random.",
        stacklevel=1,
    )
