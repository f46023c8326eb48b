"""Whether a policy is better than the one that made the log."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from manyarms_models.offline._transitions import Transitions, episode_bounds, episode_returns

_CONFIDENCE = 0.95
_MIN_WHOLE_SHARE = 0.5


@dataclass(frozen=True)
class Comparison:
    """A policy's mean return against that of the log's own policy.

    Attributes:
        verdict: `better`, `worse` or `undecided`.
        reason: One sentence on why.
        difference: The policy's return less the log's, or `None` if it cannot be estimated.
        interval: The lowest and the highest difference that the evidence allows, or `None`.
        coverage: With no environment, the chance that the policy stays within what the log covers.
    """

    verdict: Literal["better", "worse", "undecided"]
    reason: str
    difference: float | None = None
    interval: tuple[float, float] | None = None
    coverage: float | None = None

    @classmethod
    def of_interval(cls, difference: float, low: float, high: float, evidence: str) -> Self:
        """Decide by the side of zero on which an interval lies.

        Args:
            difference: The estimate.
            low: The interval's lower end.
            high: Its upper end.
            evidence: What it rests on, as the start of a sentence.

        Returns:
            The comparison, with no coverage.
        """
        if low > 0:
            return cls("better", f"{evidence}, the whole interval is above zero.", difference, (low, high))
        if high < 0:
            return cls("worse", f"{evidence}, the whole interval is below zero.", difference, (low, high))
        return cls("undecided", f"{evidence}, the interval includes zero.", difference, (low, high))


def margin(variance: float, degrees: float) -> float:
    """Half the width of a 95% Student interval."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance)


def compare_episodes(returns: np.ndarray, log: Transitions, step_limit: int | None) -> Comparison:
    """Compare fresh episodes with the log's, by Welch's interval.

    Args:
        returns: The policy's return in each fresh episode.
        log: The log. Episodes that were cut short of the environment's step limit are left out.
        step_limit: The environment's, if it has one.

    Returns:
        The comparison of their undiscounted means.
    """
    bounds = episode_bounds(log)
    lengths = np.diff(bounds)
    terminal = log.terminals[bounds[1:] - 1]
    whole = np.where(terminal, lengths <= (step_limit or math.inf), lengths == step_limit)
    if not np.isfinite(returns).all():
        return Comparison("undecided", "A fresh episode's return is NaN or infinite.")
    if lengths[whole].sum() < _MIN_WHOLE_SHARE * len(log):
        return Comparison(
            "undecided",
            "Most logged episodes were not played to the environment's step limit, so their returns do not "
            "compare. Set max_episode_steps to the limit under which they were logged.",
        )
    logged = episode_returns(log)[whole]
    if min(len(returns), len(logged)) < 2:
        return Comparison("undecided", "It takes two fresh episodes and two logged ones to measure luck.")

    # A few episodes may all be alike by chance, so each side gets one more with the other's variance.
    own, theirs = (
        (len(side) * side.var() + other.var()) / (len(side) - 1) / len(side)
        for side, other in ((returns, logged), (logged, returns))
    )
    half = 1e-6 * float(np.abs(logged).mean())  # the log's rewards were rounded to float32
    if own + theirs:
        degrees = (own + theirs) ** 2 / (own**2 / (len(returns) - 1) + theirs**2 / (len(logged) - 1))
        half += margin(own + theirs, degrees)
    difference = float(returns.mean() - logged.mean())
    evidence = f"On {len(returns):,} fresh episodes against {len(logged):,} logged ones"
    return Comparison.of_interval(difference, difference - half, difference + half, evidence)
