"""From the model's predictions to each arm's probability. Every width is in units of the observed rewards.

An arm's score is its blend, plus two bonuses: for a context that is unlike its rows, and for having few rows.
Only the arms that lead on a rough prediction are predicted in full.
"""

import math

import numpy as np

from manyarms_models.bandits.auto._model import StackedModel
from manyarms_models.compiling import compiled

_LEVERAGE_BONUS = 0.12
_LINEAR_BONUS = 0.3
_COUNT_BONUS = 0.5
_CONTENDERS = 4
_REACH = 2.0  # of a contender, in errors of the blend
_GREED = 100.0
_SEARCH_PULLS = 48.0  # of all arms but the best, for each e-fold of the rewards
_FORGETFUL_SEARCH = 0.03  # of the decisions
_UNEXPLAINED = 0.8  # of the squared error


def scores_and_probabilities(
    model: StackedModel, x: np.ndarray, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For one context. An arm that is not allowed scores -inf."""
    prediction = model.screen(x)
    total = model.rewards.total
    deviation = model.rewards.deviation
    noise = max(model.stacker.noise, 1e-3 * deviation)
    # Two arms map their border by playing greedily. The more there are, the more contexts each never sees.
    width = _LEVERAGE_BONUS * math.log(min(max(len(allowed), 2), 20) / 2)
    # Leverage is the true uncertainty only so far as the rewards are linear.
    leverage_width = noise * (width + _LINEAR_BONUS * model.linearity**2)
    count_width = _COUNT_BONUS * deviation * math.sqrt(math.log(max(total, 1.0)))
    pulls = model.ridges.pulls
    weights = model.stacker.weights
    blend = prediction.rough.dot(weights)
    if model.binary:
        leverage_width *= _headroom(blend, allowed, model.rewards.lowest, model.rewards.highest)
    bonuses = _bonuses(prediction.leverage, leverage_width, pulls, count_width, allowed)
    scores = blend + bonuses
    for arm in _contenders(scores, _CONTENDERS, _REACH * noise).tolist():
        scores[arm] = model.refine(prediction, arm).dot(weights) + bonuses[arm]
    greed = _GREED * math.sqrt(total) / noise if deviation else 0.0
    return scores, _probabilities(scores, greed, pulls, _min_pulls(model))


def _min_pulls(model: StackedModel) -> float:
    """Arms with no more pulls than this are forced.

    A rare large reward leaves no trace in the deviation until it is first seen, so no bonus can find it.
    So the search goes on while the contexts vary but have explained nothing, unless the rewards are binary.
    """
    stacker = model.stacker
    if model.binary or not model.varying or stacker.blend_error < _UNEXPLAINED * stacker.plain_error:
        return 0.0
    arms = len(model.rows)
    total = model.rewards.total
    pulls = _SEARCH_PULLS / max(arms - 1, 4) * math.log(max(total / (8 * arms), 1.0))
    # Pulls that are forgotten are forced again, so the search would keep its early share for ever.
    return min(pulls, _FORGETFUL_SEARCH * total / arms) if model.forgetting < 1 else pulls


@compiled
def _headroom(blend: np.ndarray, allowed: np.ndarray, lowest: float, highest: float) -> float:
    """Falls to 0 as the best arm becomes sure of the higher reward: no other could then do better."""
    best = lowest
    for arm in range(len(blend)):
        if allowed[arm]:
            best = max(best, blend[arm])
    return min(max(2 * (highest - best) / (highest - lowest), 0.0), 1.0)


@compiled
def _bonuses(
    leverage: np.ndarray, leverage_width: float, pulls: np.ndarray, count_width: float, allowed: np.ndarray
) -> np.ndarray:
    bonuses = np.empty(len(pulls))
    for arm in range(len(pulls)):
        bonus = leverage_width * leverage[arm] + count_width / math.sqrt(max(pulls[arm], 1.0))
        bonuses[arm] = bonus if allowed[arm] else -np.inf
    return bonuses


@compiled
def _contenders(scores: np.ndarray, most: int, reach: float) -> np.ndarray:
    """The arms with the best rough scores, as far as those are within `reach` of the best."""
    left = scores.copy()
    floor = left.max() - reach
    arms = np.empty(most, np.int64)
    for place in range(most):
        arms[place] = left.argmax()
        if left[arms[place]] < floor:
            return arms[:place]
        left[arms[place]] = -np.inf
    return arms


@compiled
def _probabilities(scores: np.ndarray, greed: float, pulls: np.ndarray, min_pulls: float) -> np.ndarray:
    """Inverse-gap weighting (Foster and Rakhlin 2020) among the arms that have pulls enough.

    The forced arms share half of the decisions, or more if they are most of the arms. They never get all,
    since their rewards may be an hour away.
    """
    forced = 0
    others = 0
    best = -np.inf
    for arm in range(len(scores)):
        if scores[arm] > -np.inf and pulls[arm] <= min_pulls:
            forced += 1
        elif scores[arm] > -np.inf:
            others += 1
            best = max(best, scores[arm])
    forced_share = max(forced / (forced + others), 0.5) if forced else 0.0
    probabilities = np.zeros(len(scores))
    rest = 1.0
    tied = 0
    for arm in range(len(scores)):
        if scores[arm] > -np.inf and pulls[arm] <= min_pulls:
            probabilities[arm] = forced_share / forced
        elif -np.inf < scores[arm] < best:
            probabilities[arm] = (1.0 - forced_share) / (
                others + greed * math.sqrt(others) * (best - scores[arm])
            )
        elif scores[arm] > -np.inf:
            tied += 1
        rest -= probabilities[arm]
    for arm in range(len(scores)):
        if tied and scores[arm] == best and pulls[arm] > min_pulls:
            probabilities[arm] = rest / tied
    return probabilities
