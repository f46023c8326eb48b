"""From the settings to a checked log and a target."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from manyarms.bandits.evaluate.item_target import ItemTarget
from manyarms.bandits.evaluate.scan import LogSummary, scan_log
from manyarms.bandits.evaluate.settings import EvaluateSettings, LogSettings, TargetSettings
from manyarms.bandits.evaluate.source import fields_for, open_log, ranks_items
from manyarms.bandits.evaluate.targets import FittedTarget, FixedTarget, SavedTarget, Target, saved_bandit
from manyarms.bandits.evaluate.verdict import listed
from manyarms.bandits.live.log import StoreLog
from manyarms.bandits.logs.catalogue import read_catalogue
from manyarms.bandits.logs.log import Fields, Log, TooManyFeatures
from manyarms.errors import SettingError, as_setting_error
from manyarms.tables.files import digest
from manyarms_models.bandits.features import Encoding
from manyarms_models.bandits.items import ItemBandit
from manyarms_models.bandits.named import Bandit
from manyarms_models.estimators import RewardSums

_UPDATES = 1000
_MAX_HASHED_FEATURES = 512


@dataclass(frozen=True)
class Plan:
    settings: EvaluateSettings
    """With the defaults that depend on the log."""
    log: Log
    fields: Fields
    summary: LogSummary
    target: Target
    scored: int
    """How many rows are. The others come after a decision that still waits, so they may be the lucky ones."""
    fingerprint: str

    @property
    def description(self) -> str:
        summary = self.summary
        arms = (
            f"up to {len(summary.arms):,} candidates"
            if self.fields.by_place
            else f"{len(summary.arms):,} arms"
        )
        slots = f", {len(summary.slots)} slots" if len(summary.slots) > 1 else ""
        if summary.encoding.hashed:
            context = f"contexts hashed into {summary.encoding.hashed} features"
        elif self.fields.nested and self.fields.names is None:
            context = "whole contexts"
        elif fields := self.fields.names if self.fields.nested else summary.encoding.fields:
            context = f"{len(fields):,} context field(s)"
        else:
            context = "no context"
        missing = f", {summary.missing:,} missing values" if summary.missing else ""
        return f"{self.log.path.name}: {self.scored:,} rows, {arms}{slots}, {context}{missing}"

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.log.waiting:
            warning = f"{self.log.waiting:,} decision(s) still wait for a reward, and were left out."
            if later := self.summary.rows - self.scored:
                warning += f" The {later:,} row(s) since the first of them may be lucky, and are not scored."
            warnings.append(warning)
        if empty := self.summary.empty_fields:
            warnings.append(f"The target's field(s) {listed(empty)} have no value in any row of the log.")
        if alike := self.summary.lookalike_arms:
            warnings.append(f"These count as different arms, though they look alike: {listed(alike)}.")
        data = self.settings.data
        if (self.log.has_items or data.items) and isinstance(self.target, FittedTarget):
            known_by = (
                "id"
                if data.format == "store"
                else data.arm or "their place alone, since data.arm names no feature"
            )
            warnings.append(
                f"The fitted policy uses no features of the actions. It knows them by {known_by}. "
                "With target.kind: items it would use them."
            )
        return warnings + self.summary.remarks


def make_plan(settings: EvaluateSettings) -> Plan:
    """Read the log once, and raise `InputError` at anything that is wrong with it or with the settings."""
    log, data = open_log(settings.data)
    saved = saved_bandit(settings.target.saved) if settings.target.saved else None
    catalogue = read_catalogue(data.items, str(data.arm), data.categorical) if data.items else {}
    fingerprint = log.fingerprint() + (f" {digest(data.items)}" if data.items else "")
    fields = fields_for(settings, log, saved)
    item_columns = next(iter(catalogue.values()), {}).keys() - set(fields.names or ())
    fields, summary = _scan(log, fields, data, catalogue, settings.folds, fingerprint)
    for name in set(summary.empty_fields) & set(data.context or ()):
        raise SettingError(
            "data.context", f"{name} has no value in any row of the log. Correct or remove it."
        )
    known = {*summary.encoding.fields, *(fields.names or ()), *item_columns}
    for name in () if fields.nested and fields.names is None else set(data.categorical) - known:
        raise SettingError("data.categorical", f"{name} is not in data.context. Add it there too.")

    settled = log.rows_before_waiting if log.waiting else 0
    scored = settled if 2 * settled >= summary.rows else summary.rows
    wanted = _with_defaults(settings.target, log, scored)
    target: Target
    if ranks_items(settings, saved):
        inherited = ranker.categorical if (ranker := _own_ranker(log)) else []
        target = ItemTarget(
            wanted, saved, summary, log, catalogue, [*data.categorical, *inherited], settings.seed
        )
    elif isinstance(saved, Bandit) and wanted.saved:
        target = SavedTarget(saved, wanted.saved, summary, log)
    elif wanted.is_fitted:
        target = FittedTarget(wanted, summary, log, settings.seed)
    else:
        target = FixedTarget(wanted, summary)
    if fields.by_place:
        target.wanted = []  # that a place was never chosen says nothing of the items that stood there
    with as_setting_error("data.context"):
        RewardSums.check_size(settings.folds, len(target.arms), summary.encoding.width)
    fingerprint += f" {digest(wanted.saved)}" if wanted.saved else ""
    resolved = settings.model_copy(update={"data": data, "target": wanted, "workers": 0})
    return Plan(resolved, log, fields, summary, target, scored, fingerprint)


def _scan(
    log: Log, fields: Fields, data: LogSettings, catalogue: Collection[str], folds: int, fingerprint: str
) -> tuple[Fields, LogSummary]:
    """A sparse log's own features are hashed if there are more than a linear model can take."""
    if data.arms is not None and (data.items or fields.by_place):
        raise SettingError("data.arms", "the items say what was on offer; remove it.")
    declared = [str(log.first_arm + n) for n in range(data.arms)] if isinstance(data.arms, int) else data.arms
    arguments = (catalogue or declared, "data.items" if catalogue else "data.arms", f"{fingerprint} {data!r}")
    if not (log.sparse and fields.names is None and not fields.nested):
        return fields, scan_log(log, fields, *arguments)
    with suppress(TooManyFeatures):
        summary = scan_log(log, fields, *arguments)
        if summary.encoding.width <= RewardSums.max_features(folds, len(summary.arms)):
            return fields, summary
    fields = replace(fields, nested=True)
    summary = scan_log(log, fields, *arguments)
    width = min(_MAX_HASHED_FEATURES, RewardSums.max_features(folds, len(summary.arms)) - 1)
    return fields, replace(summary, encoding=Encoding([{"hashed": width}, {"constant": 1}]))


def _own_ranker(log: Log) -> ItemBandit | None:
    """A store's, whose way of reading features a fitted one keeps."""
    return log.bandit if isinstance(log, StoreLog) and isinstance(log.bandit, ItemBandit) else None


def _with_defaults(target: TargetSettings, log: Log, rows: int) -> TargetSettings:
    if not target.is_fitted:
        return target
    defaults: dict[str, Any] = target.options()
    defaults |= {"batch": min(math.ceil(rows / _UPDATES), _UPDATES), "replay": False}
    if target.kind == "items" and (ranker := _own_ranker(log)):
        defaults |= {"bits": ranker.bits, "ignore": ranker.ignore}
    return target.model_copy(update=defaults | target.model_dump(exclude_none=True))
