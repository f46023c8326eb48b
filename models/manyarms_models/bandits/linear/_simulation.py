"""A linear bandit's decisions and updates as compiled loops, which draw the same numbers as `choose`."""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from manyarms_models.bandits import outliers
from manyarms_models.bandits.exploration import unique_argmax
from manyarms_models.bandits.linear import _kernels, _scale
from manyarms_models.bandits.linear._posterior import Buffers
from manyarms_models.checks import LARGEST
from manyarms_models.compiling import compiled, in_place, inlined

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
def means_and_bonuses(
    x: np.ndarray,
    theta: np.ndarray,
    inverse: np.ndarray,
    moment: np.ndarray,
    sums: np.ndarray,
    ranges: np.ndarray,
    alpha: float,
    ridge: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Do what `LinearBandit._means_and_bonuses` does, in one call."""
    terms = np.empty((len(theta), 5))
    constant = _scale.score_terms(alpha, ridge, sums, ranges, theta, moment, terms)
    means = _kernels.means(x, theta)
    variances = _kernels.variances(x, inverse)
    _scale.add_priors(x, means, variances, terms, constant, inverse)
    return means, _scale.bonuses(variances, terms)


@compiled
def best_option(
    x: np.ndarray,
    theta: np.ndarray,
    inverse: np.ndarray,
    moment: np.ndarray,
    sums: np.ndarray,
    ranges: np.ndarray,
    alpha: float,
    ridge: float,
) -> int:
    """Return the arm, or the row of candidates, with the highest upper confidence bound.

    Returns -1 if several share it, or if x is not finite or holds a sentinel.
    """
    arms, size = theta.shape
    rows = x.reshape(-1, size)
    has_sentinel = False
    for i in range(uint64(size)):
        has_sentinel |= x[i] == ranges[outliers.SENTINEL, i]
    if has_sentinel:
        return -1
    options = max(arms, len(rows))
    scratch = np.empty(6 * arms + 3 * options + inverse.shape[1] + 2 * size)
    terms = scratch[: 5 * arms].reshape(arms, 5)
    constant = _scale.score_terms(alpha, ridge, sums, ranges, theta, moment, terms)
    bounds = scratch[5 * arms : 6 * arms]
    means = scratch[6 * arms : 6 * arms + options]
    _loose_bounds(inverse, size, ridge, bounds)
    for row in range(len(rows)):
        for arm in range(arms):
            means[row + arm] = _kernels.dot(rows[row], theta[arm])
    return _search(rows, means, bounds, inverse, terms, constant, options, scratch[6 * arms + options :])


@compiled
def best_arms(
    x: np.ndarray,
    means: np.ndarray,
    inverse: np.ndarray,
    terms: np.ndarray,
    constant: int,
    ridge: float,
    tight_bounds: np.ndarray,
) -> np.ndarray:
    """Do the same for each context, from its xᵀθ and `variance_bounds`.

    With no rows of those, it returns -1 wherever computing them would be quicker than going on.
    """
    arms = len(inverse)
    best = np.empty(len(x), np.int64)
    scratch = np.empty(2 * arms + inverse.shape[1] + 2 * x.shape[1])
    loose = np.empty(arms)
    _loose_bounds(inverse, x.shape[1], ridge, loose)
    patience = arms if len(tight_bounds) else 3 + arms // 12
    for row in range(len(x)):
        bounds = tight_bounds[row] if len(tight_bounds) else loose
        best[row] = _search(x[row : row + 1], means[row], bounds, inverse, terms, constant, patience, scratch)
    return best


@inlined
def _loose_bounds(inverse: np.ndarray, size: int, ridge: float, bounds: np.ndarray) -> None:
    """Bound each arm's xᵀA⁻¹x / |x|² for any x. A⁻¹'s eigenvalues are below its trace and below 1 / ridge."""
    for arm in range(len(inverse)):
        trace = 0.0
        for i in range(uint64(size)):
            trace += inverse[arm, i]
        bounds[arm] = 1.000001 * min(abs(trace), 1 / ridge)


@in_place
def _search(
    x: np.ndarray,
    means: np.ndarray,
    bounds: np.ndarray,
    inverse: np.ndarray,
    terms: np.ndarray,
    constant: int,
    patience: int,
    scratch: np.ndarray,
) -> int:
    """Find the best option by branch and bound: σ(x) is computed only for those that could win.

    An option is an arm if x has one row, and otherwise a row. The search gives up with -1 if it would have
    to compute more than `patience` of them.
    """
    options = len(means)
    is_row = len(x) > 1
    highs = scratch[:options]
    priors = scratch[options : 2 * options]  # each option's factor on σ(x)²
    square = scratch[2 * options : 2 * options + inverse.shape[1]]
    length = 0.0
    leader = 0
    runner_up = -np.inf
    for option in range(options):
        row = option * is_row
        arm = option - row
        if is_row or not option:
            length = _kernels.dot(x[row], x[row])
            if not length <= LARGEST * LARGEST:
                return -1
        priors[option] = terms[arm, _scale.PRIOR] / length if terms[arm, _scale.PRIOR] and length else 0.0
        if constant >= 0 and x[row, constant]:
            share = _kernels.column_dot(inverse[arm], constant, x[row]) / x[row, constant]
            means[option] += terms[arm, _scale.PRIOR] * share
            priors[option] = 0.0
        most = bounds[arm] * length
        highs[option] = means[option] + max(priors[option], 0.0) * most + _scale.bonus(terms, arm, most)
        if option:
            runner_up = max(runner_up, min(highs[option], highs[leader]))
            leader = option if highs[option] > highs[leader] else leader
    if priors[leader] >= 0 and means[leader] + terms[0 if is_row else leader, _scale.COUNT] > runner_up:
        return leader

    best = -1
    best_score = -np.inf
    for turn in range(-1, options):
        option = leader if turn < 0 else turn
        if turn == leader or highs[option] < best_score:
            continue
        row = option * is_row
        arm = option - row
        if is_row or turn < 0:
            _kernels.pack_square(x[row], scratch[2 * options + len(square) :], square)
        variance = max(_kernels.dot(square, inverse[arm]), 0.0)
        score = means[option] + priors[option] * variance + _scale.bonus(terms, arm, variance)
        if score >= best_score:
            best = option if score > best_score else -1
            best_score = score
        for rival in range(options if turn < 0 else 0):
            patience -= highs[rival] >= best_score
        if patience < 0:
            return -1
    return best


@compiled
def learn_if_usual(
    x: np.ndarray,
    reward: float,
    arm: int,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
    ranges: np.ndarray,
    reward_range: np.ndarray,
) -> int:
    """Learn a row, or return -1 if it lies outside the ranges. 1 means that the arm must be solved afresh."""
    usual = reward_range[0] <= reward <= reward_range[1]
    for i in range(uint64(len(x))):
        usual &= (ranges[outliers.LOW, i] <= x[i]) & (x[i] <= ranges[outliers.HIGH, i])
    if not usual:
        return -1
    _scale.add_reward(sums, arm, reward, 1.0, 1.0)
    return int(_kernels.update(x, reward, arm, gram, moment, inverse, theta, counts, np.empty(5 * len(x))))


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
    takes_best_bound = rule.kind == UCB and not rule.epsilon
    seen = np.empty(x.shape[1:])
    played = np.empty(x.shape[2])
    scratch = np.empty(5 * x.shape[2])
    found = False
    for first in range(0, len(x), batch):
        last = min(first + batch, len(x))
        for step in range(first, last):
            _copy(x[step].ravel(), seen.ravel())
            if rule.auto:
                outliers.replace_sentinels(seen, scale.ranges)
            best = -1
            if takes_best_bound:
                state = scale.sums, scale.ranges
                best = best_option(seen.ravel(), theta, inverse, moment, *state, rule.alpha, rule.ridge)
            chosen[step] = best if best >= 0 else _choose(seen, rule, buffers, scale, rng)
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
            stale = _kernels.update(played, reward, arm, gram, moment, inverse, theta, counts, scratch)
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
    if rule.auto or rule.kind == UCB or (rule.kind == THOMPSON and rule.stacked):
        state = scale.sums, scale.ranges
        means, widths = means_and_bonuses(x, theta, inverse, moment, *state, rule.alpha, rule.ridge)
    else:
        means = widths = _kernels.means(x, theta)
    scores = means.ravel()
    if rule.kind == THOMPSON and not rule.stacked:
        alpha = _scale.sampling_width(scale.sums, theta, moment, rule.ridge) if rule.auto else rule.alpha
        noise = np.empty(theta.shape)
        for i in range(theta.shape[1]):
            noise[0, i] = alpha * rng.standard_normal()
        scores += _kernels.means(x, _kernels.correlate(noise, inverse[0])).ravel()
    elif rule.kind <= THOMPSON:
        share = SAMPLING_SHARE if rule.auto else 1.0
        for option, width in enumerate(widths.ravel()):
            scores[option] += width if rule.kind == UCB else share * rng.standard_normal() * width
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
