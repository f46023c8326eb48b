"""How much a point is worth trying. Each function gives an acquisition: points in, the best highest."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import log_ndtr, ndtr, stdtrit

from manyarms_models.knobs._surrogate import Surrogate, standardised

Acquisition = Callable[[np.ndarray], np.ndarray]


def log_expected_improvement(surrogate: Surrogate, incumbent: float) -> Acquisition:
    """log E[max(0, score - incumbent)], after Jones, Schonlau and Welch (1998)."""

    def acquisition(points: np.ndarray) -> np.ndarray:
        mean, deviation = surrogate.predict(points)
        z = (mean - incumbent) / deviation
        near = np.maximum(z, -6)  # beyond that the sum cancels, and the tail's own decay takes over
        expected = near * ndtr(near) + np.exp(-(near**2) / 2) / np.sqrt(2 * np.pi)
        return np.log(deviation * expected) - (z**2 - near**2) / 2

    return acquisition


def log_chance_within(
    surrogate: Surrogate, points: np.ndarray, excess: np.ndarray, steps: int, repeats: int = 4
) -> Acquisition:
    """Fit a bounded metric, and give the log chance that fresh measurements would confirm the bound.

    They confirm it if so many `repeats` pass a one-sided t-test at 95%. `excess` is above 0 where a trial
    missed the bound, and NaN where that is not known.
    """
    points = points[~np.isnan(excess)]
    excess = excess[~np.isnan(excess)]
    if not len(excess) or not (scale := excess.std()):
        return lambda candidates: np.zeros(len(candidates))
    # A count bounded at 0 is never under its bound, so the line goes between the counts.
    bound = excess[excess > 0].min(initial=scale) / 2 if (excess == 0).any() else 0.0
    surrogate.fit(points, (excess.mean() - excess) / scale, points[:0], steps)
    t = stdtrit(repeats - 1, 0.95)
    standard_error = surrogate.noise / np.sqrt(repeats)
    lowest_score = (excess.mean() - bound) / scale + t * standard_error
    luck = standard_error * np.sqrt(1 + t**2 / (2 * (repeats - 1)))  # in their mean, and in their spread

    def acquisition(candidates: np.ndarray) -> np.ndarray:
        mean, deviation = surrogate.predict(candidates)
        return log_ndtr((mean - lowest_score) / np.hypot(deviation, luck))

    return acquisition


def front_improvement(
    surrogates: Sequence[Surrogate], points: np.ndarray, costs: np.ndarray, pending: np.ndarray, steps: int
) -> Acquisition:
    """Fit each metric, and give how far an optimistic prediction stands out from the Pareto front.

    That is the maximin fitness of Balling (2003). It is largest in the front's widest gap or past its ends.
    """
    scores = np.column_stack([standardised(-_logarithmic(column)) for column in costs.T])
    for surrogate, column in zip(surrogates, scores.T, strict=True):
        surrogate.fit(points, column, pending, steps)
    front = scores[pareto_indices(-scores)]
    extent = np.maximum(np.ptp(front, axis=0), 0.5)

    def acquisition(candidates: np.ndarray) -> np.ndarray:
        optimistic = np.column_stack([np.add(*surrogate.predict(candidates)) for surrogate in surrogates])
        return ((optimistic[:, None] - front) / extent).max(axis=2).min(axis=1)

    return acquisition


def pareto_indices(costs: np.ndarray) -> list[int]:
    """Find the rows that no other row beats in one column without losing in another.

    Args:
        costs: As (rows, metrics), lower being better.

    Returns:
        Their indices, by rising first column. Of equal rows, the first is kept.
    """
    remaining = np.lexsort(costs.T[::-1])
    front = []
    while len(remaining):
        front.append(int(remaining[0]))
        remaining = remaining[(costs[remaining] < costs[front[-1]]).any(axis=1)]
    return front


def _logarithmic(costs: np.ndarray) -> np.ndarray:
    """Times and sizes differ by factors. Costs of mixed signs stay as they are. A failure is the worst."""
    known = costs[~np.isnan(costs)]
    costs = np.fmin(costs, known.max() if len(known) else 0.0)
    return np.sign(costs) * np.log(np.abs(costs)) if (costs > 0).all() or (costs < 0).all() else costs
