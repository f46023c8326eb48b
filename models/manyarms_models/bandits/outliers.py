"""Protection against outlying rewards, and against sentinel values such as -9999 in a feature.

A value is compared with the earlier values. The first rows have no earlier values, so they are buffered until
there are enough to compare with each other.
"""

import math

import numpy as np

from manyarms_models.checks import LARGEST
from manyarms_models.compiling import in_place, inlined
from manyarms_models.state import Stateful

REWARD_REACH = 4.0
"""A reward is clipped if it lies outside the earlier rewards' range by more than this many widths."""

_FEATURE_REACH = 10.0  # a feature is clipped beyond this many times its largest magnitude so far
# The same for a feature with few distinct values, where an extreme one may well be real.
_DISCRETE_REACH = 100.0
_GROSS = 500.0  # a reward is taken for an error beyond this many times the range of the others
_MANY_VALUES = 8
_REVIEWS = (32, 64, 128, 256, 512)  # the row counts at which the first rows may be checked for outliers
_MIN_UNUSUAL_REWARDS = 3

LOW, HIGH, _REACH, SENTINEL, _FILL = range(5)  # the rows of `OutlierGuard.ranges`

Batch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Features, arms, rewards and weights."""


class OutlierGuard(Stateful):
    """Clips a reward or a feature value that is far beyond all earlier ones.

    Outliers widen the accepted range, so values that stay large soon count in full. The exception is a
    feature value that repeats exactly: it is a sentinel, and is read as the feature's mean. A reward such as
    -9999 is also treated as a sentinel.

    Attributes:
        active: False for a guard whose ranges hold every value, so that it changes nothing.
        first_rows: The features, arm, reward and weight of the first rows. `None` once they have been checked
            for outliers.
        ranges: For each feature: its lowest and highest value, the multiple of its largest magnitude beyond
            which it is clipped, its sentinel, and its mean. They are NaN while unknown.
        reward_range: The lowest and the highest reward.
    """

    stored = ("first_rows", "ranges", "reward_range", "has_sentinel")

    def __init__(self, features: int, *, active: bool = True) -> None:
        self.active = active
        self.first_rows = np.zeros((0, features + 3)) if active else None
        self.ranges = np.full((5, features), np.nan)
        self.reward_range = np.zeros(2)
        self.has_sentinel = False
        if not active:
            self.ranges[LOW] = self.reward_range[0] = -LARGEST
            self.ranges[HIGH] = self.reward_range[1] = LARGEST

    @property
    def rows_until_review(self) -> int:
        """The number of rows until the first rows are next checked for outliers, or 0 if that is done."""
        if self.first_rows is None:
            return 0
        return next(size for size in _REVIEWS if size > len(self.first_rows)) - len(self.first_rows)

    def keep(self, rows: Batch) -> Batch | None:
        """Buffer some of the first rows. Once there are enough, fit the ranges and return all of them."""
        assert self.first_rows is not None
        self.first_rows = kept = np.vstack([self.first_rows, np.column_stack(rows)[rows[3] > 0]])
        if len(kept) not in _REVIEWS:
            return None
        x = np.ascontiguousarray(kept[:, :-3])
        arms, rewards, weights = kept[:, -3:].T.copy()
        if (
            np.count_nonzero(rewards != np.median(rewards)) < _MIN_UNUSUAL_REWARDS
            and len(kept) < _REVIEWS[-1]
        ):
            return None
        self.first_rows = None
        self.ranges[:] = _first_ranges(x)
        self.ranges[SENTINEL] = np.nan  # `admit` finds the sentinel again, and sees whether it repeats
        self.reward_range[:] = np.sort(rewards)[[1, -2]]
        return x, arms.astype(np.int64), rewards, weights

    def without_mistakes(self, rewards: np.ndarray) -> np.ndarray:
        """Replace gross outliers among the first rewards by the median, so that they cannot ruin an arm."""
        low, high = self.reward_range
        median = np.median(rewards)
        is_gross = abs(rewards - median) > _GROSS * (high - low or abs(high) or np.inf)
        return np.where(is_gross, median, rewards)

    def admit(self, x: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and rewards that are safe to learn, and widen the ranges."""
        if self.active:
            x = x.copy()
            rewards = rewards.copy()
            self.has_sentinel |= admit_rows(x, rewards, weights, self.ranges, self.reward_range)
        return x, rewards

    def without_sentinels(self, x: np.ndarray) -> np.ndarray:
        return np.where(x == self.ranges[SENTINEL], self.ranges[_FILL], x) if self.has_sentinel else x

    def revise(self, x: np.ndarray, arm: int, old: float, new: float) -> tuple[np.ndarray, float, float]:
        """Prepare a correction: return the features and old reward as learnt, and the clipped new reward."""
        if self.first_rows is not None:
            matches = (self.first_rows[:, :-1] == [*x, arm, old]).all(axis=1)
            self.first_rows[np.flatnonzero(matches)[-1:], -2] = new
            return x, old, new
        x = np.where((x < self.ranges[LOW]) | (x > self.ranges[HIGH]), self.ranges[_FILL], x)
        return x, float(np.clip(old, *self.reward_range)), _admit_reward(new, self.reward_range)

    def renumber_arms(self, removed: int) -> None:
        """Drop a removed arm's buffered rows, and lower the indices of the later arms by 1."""
        if self.first_rows is not None:
            self.first_rows = self.first_rows[self.first_rows[:, -3] != removed]
            self.first_rows[:, -3] -= self.first_rows[:, -3] > removed


