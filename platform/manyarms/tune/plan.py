"""A grid whose every trial has been validated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from manyarms.core.bundle import FileBundle
from manyarms.core.imports import user_modules
from manyarms.core.job import Tunable
from manyarms.core.read_cache import SharedReads
from manyarms.core.search import Point, TuneSettings, points, with_values
from manyarms.core.settings import JobSettings, Resources
from manyarms.core.source import Source
from manyarms.errors import InputError, SettingError
from manyarms.tune.budgets import milestones, samples_within_budget

Prepare: TypeAlias = Callable[[Source], Tunable[Any]]


@dataclass(frozen=True)
class TrialPlan:
    number: int
    point: Point
    settings: JobSettings
    total: int
    fingerprint: str
    description: str
    resources: Resources
    """Its workers'. A job without any is itself the one worker."""

    @property
    def name(self) -> str:
        return f"{self.number:04d}"

    @property
    def listing(self) -> dict[str, Any]:
        """What the grid's checkpoint keeps of it."""
        return {"name": self.name, "config": self.point.source.values, "varied": self.point.varied}


@dataclass(frozen=True)
class GridPlan:
    source: Source
    tune: TuneSettings
    job_type: type[Tunable[Any]]
    prepare: Prepare
    trials: list[TrialPlan]
    """Under `search: bandit`, random ones that only stand in for those it will choose."""

    @classmethod
    def of(cls, source: Source, tune: TuneSettings, kind: type[Tunable[Any]], prepare: Prepare) -> "GridPlan":
        plan = cls(source, tune, kind, SharedReads(prepare), [])
        samples = tune.samples or 1
        if tune.budget:
            samples = samples_within_budget(tune, plan._trial(1, points(source, tune, 1)[0]).total, kind.unit)
        plan.trials.extend(plan._trial(n, point) for n, point in enumerate(points(source, tune, samples), 1))
        if tune.budget and len({trial.total for trial in plan.trials}) > 1:
            raise SettingError("tune.budget", f"it needs the same number of {kind.unit}s in every trial.")
        if tune.search == "bandit" and len({trial.resources for trial in plan.trials}) > 1:
            raise SettingError("tune.search", "bandit needs the same workers and devices in every trial.")
        return plan

    def trial_with(self, number: int, varied: dict[str, Any]) -> TrialPlan:
        """A trial with values that a search has chosen."""
        source = with_values(self.source, varied)
        ranges = self.trials[0].point.ranges
        return self._trial(number, Point(source, varied, ranges, number - 1))

    def _trial(self, number: int, point: Point) -> TrialPlan:
        point = self.job_type.complete_trial(point, self.tune)
        try:
            job = self.prepare(point.source)
        except InputError as error:
            raise InputError(f"{error}\nThat is in the trial with {format_config(point.varied)}.") from None
        job.check_objective(str(self.tune.metric), by=milestones(self.tune, job.total)[0])
        resources = job.settings.worker_resources(max(1, job.settings.workers))
        return TrialPlan(number, point, job.settings, job.total, job.fingerprint, job.description, resources)

    @property
    def description(self) -> str:
        return f"{len(self.trials):,} trial(s); {self.trials[0].description}"

    @property
    def experiment(self) -> dict[str, Any]:
        """The file that stands for this grid wherever it is kept."""
        tune = self.tune.model_dump(exclude_none=True)
        return self.source.values | {"folder": str(self.source.folder), "tune": tune}


def bundle_for(source: Source) -> FileBundle:
    """The files that preparing jobs from this experiment has read."""
    paths: set[Path] = {*source.files, *user_modules()}
    return FileBundle.of(sorted(paths))


def format_config(varied: dict[str, Any]) -> str:
    return (
        ", ".join(f"{key}={format_value(value)}" for key, value in varied.items()) or "the settings as given"
    )


def format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
