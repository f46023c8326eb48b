"""The first pass over a log: it checks every row, and finds the arms and the fields."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from manyarms.data.logs.log import Batch, Fields, Log
from manyarms.data.tables import WHOLE_NUMBER
from manyarms.errors import InputError, SettingError, as_setting_error
from manyarms_models.arms import Arm
from manyarms_models.features import Encoding, FieldSurvey

_MAX_ARMS = 10_000


@dataclass(frozen=True)
class LogSummary:
    rows: int
    arms: dict[str, Arm]
    """Every arm that was shown, offered or declared, by the text that settings call it."""
    shown: Counter[str]
    """The rows of each arm that has any."""
    encoding: Encoding
    empty_fields: list[str]
    """Those with no value in any row."""
    missing: int
    """The empty values among the contexts."""
    incomplete_row: int | None
    """The first that lacks a number."""
    forced: int
    """Rows with a propensity of 1, although they had a choice."""

    @property
    def lookalike_arms(self) -> list[str]:
        """Those that differ from another only in letter case, spacing, or how a letter is composed."""
        looks = {arm: "".join(unicodedata.normalize("NFKC", arm).casefold().split()) for arm in self.arms}
        counts = Counter(looks.values())
        return [arm for arm, look in looks.items() if counts[look] > 1]


_latest: dict[tuple[object, ...], LogSummary] = {}


def scan_log(log: Log, fields: Fields, declared: int | list[str] | None, reading: str) -> LogSummary:
    """`reading` stands for the log's content and how it is read, since a grid's trials all ask the same."""
    if (key := (reading, fields)) not in _latest:
        if isinstance(declared, int):
            declared = [str(log.first_arm + index) for index in range(declared)]
        summary = _scan(log, fields, None if declared is None else set(declared))
        _latest.clear()
        _latest[key] = summary
    return _latest[key]


def _scan(log: Log, fields: Fields, declared: set[str] | None) -> LogSummary:
    named: dict[Arm, None] = {}
    shown = Counter[str]()
    values = FieldSurvey()
    filled = Counter[str]()
    rows = 0
    forced = 0
    incomplete = None
    for batch in log.batches(fields):
        named |= dict.fromkeys(batch.names)
        if len(named) > _MAX_ARMS:
            raise SettingError("data", f"{log.path} has over {_MAX_ARMS:,} arms. Is data.arm the right one?")
        if declared is not None:
            _require_declared(log, batch, declared)
        for index, count in zip(*np.unique(batch.arms, return_counts=True), strict=True):
            shown[str(batch.names[index])] += int(count)
        had_choice = True if batch.offered is None else batch.offered.sum(axis=1) != 1
        forced += int(((batch.propensities == 1) & had_choice).sum())
        rows += len(batch.arms)
        for name, column in batch.context.items():
            with as_setting_error("data.context"):
                values.add(name, column)
            filled[name] += int((column.notna() & (column != (0 if log.sparse else ""))).sum())
        if incomplete is None and (lacking := batch.context.isna().any(axis=1)).any():
            incomplete = int(lacking.idxmax())
    if not rows:
        raise InputError(f"{log.path}: the log has no rows.")
    encoding = _as_given(sorted(filled)) if log.sparse else values.encoding()
    empty = [name for name, count in filled.items() if not count]
    missing = 0 if log.sparse else rows * len(filled) - filled.total()
    arms = _arms(log, list(named), declared)
    return LogSummary(rows, arms, shown, encoding, empty, missing, incomplete, forced)


def _require_declared(log: Log, batch: Batch, declared: set[str]) -> None:
    undeclared = np.array([str(name) not in declared for name in batch.names])[batch.arms]
    for row in np.flatnonzero(undeclared)[:1]:
        arm = batch.names[batch.arms[row]]
        raise InputError(f"{log.place(batch.context.index[row])}: the arm {arm} is not in data.arms. Add it.")


def _arms(log: Log, named: list[Arm], declared: set[str] | None) -> dict[str, Arm]:
    texts = {*map(str, named), *(declared or ())}
    if log.first_arm and declared is None:  # --cb numbers its actions without gaps
        if (highest := max(map(int, texts))) > _MAX_ARMS:
            raise SettingError(
                "data", f"{log.path} has the action {highest:,}. List its actions in data.arms."
            )
        texts = set(map(str, range(log.first_arm, highest + 1)))
    numbered = all(re.fullmatch(WHOLE_NUMBER, text) for text in texts)
    arms: dict[str, Arm] = {t: int(t) if numbered else t for t in sorted(texts, key=int if numbered else str)}
    if log.current_arms is None:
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
