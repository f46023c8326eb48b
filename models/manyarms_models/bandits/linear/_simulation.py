"""A linear bandit's decisions and updates as compiled loops, which draw the same numbers as `choose`."""

import math
from typing import NamedTuple

import numpy as np
from numpy import uint64

from manyarms_models.bandits import outliers
from manyarms_models.bandits.exploration import unique_argmax
from manyarms_models.bandits.linear import _kernels, _scale
from manyarms_models.checks import LARGEST
from manyarms_models.compiling import compiled, in_place, inlined

UCB, THOMPSON, GREEDY, RANDOM = range(4)  # in the order of `KINDS`

SAMPLING_SHARE = 0.7
"""With `alpha="auto"`, the deviation of an arm's Thompson score is this share of its UCB bonus."""

_TRACE, _EIGENVALUE, _OFFSET, _SLOPE, TERMS = range(_scale.COUNT + 1, _scale.COUNT + 6)
"""The extra columns of `terms`, which `_write_ceilings` fills after the columns of `_scale.score_terms`."""


class Model(NamedTuple):
    """All the arrays of a linear bandit on the CPU. Compiled loops take some of them, in this order."""

    gram: np.ndarray
    counts: np.ndarray
    reward_range: np.ndarray
    moment: np.ndarray
    inverse: np.ndarray
    theta: np.ndarray
    sums: np.ndarray
    ranges: np.ndarray
    scratch: np.ndarray
    terms: np.ndarray


