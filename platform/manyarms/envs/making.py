"""Building the Gymnasium environment that a setting names, and numbering its actions as arms."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from manyarms.core.bundle import driver_object
from manyarms.core.imports import Reference
from manyarms.errors import SettingError, as_setting_error
from manyarms_models.bandits.arms import combination_names, count_combinations

Env = gymnasium.Env[Any, Any]


def make_env(reference: Reference, options: dict[str, Any], options_key: str) -> Env:
    """Build an environment from an ID, `module:ID` or `module:Class`. Errors name `options_key`."""
    _, colon, name = reference.text.rpartition(":")
    if colon and name.isidentifier():
        env = _call(reference.load(), options, options_key)
    else:
        try:
            if colon:  # Gymnasium's module:ID, where importing the module registers the ID
                reference.import_module()
            spec = driver_object(f"the environment {name}", lambda: gymnasium.registry.get(name, name))
            with as_setting_error(options_key):
                env = gymnasium.make(spec, disable_env_checker=True, **options)
        except gymnasium.error.Error as error:
            raise SettingError(reference.key, f"{error} Give a registered ID, or module:Class.") from None
        except TypeError as error:
            raise SettingError(options_key, f"{str(error).partition(' was raised from')[0]}.") from None
    if not isinstance(env, gymnasium.Env) or not (
        hasattr(env, "observation_space") and hasattr(env, "action_space")
    ):
        raise SettingError(
            reference.key, f"{name} must be a gymnasium.Env that sets its observation and action spaces."
        )
    return env


def first_observation(env: Env, seed: int, key: str) -> Any:
    """Reset the environment and return its first observation.

    A non-Gymnasium `reset` is an error in `key`.
    """
    try:
        inspect.signature(env.unwrapped.reset).bind(seed=seed)
    except TypeError:
        raise SettingError(key, "its reset must take Gymnasium's seed=None, options=None.") from None
    answer = env.reset(seed=seed)
    if not (isinstance(answer, tuple) and len(answer) == 2):
        raise SettingError(key, "its reset must return (observation, info), as Gymnasium's does.")
    return answer[0]


def _call(creator: Callable[..., Any], options: dict[str, Any], options_key: str) -> Any:
    signature = inspect.signature(creator)
    if list(signature.parameters) in (["config"], ["env_config"]):  # RLlib's convention
        return creator(dict(options))
    try:
        signature.bind(**options)
    except TypeError as error:
        raise SettingError(options_key, f"the environment takes {signature}, so: {error}.") from None
    with as_setting_error(options_key) if options else nullcontext():
        return creator(**options)


class FlatEnv(gymnasium.ActionWrapper[Any, Any, Any]):
    """Flattens a `MultiDiscrete`, `MultiBinary`, `Tuple` or `Dict` action space: one arm per combination.

    Attributes:
        arms: Each arm's name: the action's numbers, joined by commas.
    """

    def __init__(self, env: Env, ranges: list[range]) -> None:
        super().__init__(env)
        count = count_combinations(map(len, ranges))
        self._combinations = list(itertools.product(*ranges))
        self.action_space = spaces.Discrete(count)
        self.arms = combination_names(ranges)

    def action(self, action: int) -> Any:
        return _action(self.env.action_space, iter(self._combinations[action]))


def flattened(env: Env) -> Env:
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
