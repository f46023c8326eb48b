"""The exploration rule of `AutoBandit`: from the model's predictions to each arm's probability.

An arm's score is its blend plus bonuses, all in units of the observed rewards. Only the arms that lead on a
rough prediction are predicted in full.
"""

import math

import numpy as np

from manyarms_models.bandits.auto._model import StackedModel
from manyarms_models.bandits.auto._statistics import PULLS, SHORTFALL_WEIGHT, SHORTFALLS, SQUARES, TOTAL, WINS
from manyarms_models.compiling import compiled

_LEVERAGE_BONUS = 0.12
_LINEAR_BONUS = 0.3
_RISK_BONUS = 0.14
_COUNT_BONUS = 0.5
_RETRIES = 0.5  # pulls of every arm where there is no context, times √t
_FILTER_BONUS = 1.2
_DISCOVERY_BONUS = 1.2
_DISCOVERY_WINS = 2.5  # at which that bonus has halved
_DISCOVERY_PULLS = 16.0  # of one arm, times the number of arms
_CONTENDERS = 4
_REACH = 2.0  # of a contender, in errors of the blend
_GREED = 100.0
_SEARCH_PULLS = 48.0  # of all arms but the best, for each e-fold of the rewards
_FORGETFUL_SEARCH = 0.03  # of the decisions
_UNEXPLAINED = 0.8  # of the squared error


def scores_and_probabilities(
    model: StackedModel, x: np.ndarray, allowed: np.ndarray, penalties: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Score one context's arms, and compute their probabilities. An arm that is not allowed scores -inf."""
    prediction = model.screen(x)
    rewards = model.rewards
    total = rewards.total
    deviation = rewards.deviation
    noise = max(model.stacker.noise, 1e-3 * deviation)
    weights = model.stacker.weights
    blend = prediction.rough.dot(weights)
    if model.blocks is None:
        # Two arms map their border by playing greedily. The more there are, the more contexts each misses.
        width = _LEVERAGE_BONUS * math.log(min(max(len(allowed), 2), 20) / 2)
        # Leverage is the true uncertainty only so far as the rewards are linear.
        leverage_width = noise * (width + _LINEAR_BONUS * model.linearity**2)
        if model.binary:
            leverage_width *= _headroom(blend, allowed, rewards.lowest, rewards.highest)
        widths = leverage_width, _RISK_BONUS * (not model.binary), 0.0
    else:
        # The leverage is the first filter's, which overstates the uncertainty if others predict better.
        widths = _FILTER_BONUS * deviation * max(weights[0], 0.3), 0.0, _DISCOVERY_BONUS * deviation
    bonuses = _bonuses(prediction.leverage, rewards.arms, total, deviation, *widths, allowed)
    bonuses -= penalties
    scores = blend + bonuses
    for arm in _contenders(scores, _CONTENDERS, _REACH * noise).tolist():
        scores[arm] = model.refine(prediction, arm).dot(weights) + bonuses[arm]
    greed = _GREED * math.sqrt(total) / noise if deviation else 0.0
    return scores, _probabilities(scores, greed, rewards.arms[:, PULLS], _min_pulls(model))


def _min_pulls(model: StackedModel) -> float:
    """Return the number of pulls up to which an arm is played regardless of its score.

    A rare large reward leaves no trace in the deviation until it is first seen, so no bonus can find it.
    So the search goes on while the contexts have explained nothing, unless the rewards are binary.
    """
    stacker = model.stacker
    if model.binary or (model.varying and stacker.blend_error < _UNEXPLAINED * stacker.plain_error):
        return 0.0
    arms = len(model.rows)
    total = model.rewards.total
    pulls = _SEARCH_PULLS / max(arms - 1, 4) * math.log(max(total / (8 * arms), 1.0))
    if not model.varying:
        pulls = min(pulls, _RETRIES * math.sqrt(total))
    # Pulls that are forgotten are forced again, so the search would keep its early share for ever.
    return min(pulls, _FORGETFUL_SEARCH * total / arms) if model.forgetting < 1 else pulls


@compiled
def _headroom(blend: np.ndarray, allowed: np.ndarray, lowest: float, highest: float) -> float:
    """Return a factor that falls from 1 to 0 as the best arm becomes sure to earn the higher reward."""
    best = lowest
    for arm in range(len(blend)):
        if allowed[arm]:
            best = max(best, blend[arm])
    return min(max(2 * (highest - best) / (highest - lowest), 0.0), 1.0)


@compiled
def _bonuses(
    leverage: np.ndarray,
    arms: np.ndarray,
    total: float,
    deviation: float,
    leverage_width: float,
    risk_width: float,
    discovery_width: float,
    allowed: np.ndarray,
) -> np.ndarray:
    """Add up each arm's bonuses.

    - Leverage: for a context that is unlike the arm's rows. It is wider for an arm that disappoints much
      more than the safest one does, or a few losses would make the safe arm win for ever.
    - Count: for having few pulls.
    - Discovery: for having seldom paid. With many arms and texts, finding each arm's first success is most
      of the work.
    """
    noises = np.sqrt(arms[:, SHORTFALLS] / np.maximum(arms[:, SHORTFALL_WEIGHT], 1e-9))
    calmest = noises.min()
    confidence = _COUNT_BONUS**2 * math.log(max(total, 1.0))
    bonuses = np.full(len(arms), -np.inf)
    for arm in range(len(arms)):
        if allowed[arm]:
            pulls = max(arms[arm, PULLS], 1.0)
            variance = arms[arm, SQUARES] / pulls - (arms[arm, TOTAL] / pulls) ** 2
            risk = risk_width * max(noises[arm] - 3 * calmest, 0.0)
            bonuses[arm] = (leverage_width + risk) * leverage[arm]
            bonuses[arm] += math.sqrt(confidence * max(deviation**2, variance) / pulls)
            bonuses[arm] += (
                discovery_width
                / (1 + arms[arm, WINS] / _DISCOVERY_WINS)
                / (1 + pulls / (_DISCOVERY_PULLS * len(arms)))
            )
    return bonuses


@compiled
def _contenders(scores: np.ndarray, most: int, reach: float) -> np.ndarray:
    """Return the arms with the best rough scores, if those are within `reach` of the best."""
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
    """Apply inverse-gap weighting (Foster and Rakhlin 2020) among the arms that have pulls enough.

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
