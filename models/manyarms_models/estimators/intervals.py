"""The interval of a mean over a few seeds."""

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
