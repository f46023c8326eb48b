"""Estimators of what a target policy would have earned on another policy's log.

With the weight w = π(a|x) / p and a reward model q (Dudík, Langford and Li 2011):

    IPS = mean(w r)        DM = mean(Σₖ π(k|x) q(x, k))
    SNIPS = Σ w r / Σ w    DR = DM + mean(w (r - q(x, a)))
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from manyarms_models.estimators.moments import Estimate, Moments
from manyarms_models.state import State

ESTIMATORS = ("dr", "ips", "snips", "dm")

_TERMS = ("count", "own", "reward", "weight", "raw_weight", "ips", "dr", "cost", "cost_weight")
_TOTALS = ("dm", "clipped", "paid", "weight_paid", "unseen", "logged_cost", "costed")
_RATIOS = {
    "ips": ("ips", "count"),
    "snips": ("ips", "weight"),
    "dr": ("dr", "count"),
    "reward": ("reward", "own"),
    "raw_weight": ("raw_weight", "count"),
    "cost": ("cost", "cost_weight"),
}


@dataclass(frozen=True)
class Evidence:
    """The sufficient statistics of some rows for every estimator. Adding two of these pools their rows.

    Attributes:
        moments: The moments of the terms that get an interval.
        totals: The sums of the other terms.
    """

    moments: Moments = field(default_factory=lambda: Moments.empty(len(_TERMS)))
    totals: np.ndarray = field(default_factory=lambda: np.zeros(len(_TOTALS)))

    @classmethod
    def of(
        cls,
        *,
        weights: np.ndarray,
        rewards: np.ndarray,
        modelled_target: np.ndarray,
        modelled_logged: np.ndarray,
        clip: float | None = None,
        unseen: np.ndarray | float = 0.0,
        counts: np.ndarray | None = None,
        baseline: np.ndarray | None = None,
        costs: np.ndarray | None = None,
        follows: np.ndarray | None = None,
        users: np.ndarray | None = None,
    ) -> Self:
        """Compute the sufficient statistics of some rows.

        Args:
            weights: Each row's importance weight w.
            rewards: Each row's reward r.
            modelled_target: The reward that the model expects of the target, Σₖ π(k|x) q(x, k).
            modelled_logged: The reward that the model expects of the logged arm, q(x, a).
            clip: The largest importance weight. Larger weights are clipped to it.
            unseen: The target's probability of choosing an arm that the log never shows.
            counts: How many decisions each row stands for, where the log is a sample of them.
            baseline: Marks the rows that do not count towards the logging policy's reward.
            costs: What each decision cost, or NaN.
            follows: Whether each row belongs to the same ranking as the previous row.
            users: Each row's bucket, from `user_buckets`.
        """

        def counted(term: Any) -> Any:
            return term if counts is None else counts * term

        used = weights if clip is None else np.minimum(weights, clip)
        paid = rewards != 0
        costed = 0.0 if costs is None else ~np.isnan(costs)
        spent = 0.0 if costs is None else np.nan_to_num(costs)
        terms = {
            "count": 1.0,
            "own": 1.0 if baseline is None else ~baseline,
            "reward": rewards if baseline is None else rewards * ~baseline,
            "weight": used,
            "raw_weight": weights,
            "ips": used * rewards,
            "dr": robust_terms(weights, rewards, modelled_target, modelled_logged, clip),
            "cost": 0.0 if costs is None else used * spent,
            "cost_weight": 0.0 if costs is None else used * costed,
        }
        clipped = 0.0 if clip is None else used < weights
        others = map(counted, (modelled_target, clipped, paid, used * paid, unseen, spent, costed))
        totals = [np.sum(term) if np.ndim(term) else term * len(rewards) for term in others]
        return cls(
            Moments.of([counted(terms[name]) for name in _TERMS], follows, users), np.array(totals, float)
        )

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(Moments(**state["moments"]), state["totals"])

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(self.moments + other.moments, self.totals + other.totals)

    @property
    def rows(self) -> int:
        return self.moments.rows

    def mean(self, term: str) -> float:
        """Return the mean of a term over the decisions, or NaN if there are none."""
        if not self.rows:
            return math.nan
        means = self.moments.means
        per_row = self.totals[_TOTALS.index(term)] / self.rows if term in _TOTALS else means[_at(term)]
        return float(per_row / means[0])

    @property
    def effective_sample_size(self) -> float:
        """(Σ w)² / Σ w²: the number of the target policy's own decisions that would be as informative."""
        return self.moments.effective_count(_at("weight"))

    @property
    def effective_users(self) -> float:
        """The effective sample size over the users' total weights, or infinity if users are not known."""
        return self.moments.effective_users(_at("weight"))

    @property
    def effective_rewards(self) -> float:
        """The effective sample size times the rate of nonzero rewards, under the policy with the higher rate.

        If the rewards take only one nonzero value, as with a cost for no click, the rarer outcome is counted.
        """
        if not (size := self.effective_sample_size):
            return 0.0
        rates = np.array([self.mean("paid"), self.mean("weight_paid") / self.mean("weight")])
        mean_square = self.moments.mean_square(_at("reward"))
        if math.isclose(mean_square * rates[0], self.mean("reward") ** 2):  # equality in Cauchy-Schwarz
            rates = np.minimum(rates, 1 - rates)
        return size * max(0.0, float(rates.max()))

    def estimate(self, name: str, confidence: float, *, heavy_tailed: bool = False) -> Estimate:
        """Estimate a quantity, with its confidence interval.

        Args:
            name: One of `ESTIMATORS`, the logging policy's `reward`, the `gain` of DR over that, the target's
                `cost`, or the mean `raw_weight`. The direct method gets no interval, since the bias of its
                model is unknown.
            confidence: The share of logs whose interval holds the truth.
            heavy_tailed: Set it for weights whose largest values are often absent from a log, such as
                products of weights. The interval then also allows for what the absent rows would have earned.
        """
        if name == "dm":
            return Estimate(self.mean("dm"))
        value, gradient = self._ratio("dr" if name == "gain" else name)
        if name == "gain":
            logged, logged_gradient = self._ratio("reward")
            value, gradient = value - logged, gradient - logged_gradient
        weight = _at({"reward": "own", "raw_weight": "count", "cost": "cost_weight"}.get(name, "weight"))
        sample = min(self.moments.effective_count(weight), self.moments.effective_users(weight))
        extra = self._absent_row_variance(name) if heavy_tailed and weight == _at("weight") else 0.0
        return self.moments.interval(value, gradient, confidence, sample, extra)

    def _ratio(self, name: str) -> tuple[float, np.ndarray]:
        return self.moments.ratio(*map(_at, _RATIOS[name]))

    def _absent_row_variance(self, name: str) -> float:
        """Return the variance that one absent row would add, if it carried all the missing weight.

        The missing weight is the amount by which the mean importance weight falls short of 1.

        IPS takes that row's reward to be 0. The other estimators take it to be about average.
        """
        shortfall = max(0.0, 1 - self.mean("weight"))
        square = self.moments.mean_square(_at("reward")) if self.rows else 0.0
        return shortfall**2 * max(0.0, square - (0.0 if name == "ips" else self.mean("reward") ** 2))


def robust_terms(
    weights: np.ndarray, rewards: np.ndarray, target: np.ndarray, logged: np.ndarray, clip: float | None
) -> np.ndarray:
    """Return each row's doubly robust term.

    `target` and `logged` are the modelled rewards of the target policy and of the logged arm.
    """
    return target + (weights if clip is None else np.minimum(weights, clip)) * (rewards - logged)


def _at(term: str) -> int:
    return _TERMS.index(term)
