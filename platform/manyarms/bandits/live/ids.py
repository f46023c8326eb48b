"""The ids by which callers name an event and its slots."""

import reprlib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from manyarms.bandits.live.store import DecisionRow, Store
from manyarms.errors import InputError

MAX_ID_LENGTH = 256


class UnknownEvent(InputError):
    """The store has no decision with that id."""


def checked_id(id: Any, name: str = "event_id") -> str | None:
    """An id of the caller's own, or `None`."""
    if id is not None and not _is_valid(id):
        raise ValueError(
            f"{name} is {reprlib.repr(id)}; give plain text of 1 to {MAX_ID_LENGTH} characters, the limit."
        )
    return id


def find_event(store: Store, id: Any) -> list[DecisionRow]:
    """The slots of the event with that `event_id`, or that whole number."""
    if isinstance(id, bool) or not isinstance(id, str | int | Integral):
        raise InputError(f"The id is {id!r}; give an event_id, or the whole number that came as `id`.")
    id = id if isinstance(id, str) else int(id)
    possible = _is_valid(id) if isinstance(id, str) else 0 < id < 2**63
    if not (possible and (event := store.event(id))):
        raise UnknownEvent(
            f"{store.path.name} has no decision {reprlib.repr(id)}. "
            "Give an event_id, or the whole number that came as `id`."
        )
    return event


def slot_of(event: Sequence[DecisionRow], slot: Any) -> DecisionRow:
    """The slot with that number or id."""
    for row in event:
        if slot == (row.slot_name if isinstance(slot, str) else row.slot):
            return row
    known = [row.slot_name or row.slot for row in event]
    raise ValueError(f"The decision has no slot {reprlib.repr(slot)}. Its slots are {reprlib.repr(known)}.")


def _is_valid(id: Any) -> bool:
    return isinstance(id, str) and 0 < len(id) <= MAX_ID_LENGTH and id.isprintable()
