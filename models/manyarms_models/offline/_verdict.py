"""How a training ended, and whether its policy is better than the one that made the log."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from manyarms_models.offline._transitions import Transitions, episode_bounds

_CONFIDENCE = 0.95
_MAX_CUT_SHARE = 0.5


@dataclass(frozen=True)
class Comparison:
    """A comparison of a policy's mean return with the logging policy's.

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
        """Build the verdict from whether a confidence interval lies above zero, below zero or across it.

        Args:
            difference: The estimate.
            low: The interval's lower end.
            high: Its upper end.
            evidence: What the interval is based on, as the start of a sentence.

        Returns:
            The comparison, with no coverage.
        """
        if low > 0:
            return cls("better", f"{evidence}, the whole interval is above zero.", difference, (low, high))
        if high < 0:
            return cls("worse", f"{evidence}, the whole interval is below zero.", difference, (low, high))
        return cls("undecided", f"{evidence}, the interval includes zero.", difference, (low, high))


@dataclass(frozen=True)
class Evaluation:
    """The mean and the deviation of a policy's returns, after `update` updates."""

    epoch: int
    update: int
    reward: float
    reward_std: float


@dataclass(frozen=True)
class OfflineSummary:
    """The result of an offline training run.

    Attributes:
        policy: The best policy: an `OfflinePolicy`, or a copy of your own learner as it then stood.
        best_reward: The highest mean return of any evaluation. A maximum of noisy means is biased upwards.
        best_reward_std: The deviation of that evaluation's episodes.
        best_epoch: The epoch of that evaluation.
        confirmed_reward: The best policy's mean on fresh episodes. With no environment it is only a
            cautious estimate: go by `verdict`.
        confirmed_reward_std: The deviation of those episodes.
        evaluations: The evaluation of each epoch.
        evaluated_by: `env`, or `simulator` with no environment.
        updates: The number of updates made.
        ended_by: `epochs`, `stop_fn` or `nan_loss`.
        losses: The mean losses of the last 100 updates.
        train_seconds: The time spent in updates.
        evaluation_seconds: The time spent in evaluations.
        folder: Where the best policy and the metrics are.
        comparison: The verdict, with its reason and its interval.
    """

    policy: Any
    best_reward: float
    best_reward_std: float
    best_epoch: int
    confirmed_reward: float
    confirmed_reward_std: float
    evaluations: tuple[Evaluation, ...]
    evaluated_by: Literal["env", "simulator"]
    updates: int
    ended_by: Literal["epochs", "stop_fn", "nan_loss"]
    losses: dict[str, float]
    train_seconds: float
    evaluation_seconds: float
    folder: Path
    comparison: Comparison

    @property
    def verdict(self) -> str:
        """`better`, `worse` or `undecided`, against the policy that made the log."""
        return self.comparison.verdict

    @property
    def updates_per_second(self) -> float:
        """The speed of training, without the evaluations."""
        return self.updates / self.train_seconds if self.updates else 0.0


def welch_margin(*parts: tuple[float, int]) -> float:
    """Return the half-width of a 95% interval for a sum, from each part's variance and degrees of freedom."""
    from scipy.special import stdtrit

    if not (total := sum(variance for variance, _ in parts)):
        return 0.0
    degrees = 1 / sum((variance / total) ** 2 / freedom for variance, freedom in parts)
    return float(stdtrit(degrees, (1 + _CONFIDENCE) / 2)) * math.sqrt(total)


@dataclass(frozen=True)
class LoggedReturns:
    """The return of the logging policy, from a log in which some episodes were cut short.

    Long episodes are more likely to be cut, so the return is understated whether cut episodes are dropped or
    counted as complete. As in the Kaplan-Meier estimator, the episodes that went on stand in for those that
    were cut.

    Attributes:
        returns: A value for each episode. Their mean is the estimate, and their spread gives its error.
            If no episode was cut, they are the episodes' own returns.
        unseen_steps: The steps by which the mean episode may outlast the longest one in the log.
        cut_share: The share of the log's steps that are in episodes which were cut.
    """

    returns: np.ndarray
    unseen_steps: float
    cut_share: float

    @classmethod
    def of(cls, log: Transitions, step_limit: int | None, gamma: float = 1.0) -> Self:
        """Estimate the return.

        Args:
            log: Episodes, in order.
            step_limit: The steps of an episode that count. By default, as many as the longest has.
            gamma: The discount.

        Returns:
            The estimate.
        """
        bounds = episode_bounds(log)
        lengths = np.diff(bounds)
        limit = step_limit or int(lengths.max())
        is_cut = ~log.terminals[bounds[1:] - 1] & (lengths < limit)
        ages = np.arange(len(log)) - np.repeat(bounds[:-1], lengths)
        counted = ages < limit
        ages = ages[counted]
        rewards = log.rewards[counted] * np.float64(gamma) ** ages
        goes_on = ~log.terminals[counted] & (ages + 1 < limit)

        at_risk = np.bincount(ages)
        survival = np.append(1, np.cumprod(np.bincount(ages, goes_on) / at_risk))
        earned = survival[:-1] * np.bincount(ages, rewards) / at_risk
        to_come = np.append(np.cumsum(earned[::-1])[::-1], 0) / np.where(survival > 0, survival, 1)
        surprises = rewards + goes_on * to_come[ages + 1] - to_come[ages]
        influence = surprises * (len(lengths) * survival[:-1] / at_risk)[ages]
        returns = to_come[0] + np.add.reduceat(influence, np.flatnonzero(ages == 0))
        return cls(returns, survival[-1] * (limit - len(at_risk)), lengths[is_cut].sum() / len(log))

    @property
    def is_mostly_cut(self) -> bool:
        """Whether most steps are in cut episodes, so that the estimate rests mainly on an assumption."""
        return self.cut_share > _MAX_CUT_SHARE


def compare_episodes(returns: np.ndarray, log: Transitions, step_limit: int | None) -> Comparison:
    """Compare fresh episodes with the log's, by Welch's interval.

    Args:
        returns: The policy's return in each fresh episode.
        log: The log. Steps beyond its longest episode are assumed to earn any reward in its range.
        step_limit: The environment's limit on an episode's steps.

    Returns:
        The comparison of their undiscounted means.
    """
    estimate = LoggedReturns.of(log, step_limit)
    logged = estimate.returns
    if not np.isfinite(returns).all():
        return Comparison("undecided", "A fresh episode's return is NaN or infinite.")
    if estimate.is_mostly_cut:
        return Comparison(
            "undecided",
            "Most logged steps are in episodes that were cut short of the environment's step limit. Set "
            "max_episode_steps to the limit under which they were logged.",
        )
    if min(len(returns), len(logged)) < 2:
        return Comparison("undecided", "An interval needs two fresh episodes and two logged ones.")
    # A few episodes may be identical by chance, so each side gets one pseudo-episode with the other side's
    # variance.
    own, theirs = (
        (len(side) * side.var() + other.var()) / (len(side) - 1) / len(side)
        for side, other in ((returns, logged), (logged, returns))
    )
    half = 1e-6 * float(np.abs(logged).mean())  # the log's rewards were rounded to float32
    half += welch_margin((own, len(returns) - 1), (theirs, len(logged) - 1))
    difference = float(returns.mean() - logged.mean())
    evidence = f"On {len(returns):,} fresh episodes against {len(logged):,} logged ones"
    least, most = estimate.unseen_steps * np.array([log.rewards.min(initial=0), log.rewards.max(initial=0)])
    return Comparison.of_interval(
        difference, float(difference - half - most), float(difference + half - least), evidence
    )
