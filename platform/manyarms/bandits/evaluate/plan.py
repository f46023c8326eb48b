"""Turn an evaluation's settings into an open log, the fields to read from it, and the target policies."""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from manyarms.bandits.evaluate.overlap import rows_trained_on
from manyarms.bandits.evaluate.scan import LogSummary, Scan, scan_log
from manyarms.bandits.evaluate.settings import (
    Address,
    EvaluateSettings,
    InMemory,
    LogSettings,
    TargetSettings,
)
from manyarms.bandits.evaluate.targets import (
    ColumnTarget,
    FittedTarget,
    FixedTarget,
    FunctionTarget,
    ItemTarget,
    SavedTarget,
    Target,
)
from manyarms.bandits.live.database import is_store
from manyarms.bandits.live.log import StoreLog
from manyarms.bandits.live.units import find_user_field
from manyarms.bandits.logs.dsjson import JsonLog
from manyarms.bandits.logs.files import find_files
from manyarms.bandits.logs.log import Fields, Log
from manyarms.bandits.logs.sparse import MAX_FEATURES, TooManyFeatures
from manyarms.bandits.logs.tabular import FrameLog, TableLog, read_catalogue
from manyarms.bandits.logs.vowpal import VowpalLog, dialect_of
from manyarms.core.imports import Reference
from manyarms.core.read_cache import read_once
from manyarms.core.saved import load
from manyarms.core.settings import Resources
from manyarms.errors import SettingError, as_setting_error, did_you_mean
from manyarms.tables.files import container_at, digest
from manyarms.tables.tables import find_name, listed
from manyarms_models.bandits.base import Policy
from manyarms_models.bandits.features import Encoding, is_free_text
from manyarms_models.bandits.items import ItemBandit
from manyarms_models.bandits.kinds import make_bandit
from manyarms_models.bandits.named import Bandit
from manyarms_models.estimators.reward_model import RewardSums

_UPDATES = 1000
_MAX_HASHED_FEATURES = 512
_MIN_ROWS = 100
_ROLES = ("arm", "reward", "propensity", "position", "cost")
_KEYS = {
    "table": (*_ROLES, "items", "sheet", "unit"),
    "store": ("rewards", "bandit"),
    "cb": ("unit",),
    "cb_eval": ("unit",),
    "cb_adf": ("arm", "unit"),
    "dsjson": ("arm", "unit"),
}


