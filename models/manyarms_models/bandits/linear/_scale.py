"""Following the scale of the rewards: `alpha="auto"`, and the warning for a fixed α that is far from it.

`sums` holds Σ w, Σ w r and Σ w r² of all arms' rewards, so it can be discounted and merged as A and b are.
"""

import math
import warnings

import numpy as np

from manyarms_models.compiling import compiled

_WIDTH = 0.5  # α, in standard deviations of the reward
MIN_REWARDS_TO_WARN = 100
_FAR = 16
_FAR_OFFSET = 25  # in standard deviations of the reward


@compiled
def add_rewards(sums: np.ndarray, rewards: np.ndarray, weights: np.ndarray | None, forgetting: float) -> None:
    for row in range(len(rewards)):
        term = 1.0 if weights is None else weights[row]
        for power in range(3):
            sums[power] = forgetting * sums[power] + term
            term *= rewards[row]


@compiled
def auto_alpha(sums: np.ndarray) -> float:
    """A share of the rewards' deviation. Its floor, |mean| / count, explores while all rewards are equal."""
    if not sums[0]:
        return 0.0
    mean = sums[1] / sums[0]
    return _WIDTH * math.sqrt(max(sums[2] / sums[0] - mean**2, 0.0) + (mean / max(sums[0], 1.0)) ** 2)


@compiled
def prior_means(x: np.ndarray, deviations: np.ndarray, ridge: float, sums: np.ndarray) -> np.ndarray:
    """What to add to xᵀθ, shaped (rows, arms), so that it shrinks towards the mean reward and not towards 0.

    ridge · σ(x)² / |x|² is the share of the prior's variance that is left along x: 1 for a new arm, and then
    falling as 1 / pulls. So the model stays linear in the limit, whether or not x has a constant.
    """
    mean = sums[1] / sums[0] if sums[0] else 0.0
    means = np.zeros(deviations.shape)
    for row in range(len(x)):
        length = 0.0
        for value in x[row]:
            length += value * value
        for arm in range(deviations.shape[1] if length else 0):
            means[row, arm] = mean * ridge * deviations[row, arm] ** 2 / length
    return means


def check_offset(sums: np.ndarray) -> None:
    """Warn if the rewards lie so far from 0 that the ridge's pull towards it outweighs their differences."""
    mean = sums[1] / sums[0]
    deviation = math.sqrt(max(sums[2] / sums[0] - mean**2, 0.0))
    if 1e-6 * abs(mean) < deviation < abs(mean) / _FAR_OFFSET:
        warnings.warn(
            f"The rewards are about {mean:.3g} and vary by only {deviation:.3g}, which misleads a linear "
            "bandit. Subtract that offset from them, or use AutoBandit (kind: auto).",
            stacklevel=5,
        )


def check_alpha(alpha: float, sums: np.ndarray, pulls: np.ndarray) -> None:
    """Warn if α is far from the size of the rewards."""
    size = math.sqrt(sums[2] / sums[0])
    stuck = size > 4 * alpha and len(pulls) > 1 and np.count_nonzero(pulls) == 1
    if stuck or not size / _FAR <= alpha <= size * _FAR:
        effect = "too little" if alpha < size else "too much"
        warnings.warn(
            f"alpha is {alpha:g}, but the rewards are about {size:.3g} in size, so the bandit explores "
            f'{effect}. Set alpha to "auto", which follows their scale.',
            stacklevel=5,
        )
