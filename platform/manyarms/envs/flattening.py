"""Playing any finite action space as numbered arms."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from manyarms_models.bandits.arms import combination_names, count_combinations


class FlatEnv(gymnasium.ActionWrapper[Any, Any, Any]):
    """An arm for each combination of a `MultiDiscrete`, `MultiBinary`, `Tuple` or `Dict` of finite actions.

    Attributes:
        arms: Each arm's name: the action's numbers, joined by commas.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], ranges: list[range]) -> None:
        super().__init__(env)
        count = count_combinations(map(len, ranges))
        self._combinations = list(itertools.product(*ranges))
        self.action_space = spaces.Discrete(count)
        self.arms = combination_names(ranges)

    def action(self, action: int) -> Any:
        return _action(self.env.action_space, iter(self._combinations[action]))


def flattened(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """Wrap an environment as a `FlatEnv`, unless its actions are already arms or are not finite."""
    space = env.action_space
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return env
    try:
        return FlatEnv(env, _ranges(space))
    except NotImplementedError:
        return env


def _ranges(space: spaces.Space[Any]) -> list[range]:
    """List the values that each number of an action can take."""
    match space:
        case spaces.Discrete():
            return [range(int(space.start), int(space.start) + int(space.n))]
        case spaces.MultiDiscrete():
            return [
                range(start, start + n) for start, n in zip(space.start.flat, space.nvec.flat, strict=True)
            ]
        case spaces.MultiBinary():
            return [range(2)] * math.prod(space.shape)
        case spaces.Tuple() | spaces.Dict():
            parts = space.values() if isinstance(space, spaces.Dict) else space
            return [each for part in parts for each in _ranges(part)]
    raise NotImplementedError


def _action(space: spaces.Space[Any], numbers: Iterator[int]) -> Any:
    match space:
        case spaces.Discrete():
            return next(numbers)
        case spaces.Tuple():
            return tuple(_action(part, numbers) for part in space)
        case spaces.Dict():
            return {key: _action(part, numbers) for key, part in space.items()}
    shape = space.shape or ()
    return np.fromiter(numbers, space.dtype, math.prod(shape)).reshape(shape)
