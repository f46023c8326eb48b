"""Building the Gymnasium environment that a setting names."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import gymnasium

from manyarms.core.bundle import driver_object
from manyarms.core.imports import Reference
from manyarms.errors import SettingError, as_setting_error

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
    """Reset the environment of the setting `key`, and check that it does so as Gymnasium's do."""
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
