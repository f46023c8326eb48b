"""The training episode that is under way. Its state can be saved between any two steps."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

import numpy as np

from manyarms.envs.making import Env
from manyarms.envs.replay import ActionHistory
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import RunError
from manyarms_models.episodic import LARGEST, Transition
from manyarms_models.seeding import seeded_globals
from manyarms_models.state import State

_STARTS_COMPARED = 6
_SEGMENTS_KEY = "sittings"  # as checkpoints have it


class Episode:
    """One episode in a new copy of the environment, with a seed of its own. It is stored as its actions.

    Its steps fall into segments, between which the policy is evaluated. The global generators, which an
    environment may draw from, are seeded anew for each segment.
    """

    def __init__(self, factory: SequentialEnv, run_seed: int, number: int) -> None:
        self.number = number
        self.over = False
        self.history = ActionHistory(factory.name, cast(int, factory.actions))
        self._factory = factory
        self._run_seed = run_seed
        self._segment_starts: list[int] = []
        self._env: Env = factory.make()
        with seeded_globals(self._seed(0)):
            self.observation = checked_observation(factory, self._env.reset(seed=self._seed(1))[0])

    @contextmanager
    def segment(self) -> Iterator[None]:
        """Every `step` is taken within one."""
        self._segment_starts.append(len(self.history))
        with seeded_globals(self._seed(1 + len(self._segment_starts))):
            yield

    def step(self, action: int) -> Transition:
        before = self.observation
        observation, reward, terminated, truncated, _ = self._env.step(action)
        rewards = np.asarray(reward, float)
        if rewards.size != 1 or not abs(earned := rewards.item()) <= LARGEST:
            raise RunError(
                f"{self._factory.name} gave the reward {reward}; "
                f"it must be one finite number within ±{LARGEST:g}."
            )
        self.observation = checked_observation(self._factory, observation)
        self.over = bool(terminated or truncated)
        self.history.append(action, earned)
        return Transition(before, action, earned, self.observation, bool(terminated), bool(truncated))

    def get_state(self) -> State:
        return {
            "number": self.number,
            _SEGMENTS_KEY: np.split(self.history.actions, self._segment_starts)[1:],
            "observation": self.observation,
            "total": self.history.total,
        }

    def replay(self, state: State) -> bool:
        """Take the stored actions again, and tell whether they led where they did before."""

        def actions() -> Iterator[int]:
            for stored in state[_SEGMENTS_KEY]:
                with self.segment():
                    yield from (action for action in stored.tolist() if not self.over)

        def confirm(same_return: bool) -> bool:
            return same_return and not self.over and np.array_equal(self.observation, state["observation"])

        return self.history.replay(self.step, actions(), state["total"], confirm)

    def close(self) -> None:
        self._env.close()

    def _seed(self, purpose: int) -> int:
        stream = np.random.SeedSequence(self._run_seed, spawn_key=(0, self.number, purpose))
        return int(stream.generate_state(1)[0])


def checked_observation(factory: SequentialEnv, observation: Any) -> np.ndarray:
    array = np.asarray(observation, float)
    shape = factory.observation_space.shape
    if array.shape != shape or not (np.abs(array) <= LARGEST).all():
        raise RunError(
            f"{factory.name} gave the observation {array}; it must have the shape {shape}, "
            f"and be finite and within ±{LARGEST:g}."
        )
    return array.astype(np.float32)


def warn_if_episodes_start_alike(factory: SequentialEnv) -> None:
    """An environment may vary its starts by a generator or a counter of its own, which each copy restarts."""

    def start(env: Env, seed: int) -> bytes:
        with seeded_globals(seed):
            return np.asarray(env.reset(seed=seed)[0]).tobytes()

    with closing(factory.make()) as env:
        starts = [start(env, 0) for _ in range(_STARTS_COMPARED)]
    if len(set(starts)) == 1:
        return
    for seed in range(1, _STARTS_COMPARED):
        with closing(factory.make()) as env:
            if start(env, seed) != starts[0]:
                return
    warnings.warn(
        f"{factory.name} ignores the seed of its reset, and each episode is played in a new copy, so all "
        "will start alike. Call super().reset(seed=seed) there, and draw from self.np_random.",
        stacklevel=1,
    )
