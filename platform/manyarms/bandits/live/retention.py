"""Taking things out of a store: decisions that are too old, and all that holds a value."""

import json
import secrets
import sqlite3
from collections.abc import Sequence
from typing import Any

from manyarms.bandits.live import database, queries
from manyarms.bandits.live.policies import AnyBandit
from manyarms.bandits.live.store import Store
from manyarms.bandits.live.totals import Totals
from manyarms.errors import RunError
from manyarms_models.bandits.features import as_text

INTERVAL_SECONDS = 3600
"""How often old decisions are looked for, and an item's time of use is renewed."""

_ROWS_PER_PURGE = 100_000


def last_expired(store: Store, cutoff: float) -> int | None:
    """The id that ends a batch of events older than `cutoff`, if there are any."""
    last = None
    with store.decisions_after(0) as decisions:
        for count, (id, made, _, _) in enumerate(decisions):
            if made >= cutoff or (count >= _ROWS_PER_PURGE and store.event(id)):
                break
            last = id
    return last


def purge(store: Store, last: int, cutoff: float, totals: Totals) -> None:
    """Delete the decisions up to that id, and the items that no later one offered."""
    _delete(store, [(0, last)], totals)
    (oldest,) = store.db.execute("SELECT time FROM decisions ORDER BY id LIMIT 1").fetchone() or (cutoff,)
    store.db.execute("DELETE FROM items WHERE used < ?", (min(oldest, cutoff) - INTERVAL_SECONDS,))


def erase(store: Store, field: str, value: str, totals: Totals) -> int:
    """Delete the events whose context, slot or shown item has the value, and take it out of other items."""
    db = store.db
    # A quick first sieve. JSON writes the booleans in lower case.
    written = value[1:] if value in ("True", "False") else json.dumps(value)[1:-1]
    scrubbed_items = []
    for row, fields in db.execute(
        "SELECT id, fields FROM items WHERE instr(fields, ?)", (written,)
    ).fetchall():
        item = json.loads(fields)
        if (scrubbed := _without(item, field, value)) != item:
            text = json.dumps({"id": f"erased-{row}"} | scrubbed)
            db.execute(
                "UPDATE items SET digest = ?, fields = ? WHERE id = ?", (secrets.token_bytes(16), text, row)
            )
            scrubbed_items.append(row)

    query = "SELECT id - slot FROM decisions WHERE item IN (SELECT value FROM json_each(?))"
    events = {first for (first,) in db.execute(query, (json.dumps(scrubbed_items),))}
    for first, context, slot in db.execute(
        "SELECT id - slot, context, slot_features FROM decisions "
        "WHERE (typeof(context) = 'text' AND instr(context, ?1)) OR instr(slot_features, ?1)",
        (written,),
    ):
        logged = [
            json.loads(context or "{}") if isinstance(context, str) else {},
            {"slot": json.loads(slot or "{}")},
        ]
        if _without(logged, field, value) != logged:
            events.add(first)
    _delete(store, [(first, store.event(first)[-1].id) for first in sorted(events)], totals)
    return len(events)


def without_category(bandit: AnyBandit, field: str, value: str) -> AnyBandit:
    """If the bandit was built from examples that had the value, a copy in which its feature has no name."""
    copy = bandit.copy()
    copy.forget_category(field, value)
    return copy


def rewrite_files(store: Store) -> None:
    """Leave no trace of deleted rows in free pages or in the journal."""
    try:
        store.db.execute("VACUUM")
        busy, _, _ = store.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    except sqlite3.OperationalError as error:
        database.raise_if_unwritable(error, store.path)
        raise
    if busy:
        raise RunError(f"{store.path} is being read, so its journal still holds the value. Erase it again.")


def _delete(store: Store, ranges: Sequence[tuple[int, int]], totals: Totals) -> None:
    """The totals keep what was rewarded, and lose what never will be."""
    db = store.db
    for first, last in ranges:
        for baseline, rows, deferred_events in db.execute(
            "SELECT baseline, count(*), sum(NOT active AND slot = 0 AND id >= ?) FROM decisions "
            "LEFT JOIN rewards ON decision = id WHERE id BETWEEN ? AND ? AND sequence IS NULL GROUP BY 1",
            (totals.compared_from, first, last),
        ):
            totals.decisions -= rows
            totals.events[baseline] -= deferred_events
    for table, column in (("held_rewards", "decision"), ("rewards", "decision"), ("decisions", "id")):
        db.executemany(f"DELETE FROM {table} WHERE {column} BETWEEN ? AND ?", ranges)
    totals.count_deferred(db)
    store.set({"deletions": queries.read_settings(db).get("deletions", 0) + 1})


def _without(tree: Any, field: str, value: str, path: str = "") -> Any:
    """A copy that lacks the value wherever it stands at that dotted path, alone or in a list."""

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
