"""Running figures of rewards, overall and in each slot."""

from dataclasses import dataclass

_REWARDS_REMEMBERED = 10_000
_REWARDS_BEFORE_OUTLIERS = 30
_OUTLIER = 4.0


@dataclass
class RewardStats:
    """Running figures of the latest rewards, and the mean effect that was predicted for their items."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    effect: float = 0.0
    reach: float = 0.0
    """The farthest that a reward has been from the mean."""

    def winsorized(self, reward: float) -> float:
        """A lone huge reward is held in. Rewards that keep being that large soon count in full."""
        if self.count < _REWARDS_BEFORE_OUTLIERS or not self.reach:
            return reward
        return min(max(reward, self.mean - _OUTLIER * self.reach), self.mean + _OUTLIER * self.reach)

    def add_reward(self, reward: float) -> None:
        self.count = min(self.count + 1, _REWARDS_REMEMBERED)
        shift = reward - self.mean
        self.reach = max(self.reach, abs(shift) * (self.count > 1))
        self.mean += shift / self.count
        self.variance = (1 - 1 / self.count) * (self.variance + shift**2 / self.count)

    def revise_reward(self, old: float, new: float) -> None:
        """Replace a recent reward."""
        count = max(self.count, 1)
        self.reach = max(self.reach, abs(new - self.mean))
        shift = (new - old) / count
        self.variance = max(0.0, self.variance + shift * (new + old - 2 * self.mean - shift))
        self.mean += shift

    def add_effect(self, effect: float) -> None:
        self.effect += (effect - self.effect) / self.count
