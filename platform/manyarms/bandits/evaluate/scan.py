"""The first pass over a log: it checks every row, and finds the arms and the fields."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyarms.bandits.logs.log import Batch, Fields, Log
from manyarms.errors import InputError, SettingError, as_setting_error
from manyarms.tables.tables import WHOLE_NUMBER, lookalikes
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import MAX_CATEGORIES, Encoding, FieldSurvey, sparse_features

_MAX_ARMS = 10_000


@dataclass(frozen=True)
class LogSummary:
    rows: int
    arms: dict[str, Arm]
    """Every arm that was shown, offered or declared, by the text that settings call it."""
    shown: Counter[str]
    """The rows of each arm that has any."""
    encoding: Encoding
    """Of the reward model's features, and a fitted bandit's."""
    empty_fields: list[str]
    """Those with no value in any row."""
    text_fields: list[str]
    missing: int
    """The empty values among the contexts."""
    incomplete_row: int | None
    """The first that lacks a number."""
    forced: int
    """Rows with a propensity of 1, although they had a choice."""
    slots: range
    """From the best slot or position to the last."""
    conditional: bool
    """Whether any later slot has only its propensity given the slots before it."""
    remarks: list[str]

    @property
    def lookalike_arms(self) -> list[str]:
        """Those that differ from another only in letter case, spacing, or how a letter is composed."""
        looks = {arm: "".join(unicodedata.normalize("NFKC", arm).casefold().split()) for arm in self.arms}
        counts = Counter(looks.values())
        return [arm for arm, look in looks.items() if counts[look] > 1]


_latest: dict[tuple[object, ...], LogSummary] = {}


def scan_log(
    log: Log, fields: Fields, declared: Collection[str] | None, key: str, reading: str
) -> LogSummary:
    """Check every row.

    Args:
        log: What to read.
        fields: What to read of it.
        declared: All the arms, if a setting gives them.
        key: That setting.
        reading: Stands for the log's content and how it is read, since a grid's trials all ask the same.
    """
    if (reading, fields) not in _latest:
        summary = _scan(log, fields, None if declared is None else set(declared), key)
        _latest.clear()
        _latest[reading, fields] = summary
    return _latest[reading, fields]


def _scan(log: Log, fields: Fields, declared: set[str] | None, key: str) -> LogSummary:
    named: dict[Arm, None] = {}
    shown = Counter[str]()
    contexts = _ContextSurvey(log, fields)
    slots: set[int] = set()
    conditional = False
    forced = 0
    for batch in log.batches(fields):
        named |= dict.fromkeys(batch.names)
        if max(len(named), len(declared or ())) > _MAX_ARMS:
            raise SettingError("data", f"{log.path} has over {_MAX_ARMS:,} arms. Is data.arm the right one?")
        if declared is not None:
            _require_declared(log, batch, declared, key)
        for index, count in zip(*np.unique(batch.arms, return_counts=True), strict=True):
            shown[str(batch.names[index])] += int(count)
        had_choice = True if batch.offered is None else batch.offered.sum(axis=1) != 1
        forced += int(((batch.propensities == 1) & had_choice).sum())
        contexts.add(batch)
        if batch.slots is not None:
            slots.update(batch.slots["slot"].unique().tolist())
            conditional |= bool((batch.slots["conditional"] & (batch.slots["slot"] > 0)).any())
    if not (rows := shown.total()):
        raise InputError(" ".join([f"{log.path}: the log has no rows.", *log.remarks()]))
    return LogSummary(
        rows,
        _arms(log, list(named), declared, fields.by_place),
        shown,
        contexts.encoding(),
        empty_fields=[name for name, count in contexts.filled.items() if not count],
        text_fields=list(contexts.texts),
        missing=0 if log.sparse else rows * len(contexts.filled) - contexts.filled.total(),
        incomplete_row=contexts.incomplete_row,
        forced=forced,
        slots=range(int(log.from_file and min(slots, default=0) > 0), max(slots, default=0) + 1),
        conditional=conditional,
        remarks=log.remarks() + contexts.remarks(),
    )


class _ContextSurvey:
    """What the contexts' columns hold."""

    def __init__(self, log: Log, fields: Fields) -> None:
        self._sparse = log.sparse
        self._encodes = not fields.nested
        self._values = FieldSurvey(from_file=log.from_file)
        self.texts: dict[str, dict[str, None]] = {}
        self._nested: dict[str, None] = {}
        self.filled = Counter[str]()
        self.incomplete_row: int | None = None

    def add(self, batch: Batch) -> None:
        for name, column in batch.context.items():
            if self._encodes:
                with as_setting_error("data.context"):
                    self._values.add(name, column)
            if column.dtype.kind != "f" and len(texts := self.texts.setdefault(name, {})) < MAX_CATEGORIES:
                texts |= dict.fromkeys(column.unique()[:MAX_CATEGORIES])
            self.filled[name] += int((column.notna() & (column != (0 if self._sparse else ""))).sum())
        if batch.offers is not None and len(self._nested) < MAX_CATEGORIES:
            for context in batch.offers["context"][:MAX_CATEGORIES]:
                self._nested |= _categories(context)
        if self.incomplete_row is None and (lacking := batch.context.isna().any(axis=1)).any():
            self.incomplete_row = int(lacking.idxmax())

    def encoding(self) -> Encoding:
        return _as_given(sorted(self.filled)) if self._sparse else self._values.encoding()

    def remarks(self) -> list[str]:
        sparse = [name for name in self.filled if self._sparse and "=" in name]
        fields = self.texts | {"The context": [*sparse, *self._nested]}
        found = {name: twins for name, texts in fields.items() if (twins := lookalikes(texts))}
        return [
            f"{name} has both {a!r} and {b!r}, which count as different." for name, (a, b) in found.items()
        ]


