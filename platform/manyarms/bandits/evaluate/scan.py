"""The first pass over a log, which checks every row and finds the arms and the fields."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from manyarms.bandits.evaluate.overlap import landmarks_of, thinned
from manyarms.bandits.evaluate.pieces import Piece, Spool, WorkerSpool, map_pieces
from manyarms.bandits.logs.log import Batch, Fields, Log
from manyarms.bandits.logs.sparse import TooManyFeatures, require_few_features
from manyarms.core.settings import Resources
from manyarms.errors import InputError, SettingError, as_setting_error
from manyarms.tables.tables import WHOLE_NUMBER, lookalikes, spelling_of, without_needless_decimals
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.features import (
    MAX_CATEGORIES,
    Encoding,
    FieldSurvey,
    is_free_text,
    sparse_features,
)

_MAX_ARMS = 10_000
_PIECES = 256
_MIN_PIECE_BYTES = 2**23
_MAX_PIECE_BYTES = 2**27


@dataclass(frozen=True)
class Scan:
    """The options of the first pass over a log: which fields to read, and what to check.

    Attributes:
        declared: All the arms, if a setting gives them.
        declared_by: The name of that setting.
        categorical: The fields that hold categories even if those look like sentences.
        complete: Whether every field needs a value in every row.
        with_landmarks: Whether to hash runs of rows, so that a fitted policy can recognise its training data.
    """

    fields: Fields
    declared: frozenset[str] | None
    declared_by: str
    complete: bool
    with_landmarks: bool
    categorical: frozenset[str] = frozenset()


@dataclass
class Survey:
    """Statistics of a range of rows: their arms, fields and counts. Pieces' surveys are merged in order.

    Attributes:
        values: Statistics of the context fields, from which their encoding is built.
        named: The arms that were shown or offered.
        shown: How many rows each arm has, by its name as it is written.
        filled: How many rows give each field a value.
        texts: The first texts of each field that holds text.
        forced: How many rows have a propensity of 1 although several arms were on offer.
        conditional: Whether any slot after the first has a propensity conditional on the earlier slots.
        landmarks: Hashes of short runs of rows, by which a fitted policy later recognises its training rows.
        notes: `Log.notes`, with the piece in which each first occurred.
        keys: For one piece, each batch's key in the spool, or `None` if it was not kept.
    """

    values: FieldSurvey
    rows: int = 0
    named: dict[Arm, None] = field(default_factory=dict)
    shown: Counter[str] = field(default_factory=Counter)
    filled: Counter[str] = field(default_factory=Counter)
    texts: dict[str, dict[str, None]] = field(default_factory=dict)
    forced: int = 0
    slots: set[int] = field(default_factory=set)
    conditional: bool = False
    has_baseline: bool = False
    landmarks: list[tuple[int, int]] = field(default_factory=list)
    notes: dict[str, tuple[int, Log, int]] = field(default_factory=dict)
    keys: list[Any] = field(default_factory=list)

    def add(self, batch: Batch, log: Log, scan: Scan) -> None:
        self._add_arms(batch.names)
        counts = np.bincount(batch.arms, minlength=len(batch.names)).tolist()
        self.shown.update(
            {str(name): count for name, count in zip(batch.names, counts, strict=True) if count}
        )
        certain = batch.propensities == 1
        had_choice = certain if batch.offered is None else batch.offered[certain].sum(axis=1) != 1
        self.forced += int(np.count_nonzero(had_choice))
        for name, column in batch.context.items():
            if not (scan.fields.nested or log.sparse):
                with as_setting_error("data.context"):
                    self.values.add(name, column, may_be_text=name not in scan.categorical)
            if column.dtype.kind == "f":
                values = column.to_numpy()
                self.filled[name] += int(np.count_nonzero(values if log.sparse else values == values))
            elif column.dtype == object:
                self.filled[name] += int(column.count())
            else:
                self._add_texts(name, column.cat.categories[:MAX_CATEGORIES])
                self.filled[name] += int(np.count_nonzero(column.array != ""))
        for context in () if batch.offers is None else batch.offers["context"][:MAX_CATEGORIES]:
            with suppress(ValueError):  # a context that is at fault is reported when it is first used
                self._add_texts("", [name for name, _ in sparse_features(context) if "=" in name])
        if batch.slots is not None:
            self.slots.update(batch.slots["slot"].unique().tolist())
            self.conditional |= bool((batch.slots["conditional"] & (batch.slots["slot"] > 0)).any())
        self.has_baseline |= batch.baseline is not None and bool(batch.baseline.any())
        if scan.with_landmarks:
            self._add_landmarks(landmarks_of(batch))
        self.rows += len(batch)

    def merge(self, later: "Survey") -> None:
        with as_setting_error("data.context"):
            self.values.merge(later.values)
        self._add_arms(later.named)
        self.shown.update(later.shown)
        self.filled.update(later.filled)
        for name, texts in later.texts.items():
            self._add_texts(name, texts)
        self.forced += later.forced
        self.slots |= later.slots
        self.conditional |= later.conditional
        self.has_baseline |= later.has_baseline
        self._add_landmarks(later.landmarks)
        for what, (count, log, line) in later.notes.items():
            earlier, log, line = self.notes.get(what, (0, log, line))
            self.notes[what] = (earlier + count, log, line)
        self.rows += later.rows

    def _add_arms(self, names: Collection[Arm]) -> None:
        self.named |= dict.fromkeys(names)
        if len(self.named) > _MAX_ARMS:
            raise SettingError("data", f"the log has over {_MAX_ARMS:,} arms. Is data.arm the right column?")

    def _add_texts(self, name: str, texts: Any) -> None:
        if len(known := self.texts.setdefault(name, {})) < MAX_CATEGORIES:
            known |= dict.fromkeys(texts)

    def _add_landmarks(self, landmarks: list[tuple[int, int]]) -> None:
        self.landmarks += [(self.rows + row, hashed) for row, hashed in landmarks]


@dataclass(frozen=True)
class LogSummary:
    """A summary of a whole log, from the first pass: its arms, row counts, context encoding and pieces.

    Attributes:
        survey: The counts over all rows.
        pieces: The ranges of rows into which the log is split, so that workers can read them in parallel.
        arms: Every arm that was shown, offered or declared, keyed by its name as a string.
        places: Maps each arm name in the log to its index in `arms`. "1.0" and "1" are the same arm.
        shown: For each arm in `arms`, the number of rows in which it was chosen.
        encoding: How contexts become features, for the reward model and for a fitted bandit.
        slots: The range of slot numbers (positions in a ranking), best slot first.
    """

    survey: Survey
    pieces: list[Piece]
    arms: dict[str, Arm]
    places: dict[str, int]
    shown: np.ndarray
    encoding: Encoding
    slots: range

    @property
    def rows(self) -> int:
        return self.survey.rows

    def remarks(self) -> list[str]:
        """Return warnings about skipped lines, and about names that look like misspellings of each other."""
        remarks = [
            f"{count:,} {what} The first is in {log.place(line)}."
            for what, (count, log, line) in self.survey.notes.items()
        ]
        looks = {arm: spelling_of(arm).replace("_", "") for arm in self.arms}
        counts = Counter(looks.values())
        if alike := [arm for arm, look in looks.items() if counts[look] > 1][:6]:
            remarks.append(f"These count as different arms, though they look alike: {', '.join(alike)}.")
        flat = [name for name in self.survey.filled if "=" in name]
        for name, texts in (self.survey.texts | {"": [*flat, *self.survey.texts.get("", ())]}).items():
            if not is_free_text(texts) and (twins := lookalikes(texts)):
                remarks.append(
                    f"{name or 'The context'} has both {twins[0]!r} and {twins[1]!r}, "
                    "which count as different."
                )
        return remarks


def scan_log(files: Sequence[Log], scan: Scan, resources: Resources | None, *, keep: bool) -> LogSummary:
    """Check every row of a log's files and summarise them. With `keep`, cache the rows for later passes."""
    log = files[0]
    size = sum(getattr(file, "size", 0) for file in files) // _PIECES
    splits = [file.split(min(max(size, _MIN_PIECE_BYTES), _MAX_PIECE_BYTES)) for file in files]
    spool = None
    if keep:
        spool = WorkerSpool(resources.workers, sum(map(len, splits))) if resources else Spool()
    total = Survey(FieldSurvey(from_file=log.from_file))
    pieces = []
    for number, surveys in enumerate(_surveys(files, splits, partial(_survey, scan, spool), resources)):
        for piece, survey in surveys:
            keys = survey.keys if all(survey.keys) else None
            is_last = piece is surveys[-1][0]
            pieces.append(Piece(piece, number, total.rows, total.rows + survey.rows, is_last, spool, keys))
            total.merge(survey)
    total.landmarks = thinned(total.landmarks)
    if not total.rows:
        notes = [f"{count:,} {what}" for what, (count, *_) in total.notes.items()]
        raise InputError(" ".join([f"{log.path}: the log has no rows.", *notes]))
    arms, places = _arms(log, list(total.named), scan)
    shown = np.bincount([places[name] for name in total.shown], list(total.shown.values()), len(arms))
    unscaled = {"missing": 0.0, "mean": 0.0, "scale": 1.0, "sparse": True}
    sparse = Encoding([*({"column": name} | unscaled for name in sorted(total.filled)), {"constant": 1}])
    slots = range(int(log.from_file and min(total.slots, default=0) > 0), max(total.slots, default=0) + 1)
    encoding = sparse if log.sparse else total.values.encoding()
    return LogSummary(total, pieces, arms, places, shown.astype(np.int64), encoding, slots)


