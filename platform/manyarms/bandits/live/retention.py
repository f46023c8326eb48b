"""Data retention: delete expired decisions, and erase every record that contains a given value."""

import json
import secrets
from itertools import islice
from typing import Any, NamedTuple

from manyarms.bandits.live.decision_log import DecisionLog
from manyarms.bandits.live.ledger import ITEM_RENEWAL_SECONDS
from manyarms.bandits.live.records import DEFERRED, SECONDS_A_DAY, WAITING, Head
from manyarms.bandits.live.tally import Tally
from manyarms.bandits.live.units import unit_hash
from manyarms_models.bandits.features import as_text

_ROWS_PER_PURGE = 100_000


class Found(NamedTuple):
    """The records of a log that contain a value to erase.

    Attributes:
        events: The first id and the number of slots of each event that must go.
        items: For each item that contains the value, its JSON with the value removed.
        units: The hashes of the users whose id is the value.
    """

    events: dict[int, int]
    items: dict[int, str]
    units: set[int]


def last_expired(log: DecisionLog, head: Head, last: int) -> int | None:
    """Return the last id of the next batch of whole events older than `keep_days`, at most `last`."""
    clocks = head.clocks
    cutoff = min(clocks.trusted, clocks.wall) - head.options.keep_days * SECONDS_A_DAY
    expired = None
    for entry in islice(log.entries(0, last, head.sequence, page=2), _ROWS_PER_PURGE):
        if cutoff <= entry.time <= clocks.wall:  # a time in the future came from a wrong clock
            break
        if entry.time < cutoff and entry.slot == entry.slots - 1:
            expired = entry.id
    return expired


def purge(log: DecisionLog, head: Head, last: int, now: float) -> None:
    """Delete the decisions with ids up to `last`, and the items and users that only they refer to."""
    _delete(log, head, 0, last)
    oldest = next(log.entries(0, head.next_id, head.sequence, page=1), None)
    log.delete_unused(now + 1 if oldest is None else oldest.clock - ITEM_RENEWAL_SECONDS, last)


def find(log: DecisionLog, head: Head, field: str, value: str) -> Found:
    """Find the events whose context, slot, shown item or user id has the value, and all items with it."""
    # To save time, parse only JSON that contains this text. JSON writes booleans in lower case.
    text = value[1:] if value in ("True", "False") else json.dumps(value)[1:-1]
    items = {}
    for id, fields in log.all_items():
        if text in fields and (kept := _without(item := json.loads(fields), field, value)) != item:
            items[id] = json.dumps({"id": f"erased-{id}"} | kept)

    unit = unit_hash(value, head.salt)
    found = Found({}, items, set())
    for entry in log.entries(0, head.next_id - 1, head.sequence):
        trees = []
        if isinstance(entry.context, str) and entry.slot == 0 and text in entry.context:
            trees.append(json.loads(entry.context))
        if entry.slot_features and text in entry.slot_features:
            trees.append({"slot": json.loads(entry.slot_features)})
        is_the_unit = field == "unit" and entry.unit == unit
        if is_the_unit or entry.item in items or _without(trees, field, value) != trees:
            found.events[entry.id - entry.slot] = entry.slots
            found.units.update({unit} & {entry.unit})
    return found


def erase_events(log: DecisionLog, head: Head, events: dict[int, int]) -> None:
    """Delete some of the events that `find` found, and take them out of the lift and the arms' rewards."""
    Tally.read(log).forget(log, events)
    for first, slots in events.items():
        _delete(log, head, first, first + slots - 1)
    log.replace_units([-first for first in events], {}, 0)


def erase_items_and_users(log: DecisionLog, head: Head, found: Found) -> None:
    for id, text in found.items.items():
        log.replace_item(id, secrets.token_bytes(16), text)
    log.replace_units(found.units, {}, 0)
    head.deletions += 1


def other_holders(log: DecisionLog, field: str, value: str) -> tuple[str, ...]:
    """Return the names of the store's other bandits whose logs hold the value."""
    others = [other for name, other in DecisionLog.all_in(log.db).items() if name != log.name]
    return tuple(other.name for other in others if any(find(other, other.head(), field, value)))


def as_stored(value: str) -> str:
    """Return the text to search for in stored JSON: the value, in quotes unless it may be a number."""
    return value if value[-1].isdigit() and not value[0].isalpha() else json.dumps(value)


def _delete(log: DecisionLog, head: Head, first: int, last: int) -> None:
    """Delete a range of decisions. The counts keep those that were rewarded or took the default."""
    for state, (count, _) in log.count_states(first, last, head.sequence).items():
        if state in (WAITING, DEFERRED):
            head.counts[state] -= count
    log.delete(first, last)
    head.deletions += 1


def _without(tree: Any, field: str, value: str, path: str = "") -> Any:
    """Return a copy of `tree` without `value` at the dotted path `field`, whether alone or in a list."""

    def kept(inner: Any, at: str) -> bool:
        return at != field or isinstance(inner, dict | list | None) or as_text(at, inner) != value

    if isinstance(tree, list):
        return [_without(inner, field, value, path) for inner in tree if kept(inner, path)]
    if isinstance(tree, dict):
        paths = {key: f"{path}.{key}" if path else key for key in tree}
        return {
            key: _without(tree[key], field, value, at) for key, at in paths.items() if kept(tree[key], at)
        }
    return tree
