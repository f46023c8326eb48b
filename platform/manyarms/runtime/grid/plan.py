"""A grid whose every trial has been validated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from manyarms.experiment.budgets import milestones, samples_within_budget
from manyarms.experiment.errors import InputError, SettingError
from manyarms.experiment.imports import user_modules
from manyarms.experiment.job import Job, Resources
from manyarms.experiment.search import Point, TuneSettings, points
from manyarms.experiment.settings import JobSettings
from manyarms.experiment.shipping import Shipment
from manyarms.experiment.source import Source

Prepare: TypeAlias = Callable[[Source], Job[Any]]


@dataclass(frozen=True)
class TrialPlan:
    number: int
    point: Point
    settings: JobSettings
    total: int
    fingerprint: str
    resources: Resources
    """Its workers'. A job without any is itself the one worker."""

    @property
    def name(self) -> str:
        return f"{self.number:04d}"


@dataclass(frozen=True)
class GridPlan:
    source: Source
    tune: TuneSettings
    job_type: type[Job[Any]]
    prepare: Prepare
    trials: list[TrialPlan]
    description: str

    @classmethod
    def of(cls, source: Source, tune: TuneSettings, kind: type[Job[Any]], prepare: Prepare) -> "GridPlan":
        def prepared(point: Point) -> tuple[Point, Job[Any]]:
            point = kind.complete_trial(point, tune)
            try:
                return point, prepare(point.source)
            except InputError as error:
                raise InputError(f"{error}\nThat is in the trial with {described(point.varied)}.") from None

        samples, length, trials = tune.samples or 1, None, []
        if tune.budget:
            length = prepared(points(source, tune, 1)[0])[1].total
            samples = samples_within_budget(tune, length, kind.unit)
        for number, (point, job) in enumerate(map(prepared, points(source, tune, samples)), 1):
            job.check_objective(str(tune.metric), by=milestones(tune, job.total)[0])
            if length not in (None, job.total):
                raise SettingError("tune.budget", f"it needs the same number of {kind.unit}s in every trial.")
            resources = job.worker_resources(max(1, job.settings.workers))
            trials.append(TrialPlan(number, point, job.settings, job.total, job.fingerprint, resources))
        return cls(source, tune, kind, prepare, trials, f"{len(trials):,} trial(s); {job.description}")

    @property
    def experiment(self) -> dict[str, Any]:
        """The file that stands for this grid wherever it is kept."""
        tune = self.tune.model_dump(exclude_none=True)
        return self.source.values | {"folder": str(self.source.folder), "tune": tune}


def shipment_for(source: Source) -> Shipment:
    """The files that preparing jobs from this experiment has read."""
    paths: set[Path] = {*source.files, *user_modules()}
    return Shipment.of(sorted(paths))


def described(varied: dict[str, Any]) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in varied.items()) or "the settings as given"


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
