"""What is known of the rewards as a whole."""

import math

from manyarms_models.auto._part import Part


class RewardStats(Part):
    """Rewards are measured from the first one, so that a large offset costs no digits.

    Attributes:
        origin: The first reward.
        total: The discounted weight of all rewards.
        mean: Their mean, less `origin`.
        scatter: Σ w (r - mean)².
        levels: The first three different values.
    """

    stored = ("origin", "total", "mean", "scatter", "levels")

    def __init__(self) -> None:
        self.origin = 0.0
        self.total = 0.0
        self.mean = 0.0
        self.scatter = 0.0
        self.levels: list[float] = []

    @property
    def deviation(self) -> float:
        return math.sqrt(self.scatter / self.total) if self.total else 0.0

    def add(self, reward: float, weight: float) -> None:
        if not self.levels:
            self.origin = reward
        if len(self.levels) < 3 and reward not in self.levels:
            self.levels.append(reward)
        away = reward - self.origin - self.mean
        self.scatter += away**2 * weight * (self.total / (self.total + weight))
        self.total += weight
        self.mean += away * weight / self.total

    def discount(self, factor: float) -> None:
        self.total *= factor
        self.scatter *= factor
