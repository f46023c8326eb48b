"""A linear bandit's loop of deciding and learning, compiled. It draws as `choose` does, number for number."""

from typing import NamedTuple

import numpy as np

from manyarms_models.bandits.exploration import unique_argmax
from manyarms_models.bandits.linear import _kernels, _scale, _solver
from manyarms_models.bandits.linear._posterior import Buffers
from manyarms_models.compiling import compiled

UCB, THOMPSON, GREEDY, RANDOM = range(4)  # in the order of `KINDS`


class Rule(NamedTuple):
    kind: int
    alpha: float
    auto: bool
    ridge: float
    forgetting: float
    epsilon: float
    stacked: bool


@compiled
def simulate(
    x: np.ndarray,
    rewards: np.ndarray,
    batch: int,
    rule: Rule,
    buffers: Buffers,
    sums: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """x is (steps, 1, features) for a stack of arms, and (steps, candidates, features) otherwise."""
    gram, moment, inverse, theta, counts = buffers
    chosen = np.empty(len(x), np.int64)
    every_arm = np.arange(len(counts))
    plain_ucb = rule.kind == UCB and not rule.auto and not rule.epsilon
    for first in range(0, len(x), batch):
        last = min(first + batch, len(x))
        alpha = _scale.auto_alpha(sums) if rule.auto else rule.alpha
        for step in range(first, last):
            best = -1
            if plain_ucb and rule.stacked:
                best = _kernels.best_arm(x[step, 0], theta, inverse, alpha)
            chosen[step] = best if best >= 0 else _choose(x[step], alpha, rule, buffers, sums, rng)
        for step in range(first, last):
            arm, row = (chosen[step], 0) if rule.stacked else (0, chosen[step])
            reward = rewards[step, chosen[step] : chosen[step] + 1]
            if rule.forgetting < 1:
                _discount(gram, rule.forgetting)
                _discount(moment, rule.forgetting)
            stale = _kernels.update(x[step, row], reward[0], arm, gram, moment, inverse, theta, counts)
            if stale or rule.forgetting < 1:
                arms = every_arm if rule.forgetting < 1 else every_arm[arm : arm + 1]
                _solver.solve(arms, gram, moment, inverse, theta, rule.ridge)
            _scale.add_rewards(sums, reward, None, rule.forgetting)
    return chosen


@compiled
def _choose(
    x: np.ndarray, alpha: float, rule: Rule, buffers: Buffers, sums: np.ndarray, rng: np.random.Generator
) -> int:
    theta = buffers.weights
    if rule.kind == THOMPSON and not rule.stacked:
        theta = np.empty(theta.shape)
        for i in range(theta.shape[1]):
            theta[0, i] = alpha * rng.standard_normal()
        theta = _kernels.correlate(theta, buffers.inverse[0])
        for i in range(theta.shape[1]):
            theta[0, i] += buffers.weights[0, i]
    scores = _kernels.means(x, theta).ravel()
    has_bonus = rule.kind == UCB or (rule.kind == THOMPSON and rule.stacked)
    if has_bonus or rule.auto:
        deviations = _kernels.deviations(x, buffers.inverse)
        priors = _scale.prior_means(x, deviations, rule.ridge, sums).ravel()
        for option, deviation in enumerate(deviations.ravel()):
            if has_bonus:
                scores[option] += (alpha if rule.kind == UCB else alpha * rng.standard_normal()) * deviation
            if rule.auto:
                scores[option] += priors[option]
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
