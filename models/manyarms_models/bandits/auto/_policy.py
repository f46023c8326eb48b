"""The exploration rule of `AutoBandit`: from the model's predictions to each arm's probability.

An arm's score is its blend plus bonuses, all in units of the observed rewards. Only the arms that lead on a
rough prediction are predicted in full.
"""

import math

import numpy as np

from manyarms_models.bandits.auto._forest import FINE
from manyarms_models.bandits.auto._model import GP, LEVERAGE, StackedModel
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


def scores_and_probabilities(model: StackedModel, x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return one context's scores and its probabilities, as two rows.

    Args:
        model: The reward model.
        x: The context.
        offsets: What to add to each arm's score. It is -inf for an arm that is not allowed.
    """
    prediction = model.screen(x)
    rewards = model.rewards
    deviation = rewards.deviation
    noise = max(model.stacker.noise, 1e-3 * deviation)
    weights = model.stacker.weights
    binary = model.binary
    if model.blocks is None:
        # Two arms map their border by playing greedily. The more there are, the more contexts each misses.
        width = _LEVERAGE_BONUS * math.log(min(max(len(offsets), 2), 20) / 2)
        # Leverage is the true uncertainty only so far as the two weaker ridges have the blend.
        width += _LINEAR_BONUS * (weights.item(0) + weights.item(1)) ** 2
        widths = noise * width, 0.0 if binary else _RISK_BONUS, 0.0
    else:
        # The leverage is the first filter's, which overstates the uncertainty if others predict better.
        widths = _FILTER_BONUS * deviation * max(weights.item(0), 0.3), 0.0, _DISCOVERY_BONUS * deviation
    span = rewards.highest - rewards.lowest if binary and model.blocks is None else 0.0
    scale = rewards.total, deviation, _REACH * noise, rewards.highest, span
    result = np.empty((2, len(offsets)))
    contenders = np.empty(_CONTENDERS, np.int64)
    count = _rough_scores(
        prediction.rough, weights, rewards.arms, offsets, *scale, *widths, result, contenders
    )
    contenders = contenders[:count]
    for arm in contenders.tolist():
        model.refine(prediction, arm)
    greed = _GREED * math.sqrt(rewards.total) / noise if deviation else 0.0
    _probabilities(prediction.full, weights, contenders, greed, rewards.arms, _min_pulls(model), result)
    return result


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
def _rough_scores(
    rough: np.ndarray,
    weights: np.ndarray,
    arms: np.ndarray,
    offsets: np.ndarray,
    total: float,
    deviation: float,
    reach: float,
    highest: float,
    span: float,
    leverage_width: float,
    risk_width: float,
    discovery_width: float,
    result: np.ndarray,
    contenders: np.ndarray,
) -> int:
    """Write each arm's rough score and its bonus. List the best within `reach` of the lead, and count them.

    The bonus has three parts:

    - Leverage: for a context that is unlike the arm's rows. It is wider for an arm that disappoints much
      more than the safest one does, or a few losses would make the safe arm win for ever. With two rewards
      that lie `span` apart, it falls to 0 as the best arm becomes sure to earn the higher.
    - Count: for having few pulls.
    - Discovery: for having seldom paid. With many arms and texts, finding each arm's first success is most
      of the work.
    """
    best = -np.inf
    calmest = np.inf
    for arm in range(len(arms)):
        blend = weights[GP] * rough[arm, FINE]  # which stands in for the Gaussian process
        for predictor in range(GP):
            blend += weights[predictor] * rough[arm, predictor]
        result[0, arm] = blend
        result[1, arm] = math.sqrt(arms[arm, SHORTFALLS] / max(arms[arm, SHORTFALL_WEIGHT], 1e-9))
        calmest = min(calmest, result[1, arm])
        best = max(best, blend) if offsets[arm] > -np.inf else best
    if span:
        leverage_width *= min(max(2 * (highest - best) / span, 0.0), 1.0)
    confidence = _COUNT_BONUS * _COUNT_BONUS * math.log(max(total, 1.0))
    for arm in range(len(arms)):
        pulls = max(arms[arm, PULLS], 1.0)
        mean = arms[arm, TOTAL] / pulls
        variance = max(deviation * deviation, arms[arm, SQUARES] / pulls - mean * mean)
        risk = risk_width * max(result[1, arm] - 3 * calmest, 0.0)
        rarity = (1 + arms[arm, WINS] / _DISCOVERY_WINS) * (1 + pulls / (_DISCOVERY_PULLS * len(arms)))
        bonus = (leverage_width + risk) * rough[arm, LEVERAGE] + math.sqrt(confidence * variance / pulls)
        result[1, arm] = bonus + discovery_width / rarity + offsets[arm]
        result[0, arm] += result[1, arm]
    count = 0
    floor = -np.inf
    while count < len(contenders):
        leader = 0
        for arm in range(len(arms)):
            leader = arm if result[0, arm] > result[0, leader] else leader
        floor = max(floor, result[0, leader] - reach)
        if result[0, leader] < floor:
            break
        contenders[count] = leader
        result[0, leader] = -np.inf
        count += 1
    return count


@compiled
def _probabilities(
    full: np.ndarray,
    weights: np.ndarray,
    contenders: np.ndarray,
    greed: float,
    arms: np.ndarray,
    min_pulls: float,
    result: np.ndarray,
) -> None:
    """Score the contenders in full, and apply inverse-gap weighting (Foster and Rakhlin 2020).

    Arms with too few pulls are forced. They share half of the decisions, or more if they are most of the
    arms. They never get all, since their rewards may be an hour away.
    """
    scores = result[0]
    probabilities = result[1]
    for arm in contenders:
        scores[arm] = probabilities[arm]
        for predictor in range(LEVERAGE):
            scores[arm] += weights[predictor] * full[arm, predictor]
    forced = 0
    others = 0
    best = -np.inf
    for arm in range(len(scores)):
        if scores[arm] > -np.inf and arms[arm, PULLS] <= min_pulls:
            forced += 1
        elif scores[arm] > -np.inf:
            others += 1
            best = max(best, scores[arm])
    forced_share = max(forced / (forced + others), 0.5) if forced else 0.0
    rest = 1.0
    tied = 0
    for arm in range(len(scores)):
        probabilities[arm] = 0.0
        if scores[arm] > -np.inf and arms[arm, PULLS] <= min_pulls:
            probabilities[arm] = forced_share / forced
        elif -np.inf < scores[arm] < best:
            probabilities[arm] = (1.0 - forced_share) / (
                others + greed * math.sqrt(others) * (best - scores[arm])
            )
        elif scores[arm] > -np.inf:
            tied += 1
        rest -= probabilities[arm]
    for arm in range(len(scores)):
        if tied and scores[arm] == best and arms[arm, PULLS] > min_pulls:
            probabilities[arm] = rest / tied
