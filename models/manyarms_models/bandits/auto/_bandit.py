"""`AutoBandit`, the bandit that needs no tuning, and its exploration rule.

An arm's score is the blend of its predictors plus exploration bonuses, in units of the observed rewards. To
save time, all arms get a cheap prediction, and only the leading arms get the full prediction.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.auto._forest import FINE
from manyarms_models.bandits.auto._linear import Block
from manyarms_models.bandits.auto._model import GP, LEVERAGE, StackedModel
from manyarms_models.bandits.auto._statistics import PULLS, SHORTFALL_WEIGHT, SHORTFALLS, SQUARES, TOTAL, WINS
from manyarms_models.bandits.base import Budget, ChoiceRule
from manyarms_models.bandits.exploration import Forgetting, sample
from manyarms_models.bandits.named import Bandit
from manyarms_models.bandits.outliers import is_usual
from manyarms_models.compiling import in_place
from manyarms_models.settings import Probability, checked_settings
from manyarms_models.state import State

_MAX_RIDGE_ENTRIES = 2**27  # arms × features²
_MAX_FILTER_ENTRIES = 2**25  # arms × features
_WIDE = 384  # with this many features, ridge regressions are too slow
_SLOW_RIDGE_ENTRIES = 2**22
_LONG_VECTOR = 64
_MAX_ARMS = 100_000

_LEVERAGE_BONUS = 0.12
_LINEAR_BONUS = 0.3
_RISK_BONUS = 0.14
_COUNT_BONUS = 0.5
_PLAIN_COUNT_BONUS = 0.9
_FIRST_STEPS = 32  # before this many rewards, it is unknown whether the contexts vary
_RETRIES = 0.5  # without a context, an arm's forced pulls are at most this times √t
_FILTER_BONUS = 1.2
_DISCOVERY_BONUS = 1.2
_DISCOVERY_WINS = 2.5  # this many above-average rewards halve an arm's discovery bonus
_DISCOVERY_PULLS = 16.0  # this many pulls, times the number of arms, halve the discovery bonus
_CONTENDERS = 4
_REACH = 2.0  # how far a contender may trail the leader, in units of the blend's RMS error
_GREED = 100.0
_SEARCH_PULLS = 48.0  # forced pulls of all other arms, whenever the number of rewards grows e-fold
_FORGETFUL_SEARCH = 0.03  # the largest share of the decisions that is forced, with forgetting
_UNEXPLAINED = 0.8  # the contexts explain little while this share of the squared error is left


class AutoBandit(Bandit):
    """A contextual bandit that needs no tuning. Neither the rewards' unit nor the features' matters to it.

    Each arm has three ridge regressions, an online random forest and a local Gaussian process. They are
    blended by how well each has predicted rewards before learning them. The arm is then drawn by inverse-gap
    weighting, so every allowed arm has a chance, and `probabilities` gives it exactly. With free text or
    embeddings, Kalman filters take the place of the ridge regressions.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context, which needs no scaling and no constant. Or example contexts, as a
            DataFrame, a list of dicts, or a dict of lists. Contexts are then dicts or DataFrames.
        forgetting: With each reward learnt, every earlier one's weight is multiplied by this.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed arms.
        budget: The most that a decision may cost on average. Report each cost to `learn`.
        seed: Seeds the choices and the forest.

    Raises:
        ValueError: If an argument is out of range, or the model would take more than about 2 GiB.

    Examples:
        >>> bandit = AutoBandit(["tea", "juice"], features={"celsius": [0, 35]}, seed=0)
        >>> for day in range(300):
        ...     weather = {"celsius": day * 11 % 35}
        ...     drink = bandit.choose(weather)
        ...     sold = (drink == "juice") == (weather["celsius"] > 20)
        ...     bandit.learn(weather, drink, 3.5 * sold)
        >>> bandit.choose([{"celsius": 5}, {"celsius": 30}]).tolist()
        ['tea', 'juice']
    """

    kind = "auto"
    limit = 1e30  # so that the fourth powers in a tree's gain stay finite
    forgetting: float
    _text_width = 4096
    _clips_outliers = True

    @checked_settings
    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        forgetting: Forgetting = 1.0,
        epsilon: Probability = 0.0,
        budget: Budget = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(arms, features, epsilon=epsilon, budget=budget, seed=seed)
        self._model = self._new_model(self._blocks(len(self.arms)))

    @property
    def pulls(self) -> np.ndarray:
        return np.array([rows.seen for rows in self._model.rows])

    def get_posterior(self) -> State:
        return super().get_posterior() | self._model.get_state()

    def set_posterior(self, posterior: State) -> None:
        super().set_posterior(posterior)
        self._model = self._new_model(posterior["blocks"])
        self._model.set_state(posterior)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the result of `get_state`, so that pickles still load after the model's classes change."""
        return type(self).from_state, (self.get_state(),)

    def _new_model(self, blocks: Sequence[Block] | None) -> StackedModel:
        return StackedModel(len(self.arms), self.features, self.forgetting, self._seed, blocks)

    def warm_up(self) -> None:
        super().warm_up()
        if self._model.blocks is not None:
            wide = AutoBandit(2, {"text": ["one that is long enough to be a sentence"]}, seed=0)
            wide.simulate([{"text": "a text"}] * 2, np.eye(2))

    def _blocks(self, arms: int) -> list[Block] | None:
        """List the texts and long vectors among the features. Return `None` if ridge regressions will do."""
        blocks = []
        if self.encoding:
            blocks += [Block(each.start, each.stop, True) for each in self.encoding.free_texts.values()]
            vectors = [Block(each.start, each.stop, False) for each in self.encoding.vectors.values()]
            blocks += [each for each in vectors if each.stop - each.start >= _LONG_VECTOR]
        is_slow = self.features >= _LONG_VECTOR and arms * self.features**2 > _SLOW_RIDGE_ENTRIES
        return blocks if blocks or self.features >= _WIDE or is_slow else None

    def _check_size(self, arms: int) -> None:
        blocks = self._model.blocks if "_model" in vars(self) else self._blocks(arms)
        most = _MAX_RIDGE_ENTRIES // self.features if blocks is None else _MAX_FILTER_ENTRIES
        if arms > (most := min(most // self.features, _MAX_ARMS)):
            raise ValueError(
                f"{arms:,} arm(s) with {self.features:,} features are too many: the limit is {most:,} arms. "
                "Use fewer arms or features."
            )

    def _reward_deviation(self) -> float:
        return self._model.rewards.deviation

    def _resize(self, kept: Sequence[int], added: int) -> None:
        self._model.resize(kept, added)

    def _learn(self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        for row, weight in enumerate(weights.tolist()):
            if weight > 1 / checks.LARGEST:
                self._model.learn(x[row], arms.item(row), rewards.item(row), weight)

    def _learn_one(self, x: np.ndarray, arm: int, reward: float) -> None:
        if is_usual(x, reward, self._guard.ranges, self._guard.reward_range):
            self._model.learn(x, arm, reward, 1.0)
        else:
            super()._learn_one(x, arm, reward)

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        return np.reshape([self._model.expected_rewards(context) for context in x], self._shape(x))

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        self._model.revise(x, arm, old, new)

    def _rule(self, x: np.ndarray) -> ChoiceRule:
        # The model keeps its latest prediction, so several masks for one context cost little.
        rule = functools.partial(_arm_probabilities, self._model)
        return lambda offsets: np.array(list(map(rule, x, offsets))).reshape(offsets.shape)

    def _choose_one(self, x: np.ndarray) -> int:
        if self.epsilon or self._pacer:
            return super()._choose_one(x)
        return sample(_arm_probabilities(self._model, x, np.zeros(len(self.arms))), self.rng.random())


def _arm_probabilities(model: StackedModel, x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each arm's probability in one context.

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
        # Two arms find their decision boundary by greedy play alone. With more arms, each arm is played in
        # fewer contexts, so the bonus grows.
        width = _LEVERAGE_BONUS * math.log(min(max(len(offsets), 2), 20) / 2)
        # Leverage measures the uncertainty only to the extent that the blend relies on the two ridge
        # regressions with the weakest penalties.
        width += _LINEAR_BONUS * (weights.item(0) + weights.item(1)) ** 2
        widths = noise * width, 0.0 if binary else _RISK_BONUS, 0.0
    else:
        # The leverage is the first filter's, which overstates the uncertainty if others predict better.
        widths = _FILTER_BONUS * deviation * max(weights.item(0), 0.3), 0.0, _DISCOVERY_BONUS * deviation
    span = rewards.highest - rewards.lowest if binary and model.blocks is None else 0.0
    # Without a context, only the count bonus can bring back an arm that had an unlucky start.
    count_width = (
        _COUNT_BONUS if model.varying or model.blocks or model.steps < _FIRST_STEPS else _PLAIN_COUNT_BONUS
    )
    scale = (
        count_width**2 * math.log(max(rewards.total, 1.0)),
        deviation,
        _REACH * noise,
        rewards.highest,
        span,
    )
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
    return result[1]


def _min_pulls(model: StackedModel) -> float:
    """Return the number of pulls up to which an arm is played regardless of its score.

    A rare large reward leaves no trace in the deviation until it is first seen, so no bonus can find it.
    Forced exploration therefore continues while the contexts have explained nothing, unless the rewards are
    binary.
    """
    stacker = model.stacker
    if model.binary or (model.varying and stacker.blend_error < _UNEXPLAINED * stacker.plain_error):
        return 0.0
    arms = len(model.rows)
    total = model.rewards.total
    pulls = _SEARCH_PULLS / max(arms - 1, 4) * math.log(max(total / (8 * arms), 1.0))
    if not model.varying:
        pulls = min(pulls, _RETRIES * math.sqrt(total))
    # Forgotten pulls are forced again, so without this cap forced exploration would never decline.
    return min(pulls, _FORGETFUL_SEARCH * total / arms) if model.forgetting < 1 else pulls


@in_place
def _rough_scores(
    rough: np.ndarray,
    weights: np.ndarray,
    arms: np.ndarray,
    offsets: np.ndarray,
    confidence: float,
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
    """Write each arm's rough score and bonus to `result`, and select the arms to predict in full.

    The best arms within `reach` of the leader are written to `contenders`, and their number is returned.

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


@in_place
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
