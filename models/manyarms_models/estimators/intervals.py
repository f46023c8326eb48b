"""Intervals: for a mean over a few seeds, and for an estimate that may be looked at any time."""

import math
import statistics
from collections.abc import Sequence


def mean_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The mean, and the ends of its 95% Student interval. A single value has none."""
    from scipy.special import stdtrit  # slow to import

    mean = statistics.fmean(values)
    if len(values) < 2:
        return mean, None, None
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return mean, mean - half, mean + half


def mixture_radius(variance: float, prior_variance: float, alpha: float) -> float:
    """Return the half-width of a confidence sequence, by the normal mixture of Robbins (1970).

    Args:
        variance: The variance of the estimate.
        prior_variance: The square of a plausible effect.
        alpha: The probability that the truth ever leaves the interval.
    """
    total = variance + prior_variance
    return math.sqrt(variance * total / prior_variance * (math.log(total / variance) - 2 * math.log(alpha)))
