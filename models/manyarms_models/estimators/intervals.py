"""Confidence intervals for a mean over a few seeds, and anytime-valid confidence sequences."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_MIN_USERS = 5
_PLAUSIBLE_EFFECT = 0.1
"""An anytime interval is tightest for an effect of this many standard deviations of a reward."""


def mean_interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """Return the mean and the ends of its 95% Student interval. A single value has no interval."""
    from scipy.special import stdtrit  # slow to import

    mean = statistics.fmean(values)
    if len(values) < 2:
        return mean, None, None
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return mean, mean - half, mean + half


def clearly_differ(first: Mapping[int, float], second: Mapping[int, float]) -> bool:
    """Tell whether two sets of results, each by seed, differ in a two-sided t-test at the 5% level.

    If both sets have the same three or more seeds, the test is paired. Otherwise it is Welch's test. A
    two-sided test needs no correction when the first set was picked as the best of several.
    """
    if min(len(first), len(second)) < 2:
        return False
    if first.keys() == second.keys() and len(first) > 2:
        _, low, high = mean_interval([first[seed] - second[seed] for seed in first])
        return low is not None and high is not None and not low <= 0 <= high
    from scipy.stats import ttest_ind_from_stats  # slow to import

    moments = [
        (statistics.mean(own.values()), statistics.stdev(own.values()), len(own)) for own in (first, second)
    ]
    return bool(ttest_ind_from_stats(*moments[0], *moments[1], equal_var=False).pvalue < 0.05)


def mixture_radius(variance: float, prior_variance: float, alpha: float) -> float:
    """Return the half-width of a confidence sequence, by the normal mixture of Robbins (1970).

    Args:
        variance: The variance of the estimate.
        prior_variance: The square of a plausible effect.
        alpha: The probability that the truth ever leaves the interval.
    """
    total = variance + prior_variance
    return math.sqrt(variance * total / prior_variance * (math.log(total / variance) - 2 * math.log(alpha)))


@dataclass(slots=True)
class ClusterSums:
    """Sums over users of their weight `n` and their total reward `r`, for a cluster-robust variance."""

    users: float = 0.0
    n: float = 0.0
    r: float = 0.0
    nn: float = 0.0
    nr: float = 0.0
    rr: float = 0.0

    def move(self, old: tuple[float, float], new: tuple[float, float]) -> None:
        """Replace one user's weight and total reward."""
        old_n, old_r = old
        n, r = new
        self.users += (n > 0) - (old_n > 0)
        self.n += n - old_n
        self.r += r - old_r
        self.nn += n * n - old_n * old_n
        self.nr += n * r - old_n * old_r
        self.rr += r * r - old_r * old_r

    @property
    def mean(self) -> float:
        return self.r / self.n

    @property
    def variance(self) -> float:
        """The variance of `mean`, times `n`."""
        scatter = self.rr - 2 * self.mean * self.nr + self.mean**2 * self.nn if self.users > 1 else 0.0
        return scatter / self.n * self.users / (self.users - 1) if scatter > 1e-9 * abs(self.rr) else 0.0


def anytime_radius(groups: Sequence[ClusterSums], pooled: float, alpha: float) -> float | None:
    """Return the half-width of a confidence sequence for one group's mean, or for the difference of two.

    No group's variance is taken to be below `pooled`, since a small group with no click yet would seem
    certain. There is no interval until each group has five users.
    """
    if not pooled or any(group.users < _MIN_USERS or group.n <= 0 for group in groups):
        return None
    variance = sum(max(group.variance, pooled) / group.n for group in groups)
    return mixture_radius(variance, _PLAUSIBLE_EFFECT**2 * pooled, alpha)
