"""A store as a log to evaluate. Reading it is safe while a `LiveBandit` goes on writing."""

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from manyarms.bandits.live import contexts, policies, queries
from manyarms.bandits.live.database import reading
from manyarms.bandits.logs.log import Batch, Fields, Log, slot_frame
from manyarms.errors import InputError, SettingError
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import as_text
from manyarms_models.bandits.named import Bandit
from manyarms_models.checks import LARGEST

_BATCH = 8192
_BATCH_OF_RANKINGS = 1024
_ROWS = """
    SELECT d.id, d.policy, d.arm, value, d.propensity, d.position_propensity, d.allowed, first.context,
        d.slot, d.slot_features, d.item, first.candidates
    FROM decisions AS d
    CROSS JOIN rewards ON decision = d.id
    CROSS JOIN decisions AS first ON first.id = d.id - d.slot
    WHERE d.id > ? AND +sequence <= ? ORDER BY d.id LIMIT ?
"""
_WAITING = """
    SELECT count(*), min(id) FROM decisions LEFT JOIN rewards ON decision = id AND +sequence <= :rewards
    WHERE active AND value IS NULL AND decisions.time <= :until
"""


class _Row(NamedTuple):
    id: int
    policy: int
    arm: Arm
    reward: float
    propensity: float
    position_propensity: float | None
    allowed: bytes | None
    context: bytes | str
    slot: int
    slot_features: str | None
    item: int | None
    candidates: bytes | None

    @property
    def is_conditional(self) -> bool:
        """Whether only its propensity given the slots before it is known."""
        return self.position_propensity is None


class _Candidates(NamedTuple):
    """`items` are by place, and the other lists in the order of the decision's `allowed`."""

    items: list[dict[str, Any]]
    places: list[int]
    ids: list[Arm]
    rows: list[int]
    """Those of the table `items`. Arms have none."""


class StoreLog(Log):
    """The decisions that have one of the first `rewards` rewards, in the order they were made.

    These stay the same however long the store goes on, until some expire or are erased.

    Attributes:
        bandit: The store's own, as it was last saved.
    """

    unit = "decision"
    has_own_fields = True

    def __init__(self, path: Path, rewards: int | None) -> None:
        super().__init__(path)
        with reading(path) as db:
            db.execute("BEGIN")
            (latest,) = db.execute("SELECT coalesce(max(sequence), 0) FROM rewards").fetchone()
            if rewards and rewards > latest > 0:
                raise SettingError("data.rewards", f"{path} holds only {latest:,} rewards.")
            self.rewards = rewards or latest
            query = "SELECT time FROM rewards WHERE sequence <= ? ORDER BY sequence DESC"
            if not (last := db.execute(query, (self.rewards,)).fetchone()):
                raise InputError(f"{path}: no decision in it has a reward yet.")
            (self._until,) = last
            self._settings = queries.read_settings(db)
            self._count_waiting(db)
            self.has_items = bool(db.execute("SELECT 1 FROM items LIMIT 1").fetchone())
            self.bandit, _ = queries.read_snapshot(db, path)
            self._own_fields: list[str] = []
            self._own_texts: set[str] = set()
            if isinstance(self.bandit, Bandit):
                self.current_arms = queries.arms_of(db, queries.latest_policy(db))
                encoding = self.bandit.encoding
                self.vectors = encoding is None
                self._own_fields = (
                    encoding.fields if encoding else list(map(str, range(self.bandit.features)))
                )
                self._own_texts = set(encoding.texts if encoding else ())

    def fingerprint(self) -> str:
        deletions = f" {self._settings['deletions']}" if "deletions" in self._settings else ""
        return f"{self._settings['identity']} {self.rewards} {self._until!r}{deletions}"

    def has_changed(self, *, thorough: bool) -> bool:
        with reading(self.path) as db:
            settings = queries.read_settings(db)
        return any(settings.get(name) != self._settings.get(name) for name in ("identity", "deletions"))

    def batches(self, fields: Fields) -> Iterator[Batch]:
        names = () if fields.nested else self._own_fields if fields.names is None else fields.names
        are_text = {name: name in self._own_texts for name in self._own_fields}
        are_text |= dict.fromkeys(fields.numbers, False) | dict.fromkeys(fields.texts, True)
        are_text = {name: are_text[name] if name in are_text else self._holds_text(name) for name in names}
        event = 0
        with reading(self.path) as db:
            for rows in self._rows(db):
                candidates = _candidates(db, rows)
                listed, arms, offered = _choices(db, rows, candidates, fields.by_place)
                offers = [
                    (_nested(row, fields), among.items)
                    for row, among in zip(rows, candidates, strict=True)
                    if fields.nested
                ]
                slots = np.array([row.slot for row in rows])
                follows = np.diff([row.id - row.slot for row in rows], prepend=event) == 0
                event = rows[-1].id - rows[-1].slot
                yield Batch(
                    listed,
                    arms,
                    np.array([row.reward for row in rows]),
                    np.array([row.position_propensity or row.propensity for row in rows]),
                    self._context(rows, are_text),
                    offered,
                    slot_frame(slots, follows, [row.is_conditional for row in rows]) if slots.any() else None,
                    pd.DataFrame(offers, columns=["context", "items"]) if offers else None,
                )

    def remarks(self) -> list[str]:
        query = (
            "SELECT avg(baseline), avg(value) FILTER (WHERE NOT baseline) FROM decisions "
            "JOIN rewards ON decision = id WHERE sequence <= ?"
        )
        with reading(self.path) as db:
            share, own = db.execute(query, (self.rewards,)).fetchone()
        if not share or own is None:
            return []
        return [
            f"{share:.0%} of the rows followed the baseline, and the verdict is against that mixture. "
            f"The running bandit's own rows earned {own:.4g}; a successor should beat that."
        ]

    def _count_waiting(self, db: sqlite3.Connection) -> None:
        values = {"rewards": self.rewards, "until": self._until}
        self.waiting, values["first"] = db.execute(_WAITING, values).fetchone()
        query = "SELECT count(*) FROM rewards WHERE decision < :first AND +sequence <= :rewards"
        (self.rows_before_waiting,) = db.execute(query, values).fetchone()

    def _rows(self, db: sqlite3.Connection) -> Iterator[list[_Row]]:
        """A query for each batch, since one long read would keep the writer from trimming its journal."""
        size = _BATCH_OF_RANKINGS if self.has_items else _BATCH
        last = 0
        while rows := list(map(_Row._make, db.execute(_ROWS, (last, self.rewards, size)))):
            yield rows
            last = rows[-1].id

    def _holds_text(self, name: str) -> bool:
        """Whether the first value of a field that the bandit itself does not use is text."""
        with reading(self.path) as db:
            stored = (row.context for rows in self._rows(db) for row in rows if isinstance(row.context, str))
            values = (json.loads(context).get(name) for context in stored)
            return isinstance(next((value for value in values if value is not None), None), str)

    def _context(self, rows: list[_Row], are_text: dict[str, bool]) -> pd.DataFrame:
        index = [row.id for row in rows]
        if not are_text:
            return pd.DataFrame(index=index)
        logged = [self._fields(row) for row in rows]
        columns: dict[str, Any] = {}
        for name, is_text in are_text.items():
            values = [context.get(name) for context in logged]
            for id, value in zip(index, values, strict=True):
                if isinstance(value, dict | list):
                    raise InputError(
                        f"{self.place(id)}: {name} is nested. Only target.kind: items reads that."
                    )
                if not is_text and (isinstance(value, str) or abs(value or 0) > LARGEST):
                    raise InputError(
                        f"{self.place(id)}: {name} is {value!r}; it must be a number. "
                        "If the field holds names, list it in data.categorical."
                    )
            columns[name] = (
                [as_text(name, value) for value in values] if is_text else np.array(values, np.float64)
            )
        return pd.DataFrame(columns, index=index)

    def _fields(self, row: _Row) -> dict[str, Any]:
        context = contexts.unpacked(row.context)
        if isinstance(context, dict) and not self.vectors:
            return context
        if isinstance(context, np.ndarray) and self.vectors and len(context) == len(self._own_fields):
            return contexts.as_fields(context)
        raise InputError(
            f"{self.place(row.id)}: its context is of another form than the store's bandit now takes. "
            "Set data.context to [] to evaluate without contexts."
        )


