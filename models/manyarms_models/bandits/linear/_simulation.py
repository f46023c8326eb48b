"""A linear bandit's decisions and updates as compiled loops, which draw the same numbers as `choose`."""

from typing import NamedTuple

import numpy as np

from manyarms_models.bandits import outliers
from manyarms_models.bandits.exploration import unique_argmax
from manyarms_models.bandits.linear import _kernels, _scale
from manyarms_models.bandits.linear._posterior import Buffers
from manyarms_models.compiling import compiled

UCB, THOMPSON, GREEDY, RANDOM = range(4)  # in the order of `KINDS`

SAMPLING_SHARE = 0.7
"""With `alpha="auto"`, the deviation of an arm's Thompson score is this share of its UCB bonus."""


class Rule(NamedTuple):
    kind: int
    alpha: float
    auto: bool
    ridge: float
    forgetting: float
    epsilon: float
    stacked: bool


class Scale(NamedTuple):
    """The arrays of `_scale` and of the `OutlierGuard`."""

    sums: np.ndarray
    ranges: np.ndarray
    reward_range: np.ndarray


@compiled
def best_option(
    x: np.ndarray,
    theta: np.ndarray,
    inverse: np.ndarray,
    moment: np.ndarray,
    ridge: float,
    sums: np.ndarray,
    ranges: np.ndarray,
) -> int:
    """Return the option with the highest bound under `alpha="auto"`, or -1 if several share it."""
    rows = x.reshape(-1, theta.shape[1])
    means, bonuses = _scale.means_and_bonuses(rows, theta, inverse, moment, ridge, sums, ranges)
    means += bonuses
    return unique_argmax(means.ravel())


@compiled
def admit(
    x: np.ndarray, arm: int, reward: float, sums: np.ndarray, ranges: np.ndarray, reward_range: np.ndarray
) -> tuple[float, bool]:
    """Replace the outliers of x in place, and count the reward. Return it clipped, and whether x changed."""
    reward = outliers.admit_reward(reward, reward_range)
    _scale.add_reward(sums, arm, reward, 1.0, 1.0)
    return reward, outliers.admit_features(x, ranges)


@compiled
def simulate(
    x: np.ndarray,
    rewards: np.ndarray,
    batch: int,
    rule: Rule,
    buffers: Buffers,
    scale: Scale,
    rng: np.random.Generator,
) -> tuple[np.ndarray, bool]:
    """Play the steps. Return the choices, and whether a feature had an outlier.

    x is (steps, 1, features) with a regression for each arm, and (steps, candidates, features) otherwise.
    """
    gram, moment, inverse, theta, counts = buffers
    chosen = np.empty(len(x), np.int64)
    every_arm = np.arange(len(counts))
    plain_ucb = rule.kind == UCB and not rule.auto and not rule.epsilon
    seen = np.empty(x.shape[1:])
    played = np.empty(x.shape[2])
    found = False
    for first in range(0, len(x), batch):
        last = min(first + batch, len(x))
        for step in range(first, last):
            best = -1
            if plain_ucb and rule.stacked:
                best = _kernels.best_arm(x[step, 0], theta, inverse, rule.alpha)
            if best < 0:
                _copy(x[step].ravel(), seen.ravel())
                if rule.auto:
                    outliers.replace_sentinels(seen, scale.ranges)
                best = _choose(seen, rule, buffers, scale, rng)
            chosen[step] = best
        for step in range(first, last):
            arm, row = (chosen[step], 0) if rule.stacked else (0, chosen[step])
            reward = rewards[step, chosen[step]]
            _copy(x[step, row], played)
            if rule.auto:
                found |= outliers.admit_features(played, scale.ranges)
                reward = outliers.admit_reward(reward, scale.reward_range)
            if rule.forgetting < 1:
                _discount(gram, rule.forgetting)
                _discount(moment, rule.forgetting)
            stale = _kernels.update(played, reward, arm, gram, moment, inverse, theta, counts)
            if stale or rule.forgetting < 1:
                arms = every_arm if rule.forgetting < 1 else every_arm[arm : arm + 1]
                _kernels.solve(arms, gram, moment, inverse, theta, rule.ridge)
            _scale.add_reward(scale.sums, arm, reward, 1.0, rule.forgetting)
    return chosen, found


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Copy by a loop, which is many times faster than numba's assignment to a slice."""
    for i in range(len(source)):
        target[i] = source[i]


@compiled
def _choose(x: np.ndarray, rule: Rule, buffers: Buffers, scale: Scale, rng: np.random.Generator) -> int:
    _, moment, inverse, theta, _ = buffers
    if rule.auto:
        means, widths = _scale.means_and_bonuses(
            x, theta, inverse, moment, rule.ridge, scale.sums, scale.ranges
        )
    else:
        means = _kernels.means(x, theta)
        widths = _kernels.deviations(x, inverse) if rule.kind <= THOMPSON else means
    scores = means.ravel()
    if rule.kind == THOMPSON and not rule.stacked:
        alpha = _scale.sampling_width(scale.sums, theta, moment, rule.ridge) if rule.auto else rule.alpha
        noise = np.empty(theta.shape)
        for i in range(theta.shape[1]):
            noise[0, i] = alpha * rng.standard_normal()
        scores += _kernels.means(x, _kernels.correlate(noise, inverse[0])).ravel()
    elif rule.kind <= THOMPSON:
        alpha = rule.alpha if not rule.auto else 1.0 if rule.kind == UCB else SAMPLING_SHARE
        for option, width in enumerate(widths.ravel()):
            scores[option] += (alpha if rule.kind == UCB else alpha * rng.standard_normal()) * width
    if rule.kind == RANDOM:
        _randomize(scores, rng)
    if rule.epsilon and rng.random() < rule.epsilon:
        _randomize(scores, rng)
    best = unique_argmax(scores)
    return best if best >= 0 else _break_tie(scores, rng)


@compiled
def _randomize(scores: np.ndarray, rng: np.random.Generator) -> None:
    for option in range(len(scores)):
        scores[option] = rng.random()


@compiled
def _break_tie(scores: np.ndarray, rng: np.random.Generator) -> int:
    highest = max(scores)
    tied = [option for option in range(len(scores)) if scores[option] == highest]
    return tied[rng.integers(0, len(tied))]


@compiled
def _discount(sums: np.ndarray, factor: float) -> None:
    for arm in range(len(sums)):
        for i in range(sums.shape[1]):
            sums[arm, i] *= factor