def _categories(context: dict[str, Any]) -> dict[str, None]:
    """As `path=text`, less those of a context that is at fault, which its first use reports."""
    with suppress(ValueError):
        return {name: None for name, _ in sparse_features(context) if "=" in name}
    return {}


def _require_declared(log: Log, batch: Batch, declared: set[str], key: str) -> None:
    undeclared = np.array([str(name) not in declared for name in batch.names])[batch.arms]
    for row in np.flatnonzero(undeclared)[:1]:
        arm = batch.names[batch.arms[row]]
        raise InputError(f"{log.place(batch.context.index[row])}: the arm {arm} is not in {key}. Add it.")


def _arms(log: Log, named: list[Arm], declared: set[str] | None, by_place: bool) -> dict[str, Arm]:
    texts = {*map(str, named), *(declared or ())}
    if log.first_arm and declared is None:  # --cb numbers its actions without gaps
        if (highest := max(map(int, texts))) > _MAX_ARMS:
            raise SettingError(
                "data", f"{log.path} has the action {highest:,}. List its actions in data.arms."
            )
        texts |= set(map(str, range(log.first_arm, highest + 1)))
    numbered = all(re.fullmatch(WHOLE_NUMBER, text) for text in texts)
    arms: dict[str, Arm] = {t: int(t) if numbered else t for t in sorted(texts, key=int if numbered else str)}
    if log.current_arms is None or by_place:
        return arms
    exact = dict.fromkeys([*named, *log.current_arms])
    for text, count in Counter(map(str, exact)).items():
        if count > 1:
            raise InputError(
                f"{log.path}: it has both {text} and {text!r} as arms, which look the same here."
            )
    return arms | {str(arm): arm for arm in exact if str(arm) in arms}


def _as_given(names: list[str]) -> Encoding:
    as_it_is = {"missing": 0.0, "mean": 0.0, "scale": 1.0, "sparse": True}
    return Encoding([*({"column": name} | as_it_is for name in names), {"constant": 1}])
