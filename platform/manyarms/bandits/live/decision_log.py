"""`DecisionLog`: all the SQL of one bandit's log, written once for SQLite and PostgreSQL."""

import json
import reprlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, Self

import pydantic_core

from manyarms.bandits.live.clocks import Clocks
from manyarms.bandits.live.database import Database
from manyarms.bandits.live.records import (
    INDEXES_AND_VIEWS,
    TABLES,
    DecisionRow,
    Head,
    Options,
    Outcome,
    Standing,
)
from manyarms.core.saved import stored_class, stored_name
from manyarms.core.state_file import parse_state, state_bytes
from manyarms.errors import InputError
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Policy

DEFAULT_NAME = "default"

_PAGE = 2048
_VALUES_PER_QUERY = 900
_PART_BYTES = 2**24
_DECISION_COLUMNS = [each.name for each in fields(DecisionRow)]
_decision_values = attrgetter(*_DECISION_COLUMNS)

# In these queries `d` is a decision, `f` the first slot of its event, and `o` a row of its history.
_WITH_EVENT = "JOIN @decisions f ON f.id = d.id - d.slot LEFT JOIN @items i ON i.id = d.item"
_WITH_STANDING = (
    "LEFT JOIN @outcomes o ON o.sequence = "
    "(SELECT max(sequence) FROM @outcomes WHERE decision = d.id AND sequence <= ?)"
)
_LATEST = "ORDER BY sequence DESC"
_ENTRY = (
    "d.id, d.time, d.clock, d.policy, d.arm, d.slot, d.slots, d.baseline, d.unit, f.context, "
    "d.slot_features, i.fields, d.propensity, d.position_propensity, d.allowed, d.item, f.candidates, "
    "d.probabilities, f.event, coalesce(o.state, 1 - d.active), o.value, o.cost"
)
_HISTORY = [f"d.{name}" for name in _DECISION_COLUMNS] + [f"o.{name}" for name in Outcome._fields]
_EVENTS = (
    f"SELECT {','.join(_HISTORY)} FROM @decisions f "
    "JOIN @decisions d ON d.id >= f.id AND d.id < f.id + f.slots "
    "LEFT JOIN @outcomes o ON o.decision = d.id WHERE f.slot = 0 AND f.%s IN ({}) ORDER BY d.id, o.sequence"
)


class UnknownBandit(InputError):
    """The store has no bandit of that name."""


class Entry(NamedTuple):
    """A logged decision, joined with its event's context, its item, and its state, reward and cost."""

    id: int
    time: float
    clock: float
    policy: int
    arm: Arm
    slot: int
    slots: int
    baseline: int
    unit: int | None
    context: bytes | str
    slot_features: str | None
    fields: str | None
    propensity: float
    position_propensity: float | None
    allowed: bytes | None
    item: int | None
    candidates: bytes | None
    probabilities: bytes | None
    event: str | None
    state: int
    value: float | None
    cost: float | None


class History(NamedTuple):
    """A decision with all its outcome rows, oldest first."""

    row: DecisionRow
    outcomes: list[Outcome]

    @property
    def standing(self) -> Standing:
        return Standing(*self.outcomes[-1][3:6]) if self.outcomes else Standing(1 - self.row.active)


