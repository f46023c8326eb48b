"""A store as a log to evaluate. Reading it is safe while a `LiveBandit` goes on writing."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from manyarms.data.logs.log import Batch, Fields, Log
from manyarms.errors import InputError, SettingError
from manyarms.live import contexts
from manyarms.live.database import blaming_store, connect, holds_store
from manyarms.live.store import read_snapshot
from manyarms_models.arms import Arm
from manyarms_models.checks import LARGEST
from manyarms_models.features import as_text

_BATCH = 8192


class _Row(NamedTuple):
    id: int
    policy: int
    arm: Arm
    reward: float
    propensity: float
    allowed: bytes | None
    context: bytes | str


class StoreLog(Log):
    """The decisions that have one of the first `rewards` rewards, in the order they were made.

    The store only grows, so these stay the same however long it goes on.
    """

    unit = "decision"
    has_own_fields = True

    def __init__(self, path: Path, rewards: int | None) -> None:
        super().__init__(path)
        with self._reading() as db:
            if not holds_store(db, path):
                raise InputError(f"{path}: this database is empty.")
            (latest,) = db.execute("SELECT coalesce(max(sequence), 0) FROM rewards").fetchone()
            if not latest:
                raise InputError(f"{path}: no decision in it has a reward yet.")
            if rewards and rewards > latest:
                raise SettingError("data.rewards", f"{path} holds only {latest:,} rewards.")
            self.rewards = rewards or latest
            (self._until,) = db.execute(
                "SELECT time FROM rewards WHERE sequence = ?", (self.rewards,)
            ).fetchone()
            (decided,) = db.execute(
                "SELECT count(*) FROM decisions WHERE time <= ?", (self._until,)
            ).fetchone()
            (self._identity,) = db.execute("SELECT value FROM settings WHERE name = 'identity'").fetchone()
            bandit = read_snapshot(db, path)
            self.waiting = max(0, decided - self.rewards)
            if self.waiting:
                (self.rows_before_waiting,) = db.execute(
                    "SELECT count(*) FROM decisions WHERE id < (SELECT id FROM decisions LEFT JOIN rewards "
                    "ON decision = id AND +sequence <= ? WHERE sequence IS NULL ORDER BY id LIMIT 1)",
                    (self.rewards,),
                ).fetchone()
        self.current_arms = bandit.arms
        self.vectors = bandit.encoding is None
        self._own_fields = (
            bandit.encoding.fields if bandit.encoding else list(map(str, range(bandit.features)))
        )
        self._own_texts = set(bandit.encoding.texts) if bandit.encoding else set()

    def fingerprint(self) -> str:
        return f"{self._identity} {self.rewards} {self._until!r}"

    def batches(self, fields: Fields) -> Iterator[Batch]:
        names = self._own_fields if fields.names is None else fields.names
        are_text = {name: name in self._own_texts for name in self._own_fields}
        are_text |= dict.fromkeys(fields.numbers, False) | dict.fromkeys(fields.texts, True)
        are_text = {name: are_text[name] if name in are_text else self._holds_text(name) for name in names}
        with self._reading() as db:
            for rows in self._rows(db):
                policies = {policy: _arms_of(db, policy) for policy in sorted({row.policy for row in rows})}
                listed = dict.fromkeys(arm for arms in policies.values() for arm in arms)
                places = {arm: place for place, arm in enumerate(listed)}
                yield Batch(
                    list(places),
                    np.array([places[row.arm] for row in rows]),
                    np.array([row.reward for row in rows]),
                    np.array([row.propensity for row in rows]),
                    self._context(rows, are_text),
                    _offered(rows, policies, places),
                )

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with blaming_store(self.path), closing(connect(self.path, "ro")) as db:
            yield db

    def _rows(self, db: sqlite3.Connection) -> Iterator[list[_Row]]:
        """A query for each batch, since one long read would keep the writer from trimming its journal."""
        query = (
            "SELECT id, policy, arm, value, propensity, allowed, context FROM decisions CROSS JOIN rewards "
            "ON decision = id WHERE id > ? AND +sequence <= ? ORDER BY id LIMIT ?"
        )
        last = 0
        while rows := list(map(_Row._make, db.execute(query, (last, self.rewards, _BATCH)))):
            yield rows
            last = rows[-1].id

    def _holds_text(self, name: str) -> bool:
        """Whether the first value of a field that the bandit itself does not use is text."""
        with self._reading() as db:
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
            if is_text:
                columns[name] = [as_text(name, value) for value in values]
                continue
            for id, value in zip(index, values, strict=True):
                if isinstance(value, str) or abs(value or 0) > LARGEST:
                    raise InputError(
                        f"{self.place(id)}: {name} is {value!r}; it must be a number. "
                        "If the field holds names, list it in data.categorical."
                    )
            columns[name] = np.array(values, dtype=np.float64)
        return pd.DataFrame(columns, index=index)

    def _fields(self, row: _Row) -> dict[str, Any]:
        context = contexts.unpacked(row.context)
        if isinstance(context, dict) and not self.vectors:
            return context
        if isinstance(context, np.ndarray) and self.vectors and len(context) == len(self._own_fields):
            return dict(zip(self._own_fields, context.tolist(), strict=True))
        raise InputError(
            f"{self.place(row.id)}: its context is of another form than the store's bandit now takes. "
            "Set data.context to [] to evaluate without contexts."
        )


def _arms_of(db: sqlite3.Connection, policy: int) -> list[Arm]:
    return json.loads(db.execute("SELECT arms FROM policies WHERE id = ?", (policy,)).fetchone()[0])


def _offered(rows: list[_Row], policies: dict[int, list[Arm]], places: dict[Arm, int]) -> np.ndarray:
    offered = np.zeros((len(rows), len(places)), bool)
    owners = np.array([row.policy for row in rows])
    for policy, arms in policies.items():
        own = np.flatnonzero(owners == policy)
        everything = b"\xff" * -(-len(arms) // 8)
        packed = np.frombuffer(b"".join(rows[index].allowed or everything for index in own), np.uint8)
        bits = np.unpackbits(packed.reshape(len(own), -1), axis=1, count=len(arms))
        offered[own[:, None], [places[arm] for arm in arms]] = bits
    return offered