class Plan:
    """An evaluation's input. The constructor reads only the log's first rows, and `prepare` all of them.

    Attributes:
        settings: The job's settings, completed with the defaults that depend on the log.
        files: The log's files in order, or else its one frame or store.
        log: The first of `files`. Its format and columns decide how all of them are read.
        fits: Whether any target is fitted from the log.
        end: How many rows count: those before the first decision that still waits for its reward. Later
            rewards are biased upwards, because their zeros have not all arrived. If too few rows are left,
            all are read, and they give neither a verdict nor intervals.
        trained_on: For each target, how many rows at the start it was trained on.
    """

    summary: LogSummary
    targets: list[Target]
    end: int
    trained_on: list[int]

    def __init__(self, settings: EvaluateSettings) -> None:
        wanted = settings.named_targets.values()
        self.files, data = _open_log(settings.data, all(target.is_fitted for target in wanted))
        self.log = self.files[0]
        self._saved = {
            name: _saved_policy(each.saved) for name, each in settings.named_targets.items() if each.saved
        }
        self._catalogue = read_catalogue(data.items, str(data.arm), data.categorical) if data.items else {}
        self.fits = any(target.is_fitted for target in wanted)
        in_order = data.format == "store" or self.fits
        self.settings = settings.model_copy(update={"data": data} | ({"workers": 0} if in_order else {}))
        self.fields = self.log.with_types(self._fields(), self.files[1:])
        with ThreadPoolExecutor() as threads:
            digests = list(threads.map(lambda file: file.fingerprint(), self.files))
        self.log_digest = hashlib.sha256(repr(digests).encode()).hexdigest() if digests[1:] else digests[0]
        paths = [
            path for path in (data.items, *(target.saved for target in wanted)) if isinstance(path, Path)
        ]
        self.fingerprint = " ".join([self.log_digest, *map(digest, paths)])

    @property
    def has_propensities(self) -> bool:
        return self.settings.data.format != "table" or self.settings.data.propensity is not None

    @property
    def first(self) -> int:
        """The first row to score. Rows that a saved target was trained on are skipped, if enough remain."""
        return max(self.trained_on) if max(self.trained_on) + _MIN_ROWS <= self.end else 0

    def prepare(self, resources: Resources | None) -> None:
        """Check every row, and build the targets. Raises `InputError` at the first fault."""
        self.summary = summary = self._scan(resources)
        for name in self.settings.data.context or ():
            if name in summary.survey.filled and not summary.survey.filled[name]:
                raise SettingError(
                    "data.context", f"{name} has no value in any row of the log. Correct or remove it."
                )
        for name in () if self.fields.nested else self._categorical & self.fields.texts:
            if name not in summary.survey.filled:
                raise _not_in_context(name)
        settled = self.log.rows_before_waiting if self.log.waiting else summary.rows
        self.end = settled if settled >= min(_MIN_ROWS, summary.rows / 2) else summary.rows
        wanted = {name: self._with_defaults(target) for name, target in self.settings.named_targets.items()}
        update = {"target": wanted["target"]} if self.settings.target else {"targets": wanted}
        self.settings = self.settings.model_copy(update=update)
        self.targets = [self._target(target, self._saved.get(name)) for name, target in wanted.items()]
        saved = [self._saved.get(name) for name in wanted]
        self.trained_on = [
            rows_trained_on(each, self.log, summary, self.fields) if each else 0 for each in saved
        ]

    def description(self) -> str:
        summary, fields = self.summary, self.fields
        name = Path(str(self.log.path)).name + (
            f" and {len(self.files) - 1:,} more file(s)" if self.files[1:] else ""
        )
        arms = f"up to {len(summary.arms):,} candidates" if fields.by_place else f"{len(summary.arms):,} arms"
        slots = f", {len(summary.slots)} slots" if len(summary.slots) > 1 else ""
        if summary.encoding.hashed:
            context = f"contexts hashed into {summary.encoding.hashed} features"
        elif fields.nested and fields.names is None:
            context = "whole contexts"
        elif names := fields.names if fields.nested else summary.encoding.fields:
            context = f"{len(names):,} context field(s)"
        else:
            context = "no context"
        filled = summary.survey.filled
        missing = 0 if self.log.sparse else summary.rows * len(filled) - filled.total()
        gaps = f", {missing:,} missing values" if missing else ""
        return f"{name}: {self.end:,} rows, {arms}{slots}, {context}{gaps}"

    def warnings(self) -> list[str]:
        warnings = []
        data = self.settings.data
        if self.log.waiting:
            warning = f"{self.log.waiting:,} decision(s) still wait for a reward, and were left out."
            if later := self.summary.rows - self.end:
                warning += (
                    f" So were the {later:,} row(s) after the first of them, decision "
                    f"{self.log.first_waiting}, whose zeros may not all have arrived. To use those, report "
                    "the missing rewards, or open the store with a finite window, which gives the default."
                )
            warnings.append(warning)
        if empty := [name for name, count in self.summary.survey.filled.items() if not count]:
            warnings.append(f"The target's field(s) {listed(empty)} have no value in any row of the log.")
        if (self.log.has_items or data.items) and any(
            each.is_fitted and not each.has_reward_model for each in self.targets
        ):
            known_by = (
                "id"
                if data.format == "store"
                else data.arm or "their place alone, since data.arm names no feature"
            )
            warnings.append(
                f"The fitted policy uses no features of the actions. It knows them by {known_by}. "
                "With target.kind: items it would use them."
            )
        if self._store_arguments().get("budget") is not None and self.fits:
            warnings.append(
                "The store's bandit has a budget, and the fitted policy has none. Check its cost."
            )
        return warnings + self.log.remarks() + self.summary.remarks()

    def _ranks_items(self, name: str) -> bool:
        """Tell whether a target judges candidates by their features, and has no arms of its own."""
        saved = self._saved.get(name)
        return self.settings.named_targets[name].kind == "items" or (
            saved is not None and saved.candidates is None
        )

    def _fields(self) -> Fields:
        """Choose the log's fields to read: those in `data.context`, or else what the targets need."""
        data, log = self.settings.data, self.log
        wanted = self.settings.named_targets
        ranks = any(map(self._ranks_items, wanted))
        is_nameless = [
            each.kind == "uniform" or each.column or self._ranks_items(name) for name, each in wanted.items()
        ]
        if ranks and not all(is_nameless):
            raise SettingError(
                "targets",
                "a target that ranks items is compared only with other rankers, a column or uniform.",
            )
        columns = tuple(dict.fromkeys(each.column for each in wanted.values() if each.column))
        if columns and not log.from_file:
            raise SettingError(
                "target.column", f"only a table has columns, and this log's format is {data.format}."
            )
        unit = data.unit if isinstance(data.unit, str) else None
        known = {getattr(data, role) for role in _ROLES} - {None} | {*columns, *filter(None, [unit])}
        others = [name for name in log.field_names if not find_name(name, known)] if log.from_file else []
        names = data.context
        if names is None and others and (ranks or self.fits):
            raise SettingError(
                "data.context",
                f"the target needs it. Name those of the columns {listed(others)} that were known before the "
                "decision, or give [] to use none.",
            )
        raw: Sequence[str] = ()
        if log.from_file and any(each.function for each in wanted.values()):
            raw = (*others, *filter(None, [unit])) if names is None else names
        needs_own = ranks or self.fits or any(each.function or each.saved for each in wanted.values())
        fields = Fields(None if names is None and log.has_own_fields and needs_own else tuple(names or ()))
        for policy in () if ranks else self._saved.values():
            fields = _with_fields_of(policy, fields, names, log)
        # A store's catalogue may have outgrown the limit on arms, and a uniform target needs no names.
        by_place = log.has_items and (
            ranks or (data.format == "store" and all(is_nameless) and not data.arms)
        )
        fields = replace(
            fields,
            nested=ranks or fields.nested,
            by_place=by_place,
            unit=unit,
            target_probabilities=columns,
            raw=tuple(raw),
        )
        return self._with_categorical(fields)

    def _with_categorical(self, fields: Fields) -> Fields:
        """Find the fields that `data.categorical` names, as the context or the items spell them."""
        texts = set(fields.texts)
        categorical = set()
        for name in self.settings.data.categorical:
            in_context = name if fields.names is None else find_name(name, fields.names)
            in_items = find_name(name, next(iter(self._catalogue.values()), {}))
            if not (in_context or in_items):
                raise _not_in_context(name)
            categorical |= set(filter(None, (in_context, in_items)))
            texts |= {in_context} - fields.numbers if in_context else set()
        if texts and not fields.nested and (self.log.sparse or self.log.vectors):
            raise SettingError(
                "data", f"{min(texts)} is wanted as text, but this log's contexts are all numbers."
            )
        self._categorical = frozenset(categorical)
        return replace(fields, texts=frozenset(texts))

    def _scan(self, resources: Resources | None) -> LogSummary:
        """Check and summarise the log.

        Hash a sparse log's features if they are too many for a linear model.
        """
        folds = self.settings.folds
        if not self.log.sparse or self.fields.names is not None or self.fields.nested:
            return self._summary(resources)
        with suppress(TooManyFeatures):
            summary = self._summary(resources)
            if summary.encoding.width <= min(
                MAX_FEATURES + 1, RewardSums.max_features(folds, len(summary.arms))
            ):
                return summary
        self.fields = replace(self.fields, nested=True)
        summary = self._summary(resources)
        width = min(_MAX_HASHED_FEATURES, RewardSums.max_features(folds, len(summary.arms)) - 1)
        return replace(summary, encoding=Encoding([{"hashed": width}, {"constant": 1}]))

    def _summary(self, resources: Resources | None) -> LogSummary:
        data = self.settings.data
        if data.arms is not None and (data.items or self.fields.by_place):
            raise SettingError("data.arms", "the items already define the arms, so remove this setting.")
        declared = self._catalogue or self._declared_arms()
        scan = Scan(
            self.fields,
            None if declared is None else frozenset(declared),
            "data.items" if self._catalogue else "data.arms",
            any(each.candidates and not each.encoding for each in self._saved.values()),
            self.fits,
            self._categorical,
        )
        if not (shared := _shared_by_trials(self.fingerprint, data, scan)):
            keep = not isinstance(data.log, InMemory) and bool(resources) == bool(self.settings.workers)
            shared.append(scan_log(self.files, scan, resources, keep=keep))
        return shared[0]

    def _declared_arms(self) -> list[str] | None:
        arms = self.settings.data.arms
        return [str(self.log.first_arm + number) for number in range(arms)] if isinstance(arms, int) else arms

    def _store_arguments(self) -> dict[str, Any]:
        """Return the arguments of the store's bandit, so that a fitted ranker can encode features alike."""
        return self.log.bandit.arguments() if isinstance(self.log, StoreLog) else {}

    def _with_defaults(self, target: TargetSettings) -> TargetSettings:
        if not target.is_fitted:
            return target
        defaults = target.options() | {
            "batch": min(math.ceil(self.end / _UPDATES), _UPDATES),
            "replay": False,
        }
        if target.kind == "items":
            defaults |= {
                key: value for key, value in self._store_arguments().items() if key in ("bits", "ignore")
            }
        return target.model_copy(update=defaults | target.model_dump(exclude_none=True))

    def _target(self, wanted: TargetSettings, saved: Policy | None) -> Target:
        summary, seed = self.summary, self.settings.seed
        name = f"in {wanted.saved.name}" if isinstance(wanted.saved, Path) else "that was given"
        if wanted.kind == "items" or (saved and saved.candidates is None):
            return self._item_target(wanted, saved, name)
        if saved:
            return SavedTarget(cast(Bandit, saved), name, summary)
        if wanted.column:
            return ColumnTarget(wanted.column)
        if isinstance(wanted.function, InMemory):
            return FunctionTarget(wanted.function.value, summary, self._declared_arms() or list(summary.arms))
        if wanted.function:
            (function := Reference("target.function", wanted.function, self.settings.folder)).load()
            return FunctionTarget(function, summary, self._declared_arms() or list(summary.arms))
        if not wanted.is_fitted:
            return FixedTarget(wanted, summary)
        features = (
            len(summary.encoding.fields) if self.log.vectors and summary.encoding.fields else summary.encoding
        )
        with as_setting_error("target"):
            bandit = make_bandit(
                str(wanted.kind), summary.arms.values(), features, wanted.options(), seed=seed
            )
        return FittedTarget(wanted, bandit, self.log, seed)

    def _item_target(self, wanted: TargetSettings, saved: Policy | None, name: str) -> Target:
        summary = self.summary
        if not self.log.has_items and len(summary.slots) > len(summary.arms):
            raise SettingError(
                "data.position", f"it has {len(summary.slots)} positions for {len(summary.arms)} items."
            )
        items = [self._catalogue.get(text, {"id": arm}) for text, arm in summary.arms.items()]
        columns = {name: [item.get(name) for item in items] for name in items[0]} | summary.survey.texts
        texts = {name for name, values in columns.items() if any(isinstance(each, str) for each in values)}
        texts = {name for name in texts | self.fields.texts if not is_free_text(columns.get(name, ()))}
        texts |= {*self._categorical, *self._store_arguments().get("categorical", ())}
        learner = ItemBandit(
            **wanted.options(), categorical=sorted(texts - {"id", ""}), seed=self.settings.seed
        )
        description = (
            f"the {type(saved).__name__} {name}"
            if saved
            else f"items (epsilon {wanted.epsilon:g}), fitted from the log"
        )
        return ItemTarget(description, saved, learner, items, wanted.batch or 1, summary.slots.start)


