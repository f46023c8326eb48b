"""A store as a log to evaluate. Reading it is safe while a `LiveBandit` goes on writing."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from manyarms.bandits.live.database import Location
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog, Entry, UnknownBandit
from manyarms.bandits.live.learner import Learner
from manyarms.bandits.live.offers import Offer, Offers
from manyarms.bandits.live.opening import reading
from manyarms.bandits.live.records import REWARDED, WAITING, unpack_context, unpack_mask
from manyarms.bandits.logs.log import Batch, Fields, Log, slot_frame
from manyarms.errors import InputError, SettingError
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import as_text, merged, nested_context
from manyarms_models.checks import LARGEST, as_floats

_BATCH = 8192
_BATCH_OF_RANKINGS = 1024
_EXPECTED = {float: "a number, or listed in data.categorical", str: "text", list: "a list of numbers"}
_COLUMN_TYPES = {float: "float64", str: "category", list: "object"}


class StoreLog(Log):
    """A live bandit's store, read as a log: the decisions with a reward as of outcome number `rewards`.

    The rows stay the same while the store keeps growing, until some of them expire or are erased.

    Attributes:
        bandit: The store's bandit, as it was last saved.
    """

    unit = "decision"
    has_own_fields = True

    def __init__(self, location: Location, rewards: int | None, name: str | None = None) -> None:
        self._location = location
        self._name = name or DEFAULT_NAME
        with self._reading() as log, log.db.reading():
            super().__init__(log.db.label)
            head = self._head = log.head()
            latest, _ = log.last_reward(head.sequence) or (0, None)
            if rewards and rewards > latest > 0:
                raise SettingError("data.rewards", f"{self.path} holds only {latest:,} rewards.")
            self.rewards = rewards or latest
            if not (last := log.last_reward(self.rewards)):
                raise InputError(f"{self.path}: no decision in it has a reward yet.")
            _, self._until = last
            self._count_waiting(log)
            self.has_items = next(log.all_items(), None) is not None
            self.bandit = Learner.load(log, "current", "base").policy
            self._own_fields: list[str] = []
            self._own_kinds: dict[str, type] = {}
            if self.bandit.candidates is not None:
                self.current_arms = Offers(log).arms(head.policy)
                encoding = self.bandit.encoding
                self.vectors = encoding is None
                width = self.bandit.arguments()["features"]
                self._own_fields = encoding.fields if encoding else list(map(str, range(width)))
                self._own_kinds = dict.fromkeys(self._own_fields, float)
                if encoding:
                    self._own_kinds |= dict.fromkeys([*encoding.texts, *encoding.free_texts], str)
                    self._own_kinds |= dict.fromkeys(encoding.vectors, list)

    def fingerprint(self) -> str:
        deletions = f" {self._head.deletions}" if self._head.deletions else ""
        return f"{self._head.identity} {self.rewards} {self._until!r}{deletions}"

    def has_changed(self, *, thorough: bool) -> bool:
        with self._reading() as log:
            head = log.head()
        return (head.identity, head.deletions) != (self._head.identity, self._head.deletions)

    def batches(self, fields: Fields) -> Iterator[Batch]:
        names = () if fields.nested else self._own_fields if fields.names is None else fields.names
        known = self._own_kinds | dict.fromkeys(fields.numbers, float) | dict.fromkeys(fields.texts, str)
        kinds = {name: known.get(name) or self._kind_of(name) for name in names}
        event = 0
        with self._reading() as log:
            finder = Offers(log)
            entries = self._rewarded(log)
            while rows := list(islice(entries, _BATCH_OF_RANKINGS if self.has_items else _BATCH)):
                offers = finder.of(rows)
                listed, arms, offered = _choices(log, rows, offers, fields.by_place)
                nested = [
                    (_nested(row, fields), offer.items)
                    for row, offer in zip(rows, offers, strict=True)
                    if fields.nested
                ]
                slots = np.array([row.slot for row in rows])
                follows = np.diff([row.id - row.slot for row in rows], prepend=event) == 0
                conditional = [row.position_propensity is None for row in rows]
                event = rows[-1].id - rows[-1].slot
                yield Batch(
                    listed,
                    arms,
                    np.array([row.value for row in rows]),
                    np.array([row.position_propensity or row.propensity for row in rows]),
                    self._context(rows, kinds),
                    offered,
                    slot_frame(slots, follows, conditional) if slots.any() else None,
                    pd.DataFrame(nested, columns=["context", "items"]) if nested else None,
                    baseline=np.array([row.baseline for row in rows], bool),
                    units=np.array([row.unit or row.id - row.slot for row in rows])
                    if self._head.unit_field
                    else None,
                    costs=np.array([row.cost for row in rows], float),
                )

    @contextmanager
    def _reading(self) -> Iterator[DecisionLog]:
        with reading(self._location) as db:
            try:
                log = DecisionLog.named(db, self._name)
            except UnknownBandit as error:
                raise SettingError("data.bandit", str(error)) from None
            yield log

    def _count_waiting(self, log: DecisionLog) -> None:
        last = log.last_decision(self._until)
        self.waiting, self.first_waiting = log.count_states(0, last, self.rewards).get(WAITING, (0, 0))
        if self.waiting:
            states = log.count_states(0, self.first_waiting, self.rewards)
            self.rows_before_waiting = sum(count for state, (count, _) in states.items() if state >= REWARDED)

    def _rewarded(self, log: DecisionLog) -> Iterator[Entry]:
        return (
            entry for entry in log.entries(0, self._head.next_id, self.rewards) if entry.state >= REWARDED
        )

    def _kind_of(self, name: str) -> type:
        """Infer the type of a field that the bandit does not use from its first value: str, list or float."""
        with self._reading() as log:
            contexts = (unpack_context(entry.context) for entry in self._rewarded(log))
            values = (context.get(name) for context in contexts if isinstance(context, dict))
            first = next((value for value in values if value is not None), None)
        return type(first) if isinstance(first, str | list) else float

    def _context(self, rows: list[Entry], kinds: dict[str, type]) -> pd.DataFrame:
        index = [row.id for row in rows]
        contexts = [self._fields(row) for row in rows] if kinds else []
        columns = {}
        for name, kind in kinds.items():
            values = []
            for id, context in zip(index, contexts, strict=True):
                try:
                    values.append(_as_kind(name, context.get(name), kind))
                except ValueError:
                    raise InputError(
                        f"{self.place(id)}: {name} is {reprlib.repr(context[name])}; it must be "
                        f"{_EXPECTED[kind]}. Only target.kind: items reads nested fields."
                    ) from None
            columns[name] = pd.Series(values, index, _COLUMN_TYPES[kind])
        return pd.DataFrame(columns, index=index)

    def _fields(self, row: Entry) -> dict[str, Any]:
        context = unpack_context(row.context)
        if isinstance(context, dict) and not self.vectors:
            return context
        if isinstance(context, np.ndarray) and self.vectors and len(context) == len(self._own_fields):
            return nested_context(context)
        raise InputError(
            f"{self.place(row.id)}: its context is not in the form that the store's bandit now takes. "
            "Set data.context to [] to evaluate without contexts."
        )


def _as_kind(name: str, value: Any, kind: type) -> Any:
    if kind is list:
        return None if value is None else as_floats(name, value)
    if kind is str:
        return as_text(name, value)
    if isinstance(value, str | list | dict) or abs(value or 0) > LARGEST:
        raise ValueError(f"{name} is no number.")
    return value


def _nested(row: Entry, fields: Fields) -> dict[str, Any]:
    context = nested_context(unpack_context(row.context))
    if fields.names is not None:
        context = {name: context.get(name) for name in fields.names}
    return merged([context, {"slot": json.loads(row.slot_features)}]) if row.slot_features else context


def _choices(
    log: DecisionLog, rows: list[Entry], offers: list[Offer], by_place: bool
) -> tuple[list[Arm], np.ndarray, np.ndarray]:
    """Return the batch's `names`, `arms` and `offered`."""
    places: dict[Arm, int] = {}
    columns: dict[int, np.ndarray] = {}
    for offer in offers:
        if id(offer) not in columns:
            names = offer.places if by_place else offer.ids
            columns[id(offer)] = np.array([places.setdefault(name, len(places)) for name in names])
    arms = np.empty(len(rows), np.int64)
    offered = np.zeros((len(rows), len(places)), bool)
    for index, (row, offer) in enumerate(zip(rows, offers, strict=True)):
        own = columns[id(offer)]
        arms[index] = own[offer.ids.index(row.arm) if row.item is None else offer.rows.index(row.item)]
        offered[index, own] = unpack_mask(row.allowed, len(own))
        if row.slot and row.position_propensity is None:  # the propensity is conditional on earlier slots
            for earlier in log.entries(row.id - row.slot - 1, row.id - 1, 0):
                offered[index, own[offer.rows.index(earlier.item or 0)]] = False
    return list(places), arms, offered
