"""`alpha="auto"`: exploration that follows the scale of the rewards, and never gives up on an arm.

`sums` holds Σ w, Σ w r and Σ w r². Its first row is for all rewards, and the others are for each arm's. So it
can be discounted and merged as the regression's sums are.
"""

import math
import warnings

import numpy as np

from manyarms_models.bandits.linear import _kernels
from manyarms_models.bandits.outliers import HIGH, LOW
from manyarms_models.compiling import compiled, inlined

MIN_REWARDS_TO_WARN = 100

_WIDTH = 0.42  # the least α, in standard deviations of the reward
_NEGLECT_WIDTH = 1.0
_COUNT_WIDTH = 0.6
_RETRIES = 0.25  # pulls of every arm, times √t
_LARGE_OFFSET = 4.0  # in standard deviations of the reward
_FAR = 16


@compiled
def add_reward(sums: np.ndarray, arm: int, reward: float, weight: float, forgetting: float) -> None:
    for row in range(len(sums) if forgetting < 1 else 0):
        for power in range(3):
            sums[row, power] *= forgetting
    for power in range(3):
        sums[0, power] += weight
        sums[1 + arm, power] += weight
        weight *= reward


@compiled
def add_rewards(
    sums: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray, forgetting: float
) -> None:
    for row in range(len(rewards)):
        add_reward(sums, arms[row], rewards[row], weights[row], forgetting)


@compiled
def mean_and_deviation(sums: np.ndarray) -> tuple[float, float]:
    """Return those of all rewards. The deviation is at least |mean| / count, in case all are equal."""
    count, total, squares = sums[0]
    if not count:
        return 0.0, 0.0
    mean = total / count
    return mean, math.sqrt(max(squares / count - mean**2, 0.0) + (mean / max(count, 1.0)) ** 2)


@compiled
def constant_feature(sums: np.ndarray, ranges: np.ndarray) -> int:
    """Return the index of a constant feature if the rewards' offset is large enough to need it, or -1."""
    mean, deviation = mean_and_deviation(sums)
    for feature in range(ranges.shape[1] if abs(mean) > _LARGE_OFFSET * deviation else 0):
        if ranges[LOW, feature] == ranges[HIGH, feature] != 0:
            return feature
    return -1


@compiled
def add_prior(
    means: np.ndarray,
    deviations: np.ndarray,
    x: np.ndarray,
    ridge: float,
    sums: np.ndarray,
    constant: int,
    covariances: np.ndarray,
) -> None:
    """Make xᵀθ, shaped (rows, arms), shrink towards the mean reward and not towards 0, in place.

    The share of the prior that is left along x is ridge · σ(x)² / |x|². It is 1 for a new arm and falls as
    1 / pulls, so the model is linear in the limit. That is approximate, so with a large offset the prior is
    put on the `constant` feature instead. `covariances` then holds that column of each arm's A⁻¹.
    """
    mean, _ = mean_and_deviation(sums)
    for row in range(len(x)):
        length = _kernels.dot(x[row], x[row])
        for arm in range(means.shape[1] if length else 0):
            if constant >= 0 and x[row, constant]:
                means[row, arm] += mean * ridge * _kernels.dot(covariances[arm], x[row]) / x[row, constant]
            else:
                means[row, arm] += mean * ridge * deviations[row, arm] ** 2 / length


@inlined
def _doubt(sums: np.ndarray, theta: np.ndarray, moment: np.ndarray, ridge: float) -> float:
    """Return nearly 1 while the features explain little of the rewards, and nearly 0 otherwise."""
    _, deviation = mean_and_deviation(sums)
    residual = 0.0
    for arm in range(len(theta)):
        fit = _kernels.dot(theta[arm], moment[arm]) + ridge * _kernels.dot(theta[arm], theta[arm])
        residual += sums[1 + arm, 2] - fit
    return min(max(residual, 0.0) / (sums[0, 0] * deviation**2), 1.0) ** 4 if deviation > 1e-100 else 1.0


@compiled
def sampling_width(sums: np.ndarray, theta: np.ndarray, moment: np.ndarray, ridge: float) -> float:
    """Return the α with which one θ is drawn for all candidates."""
    _, deviation = mean_and_deviation(sums)
    return deviation * (_WIDTH + (1 - _WIDTH) * _doubt(sums, theta, moment, ridge))


@compiled
def bonuses(
    deviations: np.ndarray, sums: np.ndarray, theta: np.ndarray, moment: np.ndarray, ridge: float
) -> np.ndarray:
    """Turn σ(x), shaped (rows, arms), into exploration bonuses.

    - α σ(x) suffices where varied contexts make every arm win somewhere.
    - α grows where an arm has had less than its share of such contexts, as in MOSS (Audibert and Bubeck
      2009), but only while the features explain little.
    - An arm with few pulls gets a bonus as in UCB1, and one that lets it close its gap to the mean reward
      until it has √t / 4 pulls. That finds a reward that is usually 0.
    """
    arms, features = theta.shape
    count = sums[0, 0]
    mean, deviation = mean_and_deviation(sums)
    neglect_width = _NEGLECT_WIDTH * deviation * _doubt(sums, theta, moment, ridge)
    share = count / (2 * features)
    confidence = _COUNT_WIDTH**2 * math.log(count + 1)
    retries = _RETRIES * math.sqrt(count)
    result = np.empty(deviations.shape)
    for arm in range(arms):
        pulls, total, squares = sums[1 + arm]
        own_mean = total / pulls if pulls else mean
        variance = max(deviation**2, (squares - total * own_mean + deviation**2) / (pulls + 1))
        gap = max(mean - own_mean, 0.0)
        count_bonus = math.sqrt(max(confidence * variance, retries * gap**2) / (pulls + 1)) * (arms > 1)
        width = _WIDTH * math.sqrt(variance)
        for row in range(len(deviations)):
            neglect = share * deviations[row, arm] ** 2
            alpha = width + neglect_width * math.sqrt(math.log(neglect)) if neglect > 1 else width
            result[row, arm] = alpha * deviations[row, arm] + count_bonus
    return result


@compiled
def means_and_bonuses(
    x: np.ndarray,
    theta: np.ndarray,
    inverse: np.ndarray,
    moment: np.ndarray,
    ridge: float,
    sums: np.ndarray,
    ranges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Do `add_prior` and `bonuses` for a posterior on the CPU, in one call."""
    means = _kernels.means(x, theta)
    deviations = _kernels.deviations(x, inverse)
    constant = constant_feature(sums, ranges)
    covariances = _kernels.column(inverse, constant, x.shape[1]) if constant >= 0 else theta
    add_prior(means, deviations, x, ridge, sums, constant, covariances)
    return means, bonuses(deviations, sums, theta, moment, ridge)


def check_alpha(alpha: float, sums: np.ndarray) -> None:
    """Warn if a fixed α is far from the size of the rewards."""
    size = math.sqrt(sums[0, 2] / sums[0, 0])
    stuck = size > 4 * alpha and len(sums) > 2 and np.count_nonzero(sums[1:, 0]) == 1
    if stuck or not size / _FAR <= alpha <= size * _FAR:
        effect = "too little" if alpha < size else "too much"
        warnings.warn(
            f"alpha is {alpha:g}, but the rewards are about {size:.3g} in size, so the bandit explores "
            f'{effect}. Leave alpha at "auto", which follows their scale.',
            stacklevel=5,
        )