@read_once
def _shared_by_trials(*key: object) -> list[LogSummary]:
    """Return a list in which a grid's trials cache the log's summary. It starts empty for a new `key`."""
    return []


def _open_log(data: LogSettings, only_fits: bool) -> tuple[list[Log], LogSettings]:
    """Open the log's files. Return them, and completed settings that would read the same rows again."""
    locations = data.log if isinstance(data.log, list) else [data.log]
    in_store = _is_store(data)
    found = [] if in_store or isinstance(data.log, InMemory) else find_files(locations)  # type: ignore[arg-type]
    format: str = "store" if in_store else data.format or "table"
    if found and not (data.format or data.reward or data.propensity) and container_at(found[0][0]) == "text":
        format = dialect_of(found[0][0]) or "table"
    for key in (*_KEYS["table"], *_KEYS["store"]):
        if key not in _KEYS[format] and getattr(data, key) not in (None, False):
            raise SettingError(f"data.{key}", f"a log of the format {format} does not take this; remove it.")
    data = data.model_copy(update={"format": format})
    if in_store:
        location = data.log.text if isinstance(data.log, Address) else str(data.log)
        store = StoreLog(location, data.rewards, data.bandit)
        return [store], data.model_copy(update={"rewards": store.rewards})

    def opened(roles: dict[str, str], count: int | None = None) -> list[Log]:
        if isinstance(data.log, InMemory):
            return [FrameLog(data.log.value, roles)]
        if format == "table":
            return [TableLog(file, roles, data.sheet, partition) for file, partition in found[:count]]
        if format == "dsjson":
            has_items = JsonLog(found[0][0], data.arm).has_items
            return [JsonLog(file, data.arm, has_items) for file, _ in found[:count]]
        return [VowpalLog(file, format, data.arm) for file, _ in found[:count]]

    names = opened({}, 1)[0].field_names
    roles = {}
    if format == "table":
        defaults = {"arm": "arm", "reward": "reward"}
        if not only_fits or find_name("propensity", names):
            defaults["propensity"] = "propensity"
        roles = defaults | {role: getattr(data, role) for role in _ROLES if getattr(data, role)}
    unit = data.unit
    if unit in (None, True):
        unit = find_user_field(name for name in names if not find_name(name, roles.values()))
    elif unit and not (unit := find_name(str(unit).removeprefix("FromUrl."), names)):
        raise SettingError(
            "data.unit", f"the log has no field {data.unit}. {did_you_mean(str(data.unit), names)}"
        )
    return opened(roles), data.model_copy(update=roles | {"unit": unit})


