"""A setting is declared once, as a keyword-only argument of its learner's constructor.

The annotation gives its type and range. `checked_settings` enforces it, `Configured` stores it, and
`manyarms.core.settings.block_of` makes it a key of an experiment file.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, Self

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from manyarms_models.state import State, Stateful

_P = ParamSpec("_P")

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**15)]

_NOT_SETTINGS = ("seed", "device")


@functools.cache
def settings_of(owner: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the keyword-only parameters of a class or a function, except `seed` and `device`."""
    parameters = inspect.signature(owner).parameters.values()
    keywords = [each for each in parameters if each.kind is each.KEYWORD_ONLY]
    return {each.name: each for each in keywords if each.name not in _NOT_SETTINGS}


def checked_settings(init: Callable[_P, None]) -> Callable[_P, None]:
    """Make a constructor check its settings, and keep each in an attribute of the same name.

    The attributes are set before the constructor's body runs. A bad value raises `ValueError`.
    """

    @functools.wraps(init)
    def checking(*arguments: _P.args, **keywords: _P.kwargs) -> None:
        for name, parameter in settings_of(init).items():
            if (value := keywords.get(name, parameter.default)) is not parameter.empty:
                keywords[name] = checked(name, value, parameter.annotation)
                setattr(arguments[0], name, keywords[name])
        init(*arguments, **keywords)

    return checking


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return a value in plain form, or raise `ValueError` if it does not fit the annotation."""
    try:
        return _validator(annotation).validate_python(value)
    except ValidationError as invalid:
        rules = dict.fromkeys(error["msg"].removeprefix("Input should be ") for error in invalid.errors())
        raise ValueError(f"{name} is {value!r}; it must be {' or '.join(rules)}.") from None


@functools.cache
def _validator(annotation: Any) -> TypeAdapter[Any]:
    config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(Annotated[annotation, BeforeValidator(_plain)], config=config)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


class Configured(Stateful):
    """A learner that can be rebuilt from its state alone, because the state includes its arguments."""

    def arguments(self) -> State:
        """List the constructor's arguments. A subclass adds the arguments that are not settings.

        Returns:
            JSON values, by keyword. A user's subclass gives the arguments of its parent in this package.
        """
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("manyarms"))
        return {name: getattr(self, name) for name in settings_of(ours)}

    def get_state(self) -> State:
        """Copy the whole learner.

        Returns:
            JSON values and numpy arrays, from which `from_state` rebuilds it.
        """
        return {"arguments": self.arguments()} | super().get_state()

    @classmethod
    def from_state(cls, state: State, **arguments: Any) -> Self:
        """Rebuild a learner.

        Args:
            state: What `get_state` returned.
            **arguments: Constructor arguments that are not stored, such as `device`.

        Returns:
            A learner that continues exactly as the original would.
        """
        learner = cls(**state["arguments"] | arguments)
        learner.set_state(state)
        return learner
