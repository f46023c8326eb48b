"""The conclusions of a finished study: the best configuration, and its gain over the baseline."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from manyarms.knobs.scoring import BASELINE, ERROR_RATE, Readings, Trial, config_to_json
from manyarms.knobs.study import Study, mean_readings
from manyarms_models.knobs import Config, pareto_indices


@dataclass(frozen=True)
class Gain:
    """How much better a finalist's score is than the baseline's, with a confidence interval."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, values: Sequence[float], baseline: Sequence[float], sign: int, finalists: int) -> "Gain":
        """Compute Welch's interval, with Bonferroni's correction for the number of finalists."""
        gain = sign * (statistics.fmean(values) - statistics.fmean(baseline))
        if min(len(values), len(baseline)) < 2:
            return cls(gain)
        parts = [
            (statistics.variance(sample) / len(sample), len(sample) - 1) for sample in (values, baseline)
        ]
        if not (variance := sum(part for part, _ in parts)):
            return cls(gain, gain, gain)
        freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
        half = float(stdtrit(freedom, 1 - ERROR_RATE / 2 / finalists)) * math.sqrt(variance)
        return cls(gain, gain - half, gain + half)

    def shares(
        self, values: Sequence[float], baseline: Sequence[float], sign: int
    ) -> tuple[float, float] | None:
        """Compute Fieller's interval for the gain as a share of the baseline's uncertain mean.

        It holds the shares s with (gain - s |b|)^2 <= t^2 (var f + (1 +- s)^2 var b), for means f and b.
        Return `None` if the gain's interval has no width, or the baseline is not significantly different from
        0.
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


@dataclass(frozen=True)
class _Standing:
    """How the baseline or a finalist did in the confirmation runs."""

    trial: int
    config: Config
    value: float
    readings: Readings
    gain: Gain
    meets_bounds: bool


def conclude(study: Study) -> dict[str, Any]:
    """Return the keys of the result that follow from the trials.

    Only the confirmation runs count, because the measurement that selected a finalist is biased upwards.
    """
    scoring = study.scoring
    numbers = study.finalists()
    samples = {number: _sample(study, number) for number in (BASELINE, *numbers)}
    # A very short run must also use the search's measurement, so it corrects for every trial that could win.
    comparisons = max(1, len(study.runs) - 1 if study.min_repeats == 1 else len(numbers))
    # Recompute gains from the baseline's confirmation runs, since its first run may have had cold caches.
    reference = mean_readings(samples[BASELINE])
    values = {
        n: [scoring.value(run.readings or {}, reference) for run in runs] for n, runs in samples.items()
    }
    working = [number for number in numbers if not _failed(study, number)]
    measured = [number for number in working if _has_finals(study, number) and _has_finals(study, BASELINE)]
    baseline, *finalists = (
        _Standing(
            trial=number,
            config=config_to_json(runs[0].config),
            value=statistics.fmean(values[number]),
            readings=mean_readings(runs),
            gain=Gain.of(values[number], values[BASELINE], scoring.sign, comparisons),
            meets_bounds=scoring.surely_meets([run.readings or {} for run in runs]),
        )
        for number, runs in samples.items()
        if number == BASELINE or number in measured
    )
    finalists.sort(key=lambda standing: (not standing.meets_bounds, -standing.gain.value))

    baseline_misses = scoring.shortfall(baseline.readings) > 0
    baseline_runs = [run.readings or {} for run in samples[BASELINE]]
    leader = finalists[0] if finalists else None
    gain = leader.gain if leader else Gain(0.0)
    stands_out = (gain.value if gain.low is None else gain.low) > 0
    best = leader if leader and leader.meets_bounds and (baseline_misses or stands_out) else baseline
    is_confirmed = gain.low is not None and (stands_out or scoring.surely_misses(baseline_runs))
    improved = best is not baseline and is_confirmed
    interval = [scoring.relative(end, baseline.value) for end in (gain.low, gain.high)]
    if leader and not scoring.combined:
        interval = list(gain.shares(values[leader.trial], values[BASELINE], scoring.sign) or interval)
    nearest = min([*finalists, baseline], key=lambda standing: scoring.shortfall(standing.readings))
    bounds_met = best is not baseline or not baseline_misses
    return {
        "improved": improved,
        "improvement": scoring.relative(gain.value, baseline.value) if improved else 0.0,
        "improvement_low": interval[0],
        "improvement_high": interval[1],
        "best_config": best.config,
        "best_value": best.value,
        "best_readings": best.readings,
        "baseline_config": baseline.config,
        "baseline_value": baseline.value,
        "baseline_readings": baseline.readings,
        "baseline_meets_bounds": not baseline_misses,
        "baseline_borderline": not (baseline.meets_bounds or scoring.surely_misses(baseline_runs)),
        "bounds_met": bounds_met,
        "out_of_time": bool(working) and not measured,
        "nearest": None if bounds_met else {"config": nearest.config, "readings": nearest.readings},
        "finalists": list(map(asdict, finalists)),
        "pareto_front": _pareto_front(study),
        "importance": study.tuner.importance(),
    }


def _failed(study: Study, number: int) -> bool:
    """Tell whether a configuration failed or hung. The very last trial may only have run out of time."""
    return any(run.error or (run.slow and run is not study.trials[-1]) for run in study.runs[number])


def _has_finals(study: Study, number: int) -> bool:
    runs = study.runs[number]
    return sum(run.phase == "final" and run.readings is not None for run in runs) >= study.min_repeats


def _sample(study: Study, number: int) -> list[Trial]:
    """Return the measurements to judge a configuration by.

    These are its confirmation runs, or else an earlier run's repeats, or else its first measurement.
    """
    measured = [run for run in study.runs[number] if run.readings]
    if study.min_repeats == 1:
        return measured
    finals = [run for run in measured if run.phase == "final"]
    if number == BASELINE and len(finals) == 2 and finals[0].readings == finals[1].readings:
        return measured  # two readings of a coarse metric often tie by chance
    return finals or [run for run in measured[1:] if run.number < 0] or measured[:1]


def _pareto_front(study: Study) -> list[dict[str, Any]]:
    if len(study.scoring.metrics) < 2:
        return []
    entries: list[dict[str, Any]] = [
        {"config": config_to_json(runs[0].config), "readings": mean_readings(_sample(study, number))}
        for number, runs in study.runs.items()
        if runs[0].readings and (number == BASELINE or not any(run.error for run in runs))
    ]
    costs = np.array([study.scoring.costs(entry["readings"]) for entry in entries])
    return [entries[index] for index in pareto_indices(costs)]
