"""The types of the settings that describe a bandit, which more than one job takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import PlainSerializer, WrapValidator

from manyarms_models.bandits.exploration import Alpha as Alpha
from manyarms_models.bandits.kinds import KINDS


def _or_registered(value: Any, as_listed: Callable[[Any], str]) -> Any:
    """Accept a kind that a program added to `KINDS` after this module was imported."""
    return value if isinstance(value, str) and value in KINDS else as_listed(value)


_AS_IT_IS = PlainSerializer(lambda value: value)


def _kind_or(*others: str) -> Any:
    """Return the type of a setting that accepts any bandit kind in `KINDS`, or any of `others`."""
    return Annotated[Literal[*others, *KINDS], WrapValidator(_or_registered), _AS_IT_IS]


if TYPE_CHECKING:
    BanditKind = str
    TargetKind = str
else:
    BanditKind = _kind_or("items")
    TargetKind = _kind_or("uniform", "constant", "fixed", "items")
