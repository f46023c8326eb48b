"""A grid's plan: its validated trials, and how far each runs before they are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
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

Prepare: TypeAlias = Callable[[Source], Tunable[Any]]


def samples_within_budget(tune: TuneSettings, total: int, unit: str) -> int:
    """Return how many trials fit the budget. `total` is the length of a trial that runs to its end."""
    assert tune.budget is not None
    if tune.scheduler == "none":
        least = total
        most = None
        samples = tune.budget // total
    else:
        costs = _costs(tune)
        least = total + sum(costs)
        most = total + sum(costs) * (total - 1) // tune.rungs
        samples = costs[0] + 1
    if tune.budget < least:
        raise SettingError("tune.budget", f"this search needs {least:,} {unit}s or more.")
    if most is not None and milestones(tune, total)[-2] >= total:
        raise SettingError(
            "tune.budget",
            f"{samples:,} trials of {total:,} {unit}s cannot use so much; give about {most:,} or less. "
            "For more trials, raise rungs or reduction.",
        )
    return samples


def milestones(tune: TuneSettings, total: int) -> list[float]:
    """Return the steps or rounds that a trial has done at each rung of successive halving, and at its end.

    With a budget, the stages are of nearly equal length and use as much of it as possible (Khodak et al.
    2021).
    """
    if tune.budget is None or tune.scheduler == "none":
        return [total * level / tune.levels[-1] for level in tune.levels]
    costs = _costs(tune)
    shortest, spare = divmod(tune.budget - total, sum(costs))
    stages = []
    for cost in costs:
        extra, spare = divmod(spare, cost)
        stages.append(shortest + extra)
    return [*accumulate(stages), total]


def _costs(tune: TuneSettings) -> list[int]:
    """Return the number of trials that train in each stage of successive halving, minus the winner.

    The last stage is omitted, since only the winner runs it. The winner's whole length is budgeted
    separately, so each count is the budget that one more step in that stage costs. With `reduction=3` and
    `rungs=2`, the stages have 9 and 3 trials, and the result is `[8, 2]`.
    """
    return [tune.reduction**rung - 1 for rung in range(tune.rungs, 0, -1)]


@dataclass(frozen=True)
class TrialPlan:
    number: int
    point: Point
    settings: JobSettings
    total: int
    fingerprint: str
    description: str
    resources: Resources
    """The resources of the trial's workers. A job without workers counts as one worker."""

    @property
    def name(self) -> str:
        return f"{self.number:04d}"

    @property
    def listing(self) -> dict[str, Any]:
        """The trial's entry in the grid's checkpoint."""
        return {"name": self.name, "config": self.point.source.values, "varied": self.point.varied}


@dataclass(frozen=True)
class GridPlan:
    source: Source
    tune: TuneSettings
    job_type: type[Tunable[Any]]
    prepare: Prepare
    trials: list[TrialPlan]
    """The planned trials. With `search: bandit` they are random placeholders for those chosen later."""

    @classmethod
    def of(cls, source: Source, tune: TuneSettings, kind: type[Tunable[Any]], prepare: Prepare) -> "GridPlan":
        plan = cls(source, tune, kind, SharedReads(prepare), [])
        samples = tune.samples or 1
        if tune.budget:
            samples = samples_within_budget(tune, plan._trial(1, points(source, tune, 1)[0]).total, kind.unit)
        plan.trials.extend(plan._trial(n, point) for n, point in enumerate(points(source, tune, samples), 1))
        if tune.budget and len({trial.total for trial in plan.trials}) > 1:
            raise SettingError(
                "tune.budget", f"a budget needs the same number of {kind.unit}s in every trial."
            )
        if tune.search == "bandit" and len({trial.resources for trial in plan.trials}) > 1:
            raise SettingError("tune.search", "bandit needs the same workers and devices in every trial.")
        return plan

    def trial_with(self, number: int, varied: dict[str, Any]) -> TrialPlan:
        """Plan a trial with the values that a search has chosen."""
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
        """The grid as an experiment file that runs from any folder."""
        tune = self.tune.model_dump(exclude_none=True)
        return self.source.values | {"folder": str(self.source.folder), "tune": tune}


def bundle_for(source: Source) -> FileBundle:
    """Bundle the files that this experiment's jobs read, to send to the workers."""
    paths: set[Path] = {*source.files, *user_modules()}
    return FileBundle.of(sorted(paths))


def format_config(varied: dict[str, Any]) -> str:
    return (
        ", ".join(f"{key}={format_value(value)}" for key, value in varied.items()) or "the settings as given"
    )


def format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
