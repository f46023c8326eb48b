"""The linear bandit whose arms have names."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.exploration import best_of_each, masked
from manyarms_models.bandits.linear._bandit import Alpha, Kind, LinearBandit
from manyarms_models.bandits.linear._ridge import check_size
from manyarms_models.bandits.linear._thompson import normal_argmax_probabilities
from manyarms_models.bandits.named import Bandit
from manyarms_models.bandits.vectors import ChoiceRule

if TYPE_CHECKING:
    import torch


class DiscreteBandit(LinearBandit, Bandit):
    """A linear contextual bandit, with one ridge regression for each arm.

    `ucb` scores an arm xᵀθ + α σ(x) (Li et al. 2010), `thompson` draws the score from N(xᵀθ, α²σ(x)²)
    (Agrawal and Goyal 2013), `greedy` takes xᵀθ, and `random` learns but chooses uniformly.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context, which is used as given: add a constant 1 for an intercept. Or
            example contexts, as a DataFrame, a list of dicts, or a dict of lists. Contexts are then dicts
            or DataFrames: numbers are standardised as in the examples, and text is one-hot.
        kind: The exploration rule.
        alpha: The width of exploration, in units of reward. Or `"auto"`, which follows the rewards' mean and
            deviation, so that their unit does not matter.
        ridge: The strength of the prior that every weight is 0.
        forgetting: With each reward learnt, every earlier one's weight is multiplied by this.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed arms.
        seed: Seeds Thompson's draws, the floor and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or the bandit would take more than 4 GiB.

    Example:
        >>> bandit = DiscreteBandit(["news", "sport"], features=2, seed=0)
        >>> bandit.learn([1.0, 0.0], "sport", 1.0)
        >>> bandit.choose([1.0, 0.0])
        'sport'
        >>> bandit.expected_rewards([1.0, 0.0]).tolist()
        [0.0, 0.5]
    """

    _stacked = True

    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        kind: Kind = "ucb",
        alpha: Alpha = 0.25,
        ridge: float = 1.0,
        forgetting: float = 1.0,
        epsilon: float = 0.0,
        seed: int | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        super().__init__(arms, features, epsilon=epsilon, seed=seed)
        self._build(len(self.arms), kind, alpha, ridge, forgetting, device)

    @property
    def pulls(self) -> np.ndarray:
        return self._model.posterior.read("counts")

    def merge(self, other: Self) -> None:
        """Learn all that another bandit has learnt.

        Args:
            other: Its arms are matched by name, and those that only it has are added.

        Raises:
            ValueError: If the features differ, or either bandit forgets.
        """
        self._require_mergeable(other)
        if added := [arm for arm in other.arms if arm not in self._indices]:
            self._resize(range(len(self.arms)), len(added))
            self._name_arms((*self.arms, *added))
        self._add_sums(other, [self._indices[arm] for arm in other.arms])

    def _check_size(self, arms: int) -> None:
        check_size(arms, self.features)

    def _resize(self, kept: Sequence[int], added: int) -> None:
        self._model.restack(kept, added)

    def _choose_one(self, x: np.ndarray) -> int:
        model = self._model
        if self._is_plain_ucb and (best := model.posterior.best_arm(x, model.alpha)) >= 0:
            return best
        return super()._choose_one(x)

    def _choose(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if not self._is_plain_ucb or allowed is not None:
            return super()._choose(x, allowed)
        best = self._model.posterior.best_arms(x, self._model.alpha)
        if (unclear := best < 0).any():
            best[unclear] = best_of_each(self._scores(x[unclear]), self.rng)
        return best

    def _thompson_scores(self, x: np.ndarray) -> np.ndarray:
        return self._model.draw_scores(x)

    def _thompson_rule(self, x: np.ndarray) -> ChoiceRule:
        means = self._expected_rewards(x)
        deviations = self._model.alpha * self._model.posterior.deviations(x)
        return lambda allowed: normal_argmax_probabilities(masked(means, allowed), deviations)