def _surveys(
    files: Sequence[Log],
    splits: list[list[Log]],
    survey: Callable[[Log], Survey],
    resources: Resources | None,
) -> Iterator[list[tuple[Log, Survey]]]:
    """Survey each piece of each file. If a piece has an error, read its whole file again from the start.

    Rereading gives the error's true row number. It also clears a false error from a split inside a quoted
    cell.
    """
    with closing(
        map_pieces(survey, [(piece,) for pieces in splits for piece in pieces], resources)
    ) as answers:
        for file, pieces in zip(files, splits, strict=True):
            surveys = []
            own = islice(answers, len(pieces))
            for piece, answer in zip(pieces, own, strict=False):
                if isinstance(answer, Survey):
                    surveys.append((piece, answer))
                    continue
                if len(pieces) == 1 or isinstance(answer, TooManyFeatures):
                    raise answer
                surveys = [(file, survey(file))]
                list(own)
            yield surveys


def _survey(scan: Scan, spool: Spool | None, log: Log) -> Survey:
    survey = Survey(FieldSurvey(from_file=log.from_file))
    for batch in log.batches(scan.fields):
        if scan.declared is not None:
            undeclared = [
                scan.declared.isdisjoint((str(name), without_needless_decimals(str(name))))
                for name in batch.names
            ]
            for row in np.flatnonzero(np.array(undeclared)[batch.arms])[:1]:
                problem = f"the arm {batch.names[batch.arms[row]]} is not in {scan.declared_by}. Add it."
                raise InputError(f"{log.place(batch.context.index[row])}: {problem}")
        for name in batch.context if scan.complete else ():
            for row in batch.context.index[batch.context[name].isna()][:1]:
                raise InputError(
                    f"{log.place(row)}: the saved bandit needs every feature, and {name} is missing."
                )
        survey.add(batch, log, scan)
        survey.keys.append(spool and spool.keep(batch))
        if log.sparse and scan.fields.names is None:
            require_few_features(len(survey.filled), log, batch.context.index[-1])
    survey.notes = {what: (count, log, line) for what, (count, line) in log.notes.items()}
    return survey