def _not_in_context(name: str) -> SettingError:
    return SettingError("data.categorical", f"{name} is not in data.context. Add it there too.")


def _is_store(data: LogSettings) -> bool:
    if isinstance(data.log, Address):
        if data.format not in (None, "store"):
            raise SettingError("data.format", "a postgresql:// address is always a store; remove it.")
        return True
    if data.format == "store" and not isinstance(data.log, Path):
        raise SettingError("data.log", "a store is one local file, or a postgresql:// address.")
    if data.format:
        return data.format == "store"
    return isinstance(data.log, Path) and data.log.is_file() and is_store(data.log)


def _saved_policy(given: Path | InMemory) -> Policy:
    policy = load(given) if isinstance(given, Path) else given.value
    if not isinstance(policy, Policy):
        raise SettingError("target.saved", f"{given} holds no bandit, but a {type(policy).__name__}.")
    return policy


def _with_fields_of(policy: Policy, fields: Fields, given: list[str] | None, log: Log) -> Fields:
    """Add to `fields` the context fields that a saved policy with named arms needs.

    `given` is the user's `data.context`.
    """
    encoding = policy.encoding
    if encoding is None:
        if given is None and log.vectors:
            return fields
        names = tuple(policy.columns or () if given is None else given)
        if len(names) != (width := policy.arguments()["features"]):
            raise SettingError(
                "data.context",
                f"the saved bandit takes plain vectors. Name its {width} features here, in order.",
            )
        return replace(fields, names=names, numbers=fields.numbers | set(names))
    if encoding.hashed:
        return replace(fields, nested=True)
    for name in set(encoding.fields) - set(encoding.fields if given is None else given):
        raise SettingError("data.context", f"the saved bandit needs {name}. Add it, or remove the list.")
    texts = {*encoding.texts, *encoding.free_texts}
    return replace(
        fields,
        names=(
            *(fields.names or ()),
            *(name for name in encoding.fields if name not in (fields.names or ())),
        ),
        texts=fields.texts | texts,
        numbers=fields.numbers | (set(encoding.fields) - texts - encoding.vectors.keys()),
        vectors=fields.vectors | {(name, at.stop - at.start) for name, at in encoding.vectors.items()},
        categories=fields.categories
        | {(name, text) for name, known in encoding.texts.items() for text in known},
    )
