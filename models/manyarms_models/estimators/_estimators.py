"""What a target policy would have earned on another policy's log.

With weight w = π(a|x) / p and a reward model q (Dudík, Langford and Li 2011):

    IPS = mean(w r)        DM = mean(Σₖ π(k|x) q(x, k))
    SNIPS = Σ w r / Σ w    DR = DM + mean(w (r - q(x, a)))
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

ESTIMATORS = ("ips", "snips", "dm", "dr")

_TERMS = ("ips", "dm", "dr", "gain", "reward", "weight", "raw_weight", "clipped", "paid", "weight_paid")


class Estimate(NamedTuple):
    """A value between the ends of its confidence interval. What the rows cannot give is NaN."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Evidence:
    """The means and the second and third co-moments of the rows' terms. Adding two joins their rows."""

    rows: int = 0
    means: np.ndarray = field(default_factory=lambda: np.zeros(len(_TERMS)))
    scatter: np.ndarray = field(default_factory=lambda: np.zeros((len(_TERMS),) * 2))
    cubes: np.ndarray = field(default_factory=lambda: np.zeros((len(_TERMS),) * 3))
    within: np.ndarray = field(default_factory=lambda: np.zeros((len(_TERMS) + 1,) * 2))
    """The products of the terms, and a 1, between different rows of one group."""

    @classmethod
    def of(
        cls,
        *,
        weights: np.ndarray,
        rewards: np.ndarray,
        modelled_target: np.ndarray,
        modelled_logged: np.ndarray,
        clip: float | None = None,
        follows: np.ndarray | None = None,
    ) -> Self:
        """From each row's w, r, Σₖ π(k|x) q(x, k) and q(x, a). Weights above `clip` count as `clip`.

        `follows` marks the rows that are in one group with the row before, as the slots of a ranking are.
        Intervals allow for any dependence within a group.
        """
        used = weights if clip is None else np.minimum(weights, clip)
        robust = modelled_target + used * (rewards - modelled_logged)
        named = {
            "ips": used * rewards,
            "dm": modelled_target,
            "dr": robust,
            "gain": robust - rewards,
            "reward": rewards,
            "weight": used,
            "raw_weight": weights,
            "clipped": used < weights,
            "paid": rewards != 0,
            "weight_paid": used * (rewards != 0),
        }
        terms = np.array([named[name] for name in _TERMS])
        within = _products_within_groups(terms, follows)
        means = terms.mean(axis=1)
        terms -= means[:, None]
        cubes = np.array([terms * term @ terms.T for term in terms])
        return cls(len(rewards), means, terms @ terms.T, cubes, within)

    def __add__(self, other: "Evidence") -> "Evidence":
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows = self.rows + other.rows
        means = self.means + (other.means - self.means) * (other.rows / rows)
        scatter, cubes = self._about(means)
        more_scatter, more_cubes = other._about(means)
        return Evidence(rows, means, scatter + more_scatter, cubes + more_cubes, self.within + other.within)

    def mean(self, term: str) -> float:
        return float(self.means[_TERMS.index(term)]) if self.rows else math.nan

    @property
    def effective_sample_size(self) -> float:
        """(Σ w)² / Σ w²: how many rows of the target's own would tell as much."""
        if not (mean := self.mean("weight")) > 0:
            return 0.0
        return self.rows * mean**2 / (self._sums(weight=1)[0] / self.rows + mean**2)

    @property
    def effective_rewards(self) -> float:
        """How many of those rows earn anything but 0, at the higher of the two policies' rates.

        Where there is only one other reward, as with a cost for no click, 0 may be the rare one instead.
        """
        if not (size := self.effective_sample_size):
            return 0.0
        rates = np.array([self.mean("paid"), self.mean("weight_paid") / self.mean("weight")])
        mean_square = self._reward_square(about=0.0)
        if math.isclose(mean_square * rates[0], self.mean("reward") ** 2):  # equality in Cauchy-Schwarz
            rates = np.minimum(rates, 1 - rates)
        return size * max(0.0, float(rates.max()))

    def estimate(self, name: str, confidence: float, *, heavy_tailed: bool = False) -> Estimate:
        """One of `ESTIMATORS`; the logging policy's `reward`; `gain`, which is DR less that; or `raw_weight`.

        When few rows carry the weight, a normal interval covers too little. This one is Student's with the
        effective sample's degrees of freedom, and reaches further on the side to which the terms are skewed.

        `heavy_tailed` is for weights whose largest values are often absent from a log, such as products of
        weights. The interval then also allows for whatever the absent rows would have earned.
        """
        from scipy.special import stdtrit  # slow to import

        if name != "snips":
            value = self.mean(name)
            factors = {name: 1.0}
        elif (weight := self.mean("weight")) > 0:
            value = self.mean("ips") / weight
            factors = {"ips": 1 / weight, "weight": -value / weight}  # the delta method
        else:
            return Estimate(math.nan, math.nan, math.nan)
        squares, cubes = self._sums(**factors)
        weighted = name not in ("dm", "reward", "raw_weight")
        sample = self.effective_sample_size if weighted else self.rows
        if sample < 1.5:
            return Estimate(value, math.nan, math.nan)
        variance = (squares + self._covariances(**factors)) / (self.rows * (self.rows - 1))
        if heavy_tailed and weighted:
            variance += self._absent_row_variance(name)
        error = math.sqrt(variance)
        quantile = float(stdtrit(sample - 1, (1 + confidence) / 2))
        # No sample is more skewed than 1, but rounding can make a constant seem so.
        skew = min(1.0, abs(cubes) / squares / math.sqrt(squares)) if squares else 0.0
        far = max(quantile, _skewed_quantile(quantile, skew))
        below, above = (quantile, far) if cubes > 0 else (far, quantile)
        return Estimate(value, value - below * error, value + above * error)

    def _sums(self, **factors: float) -> tuple[float, float]:
        """The sums of the squared and the cubed deviations of a linear combination of terms."""
        mix = np.array([factors.get(name, 0.0) for name in _TERMS])
        return max(0.0, float(self.scatter @ mix @ mix)), float(self.cubes @ mix @ mix @ mix)

    def _covariances(self, **factors: float) -> float:
        """What the dependence within groups adds to the squared deviations. It never narrows an interval."""
        mix = np.array([factors.get(name, 0.0) for name in _TERMS])
        centred = np.append(mix, -mix @ self.means)
        return max(0.0, float(self.within @ centred @ centred))

    def _absent_row_variance(self, name: str) -> float:
        """What one more row would add, if it had all the weight by which the mean weight falls short of 1.

        IPS takes that row's reward to be 0. The other estimators take it to be about average.
        """
        shortfall = max(0.0, 1 - self.mean("weight"))
        return shortfall**2 * self._reward_square(about=0.0 if name == "ips" else self.mean("reward"))

    def _reward_square(self, about: float) -> float:
        """The mean squared distance of the rewards from a value."""
        return self._sums(reward=1)[0] / self.rows + (self.mean("reward") - about) ** 2

    def _about(self, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`scatter` and `cubes`, taken about another point than the means."""
        shift = self.means - centre
        square = self.rows * np.outer(shift, shift)
        mixed = np.multiply.outer(self.scatter, shift)
        cubes = mixed + mixed.transpose(0, 2, 1) + mixed.transpose(2, 0, 1) + np.multiply.outer(square, shift)
        return self.scatter + square, self.cubes + cubes


def _products_within_groups(terms: np.ndarray, follows: np.ndarray | None) -> np.ndarray:
    if follows is None or not follows[1:].any():
        return np.zeros((len(terms) + 1,) * 2)
    rows = np.vstack([terms, np.ones(len(follows))])
    groups = np.add.reduceat(rows, np.append(0, np.flatnonzero(~follows[1:]) + 1), axis=1)
    return groups @ groups.T - rows @ rows.T


def _skewed_quantile(quantile: float, skew: float) -> float:
    """How many standard errors an interval must reach into the long tail of a mean with this skewness.

    It inverts Hall's transformation of the t statistic, t + γt²/3 + γ²t³/27 + γ/6, which is nearly normal.
    """
    reach = quantile + skew / 6
    root = math.cbrt(1 - skew * reach)
    return 3 * reach / (1 + root + root**2)
