"""Turning an environment's observations and actions into flat vectors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TransformAction

from manyarms.envs.making import Env
from manyarms.errors import SettingError
from manyarms_models.spaces import MAX_ACTIONS, MAX_FEATURES, ActionSpace, Bounds, OneHot


def with_vectors(env: Env) -> Env:
    """Wrap it so that observations, with their categories one-hot, and Box actions are vectors."""
    actions = env.action_space
    if isinstance(actions, spaces.Box):
        flat = spaces.flatten_space(actions)
        env = TransformAction(env, lambda action: spaces.unflatten(actions, action), flat)
    seen = env.observation_space
    return env if isinstance(seen, spaces.Box) and len(seen.shape) == 1 else FlattenObservation(env)


def action_space_of(env: Env, name: str) -> ActionSpace:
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


def categories_of(env: Env, name: str) -> OneHot | None:
    """Return how `with_vectors` one-hot encodes observations, or `None` if they hold no categories."""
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
