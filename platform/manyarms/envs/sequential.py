"""Multi-step environments with observations and actions flattened to vectors, and policy rollouts in them."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TimeLimit, TransformAction

from manyarms.core.imports import Reference
from manyarms.envs.making import Env, first_observation, make_env
from manyarms.errors import RunError, SettingError
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import MAX_ACTIONS, MAX_FEATURES, ActionSpace, Bounds, OneHot, checked_actions

Act = Callable[[np.ndarray], Any]
"""A policy: maps float32 observations, shaped (episodes, features), to an action for each episode."""

ENDLESS_STEPS = 10_000
"""Where an episode is cut off in an environment that has no step limit."""
_MAX_PARALLEL_EPISODES = 64


@dataclass(frozen=True)
class SequentialEnv:
    """A validated factory for an environment. It is small enough to send to an actor.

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
        """Create the factory from the settings `env`, `env_options` and `max_episode_steps`."""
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
            actions = _action_space_of(env, name)
            categories = _categories_of(env, name)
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
            observations = cast(spaces.Box, _with_vectors(env).observation_space)
            return cls(name, build, observations, actions, step_limit or _own_limit(env), categories)

    @property
    def features(self) -> int:
        """The length of a flattened observation."""
        return self.observation_space.shape[0]

    def make(self) -> Env:
        """Build a new environment with a step limit. Building is seeded, so all copies are identical."""
        with seeded_globals(0):
            return TimeLimit(_with_vectors(self.build()), self.step_limit or ENDLESS_STEPS)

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
                    "it gives the same object every time, but parallel episodes each need a new one.",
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
    """Return episode seeds for `play`, distinct for each `stream`. More episodes only extend the list."""
    return np.random.SeedSequence(seed, spawn_key=(1, stream)).generate_state(episodes).tolist()


def _own_limit(env: Any) -> int | None:
    try:
        return int(env.get_wrapper_attr("_max_episode_steps"))
    except (AttributeError, TypeError):
        return None


def _with_vectors(env: Env) -> Env:
    """Wrap an environment so that observations, with categories one-hot, and Box actions are flat vectors."""
    actions = env.action_space
    if isinstance(actions, spaces.Box):
        flat = spaces.flatten_space(actions)
        env = TransformAction(env, lambda action: spaces.unflatten(actions, action), flat)
    seen = env.observation_space
    return env if isinstance(seen, spaces.Box) and len(seen.shape) == 1 else FlattenObservation(env)


def _action_space_of(env: Env, name: str) -> ActionSpace:
    """Return the number or the range of the actions. Raise `SettingError` for any other space."""
    space = env.action_space
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return Bounds(space.low.ravel().astype(np.float32), space.high.ravel().astype(np.float32))
    if not isinstance(space, spaces.Discrete) or space.start:
        raise SettingError(
            "env",
            f"{name} has the actions {space}. They must be Discrete, counted from 0, or a Box of floats.",
        )
    if int(space.n) > MAX_ACTIONS:
        raise SettingError("env", f"{name} has {space.n:,} actions, and the limit is {MAX_ACTIONS:,}.")
    return int(space.n)


def _categories_of(env: Env, name: str) -> OneHot | None:
    """Return how `_with_vectors` one-hot encodes observations, or `None` if they hold no categories."""
    leaves = list(_leaves(env.observation_space, name))
    if (features := sum(map(spaces.flatdim, leaves))) > MAX_FEATURES:
        raise SettingError(
            "env", f"{name}'s observations have {features:,} features, and the limit is {MAX_FEATURES:,}."
        )
    counts, starts = np.hstack([_categories(leaf) for leaf in leaves])
    return OneHot(counts, starts) if counts.any() else None


def _leaves(space: spaces.Space[Any], name: str) -> Iterator[spaces.Space[Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _leaves(part, name)
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield space
    else:
        raise SettingError(
            "env", f"{name} has the observations {space}, which make no vector. Wrap it so that they do."
        )


def _categories(leaf: spaces.Space[Any]) -> np.ndarray:
    """Return each column's number of categories and its first category, shaped (2, columns)."""
    if isinstance(leaf, spaces.Discrete):
        return np.array([[leaf.n], [leaf.start]], np.int64)
    if isinstance(leaf, spaces.MultiDiscrete):
        return np.array([leaf.nvec.ravel(), leaf.start.ravel()], np.int64)
    return np.zeros((2, math.prod(leaf.shape or ())), np.int64)
