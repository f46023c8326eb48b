"""`alpha="auto"`: exploration that follows the scale of the rewards, and never gives up on an arm.

`sums` holds Σ w, Σ w r and Σ w r². Its first row is for all rewards, and the others are for each arm's. So it
can be discounted and merged as the regression's sums are.
"""

import math
import warnings

import numpy as np
from numpy import uint64

from manyarms_models.bandits.linear import _kernels
from manyarms_models.bandits.outliers import HIGH, LOW
from manyarms_models.compiling import in_place, inlined

MIN_REWARDS_TO_WARN = 100

_WIDTH = 0.42  # the smallest α, in standard deviations of the reward
_NEGLECT_WIDTH = 1.0
_COUNT_WIDTH = 0.6
_RETRIES = 0.25  # a lagging arm is retried until it has this times √t pulls
_LARGE_OFFSET = 4.0  # in standard deviations of the reward
_FAR = 16

PRIOR, WIDTH, NEGLECT, SHARE, COUNT = range(5)  # the columns of `score_terms`


@inlined
def add_reward(sums: np.ndarray, arm: int, reward: float, weight: float, forgetting: float) -> None:
    for row in range(len(sums) if forgetting < 1 else 0):
        for power in range(3):
            sums[row, power] *= forgetting
    for power in range(3):
        sums[0, power] += weight
        sums[1 + arm, power] += weight
        weight *= reward


@in_place
def add_rewards(
    sums: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray, forgetting: float
) -> None:
    for row in range(len(rewards)):
        add_reward(sums, arms[row], rewards[row], weights[row], forgetting)


@in_place
def mean_and_deviation(sums: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation of all rewards.

    The deviation is inflated while the rewards are few or all equal.
    """
    count, total, squares = sums[0, 0], sums[0, 1], sums[0, 2]
    if not count:
        return 0.0, 0.0
    mean = total / count
    variance = max(squares / count - mean**2, 0.0)
    doubt = (mean / max(count, 1.0)) ** 2
    return mean, math.sqrt(variance + (min(doubt, variance) if variance > 1e-13 * mean**2 else doubt))


@inlined
def _doubt(sums: np.ndarray, theta: np.ndarray, moment: np.ndarray, ridge: float) -> float:
    """Return the unexplained share of the rewards' variance, to the fourth power. It is from 0 to 1."""
    _, deviation = mean_and_deviation(sums)
    residual = 0.0
    for arm in range(len(theta)):
        fit = 0.0
        for i in range(uint64(theta.shape[1])):
            fit += theta[arm, i] * (moment[arm, i] + ridge * theta[arm, i])
        residual += sums[1 + arm, 2] - fit
    return min(max(residual, 0.0) / (sums[0, 0] * deviation**2), 1.0) ** 4 if deviation > 1e-100 else 1.0


@in_place
def sampling_width(sums: np.ndarray, theta: np.ndarray, moment: np.ndarray, ridge: float) -> float:
    """Return the α with which one θ is drawn for all candidates."""
    _, deviation = mean_and_deviation(sums)
    return deviation * (_WIDTH + (1 - _WIDTH) * _doubt(sums, theta, moment, ridge))


@in_place
def score_terms(
    alpha: float,
    ridge: float,
    sums: np.ndarray,
    ranges: np.ndarray,
    theta: np.ndarray,
    moment: np.ndarray,
    terms: np.ndarray,
) -> int:
    """Write each arm's coefficients for `explore`. `alpha` is NaN for "auto".

    Estimates shrink towards the mean reward and not towards 0. The share of that prior that is left along x
    is about ridge · σ(x)² / |x|². With a large offset that is too rough, so the prior is then put on a
    constant feature, where it is exact.

    Returns:
        The index of that feature, or -1.
    """
    arms, features = len(terms), theta.shape[1]
    if not math.isnan(alpha):
        for arm in range(arms):
            terms[arm, PRIOR] = terms[arm, NEGLECT] = terms[arm, SHARE] = terms[arm, COUNT] = 0.0
            terms[arm, WIDTH] = alpha
        return -1
    count = sums[0, 0]
    mean, deviation = mean_and_deviation(sums)
    neglect_width = _NEGLECT_WIDTH * deviation * _doubt(sums, theta, moment, ridge)
    confidence = _COUNT_WIDTH**2 * math.log(count + 1)
    retries = _RETRIES * math.sqrt(count)
    for arm in range(arms):
        pulls, total, squares = sums[1 + arm, 0], sums[1 + arm, 1], sums[1 + arm, 2]
        own_mean = total / pulls if pulls else mean
        variance = max(deviation**2, (squares - total * own_mean + deviation**2) / (pulls + 1))
        gap = max(mean - own_mean, 0.0)
        terms[arm, PRIOR] = mean * ridge
        terms[arm, WIDTH] = _WIDTH * math.sqrt(variance)
        terms[arm, NEGLECT] = neglect_width
        terms[arm, SHARE] = count / (2 * features)
        terms[arm, COUNT] = math.sqrt(max(confidence * variance, retries * gap**2) / (pulls + 1)) * (arms > 1)
    for feature in range(features if abs(mean) > _LARGE_OFFSET * deviation else 0):
        if ranges[LOW, feature] == ranges[HIGH, feature] != 0:
            return feature
    return -1


@inlined
def width(terms: np.ndarray, arm: int, variance: float) -> float:
    """Return the α for this σ(x)². An option's exploration bonus is α σ(x), plus its arm's `COUNT`.

    - A constant α suffices where varied contexts make every arm win somewhere.
    - α grows where an arm has had less than its share of such contexts, as in MOSS (Audibert and Bubeck
      2009), but only while the features explain little.
    - An arm with few pulls gets a bonus as in UCB1, and one that lets it close its gap to the mean reward
      until it has √t / 4 pulls. That finds a reward that is usually 0.
    """
    neglect = terms[arm, SHARE] * variance
    return terms[arm, WIDTH] + (terms[arm, NEGLECT] * math.sqrt(math.log(neglect)) if neglect > 1 else 0.0)


@in_place
def explore(
    x: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    terms: np.ndarray,
    constant: int,
    inverse: np.ndarray,
) -> None:
    """Add the prior to xᵀθ, and turn σ(x)² into the bonus. Both are shaped (rows, arms).

    `inverse` is read only if there is a constant feature.
    """
    for row in range(len(x)):
        length = _kernels.dot(x[row], x[row])
        for arm in range(len(terms)):
            variance = variances[row, arm]
            if constant >= 0 and x[row, constant]:
                share = _kernels.column_dot(inverse[arm], constant, x[row]) / x[row, constant]
            else:
                share = variance / length if length else 0.0
            means[row, arm] += terms[arm, PRIOR] * share
            variances[row, arm] = width(terms, arm, variance) * math.sqrt(variance) + terms[arm, COUNT]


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
