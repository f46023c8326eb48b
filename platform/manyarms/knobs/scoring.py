"""Trials, the score that their readings give, and whether they meet the targets."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from scipy.special import stdtrit

from manyarms.core.folder import RunFolder
from manyarms.core.metrics import read_rows
from manyarms.errors import InputError
from manyarms.knobs.settings import MetricSettings
from manyarms_models.knobs import Config, Goal

BASELINE = 1
"""The number of the baseline's first trial. A configuration is identified by its first trial's number."""

Readings = dict[str, float]
COMBINED = "gain, %"
"""The name of the score when it combines several metrics."""

ERROR_RATE = 0.05
_INFINITIES = {math.inf: ".inf", -math.inf: "-.inf"}


@dataclass(frozen=True)
class Trial:
    """One run of the benchmark. Trials from earlier runs are numbered from -1 down."""

    number: int
    phase: Literal["baseline", "search", "probe", "final"]
    repeats: int | None
    """If this trial measures a configuration again, the number of that configuration's first trial."""
    config: Config
    value: float | None = None
    readings: Readings | None = None
    error: str | None = None
    slow: bool = False
    """Whether the trial was cut short, in which case it has neither readings nor an error."""

    @property
    def is_baseline(self) -> bool:
        return BASELINE in (self.number, self.repeats)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"config": config_to_json(self.config)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), config=config_from_json(stored["config"]))


def config_to_json(config: Config) -> Config:
    """Return a configuration as JSON values, with infinity spelt as in YAML."""
    return {name: _INFINITIES.get(v, v) if isinstance(v, float) else v for name, v in config.items()}


def config_from_json(config: Config) -> Config:
    """Undo `config_to_json`."""
    numbers = {text: number for number, text in _INFINITIES.items()}
    return {name: numbers.get(v, v) if isinstance(v, str) else v for name, v in config.items()}


def units_of(row: Mapping[str, Any]) -> dict[str, str]:
    """Return each metric's unit, from a row of metrics or a result."""
    return {metric["name"]: metric["unit"] for metric in row.get("metrics", [])}


def read_trials(folder: Path) -> tuple[list[Trial], list[Trial], dict[str, str]]:
    """Read a run's log, and return its inherited trials, its own trials, and each metric's unit."""
    rows = read_rows(RunFolder(folder).metrics)
    try:
        earlier = [Trial.from_json(trial) for trial in rows[0].get("earlier_trials", [])]
        return (
            earlier,
            [Trial.from_json(trial) for row in rows for trial in row["trials"]],
            units_of(rows[-1]),
        )
    except (AttributeError, IndexError, KeyError, TypeError):
        raise InputError(
            f"{folder} holds no trials of a knobs run. Give the folder of a knobs run."
        ) from None


class Scoring:
    """Turns readings into a score.

    The score is the only weighted metric, or the weighted mean of several metrics' gains in percent.

    Attributes:
        targets: The bound that each metric must meet: its `max` if minimised, its `min` if maximised.
        sign: 1 if a higher score is better, else -1.
    """

    def __init__(self, metrics: Mapping[str, MetricSettings]) -> None:
        self.metrics = metrics
        self.weighted = {name: metric for name, metric in metrics.items() if metric.weight}
        self.targets = {name: metric.target for name, metric in metrics.items() if metric.target is not None}
        self.combined = len(self.weighted) > 1
        self.name = COMBINED if self.combined else next(iter(self.weighted))
        self.goal: Goal = "maximize" if self.combined else self.weighted[self.name].goal
        self.sign = 1 if self.goal == "maximize" else -1

    def value(self, readings: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        """Return the score of these readings."""
        if not self.combined:
            return readings[self.name]
        gains = [_gain(readings[name], baseline[name], metric.goal) for name, metric in self.weighted.items()]
        return statistics.fmean(gains, [metric.weight for metric in self.weighted.values()])

    def relative(self, gain: float | None, baseline: float) -> float | None:
        """Return a gain as a fraction of the baseline's score, or `None` if that score is 0."""
        unit = 100 if self.combined else abs(baseline)
        return gain / unit if unit and gain is not None else None

    def costs(self, readings: Mapping[str, float]) -> list[float]:
        """Return each metric's reading, signed so that lower is better. A missing reading is NaN."""
        return [self._cost(name, readings.get(name, math.nan)) for name in self.metrics]

    def criteria(self, readings: Mapping[str, float] | None) -> dict[str, list[float]]:
        """Return the `excess` and `metrics` arguments of `KnobTuner.tell`."""
        costs = self.costs(readings or {})
        return {"excess": self._excess(readings or {}), "metrics": costs if len(costs) > 1 else []}

    def shortfall(self, readings: Mapping[str, float]) -> float:
        """Return how far the readings are from meeting every target, which is 0 if they do."""
        return sum(excess for excess in self._excess(readings) if excess > 0)

    def surely_meets(self, runs: Sequence[Mapping[str, float]]) -> bool:
        """Test that each bounded metric's mean meets its target, by a one-sided t-test at 95%."""
        return all(mean + margin <= target for mean, margin, target in self._bounded_means(runs))

    def surely_misses(self, runs: Sequence[Mapping[str, float]]) -> bool:
        """Test that some bounded metric's mean misses its target, by a one-sided t-test at 95%."""
        return any(mean - margin > target for mean, margin, target in self._bounded_means(runs))

    def impossible(self, readings: Mapping[str, float]) -> bool:
        """Tell whether a reading is too good to be true, such as a time under its `min`."""
        return any(m.impossible(readings[name]) for name, m in self.metrics.items() if name in readings)

    def _bounded_means(self, runs: Sequence[Mapping[str, float]]) -> Iterator[tuple[float, float, float]]:
        """Yield each bounded metric's mean, the t-test's margin and the target, signed as costs."""
        for name, target in self.targets.items():
            costs = [self._cost(name, readings[name]) for readings in runs]
            error = statistics.stdev(costs) / math.sqrt(len(costs)) if len(costs) > 1 else 0.0
            margin = float(stdtrit(len(costs) - 1, 1 - ERROR_RATE)) * error if error else 0.0
            yield statistics.mean(costs), margin, self._cost(name, target)

    def _cost(self, name: str, reading: float) -> float:
        return reading if self.metrics[name].goal == "minimize" else -reading

    def _excess(self, readings: Mapping[str, float]) -> list[float]:
        """Return how far each reading is past its target; positive means that the target is missed.

        This is about log(reading / target), but uses asinh so that zero and negative values work.
        """

        def scaled(name: str, reading: float) -> float:
            return math.asinh(4 * self._cost(name, reading) / (abs(self.targets[name]) or 1.0))

        return [
            scaled(name, readings.get(name, math.nan)) - scaled(name, target)
            for name, target in self.targets.items()
        ]


def _gain(reading: float, baseline: float, goal: Goal) -> float:
    """Return the gain in percent. Halving a time and doubling a throughput both give 100."""
    smaller, larger = sorted((abs(reading), abs(baseline)))
    return 100 * (reading - baseline) * (1 if goal == "maximize" else -1) / (smaller or larger or 1.0)
