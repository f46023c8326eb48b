"""The types of the settings that describe a bandit, which more than one job takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PlainSerializer, WrapValidator

from manyarms_models.bandits.kinds import KINDS


def _or_auto(value: Any, as_number: Callable[[Any], float]) -> Any:
    if isinstance(value, str) and value.isalpha() and value != "auto":
        raise ValueError(f"{value!r} is not a width; give a number, or auto.")
    return value if isinstance(value, str) and value == "auto" else as_number(value)


def _or_registered(value: Any, as_listed: Callable[[Any], str]) -> Any:
    """A program may add to `KINDS` after this module is imported."""
    return value if isinstance(value, str) and value in KINDS else as_listed(value)


_AS_IT_IS = PlainSerializer(lambda value: value)


def _kind_or(*others: str) -> Any:
    """The type of a setting that names one of `KINDS`, or one of these."""
    return Annotated[Literal[*others, *KINDS], WrapValidator(_or_registered), _AS_IT_IS]


if TYPE_CHECKING:
    Alpha = float | Literal["auto"]
    BanditKind = str
    TargetKind = str
else:
    Alpha = Annotated[float, Field(ge=0), WrapValidator(_or_auto), _AS_IT_IS]
    BanditKind = _kind_or()
    TargetKind = _kind_or("uniform", "constant", "fixed", "items")
