"""One figure from several metrics, and whether a finalist really beats the baseline and meets the targets."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from manyarms.knobs.settings import MetricSettings
from manyarms_models.knobs import Goal

COMBINED = "gain, %"
"""The name of the figure that several metrics give."""

_ERROR_RATE = 0.05


class Scoring:
    """One metric with a weight is its own figure. Several give the weighted mean of their gains in %.

    Attributes:
        targets: By metric, the bound on its bad side.
        sign: 1 if a higher figure is better, else -1.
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
        """The figure of these readings."""
        if not self.combined:
            return readings[self.name]
        gains = [_gain(readings[name], baseline[name], metric.goal) for name, metric in self.weighted.items()]
        return statistics.fmean(gains, [metric.weight for metric in self.weighted.values()])

    def relative(self, gain: float | None, baseline: float) -> float | None:
        """A gain in the figure as a share of the baseline's, unless that is 0."""
        unit = 100 if self.combined else abs(baseline)
        return gain / unit if unit and gain is not None else None

    def costs(self, readings: Mapping[str, float]) -> list[float]:
        """Each metric's reading, signed so that lower is better. A missing one is NaN."""
        return [self._cost(name, readings.get(name, math.nan)) for name in self.metrics]

    def criteria(self, readings: Mapping[str, float] | None) -> dict[str, list[float]]:
        """The keywords for `KnobTuner.tell`."""
        costs = self.costs(readings or {})
        return {"excess": self._excess(readings or {}), "metrics": costs if len(costs) > 1 else []}

    def shortfall(self, readings: Mapping[str, float]) -> float:
        """How far the readings are from meeting every target. 0 if they do."""
        return sum(excess for excess in self._excess(readings) if excess > 0)

    def surely_meets(self, runs: Sequence[Mapping[str, float]]) -> bool:
        """Whether each bounded metric's mean is within its target, by a one-sided t-test at 95%."""
        return all(mean + margin <= target for mean, margin, target in self._bounded_means(runs))

    def surely_misses(self, runs: Sequence[Mapping[str, float]]) -> bool:
        """Whether some bounded metric's mean is past its target, by the same test."""
        return any(mean - margin > target for mean, margin, target in self._bounded_means(runs))

    def impossible(self, readings: Mapping[str, float]) -> bool:
        """Whether a reading is past a bound on its good side."""
        return any(m.impossible(readings[name]) for name, m in self.metrics.items() if name in readings)

    def _bounded_means(self, runs: Sequence[Mapping[str, float]]) -> Iterator[tuple[float, float, float]]:
        """As costs: each bounded metric's mean, the t-test's margin, and the target."""
        for name, target in self.targets.items():
            costs = [self._cost(name, readings[name]) for readings in runs]
            error = statistics.stdev(costs) / math.sqrt(len(costs)) if len(costs) > 1 else 0.0
            margin = float(stdtrit(len(costs) - 1, 1 - _ERROR_RATE)) * error if error else 0.0
            yield statistics.mean(costs), margin, self._cost(name, target)

    def _cost(self, name: str, reading: float) -> float:
        return reading if self.metrics[name].goal == "minimize" else -reading

    def _excess(self, readings: Mapping[str, float]) -> list[float]:
        """Near the logarithm of reading / target, on which noise is even, but defined for any sign."""

        def scaled(name: str, reading: float) -> float:
            return math.asinh(4 * self._cost(name, reading) / (abs(self.targets[name]) or 1.0))

        return [
            scaled(name, readings.get(name, math.nan)) - scaled(name, target)
            for name, target in self.targets.items()
        ]


def _gain(reading: float, baseline: float, goal: Goal) -> float:
    """Halving a time and doubling a throughput are both +100."""
    smaller, larger = sorted((abs(reading), abs(baseline)))
    return 100 * (reading - baseline) * (1 if goal == "maximize" else -1) / (smaller or larger or 1.0)


@dataclass(frozen=True)
class Gain:
    """How much better than the baseline, in the figure's own units."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: Sequence[float], baseline: Sequence[float], sign: int, finalists: int) -> "Gain":
        """Welch's interval, widened so that it holds for all the finalists at once, and so for the best."""
        gain = sign * (statistics.fmean(values) - statistics.fmean(baseline))
        if min(len(values), len(baseline)) < 2:
            return cls(gain)
        parts = [
            (statistics.variance(sample) / len(sample), len(sample) - 1) for sample in (values, baseline)
        ]
        if not (variance := sum(part for part, _ in parts)):
            return cls(gain, gain, gain)
        freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
        half = float(stdtrit(freedom, 1 - _ERROR_RATE / 2 / finalists)) * math.sqrt(variance)
        return cls(gain, gain - half, gain + half)

    def shares(
        self, values: Sequence[float], baseline: Sequence[float], sign: int
    ) -> tuple[float, float] | None:
        """Fieller's interval for the gain as a share of the baseline, whose own mean is uncertain.

        It holds the shares s with (gain - s |b|)^2 <= t^2 (var f + (1 +- s)^2 var b), for means f and b.
        `None` where there is no width to divide, or the baseline cannot be told from 0.
        """
        if self.high is None or not (half := self.high - self.value):
            return None
        own, theirs = (statistics.variance(sample) / len(sample) for sample in (values, baseline))
        mean = statistics.fmean(baseline)
        baseline_term = half**2 * theirs / (own + theirs)
        if (denominator := mean**2 - baseline_term) <= 0:
            return None
        middle = (self.value * abs(mean) + math.copysign(baseline_term, sign * mean)) / denominator
        half_width = math.sqrt(max(0.0, middle**2 - (self.value**2 - half**2) / denominator))
        return middle - half_width, middle + half_width
