"""The bandit without settings."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.auto._filters import Block
from manyarms_models.bandits.auto._model import StackedModel
from manyarms_models.bandits.auto._policy import scores_and_probabilities
from manyarms_models.bandits.base import Budget
from manyarms_models.bandits.exploration import Forgetting, masked, sample
from manyarms_models.bandits.named import Bandit
from manyarms_models.bandits.outliers import OutlierGuard
from manyarms_models.bandits.vectors import ChoiceRule
from manyarms_models.settings import Probability, checked_settings
from manyarms_models.state import State

_MAX_RIDGE_ENTRIES = 2**27  # arms × features²
_MAX_FILTER_ENTRIES = 2**25  # arms × features
_WIDE = 384  # features, from which ridge regressions are too slow
_SLOW_RIDGE_ENTRIES = 2**22
_LONG_VECTOR = 64
_MAX_ARMS = 100_000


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

    Example:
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
        self._guard = OutlierGuard(self.features)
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
        """Pickle the stored state, which outlives changes to the model's classes."""
        return type(self).from_state, (self.get_state(),)

    def _new_model(self, blocks: Sequence[Block] | None) -> StackedModel:
        return StackedModel(len(self.arms), self.features, self.forgetting, self._seed, blocks)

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

    def _learn(
        self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray | None
    ) -> None:
        weights = np.ones(len(x)) if weights is None else weights
        for context, arm, reward, weight in zip(
            x, arms.tolist(), rewards.tolist(), weights.tolist(), strict=True
        ):
            if weight > 1 / checks.LARGEST:
                self._model.learn(context, arm, reward, weight)

    def _learn_one(self, x: np.ndarray, arm: int, reward: float) -> None:
        if self._guard and self._guard.first_rows is None:
            x, reward = self._guard.admit_one(x, reward)
            self._model.learn(x, arm, reward, 1.0)
        else:
            super()._learn_one(x, arm, reward)

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        return np.reshape([self._model.expected_rewards(context) for context in x], self._shape(x))

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        self._model.revise(x, arm, old, new)

    def _choice_rule(self, x: np.ndarray) -> ChoiceRule:
        # The model keeps its latest prediction, so several masks for one context cost little.
        return lambda allowed, penalties: self._policy(x, allowed, penalties)[1]

    def _epsilon_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Put the drawn arm first. A ranking goes on in the order of the scores."""
        if self.budget is not None:
            return super()._epsilon_scores(x, allowed)
        scores, probabilities = self._policy(x, allowed, 0.0)
        for row, each in enumerate(self._with_floor(probabilities, allowed)):
            scores[row, sample(each, self.rng.random())] = np.inf
        return scores

    def _choose_one(self, x: np.ndarray) -> int:
        if self.epsilon or self.budget is not None:
            return super()._choose_one(x)
        return sample(
            scores_and_probabilities(self._model, x, np.zeros(len(self.arms)))[1], self.rng.random()
        )

    def _policy(
        self, x: np.ndarray, allowed: np.ndarray | None, penalties: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        scores = np.empty(self._shape(x))
        probabilities = np.empty(scores.shape)
        offsets = masked(np.zeros(scores.shape) - penalties, allowed)
        for row, context in enumerate(x):
            scores[row], probabilities[row] = scores_and_probabilities(self._model, context, offsets[row])
        return scores, probabilities
