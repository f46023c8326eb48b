"""One figure from several metrics, and whether a finalist's figure really beats the baseline's."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from manyarms.jobs.knobs.settings import MetricSettings
from manyarms_models.knobs import Goal

COMBINED = "gain, %"
"""The name of the figure that several metrics give."""

_ERROR_RATE = 0.05


class Scoring:
    """One metric with a weight is its own figure. Several give the weighted mean of their gains in %."""

    def __init__(self, metrics: Mapping[str, MetricSettings]) -> None:
        self._weighted = {name: metric for name, metric in metrics.items() if metric.weight}
        self.combined = len(self._weighted) > 1
        self.name = COMBINED if self.combined else next(iter(self._weighted))
        self.goal: Goal = "maximize" if self.combined else self._weighted[self.name].goal
        self.sign = 1 if self.goal == "maximize" else -1

    def value(self, readings: Mapping[str, float], baseline: Mapping[str, float]) -> float:
        if not self.combined:
            return readings[self.name]
        gains = [
            _gain(readings[name], baseline[name], metric.goal) for name, metric in self._weighted.items()
        ]
        return statistics.fmean(gains, [metric.weight for metric in self._weighted.values()])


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
        doubt = half**2 * theirs / (own + theirs)
        if (room := mean**2 - doubt) <= 0:
            return None
        middle = (self.value * abs(mean) + math.copysign(doubt, sign * mean)) / room
        reach = math.sqrt(max(0.0, middle**2 - (self.value**2 - half**2) / room))
        return middle - reach, middle + reach