@compiled
def means_and_bonuses(
    x: np.ndarray,
    alpha: float,
    ridge: float,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    sums: np.ndarray,
    ranges: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each option's expected reward and exploration bonus, in one compiled call."""
    terms = np.empty((len(theta), TERMS))
    constant = _scale.score_terms(alpha, ridge, sums, ranges, theta, moment, terms)
    means = _kernels.means(x, theta)
    bonuses = _kernels.variances(x, inverse)
    _scale.explore(x, means, bonuses, terms, constant, inverse)
    return means, bonuses


@in_place
def best_option(
    x: np.ndarray,
    alpha: float,
    ridge: float,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    sums: np.ndarray,
    ranges: np.ndarray,
    scratch: np.ndarray,
    terms: np.ndarray,
) -> int:
    """Return the arm, or the row of candidates, with the highest upper confidence bound.

    By branch and bound, σ(x) is computed only for the options that could win. It returns -1 if several share
    the highest bound, if x is not finite or holds a sentinel, or if `scratch` is too small for its rows.
    """
    arms, size = theta.shape
    rows = x.reshape(-1, size)
    options = max(arms, len(rows))
    has_sentinel = False
    for i in range(uint64(size)):
        has_sentinel |= x[i] == ranges[outliers.SENTINEL, i]
    if has_sentinel or len(scratch) < 3 * options + inverse.shape[1] + 2 * size:
        return -1
    means = scratch[:options]
    lengths = scratch[options : options + len(rows)]
    longest = 0.0
    for row in range(len(rows)):
        lengths[row] = _kernels.dot(rows[row], rows[row])
        if not lengths[row] <= LARGEST * LARGEST:
            return -1
        longest = max(longest, lengths[row])
        for arm in range(arms):
            means[row + arm] = _kernels.dot(rows[row], theta[arm])
    rest = scratch[2 * options :]
    constant = _scale.score_terms(alpha, ridge, sums, ranges, theta, moment, terms)
    _write_ceilings(inverse, size, ridge, longest, terms, rest)
    highs = rest[:options]
    square = rest[options : options + inverse.shape[1]]
    leader = _leader(rows, lengths, means, inverse, terms, constant, highs)
    if highs[leader] == np.inf:
        return leader
    best = -1
    best_score = -np.inf
    for turn in range(-1, options):
        option = leader if turn < 0 else turn
        if turn == leader or highs[option] < best_score:
            continue
        row = option * (len(rows) > 1)
        arm = option - row
        if len(rows) > 1 or turn < 0:
            _kernels.pack_square(rows[row], rest[options + len(square) :], square)
        variance = _kernels.dot(square, inverse[arm])
        score = means[option] + _rest_of_score(rows, row, lengths[row], variance, terms, arm, constant)
        if score >= best_score:
            best = option if score > best_score else -1
            best_score = score
    return best


@compiled
def best_arms(x: np.ndarray, means: np.ndarray, alpha: float, ridge: float, model: Model) -> np.ndarray:
    """Return the arm with the highest upper confidence bound for each context, or -1 for a tie.

    `means` holds xᵀθ. An arm's σ(x) is computed for many contexts at once.
    """
    _, _, _, moment, inverse, theta, sums, ranges, scratch, terms = model
    lengths = np.empty(len(x))
    longest = 0.0
    for row in range(len(x)):
        lengths[row] = _kernels.dot(x[row], x[row])
        longest = max(longest, lengths[row])
    constant = _scale.score_terms(alpha, ridge, sums, ranges, theta, moment, terms)
    _write_ceilings(inverse, x.shape[1], ridge, longest, terms, scratch)
    highs = np.empty(means.shape)
    leaders = np.empty(len(x), np.int64)
    best_scores = np.empty(len(x))
    for row in range(len(x)):
        own = slice(row, row + 1)
        leaders[row] = _leader(x[own], lengths[own], means[row], inverse, terms, constant, highs[row])
        best_scores[row] = np.inf if highs[row, leaders[row]] == np.inf else -np.inf
    best = leaders.copy()
    members = np.empty(len(x), np.int64)
    block = np.empty(x.shape)
    for leading in (True, False):  # the leaders' scores rule out most of the other arms
        for arm in range(len(terms)):
            count = 0
            for row in range(len(x)):
                members[count] = row
                count += ((leaders[row] == arm) == leading) & (best_scores[row] <= highs[row, arm] < np.inf)
            for place in range(count):
                for i in range(uint64(x.shape[1])):
                    block[place, i] = x[members[place], i]
            if not count:
                continue
            variances = _kernels.variances(block[:count], inverse[arm : arm + 1])
            for place, row in enumerate(members[:count]):
                rest = _rest_of_score(x, row, lengths[row], variances[place, 0], terms, arm, constant)
                score = means[row, arm] + rest
                if score >= best_scores[row]:
                    best[row] = arm if score > best_scores[row] else -1
                    best_scores[row] = score
    return best


@in_place
def _write_ceilings(
    inverse: np.ndarray, size: int, ridge: float, longest: float, terms: np.ndarray, scratch: np.ndarray
) -> None:
    """Bound each arm's prior and bonus by `_OFFSET + _SLOPE · |x|`, for any x with |x|² up to `longest`.

    That rests on a bound on A⁻¹'s largest eigenvalue, which is kept for as long as its trace is unchanged.
    """
    for arm in range(len(terms)):
        trace = 0.0
        for i in range(uint64(size)):
            trace += inverse[arm, i]
        if trace != terms[arm, _TRACE]:
            row_sum = _kernels.largest_row_sum(inverse[arm], uint64(size), scratch)
            terms[arm, _EIGENVALUE] = 1.000001 * min(abs(trace), 1 / ridge, row_sum)
            terms[arm, _TRACE] = trace
        largest = terms[arm, _EIGENVALUE]
        terms[arm, _OFFSET] = max(terms[arm, _scale.PRIOR], 0.0) * largest + terms[arm, _scale.COUNT]
        terms[arm, _SLOPE] = _scale.width(terms, arm, largest * longest) * math.sqrt(largest)


@in_place
def _leader(
    x: np.ndarray,
    lengths: np.ndarray,
    means: np.ndarray,
    inverse: np.ndarray,
    terms: np.ndarray,
    constant: int,
    highs: np.ndarray,
) -> int:
    """Write an upper bound on each option's score to `highs`, and return the option with the highest bound.

    That bound is infinite if the option is sure to win. An option is an arm if x has one row, and otherwise a
    row. `lengths` holds each row's |x|². The prior on a constant feature is added to `means`.
    """
    is_row = len(x) > 1
    norm = math.sqrt(lengths[0])
    leader = 0
    highest = runner_up = -np.inf
    for option in range(len(means)):
        row = uint64(option * is_row)
        arm = uint64(option) - row
        if constant >= 0 and x[row, constant]:
            share = _kernels.column_dot(inverse[arm], constant, x[row]) / x[row, constant]
            means[option] += terms[arm, _scale.PRIOR] * share
        norm = math.sqrt(lengths[row]) if is_row else norm
        highs[option] = high = means[option] + terms[arm, _OFFSET] + terms[arm, _SLOPE] * norm
        runner_up = max(runner_up, min(high, highest))
        leader = option if high > highest else leader
        highest = max(highest, high)
    own = 0 if is_row else leader
    lowest_prior = min(terms[own, _scale.PRIOR], 0.0) * terms[own, _EIGENVALUE]
    if means[leader] + lowest_prior + terms[own, _scale.COUNT] > runner_up:
        highs[leader] = np.inf
    return leader


@inlined
def _rest_of_score(
    x: np.ndarray, row: int, length: float, variance: float, terms: np.ndarray, arm: int, constant: int
) -> float:
    """Return the part of an option's score that depends on σ(x)²."""
    variance = max(variance, 0.0)
    bonus = _scale.width(terms, arm, variance) * math.sqrt(variance) + terms[arm, _scale.COUNT]
    has_prior = not length or (constant >= 0 and x[row, constant] != 0)
    return bonus if has_prior else bonus + terms[arm, _scale.PRIOR] * variance / length


@in_place
def learn_if_usual(
    x: np.ndarray,
    reward: float,
    arm: int,
    gram: np.ndarray,
    counts: np.ndarray,
    reward_range: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    sums: np.ndarray,
    ranges: np.ndarray,
    scratch: np.ndarray,
) -> int:
    """Learn a row unless it lies outside the usual ranges of the features and the reward.

    Returns -1 if the row was not learnt, 1 if the arm must now be solved afresh, and 0 otherwise.
    """
    if not outliers.is_usual(x, reward, ranges, reward_range):
        return -1
    _scale.add_reward(sums, arm, reward, 1.0, 1.0)
    return int(_kernels.update(x, reward, arm, gram, moment, inverse, theta, counts, scratch))


class Rule(NamedTuple):
    """A linear bandit's settings. `alpha` is NaN for "auto"."""

    kind: int
    alpha: float
    ridge: float
    forgetting: float
    epsilon: float
    stacked: bool


@compiled
def simulate(
    x: np.ndarray, rewards: np.ndarray, batch: int, rule: Rule, model: Model, rng: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Play the steps. Return the choices, and whether a feature had an outlier.

    x is (steps, 1, features) with a regression for each arm, and (steps, candidates, features) otherwise.
    """
    gram, counts, reward_range, moment, inverse, theta, sums, ranges, scratch, _ = model
    chosen = np.empty(len(x), np.int64)
    every_arm = np.arange(len(counts))
    seen = np.empty(x.shape[1:])
    played = np.empty((1, x.shape[2]))
    earned = np.empty(1)
    weight = np.ones(1)
    found = False
    for first in range(0, len(x), batch):
        last = min(first + batch, len(x))
        for step in range(first, last):
            outliers.copy_without_sentinels(x[step], ranges, seen)
            best = -1
            if rule.kind == UCB and not rule.epsilon:
                best = best_option(seen.ravel(), rule.alpha, rule.ridge, *model[3:])
            chosen[step] = best if best >= 0 else _choose(seen, rule, model, rng)
        for step in range(first, last):
            arm, row = (chosen[step], 0) if rule.stacked else (0, chosen[step])
            earned[0] = rewards[step, chosen[step]]
            for i in range(x.shape[2]):
                played[0, i] = x[step, row, i]
            found |= outliers.admit_rows(played, earned, weight, ranges, reward_range)
            if rule.forgetting < 1:
                _discount(gram, rule.forgetting)
                _discount(moment, rule.forgetting)
            stale = _kernels.update(played[0], earned[0], arm, gram, moment, inverse, theta, counts, scratch)
            if stale or rule.forgetting < 1:
                arms = every_arm if rule.forgetting < 1 else every_arm[arm : arm + 1]
                _kernels.solve(arms, gram, moment, inverse, theta, rule.ridge)
            _scale.add_reward(sums, arm, earned[0], 1.0, rule.forgetting)
    return chosen, found


@compiled
def _choose(x: np.ndarray, rule: Rule, model: Model, rng: np.random.Generator) -> int:
    """Score every option of one decision, and choose as `LinearBandit._ranking_scores` does."""
    _, _, _, moment, inverse, theta, sums, ranges, _, _ = model
    auto = math.isnan(rule.alpha)
    shares_theta = rule.kind == THOMPSON and not rule.stacked
    if auto or (rule.kind <= THOMPSON and not shares_theta):
        means, widths = means_and_bonuses(x, rule.alpha, rule.ridge, moment, inverse, theta, sums, ranges)
    else:
        means = widths = _kernels.means(x, theta)
    scores = means.ravel()
    if shares_theta:
        alpha = _scale.sampling_width(sums, theta, moment, rule.ridge) if auto else rule.alpha
        noise = np.empty(theta.shape)
        for i in range(theta.shape[1]):
            noise[0, i] = alpha * rng.standard_normal()
        drawn = _kernels.correlate(noise, inverse[0])[0]
        for option in range(len(scores)):
            scores[option] += _kernels.dot(x[option], drawn)
    elif rule.kind <= THOMPSON:
        share = SAMPLING_SHARE if auto else 1.0
        for option, width in enumerate(widths.ravel()):
            scores[option] += width if rule.kind == UCB else share * rng.standard_normal() * width
    if rule.kind == RANDOM:
        _randomize(scores, rng)
    if rule.epsilon and rng.random() < rule.epsilon:
        _randomize(scores, rng)
    best = unique_argmax(scores)
    return best if best >= 0 else _break_tie(scores, rng)


@compiled
def _break_tie(scores: np.ndarray, rng: np.random.Generator) -> int:
    highest = max(scores)
    tied = [option for option in range(len(scores)) if scores[option] == highest]
    return tied[rng.integers(0, len(tied))]


@compiled
def _randomize(scores: np.ndarray, rng: np.random.Generator) -> None:
    for option in range(len(scores)):
        scores[option] = rng.random()


@inlined
def _discount(sums: np.ndarray, factor: float) -> None:
    for arm in range(len(sums)):
        for i in range(sums.shape[1]):
            sums[arm, i] *= factor
