"""Environments with episodes, seen through flat vectors, and playing a policy in them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from manyarms.core.imports import Reference
from manyarms.envs.making import Env, first_observation, make_env
from manyarms.envs.vectors import action_space_of, categories_of, with_vectors
from manyarms.errors import RunError, SettingError
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import ActionSpace, Bounds, OneHot, checked_actions

Act = Callable[[np.ndarray], Any]
"""Observations (episodes, features), as float32 → an action for each."""

ENDLESS_STEPS = 10_000
"""Where an episode is cut off in an environment that has no step limit."""
_MAX_PARALLEL_EPISODES = 64


@dataclass(frozen=True)
class SequentialEnv:
    """A checked factory of an environment. It is small, and can be sent to an actor.

    Attributes:
        observation_space: After flattening.
        categories: How its own observations are expanded, if they hold categories.
    """

    name: str
    build: Callable[[], Env]
    observation_space: spaces.Box
    actions: ActionSpace
    step_limit: int | None
    categories: OneHot | None

    @classmethod
    def load(
        cls, name: str, folder: Path, options: dict[str, Any] | None = None, step_limit: int | None = None
    ) -> Self:
        """Build it from the settings `env`, `env_options` and `max_episode_steps`."""
        reference = Reference("env", name, folder)
        options = dict(options or {})
        _, colon, last = name.rpartition(":")
        if step_limit is not None and not (colon and last.isidentifier()):
            options["max_episode_steps"] = step_limit
        return cls.of(name, lambda: make_env(reference, options, "env_options"), step_limit)

    @classmethod
    def of(cls, name: str, build: Callable[[], Env], step_limit: int | None = None) -> Self:
        """Check an environment by one trial step. Raise `SettingError` if it cannot be used."""
        with seeded_globals(0), closing(build()) as env:
            actions = action_space_of(env, name)
            categories = categories_of(env, name)
            shape = env.observation_space.shape
            first = first_observation(env, 0, "env")
            if shape and np.shape(first) != shape:
                raise SettingError(
                    "env", f"its reset gives the shape {np.shape(first)}, but its space has {shape}."
                )
            space: Any = env.action_space
            neutral = (
                np.zeros_like(space.low).clip(space.low, space.high) if isinstance(actions, Bounds) else 0
            )
            if len(env.step(neutral)) != 5:
                raise SettingError(
                    "env", "its step must return (observation, reward, terminated, truncated, info)."
                )
            observations = cast(spaces.Box, with_vectors(env).observation_space)
            return cls(name, build, observations, actions, step_limit or _own_limit(env), categories)

    @property
    def features(self) -> int:
        """The length of a flattened observation."""
        return self.observation_space.shape[0]

    def make(self) -> Env:
        """Make a copy whose episodes always end. Building is seeded, so all copies are alike."""
        with seeded_globals(0):
            return TimeLimit(with_vectors(self.build()), self.step_limit or ENDLESS_STEPS)

    def play(self, act: Act, seeds: Sequence[int]) -> np.ndarray:
        """Play an episode for each seed. The returns are shaped (episodes,) or (episodes, agents).

        Episodes run side by side in new copies, so the answer depends on nothing that was played before.
        """
        groups = [
            seeds[start : start + _MAX_PARALLEL_EPISODES]
            for start in range(0, len(seeds), _MAX_PARALLEL_EPISODES)
        ]
        return np.array([total for group in groups for total in self._play_together(act, group)], dtype=float)

    def _play_together(self, act: Act, seeds: Sequence[int]) -> list[Any]:
        totals: list[Any] = [0.0] * len(seeds)
        with ExitStack() as stack, seeded_globals(int(seeds[0])):
            envs = [stack.enter_context(closing(self.make())) for _ in seeds]
            running = {index: envs[index].reset(seed=int(seed))[0] for index, seed in enumerate(seeds)}
            if len({id(env.unwrapped) for env in envs}) < len(envs):
                raise SettingError(
                    "env",
                    "it gives the same object every time, and episodes run side by side. Make a new one.",
                )
            steps = 0
            while running:
                actions = self._checked(act, np.array(list(running.values()), dtype=np.float32))
                for index, action in zip(list(running), actions, strict=True):
                    running[index], reward, terminated, truncated, _ = envs[index].step(action)
                    totals[index] += np.asarray(reward, dtype=float)
                    if terminated or truncated:
                        del running[index]
                steps += 1
        if self.step_limit is None and steps == ENDLESS_STEPS:
            warnings.warn(
                f"{self.name} has no step limit, so an episode was cut off after {steps:,} steps. "
                "Set max_episode_steps.",
                stacklevel=1,
            )
        return totals

    def _checked(self, act: Act, observations: np.ndarray) -> list[Any]:
        if not np.isfinite(observations).all():
            raise RunError(f"{self.name} gave an observation that is NaN or infinite.")
        chosen = np.asarray(act(observations))
        try:
            actions = checked_actions(chosen, len(observations), self.actions)
        except ValueError as error:
            raise RunError(str(error)) from None
        return list(actions) if isinstance(self.actions, Bounds) else actions.astype(int).tolist()


def episode_seeds(seed: int, stream: int, episodes: int) -> list[int]:
    """Seeds for `play`. Each stream of a run's seed has its own, and a longer list starts with a shorter."""
    return np.random.SeedSequence(seed, spawn_key=(1, stream)).generate_state(episodes).tolist()


def _own_limit(env: Any) -> int | None:
    try:
        return int(env.get_wrapper_attr("_max_episode_steps"))
    except (AttributeError, TypeError):
        return None
