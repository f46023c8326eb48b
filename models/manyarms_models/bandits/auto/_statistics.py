"""Running statistics of the rewards and of the features, which make their units irrelevant."""

import math
from collections.abc import Sequence

import numpy as np

from manyarms_models.bandits.arms import restacked
from manyarms_models.compiling import compiled
from manyarms_models.state import Stateful

CLIP = 1e3
"""The limit of a standardised value. Reaching it means that the frozen scale is out of date."""

PULLS, TOTAL, SQUARES, SHORTFALLS, SHORTFALL_WEIGHT, WINS = range(6)  # the columns of `RewardStats.arms`

_MARGIN = 0.2
_EARLY_PULLS = 4  # of each arm


class RewardStats(Stateful):
    """Rewards are measured from the first one, so that a large offset costs no digits.

    Attributes:
        origin: The first reward.
        total: The discounted weight of all rewards.
        mean: Their mean, less `origin`.
        scatter: Σ w (r - mean)².
        lowest: The lowest reward, less `origin`.
        highest: The highest.
        levels: The first three different values.
        early_mean: The mean of the first few rewards of each arm, which is what a random choice earns.
        arms: For each arm: its pulls, the sums of its rewards and of their squares, the sum and the weight of
            the squares by which its recent rewards fell short of their predictions, and how many of its
            rewards were above the mean. All are discounted.
    """

    stored = ("origin", "total", "mean", "scatter", "lowest", "highest", "levels", "early_mean", "arms")

    def __init__(self, arms: int) -> None:
        self.origin = 0.0
        self.total = 0.0
        self.mean = 0.0
        self.scatter = 0.0
        self.lowest = 0.0
        self.highest = 0.0
        self.levels: list[float] = []
        self.early_mean = 0.0
        self.arms = np.zeros((arms, WINS + 1))

    @property
    def deviation(self) -> float:
        return math.sqrt(self.scatter / self.total) if self.total else 0.0

    @property
    def modest_mean(self) -> float:
        """The mean, but no more than the middle of the range.

        Arms are played where they pay, so a mean near the top says little of where one was never played.
        """
        return min(self.mean, (self.lowest + self.highest) / 2)

    @property
    def plausible(self) -> tuple[float, float]:
        """The range of the rewards so far, and a little more."""
        margin = _MARGIN * (self.highest - self.lowest)
        return self.lowest - margin, self.highest + margin

    def add(self, reward: float, weight: float) -> None:
        if not self.levels:
            self.origin = reward
        if len(self.levels) < 3 and reward not in self.levels:
            self.levels.append(reward)
        self.lowest = min(self.lowest, reward - self.origin)
        self.highest = max(self.highest, reward - self.origin)
        away = reward - self.origin - self.mean
        self.scatter += away**2 * weight * (self.total / (self.total + weight))
        self.total += weight
        self.mean += away * weight / self.total
        if self.total <= _EARLY_PULLS * max(len(self.arms), 5):
            self.early_mean = self.mean

    def revise(self, old: float, new: float, weight: float) -> None:
        """Replace a reward that was added with this weight."""
        self.add(new, 0.0)
        change = weight * (new - old)
        away = (new + old) / 2 - self.origin - self.mean
        self.scatter = max(0.0, self.scatter + change * (2 * away - change / self.total))
        self.mean += change / self.total

    def discount(self, factor: float) -> None:
        self.total *= factor
        self.scatter *= factor
        self.arms *= factor

    def resize(self, kept: Sequence[int], added: int) -> None:
        self.arms = restacked(self.arms, kept, np.zeros((added, WINS + 1)))


class Scaler(Stateful):
    """The moments follow every row, but the transform is frozen between calls of `refit`.

    Attributes:
        origin: The first row. Everything is measured from it, so that a large offset costs no digits.
        centre: The frozen mean.
        gain: The frozen 1 / deviation, or 0 for a feature that has not varied.
    """

    stored = ("weight", "origin", "mean", "scatter", "centre", "gain")

    def __init__(self, features: int) -> None:
        self.weight = 0.0
        self.origin = np.zeros(features)
        self.mean = np.zeros(features)
        self.scatter = np.zeros(features)
        self.centre = np.zeros(features)
        self.gain = np.zeros(features)

    def add(self, x: np.ndarray, weight: float) -> None:
        if not self.weight:
            self.origin = x.copy()
        self.weight += weight
        _welford(x, self.origin, weight, weight / self.weight, self.mean, self.scatter)

    def refit(self, discount: float) -> None:
        self.weight *= discount
        self.scatter *= discount
        deviation = np.sqrt(self.scatter / self.weight)
        self.centre = self.mean.copy()
        # Rounding in the caller's arithmetic can make a constant seem to vary.
        varies = deviation > np.maximum(1e-14 * np.abs(self.origin + self.mean), 1e-100)
        self.gain = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)

    def transform(self, x: np.ndarray, features: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Standardise a row, or rows, of all features or of the listed ones.

        Returns:
            The standardised values, and their asinh in float32, in which no outlier dominates a distance.
        """
        frozen = self.origin, self.centre, self.gain
        origin, centre, gain = frozen if features is None else (each[features] for each in frozen)
        standardized = np.empty(x.shape)
        squashed = np.empty(x.shape, np.float32)
        _standardize(x.ravel(), origin, centre, gain, standardized.ravel(), squashed.ravel())
        return standardized, squashed


@compiled
def add_to_arm(sums: np.ndarray, reward: float, error: float, weight: float, mean: float) -> None:
    """Count a reward, measured from the origin, and the error with which it was predicted."""
    decay = 1 - min(weight, 1.0) / (sums[PULLS] / 2 + 2)  # early errors fade
    sums[PULLS] += weight
    sums[TOTAL] += weight * reward
    sums[SQUARES] += weight * reward * reward
    sums[SHORTFALLS] = decay * sums[SHORTFALLS] + (weight * error * error if error > 0 else 0.0)
    sums[SHORTFALL_WEIGHT] = decay * sums[SHORTFALL_WEIGHT] + weight
    sums[WINS] += weight * (reward > mean)


@compiled
def _welford(
    x: np.ndarray, origin: np.ndarray, weight: float, share: float, mean: np.ndarray, scatter: np.ndarray
) -> None:
    for i in range(len(x)):
        away = (x[i] - origin[i]) - mean[i]
        mean[i] += share * away
        scatter[i] += weight * (1.0 - share) * away * away


@compiled
def _standardize(
    x: np.ndarray,
    origin: np.ndarray,
    centre: np.ndarray,
    gain: np.ndarray,
    standardized: np.ndarray,
    squashed: np.ndarray,
) -> None:
    for start in range(0, len(x), len(gain)):
        for i in range(len(gain)):
            value = (x[start + i] - origin[i] - centre[i]) * gain[i]
            size = min(abs(value), CLIP)
            standardized[start + i] = math.copysign(size, value)
            asinh = math.log(size + math.sqrt(1.0 + size * size)) if size else 0.0
            squashed[start + i] = math.copysign(asinh, value)
