"""Moments that can be added up over the pieces of a log, and confidence intervals for ratios of means."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

_BUCKET_BITS = 14


class Estimate(NamedTuple):
    """An estimate with the ends of its confidence interval. What cannot be computed from the rows is NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


def user_buckets(users: np.ndarray) -> np.ndarray:
    """Hash int64 user ids into 16,384 buckets.

    Sums by bucket take a fixed amount of memory. They still give valid intervals, since all rows of a user
    fall into one bucket.
    """
    mixed = users.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(64 - _BUCKET_BITS)).view(np.int64)


@dataclass(frozen=True)
class Moments:
    """The means and co-moments of some per-row terms. Adding two `Moments` pools their rows.

    Attributes:
        rows: How many rows there are.
        means: The mean of each term.
        scatter: The sums of the products of two terms' deviations from their means.
        cubes: The same for three terms.
        within: The sums of the terms' products between different rows of one ranking.
        by_user: Where users are known, each term's sum in each of the `user_buckets`.
    """

    rows: int
    means: np.ndarray
    scatter: np.ndarray
    cubes: np.ndarray
    within: np.ndarray
    by_user: np.ndarray | None = None

    @classmethod
    def empty(cls, terms: int) -> Self:
        return cls(0, *(np.zeros((terms,) * rank) for rank in (1, 2, 3, 2)))

    @classmethod
    def of(
        cls,
        terms: Sequence[np.ndarray | float],
        follows: np.ndarray | None = None,
        users: np.ndarray | None = None,
    ) -> Self:
        """Compute the moments of some rows. The first term must be positive in every row.

        Args:
            terms: Each term's value in each row. A number stands for all rows, and costs nothing.
            follows: Whether each row belongs to the same ranking as the previous row.
            users: Each row's bucket, from `user_buckets`.
        """
        varying = {id(term): term for term in terms if np.ndim(term)}  # an array that recurs is summed once
        deviations = np.array(list(varying.values()), np.float64)
        count, rows = deviations.shape
        own_means = deviations.mean(axis=1)
        deviations -= own_means[:, None]
        own = cls.empty(count + 1)  # the last place stays 0, and stands for every constant
        for a, b in itertools.combinations_with_replacement(range(count), 2):
            products = deviations[a] * deviations[b]
            own.scatter[a, b] = own.scatter[b, a] = products.sum()
            for c, third in enumerate(deviations[b:] @ products, b):
                for order in itertools.permutations((a, b, c)):
                    own.cubes[order] = third
        places = [list(varying).index(id(term)) if np.ndim(term) else count for term in terms]
        means = np.array([own_means[at] if at < count else terms[i] for i, at in enumerate(places)])
        scatter = own.scatter[np.ix_(places, places)]
        cubes = own.cubes[np.ix_(places, places, places)]
        within = np.zeros(scatter.shape)
        if follows is not None and follows[1:].any():
            values = np.array([np.broadcast_to(term, rows) for term in terms])
            rankings = np.add.reduceat(values, np.append(0, np.flatnonzero(~follows[1:]) + 1), axis=1)
            within = rankings @ rankings.T - values @ values.T
        by_user = None
        if users is not None:
            size = 2**_BUCKET_BITS
            counts = np.bincount(users, minlength=size)
            by_user = np.array([np.bincount(users, t, size) if np.ndim(t) else t * counts for t in terms])
        return cls(rows, means, scatter, cubes, within, by_user)

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows = self.rows + other.rows
        means = self.means + (other.means - self.means) * (other.rows / rows)
        scatter, cubes = map(np.add, self._about(means), other._about(means))
        known = [part.by_user for part in (self, other) if part.by_user is not None]
        by_user = known[0] + known[1] if len(known) == 2 else next(iter(known), None)
        return Moments(rows, means, scatter, cubes, self.within + other.within, by_user)

    def mean_square(self, term: int) -> float:
        return float(self.scatter[term, term] / self.rows + self.means[term] ** 2)

    def effective_count(self, term: int) -> float:
        """Return the effective sample size (Σ t)² / Σ t² of a term t that is a weight."""
        mean = float(self.means[term])
        return self.rows * mean**2 / self.mean_square(term) if mean > 0 else 0.0

    def effective_users(self, term: int) -> float:
        """Return `effective_count` over the users' total weights, or infinity if users are not known."""
        if self.by_user is None or not (weights := self.by_user[term]).any():
            return math.inf
        return float(weights.sum() ** 2 / (weights @ weights))

    def ratio(self, above: int, below: int) -> tuple[float, np.ndarray]:
        """Return the ratio of two terms' means, and its gradient with respect to all the means."""
        gradient = np.zeros(len(self.means))
        if not self.means[below] > 0:
            return math.nan, gradient
        value = float(self.means[above] / self.means[below])
        gradient[above] += 1 / self.means[below]
        gradient[below] -= value / self.means[below]
        return value, gradient

    def interval(
        self, value: float, gradient: np.ndarray, confidence: float, sample: float, extra_variance: float = 0
    ) -> Estimate:
        """Put an interval around a `ratio`, or a difference of two, by the delta method.

        When few rows carry the weight, a normal interval covers too little. This interval uses Student's t
        with `sample` - 1 degrees of freedom, and reaches further on the side to which the rows are skewed.
        Dependence within a ranking or a user can widen it, but never narrows it.
        """
        from scipy.special import stdtrit  # slow to import

        if sample < 1.5 or math.isnan(value):
            return Estimate(value)
        squares = max(0.0, float(self.scatter @ gradient @ gradient))
        cubes = float(self.cubes @ gradient @ gradient @ gradient)
        total = (squares + max(0.0, float(self.within @ gradient @ gradient))) * self.rows / (self.rows - 1)
        if self.by_user is not None and (users := np.count_nonzero(self.by_user[0])) > 1:
            sums = gradient @ self.by_user
            if (clustered := float(sums @ sums) * users / (users - 1)) > total:
                total = clustered
                squares, cubes = float(sums @ sums), float(sums**2 @ sums)
        error = math.sqrt(total / self.rows**2 + extra_variance)
        quantile = float(stdtrit(sample - 1, (1 + confidence) / 2))
        # This measure of skew is at most 1, but rounding can push it higher for a constant term.
        skew = min(1.0, abs(cubes) / squares / math.sqrt(squares)) if squares else 0.0
        far = max(quantile, _skewed_quantile(quantile, skew))
        below, above = (quantile, far) if cubes > 0 else (far, quantile)
        return Estimate(value, value - below * error, value + above * error)

    def _about(self, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `scatter` and `cubes`, taken about another point than the means."""
        shift = self.means - centre
        square = self.rows * np.outer(shift, shift)
        mixed = np.multiply.outer(self.scatter, shift)
        cubes = mixed + mixed.transpose(0, 2, 1) + mixed.transpose(2, 0, 1) + np.multiply.outer(square, shift)
        return self.scatter + square, self.cubes + cubes


def _skewed_quantile(quantile: float, skew: float) -> float:
    """Return how many standard errors an interval must reach into the long tail of a mean this skewed.

    It inverts Hall's transformation of the t statistic, t + γt²/3 + γ²t³/27 + γ/6, which is nearly normal.
    """
    reach = quantile + skew / 6
    root = math.cbrt(1 - skew * reach)
    return 3 * reach / (1 + root + root**2)
