"""The bandit without settings."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.auto._model import StackedModel
from manyarms_models.bandits.auto._policy import scores_and_probabilities
from manyarms_models.bandits.exploration import mix_with_uniform, sample
from manyarms_models.bandits.named import Bandit
from manyarms_models.bandits.vectors import ChoiceRule
from manyarms_models.state import State

_MAX_ENTRIES = 2**27
_MAX_ARMS = 100_000


class AutoBandit(Bandit):
    """A contextual bandit that needs no tuning. Neither the rewards' unit nor the features' matters to it.

    Each arm has three ridge regressions, an online random forest and a local Gaussian process. They are
    blended by how well each has predicted rewards before learning them. The arm is then drawn by inverse-gap
    weighting, so every allowed arm has a chance, and `probabilities` gives it exactly.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context, which needs no scaling and no constant. Or example contexts, as a
            DataFrame, a list of dicts, or a dict of lists. Contexts are then dicts or DataFrames.
        forgetting: With each reward learnt, every earlier one's weight is multiplied by this.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed arms.
        seed: Seeds the choices and the forest.

    Raises:
        ValueError: If an argument is out of range, or arms × features² is over 2²⁷.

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

    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        forgetting: float = 1.0,
        epsilon: float = 0.0,
        seed: int | None = None,
    ) -> None:
        super().__init__(arms, features, epsilon=epsilon, seed=seed)
        self.forgetting = checks.forgetting(forgetting)
        self._model = StackedModel(len(self.arms), self.features, self.forgetting, self._seed)

    @property
    def pulls(self) -> np.ndarray:
        return np.array([rows.seen for rows in self._model.rows])

    def get_posterior(self) -> State:
        return self._model.get_state()

    def set_posterior(self, posterior: State) -> None:
        self._model.set_state(posterior)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the stored state, so it outlives changes to the model's classes."""
        return type(self).from_state, (self.get_state(),)

    def _check_size(self, arms: int) -> None:
        if arms > _MAX_ARMS or arms * self.features**2 > _MAX_ENTRIES:
            raise ValueError(
                f"{arms:,} arm(s) with {self.features:,} features are too many: the limits are {_MAX_ARMS:,} "
                f"arms, and arms × features² of {_MAX_ENTRIES:,}. Use fewer arms or features."
            )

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
        self._model.learn(x, arm, float(reward), 1.0)

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        return np.reshape([self._model.expected_rewards(context) for context in x], self._shape(x))

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        self._model.revise(x, arm, old, new)

    def _choice_rule(self, x: np.ndarray) -> ChoiceRule:
        return lambda allowed: self._policy(x, allowed)[1]  # the model keeps its latest prediction

    def _epsilon_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """The drawn arm comes first, and a ranking goes on in the order of the scores."""
        scores, probabilities = self._policy(x, allowed)
        if self.epsilon:
            mix_with_uniform(probabilities, self.epsilon, allowed)
        for row, uniform in enumerate(self.rng.random(len(x)).tolist()):
            scores[row, sample(probabilities[row], uniform)] = np.inf
        return scores

    def _choose_one(self, x: np.ndarray) -> int:
        if self.epsilon:
            return super()._choose_one(x)
        _, probabilities = scores_and_probabilities(self._model, x, np.full(len(self.arms), True))
        return sample(probabilities, self.rng.random())

    def _policy(self, x: np.ndarray, allowed: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        scores = np.empty(self._shape(x))
        probabilities = np.empty(scores.shape)
        allowed = np.ones(scores.shape, bool) if allowed is None else allowed
        for row in range(len(x)):
            scores[row], probabilities[row] = scores_and_probabilities(self._model, x[row], allowed[row])
        return scores, probabilities