def _nested(row: _Row, fields: Fields) -> dict[str, Any]:
    context = contexts.as_fields(contexts.unpacked(row.context))
    if fields.names is not None:
        context = {name: context.get(name) for name in fields.names}
    return policies.in_slot(context, json.loads(row.slot_features or "{}"))


def _candidates(db: sqlite3.Connection, rows: list[_Row]) -> list[_Candidates]:
    """What each row chose among: a ranking's items, or else its policy's arms."""
    listed = {row.candidates: queries.item_rows(row.candidates) for row in rows if row.candidates}
    items = queries.read_items(db, {item for own in listed.values() for item in own})
    known: dict[bytes | int, _Candidates] = {}
    for key, own in listed.items():
        # The stored order shows whether the baseline was drawn, which a reward model must not see.
        places = np.argsort(np.argsort(own)).tolist()
        known[key] = _Candidates(
            [items[item] for item in sorted(own)], places, [items[item]["id"] for item in own], own
        )
    for policy in {row.policy for row in rows if not row.candidates}:
        arms = queries.arms_of(db, policy)
        known[policy] = _Candidates([{"id": arm} for arm in arms], list(range(len(arms))), arms, [])
    return [known[row.candidates or row.policy] for row in rows]


def _choices(
    db: sqlite3.Connection, rows: list[_Row], candidates: list[_Candidates], by_place: bool
) -> tuple[list[Arm], np.ndarray, np.ndarray]:
    """The batch's `names`, `arms` and `offered`."""
    places: dict[Arm, int] = {}
    columns: dict[int, np.ndarray] = {}
    for among in candidates:
        if id(among) not in columns:
            names = among.places if by_place else among.ids
            columns[id(among)] = np.array([places.setdefault(name, len(places)) for name in names])
    arms = np.empty(len(rows), np.int64)
    offered = np.zeros((len(rows), len(places)), bool)
    for index, (row, among) in enumerate(zip(rows, candidates, strict=True)):
        own = columns[id(among)]
        arms[index] = own[among.ids.index(row.arm) if row.item is None else among.rows.index(row.item)]
        offered[index, own] = queries.bits_of(row.allowed, len(own))
        if row.slot and row.is_conditional:
            earlier = db.execute(
                "SELECT item FROM decisions WHERE id >= ? AND id < ?", (row.id - row.slot, row.id)
            )
            offered[index, own[[among.rows.index(item) for (item,) in earlier]]] = False
    return list(places), arms, offered
