"""The calls that write to a store. Those that arrive together share one commit."""

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from manyarms.errors import InputError
from manyarms_models.bandits.features import Item

MAX_ID_LENGTH = 256


class UnknownEvent(InputError):
    """Raised when the store has no decision with the given id."""


class ReusedEventId(InputError):
    """Raised when an event id is reused for a different request."""


class Decide(NamedTuple):
    """The arguments of `LiveBandit.decide`."""

    context: Any
    allowed: Any = None
    event_id: str | None = None
    unit: Any = None
    defer: bool = False


class Rank(NamedTuple):
    """The arguments of `LiveBandit.rank`."""

    context: Any
    items: Sequence[Item]
    slots: int | Sequence[Mapping[str, Any]] = 1
    event_id: str | None = None
    unit: Any = None
    defer: bool = False


class Reward(NamedTuple):
    """The arguments of `LiveBandit.reward`, with the values and the costs by slot."""

    id: Any
    values: Mapping[Any, Any]
    costs: Mapping[Any, Any]
    key: str | None = None


class Activate(NamedTuple):
    """The argument of `LiveBandit.activate`."""

    id: Any


Call: TypeAlias = Decide | Rank | Reward | Activate


def checked_name(name: str, text: Any) -> str | None:
    """Check that a caller's id or name is `None` or short printable text, and return it."""
    if text is not None and not _is_plain(text):
        raise ValueError(
            f"{name} is {reprlib.repr(text)}; give plain text of 1 to {MAX_ID_LENGTH} characters, the limit."
        )
    return text


def event_key(call: Call) -> int | str | None:
    """Return the id of the event that a call is about, or `None` if no event can have it."""
    id: Any = call.id if isinstance(call, Reward | Activate) else call.event_id
    if isinstance(id, str):
        return str(id) if _is_plain(id) else None
    is_number = isinstance(id, int | Integral) and not isinstance(id, bool)
    return int(id) if is_number and isinstance(call, Reward | Activate) and 0 < id < 2**63 else None


def _is_plain(text: Any) -> bool:
    return isinstance(text, str) and 0 < len(text) <= MAX_ID_LENGTH and text.isprintable()
