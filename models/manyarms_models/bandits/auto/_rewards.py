"""What is known of the rewards as a whole."""

import math

from manyarms_models.bandits.auto._part import Part

_MARGIN = 0.2


class RewardStats(Part):
    """Rewards are measured from the first one, so that a large offset costs no digits.

    Attributes:
        origin: The first reward.
        total: The discounted weight of all rewards.
        mean: Their mean, less `origin`.
        scatter: Σ w (r - mean)².
        lowest: The lowest reward, less `origin`.
        highest: The highest.
        levels: The first three different values.
    """

    stored = ("origin", "total", "mean", "scatter", "lowest", "highest", "levels")

    def __init__(self) -> None:
        self.origin = 0.0
        self.total = 0.0
        self.mean = 0.0
        self.scatter = 0.0
        self.lowest = 0.0
        self.highest = 0.0
        self.levels: list[float] = []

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