def _arms(log: Log, named: list[Arm], scan: Scan) -> tuple[dict[str, Arm], dict[str, int]]:
    """Build `LogSummary.arms` and `LogSummary.places`. Arms are ints if every name is a whole number."""
    written = {*map(str, named), *(scan.declared or ())}
    if len(written) > _MAX_ARMS:
        raise SettingError("data", f"{scan.declared_by} has over {_MAX_ARMS:,} arms, the limit.")
    if log.first_arm and scan.declared is None:  # --cb numbers its actions without gaps
        if (highest := max(map(int, written))) > _MAX_ARMS:
            raise SettingError(
                "data", f"{log.path} has the action {highest:,}. List its actions in data.arms."
            )
        written |= set(map(str, range(log.first_arm, highest + 1)))
    texts = {name: without_needless_decimals(name) if log.from_file else name for name in written}
    if not (numbered := all(re.fullmatch(WHOLE_NUMBER, text) for text in texts.values())):
        declared = scan.declared or ()
        texts = {
            name: text if name not in declared and text in declared else name for name, text in texts.items()
        }
    order = sorted(set(texts.values()), key=int if numbered else str)
    arms: dict[str, Arm] = {text: int(text) if numbered else text for text in order}
    if log.current_arms is not None and not scan.fields.by_place:  # a store knows whether 1 is a number
        exact = dict.fromkeys([*named, *log.current_arms])
        for text, count in Counter(map(str, exact)).items():
            if count > 1:
                raise InputError(
                    f"{log.path}: it has both {text} and {text!r} as arms, which look the same here."
                )
        arms |= {str(arm): arm for arm in exact if str(arm) in arms}
    places = {text: place for place, text in enumerate(order)}
    return arms, {name: places[text] for name, text in texts.items()} | places