class DecisionLog:
    """The tables of one named bandit. Methods that write belong inside `db.writing()`, after `lock_head`."""

    def __init__(self, db: Database, name: str, prefix: str) -> None:
        self.db = db
        self.name = name
        self.prefix = prefix

    @staticmethod
    def all_in(db: Database) -> "dict[str, DecisionLog]":
        """Return the log of each bandit in a store, by name."""
        rows = db.query("SELECT name, prefix FROM bandits ORDER BY prefix") if db.version() else []
        return {name: DecisionLog(db, name, prefix) for name, prefix in rows}

    @staticmethod
    def named(db: Database, name: str) -> "DecisionLog":
        if name not in (logs := DecisionLog.all_in(db)):
            others = f"Its bandits are {reprlib.repr(list(logs))}." if logs else "It is empty."
            raise UnknownBandit(f"{db.label} has no bandit named {reprlib.repr(name)}. {others}")
        return logs[name]

    @classmethod
    def create(cls, db: Database, name: str) -> Self:
        """Add a bandit's empty tables to a store. Those of `default` have no prefix."""
        prefix = "" if name == DEFAULT_NAME else f"b{len(cls.all_in(db)) + 1}_"
        db.insert("bandits", ["name", "prefix"], [(name, prefix)])
        for table, columns in TABLES.items():
            db.create(f"CREATE TABLE {prefix}{table} ({columns})")
        for definition in INDEXES_AND_VIEWS:
            db.create(definition.replace("@", prefix))
        db.insert(f"{prefix}head", ["state"], [("",)])
        return cls(db, name, prefix)

    def another(self) -> Self:
        """Return the same log on a connection of its own."""
        return type(self)(self.db.another(), self.name, self.prefix)

    def close(self) -> None:
        self.db.close()

    # The head.

    def head(self) -> Head:
        return _parsed_head(self._query("SELECT state FROM @head")[0][0])

    def lock_head(self) -> Head:
        """Wait for the other writers' transactions to end, and return the head."""
        return _parsed_head(self._query(f"SELECT state FROM @head{' FOR UPDATE' * self.db.shared}")[0][0])

    def write_head(self, head: Head) -> None:
        state = vars(head) | {"options": head.options._asdict(), "clocks": list(head.clocks)}
        self._query("UPDATE @head SET state = ?", [pydantic_core.to_json(state).decode()])

    # Decisions and their outcomes.

    def append(self, decisions: Sequence[DecisionRow], outcomes: Sequence[Outcome]) -> None:
        if decisions:
            self.db.insert(f"{self.prefix}decisions", _DECISION_COLUMNS, map(_decision_values, decisions))
        if outcomes:
            self.db.insert(f"{self.prefix}outcomes", Outcome._fields, outcomes)

    def events(self, ids: Collection[int | str]) -> dict[int | str, list[History]]:
        """Look up events by numeric id or by the caller's `event_id`.

        Return each event's slots with their histories, keyed by both kinds of id.
        """
        width = len(_DECISION_COLUMNS)
        events: dict[int | str, list[History]] = {}
        for column, kind in (("id", int), ("event", str)):
            slots: list[History] = []
            for values in self._query_in(_EVENTS % column, [id for id in ids if type(id) is kind]):
                if not slots or values[0] != slots[-1].row.id:
                    row = DecisionRow(*values[:width])
                    if row.slot == 0:
                        slots = events[row.id] = events[row.event or row.id] = []
                    slots.append(History(row, []))
                if values[width] is not None:
                    slots[-1].outcomes.append(Outcome(*values[width:]))
        return events

    def entries(self, after: int, last: int, sequence: int, *, page: int = _PAGE) -> Iterator[Entry]:
        """Yield the decisions with `after < id <= last` in order, with their state as of outcome `sequence`.

        Each page is a separate query. Pages start at `page` rows and grow, so stopping early costs little.
        """
        sql = (
            f"SELECT {_ENTRY} FROM @decisions d {_WITH_EVENT} {_WITH_STANDING} "
            "WHERE d.id > ? AND d.id <= ? ORDER BY d.id LIMIT ?"
        )
        while after < last and (rows := self._query(sql, (sequence, after, last, page))):
            yield from map(Entry._make, rows)
            after = rows[-1][0]
            page = min(4 * page, _PAGE)

    def changes(self, after: int, last: int, decisions: int) -> Iterator[tuple[int, Standing, Entry]]:
        """Yield the outcomes with `after < sequence <= last`, for decisions with ids up to `decisions`.

        Each is a tuple of the sequence number, the decision's earlier state, and the updated decision.
        """
        sql = (
            f"SELECT o.sequence, o.old_state, o.old_value, o.old_cost, {_ENTRY} FROM @outcomes o "
            f"JOIN @decisions d ON d.id = o.decision {_WITH_EVENT} "
            "WHERE o.sequence > ? AND o.sequence <= ? AND o.decision + 0 <= ? ORDER BY o.sequence"
        )
        for start in range(after, last if decisions else after, _PAGE):
            for row in self._query(sql, (start, min(start + _PAGE, last), decisions)):
                yield row[0], Standing(*row[1:4]), Entry(*row[4:])

    def delays(self, after: int, limit: int) -> list[float]:
        """Return the delays of the latest `limit` rewards after outcome number `after`, oldest first."""
        sql = f"SELECT delay FROM @outcomes WHERE sequence > ? AND delay IS NOT NULL {_LATEST} LIMIT ?"
        return [delay for (delay,) in reversed(self._query(sql, (after, limit)))]

    def last_reward(self, sequence: int) -> tuple[int, float] | None:
        """Return the sequence number and time of the last reward or default up to outcome `sequence`."""
        sql = f"SELECT sequence, time FROM @outcomes WHERE sequence <= ? AND state >= 2 {_LATEST} LIMIT 1"
        return next(iter(self._query(sql, [sequence])), None)

    def last_reported(self, after: int, last: int) -> float | None:
        """Return the time of the last reported reward with `after < sequence <= last`, ignoring defaults."""
        sql = (
            f"SELECT time FROM @outcomes WHERE sequence > ? AND sequence <= ? AND state = 2 {_LATEST} LIMIT 1"
        )
        return next((time for (time,) in self._query(sql, (after, last))), None)

    def last_decision(self, time: float) -> int:
        """Return the id of the last decision made at or before `time`, or 0 if there is none."""
        rows = self._query("SELECT id FROM @decisions WHERE time <= ? ORDER BY id DESC LIMIT 1", [time])
        return rows[0][0] if rows else 0

    def count_states(self, first: int, last: int, sequence: int) -> dict[int, tuple[int, int]]:
        """Return each state's count and lowest id, among the decisions with ids from `first` to `last`."""
        sql = (
            f"SELECT coalesce(o.state, 1 - d.active), count(*), min(d.id) FROM @decisions d {_WITH_STANDING} "
            "WHERE d.id BETWEEN ? AND ? GROUP BY 1"
        )
        return {state: (count, id) for state, count, id in self._query(sql, (sequence, first, last))}

    def id_before_latest(self, count: int) -> int:
        """Return the id just before the latest `count` decisions, or 0 if there are no more than `count`."""
        rows = self._query("SELECT id FROM @decisions ORDER BY id DESC LIMIT 1 OFFSET ?", [count])
        return rows[0][0] if rows else 0

    def span(self, after: int = 0) -> tuple[float | None, float | None, int]:
        """Return the earliest time, the latest time and the count of the decisions with ids above `after`."""
        return self._query("SELECT min(time), max(time), count(*) FROM @decisions WHERE id > ?", [after])[0]

    def totals_by_period(self, after: int, start: float, seconds: float, sequence: int) -> list[Any]:
        """Aggregate the shown decisions with ids above `after` by period, baseline flag and arm.

        Each row has those three keys, the counts of decisions and events, the total reward and the latest
        time.
        """
        sql = (
            "SELECT round((d.time - ?) / ? - 0.4999999), d.baseline, d.arm, count(*), "
            "count(*) FILTER (WHERE d.slot = 0), sum(coalesce(o.value, 0)), max(d.time) "
            f"FROM @decisions d {_WITH_STANDING} "
            "WHERE d.id > ? AND coalesce(o.state, 1 - d.active) <> 1 GROUP BY 1, 2, 3"
        )
        return self._query(sql, (start, seconds, sequence, after))

    def delete(self, first: int, last: int) -> None:
        """Delete the decisions with ids from `first` to `last`, and their outcomes."""
        self._query("DELETE FROM @outcomes WHERE decision BETWEEN ? AND ?", (first, last))
        self._query("DELETE FROM @decisions WHERE id BETWEEN ? AND ?", (first, last))

    # Items.

    def items(self, ids: Iterable[int]) -> dict[int, dict[str, Any]]:
        rows = self._query_in("SELECT id, fields FROM @items WHERE id IN ({})", list(ids))
        return {id: json.loads(text) for id, text in rows}

    def all_items(self) -> Iterator[tuple[int, str]]:
        after = 0
        sql = "SELECT id, fields FROM @items WHERE id > ? ORDER BY id LIMIT ?"
        while rows := self._query(sql, (after, _PAGE)):
            yield from rows
            after = rows[-1][0]

    def offer_items(self, texts: dict[bytes, str], head: Head, clock: float) -> dict[bytes, int]:
        """Return the id of each item by its digest. New ones are added, and all are marked as in use."""
        sql = "UPDATE @items SET used = ? WHERE digest IN ({}) RETURNING digest, id"
        ids = dict(self._query_in(sql, list(texts), clock))
        new = [digest for digest in texts if digest not in ids]
        ids |= {digest: head.next_item + index for index, digest in enumerate(new)}
        head.next_item += len(new)
        rows = [(ids[digest], digest, texts[digest], clock) for digest in new]
        self.db.insert(f"{self.prefix}items", ["id", "digest", "fields", "used"], rows)
        return ids

    def replace_item(self, id: int, digest: bytes, text: str) -> None:
        self._query("UPDATE @items SET digest = ?, fields = ? WHERE id = ?", (digest, text, id))

    def delete_unused(self, clock: float, decision: int) -> None:
        """Delete items last offered before `clock`, and users with no decision after the id `decision`."""
        self._query("DELETE FROM @items WHERE used < ?", [clock])
        self._query("DELETE FROM @units WHERE latest <= ?", [decision])

    # The sums behind the intervals.

    def tally(self) -> str:
        return next(iter(self._query("SELECT state FROM @tally")), ["{}"])[0]

    def write_tally(self, state: str) -> None:
        self._query("DELETE FROM @tally")
        self._query("INSERT INTO @tally VALUES (?)", [state])

    def units(self, units: Collection[int]) -> dict[int, Any]:
        rows = self._query_in("SELECT unit, totals FROM @units WHERE unit IN ({})", list(units))
        return {unit: pydantic_core.from_json(totals) for unit, totals in rows}

    def replace_units(self, old: Collection[int], new: dict[int, Any], latest: int) -> None:
        """Delete the stored totals of the users in `old`, and insert the totals in `new`."""
        self._query_in("DELETE FROM @units WHERE unit IN ({})", list(old))
        if rows := [(unit, json.dumps(totals), latest) for unit, totals in new.items()]:
            self.db.insert(f"{self.prefix}units", ["unit", "totals", "latest"], rows)

    # The bandit and its arms.

    def add_policy(self, head: Head, arms: Sequence[Arm] = (), change: tuple[str, Arm] | None = None) -> None:
        """Add a row to `policies`: either a new bandit's arms, or one arm that was added or removed."""
        head.policy += 1
        row = (head.policy, time.time(), json.dumps(list(arms)), change and json.dumps(change))
        self.db.insert(f"{self.prefix}policies", ["id", "time", "arms", "change"], [row])

    def policies(self, after: int, last: int) -> Iterator[tuple[int, str, Any]]:
        """Yield `(id, kind, value)` for the rows of `policies` with `after < id <= last`.

        `kind` is `add_arm` or `remove_arm` with one arm as the value, or `arms` with the list of all arms.
        """
        sql = "SELECT id, arms, change FROM @policies WHERE id > ? AND id <= ? ORDER BY id"
        for id, arms, change in self._query(sql, (after, last)):
            kind, value = json.loads(change) if change else ("arms", json.loads(arms))
            yield id, kind, value

    def snapshot(self, *names: str) -> tuple[Policy, str]:
        """Load the first snapshot in `names` that exists. Return its policy and its progress as JSON."""
        sql = "SELECT progress, content FROM @snapshots WHERE name = ? ORDER BY part"
        parts = next(filter(None, (self._query(sql, [name]) for name in names)))
        progress = parts[0][0]
        content = b"".join(part for _, part in parts)
        del parts
        kind, state = parse_state(content, self.db.label)
        del content
        return stored_class(kind, self.db.label).from_state(state), progress

    def write_snapshot(self, name: str, content: bytes, progress: str) -> None:
        self.delete_snapshot(name)
        starts = range(0, len(content), _PART_BYTES)
        rows = ((name, part, progress, content[at : at + _PART_BYTES]) for part, at in enumerate(starts))
        self.db.insert(f"{self.prefix}snapshots", ["name", "part", "progress", "content"], rows)

    def delete_snapshot(self, name: str) -> None:
        self._query("DELETE FROM @snapshots WHERE name = ?", [name])

    # The whole log.

    def copy_to(self, target: "DecisionLog") -> None:
        """Copy every row but the head into a log that `create` has just made, a page at a time."""
        for table, definition in TABLES.items():
            words = (line.split()[0] for line in definition.strip().splitlines())
            columns = [word for word in words if word.islower()]
            key = "name, part" if table == "snapshots" else columns[0]
            if table != "head":
                target.db.insert(target.prefix + table, columns, self._all_rows(table, columns, key))

    def _all_rows(self, table: str, columns: list[str], key: str) -> Iterator[Any]:
        select = f"SELECT {','.join(columns)} FROM @{table}"
        order = f"ORDER BY {key} LIMIT {1 if table == 'snapshots' else _PAGE}"
        width = key.count(",") + 1
        rows = self._query(f"{select} {order}")
        while rows:
            yield from rows
            rows = self._query(
                f"{select} WHERE ({key}) > ({','.join('?' * width)}) {order}", rows[-1][:width]
            )

    def _query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        return self.db.query(sql.replace("@", self.prefix), values)

    def _query_in(self, sql: str, members: Sequence[Any], *values: Any) -> list[Any]:
        """Run a query that has `IN ({})` for any number of members."""
        rows = []
        remaining = iter(members)
        while some := list(islice(remaining, _VALUES_PER_QUERY)):
            rows += self._query(sql.format(",".join("?" * len(some))), (*values, *some))
        return rows


def snapshot_bytes(policy: Policy) -> bytes:
    """Serialise a bandit to the bytes that `write_snapshot` stores."""
    return state_bytes(stored_name(policy), policy.get_state())


def _parsed_head(text: str) -> Head:
    state = pydantic_core.from_json(text)
    return Head(**state | {"options": Options(**state["options"]), "clocks": Clocks(*state["clocks"])})