def without_sentinel(values: np.ndarray) -> np.ndarray:
    """Drop the sentinels from a feature's example values.

    A code of all nines, such as -9999, is recognised among any number of values. Other sentinels are
    recognised only among many values, since a few examples often just mark the ends of a range.
    """
    sizes = np.abs(values)
    is_code = np.isin(sizes, 10.0 ** np.arange(3, 16) - 1)
    others = np.unique(values[~is_code & ~np.isnan(values)])
    if len(others):
        is_far = (sizes > _FEATURE_REACH * np.abs(others).max()) & (len(others) > 1)
        values = values[~(is_code & (is_far | ((values < 0) & (others[0] >= 0))))]
    known = values[~np.isnan(values)]
    return values[values != _first_ranges(known[:, None])[SENTINEL]] if len(known) >= _REVIEWS[0] else values


def _first_ranges(x: np.ndarray) -> np.ndarray:
    """Fit `OutlierGuard.ranges` to some rows. Only a feature's largest magnitude can be its sentinel."""
    sizes = np.abs(x)
    distinct = 1 + np.count_nonzero(np.diff(np.sort(x, axis=0), axis=0), axis=0)
    reach = np.where(distinct >= _MANY_VALUES, _FEATURE_REACH, _DISCRETE_REACH)
    extreme = x[sizes.argmax(axis=0), np.arange(x.shape[1])]
    runner_up = np.where(x == extreme, 0, sizes).max(axis=0)
    sentinel = np.where((distinct > 2) & (np.abs(extreme) > reach * runner_up), extreme, np.nan)
    others = np.where(x == sentinel, np.nan, x)
    return np.array([np.nanmin(others, 0), np.nanmax(others, 0), reach, sentinel, np.nanmean(others, 0)])


@in_place
def is_usual(x: np.ndarray, reward: float, ranges: np.ndarray, reward_range: np.ndarray) -> bool:
    """Tell whether a row lies within a guard's ranges, so that it can be learnt without the guard."""
    usual = reward_range[0] <= reward <= reward_range[1]
    for i in range(np.uint64(len(x))):
        usual &= (ranges[LOW, i] <= x[i]) & (x[i] <= ranges[HIGH, i])
    return usual


@in_place
def is_reward_sentinel(reward: float, low: float, high: float) -> bool:
    """Tell whether a reward is a code such as -999 or 99999, given the range of the earlier rewards."""
    size = abs(reward) + 1
    if size < 1000 or size != 10.0 ** round(math.log10(size)):
        return False
    return reward < 0 <= low or 0 < _GROSS * max(-low, high) < size


@in_place
def _admit_reward(reward: float, reward_range: np.ndarray) -> float:
    """Clip a reward, and widen the range to it. While all rewards have been 0, any other is accepted."""
    low, high = reward_range[0], reward_range[1]
    if is_reward_sentinel(reward, low, high):  # a sentinel recurs, so it must not widen the range
        return min(max(0.0, low), high)
    reach = REWARD_REACH * (high - low if high > low else abs(high))
    if reach:
        reward = min(max(reward, low - reach), high + reach)
    reward_range[0] = min(low, reward)
    reward_range[1] = max(high, reward)
    return reward


@inlined
def _admit_features(x: np.ndarray, ranges: np.ndarray) -> bool:
    """Replace a row's outliers in place, and widen the ranges. Return whether it had any."""
    found = False
    for i in range(len(x)):
        if ranges[LOW, i] <= x[i] <= ranges[HIGH, i]:
            continue
        bound = ranges[_REACH, i] * max(-ranges[LOW, i], ranges[HIGH, i])
        accepted = x[i]
        if x[i] == ranges[SENTINEL, i]:
            x[i] = ranges[_FILL, i]
            continue
        if 0 < bound < abs(x[i]):
            found = True
            accepted = ranges[LOW, i] if math.isnan(ranges[SENTINEL, i]) else math.copysign(bound, x[i])
            ranges[SENTINEL, i] = x[i]
            x[i] = min(max(x[i], ranges[LOW, i]), ranges[HIGH, i])
        ranges[LOW, i] = min(ranges[LOW, i], accepted)
        ranges[HIGH, i] = max(ranges[HIGH, i], accepted)
        if abs(ranges[SENTINEL, i]) <= abs(accepted):
            ranges[SENTINEL, i] = np.nan
    return found


@inlined
def copy_without_sentinels(x: np.ndarray, ranges: np.ndarray, out: np.ndarray) -> None:
    """Copy rows of features to `out`, replacing each sentinel by its feature's mean."""
    for row in range(len(x)):
        for i in range(x.shape[1]):
            out[row, i] = ranges[_FILL, i] if x[row, i] == ranges[SENTINEL, i] else x[row, i]


@in_place
def admit_rows(
    x: np.ndarray, rewards: np.ndarray, weights: np.ndarray, ranges: np.ndarray, reward_range: np.ndarray
) -> bool:
    """Replace the outliers in place, in the rows that have a weight. Return whether a feature had any."""
    found = False
    for row in range(len(x)):
        if weights[row]:
            found |= _admit_features(x[row], ranges)
            rewards[row] = _admit_reward(rewards[row], reward_range)
    return found
