"""The bandit whose candidates change from one decision to the next."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from manyarms_models.linear._bandit import Kind, LinearBandit, best_of, best_of_each
from manyarms_models.linear._inputs import as_features, as_reward, as_rewards
from manyarms_models.linear._regression import OnlineLinearRegression


class ParametricBandit(LinearBandit):
    """Candidates bring their own features, and one ridge regression scores them all.

    `ucb` scores a candidate xᵀθ + α σ(x) (Chu et al. 2011). `thompson` draws one θ from N(θ, α²A⁻¹) for
    each decision and scores all its candidates with it. The arguments are those of `DiscreteBandit`.
    """

    def __init__(
        self,
        features: int,
        *,
        kind: Kind = "ucb",
        alpha: float = 0.25,
        ridge: float = 1.0,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(kind, OnlineLinearRegression(features, alpha, ridge, seed=seed, device=device))

    def choose(self, items: ArrayLike) -> Any:
        """The row to play of (candidates, features), or an array of rows for a 3-D batch of decisions."""
        regression = self.regression
        items = as_features("items", items, regression.feature_dim, (2, 3))
        if items.shape[-2] == 0:
            raise ValueError("items is empty; a decision needs at least one candidate.")
        if items.ndim == 3:
            return best_of_each(self._scores(items), regression.rng)
        if (
            self.kind == "ucb"
            and (best := regression.posterior.sole_best_candidate(items, regression.alpha)) >= 0
        ):
            return best
        return best_of(self._scores(items[None])[0], regression.rng)

    def learn(self, x: ArrayLike, reward: ArrayLike) -> None:
        """Learn the reward of the candidate that was played. A 2-D `x` takes one reward a row."""
        x = as_features("x", x, self.features, (1, 2))
        if x.ndim == 1:
            self.regression.posterior.learn_row(x, as_reward(reward), 0)
        else:
            self.regression.posterior.learn_rows(x, as_rewards(reward, len(x)), np.zeros(len(x), np.int64))

    def _scores(self, items: np.ndarray) -> np.ndarray:
        regression = self.regression
        rows = items.reshape(-1, regression.feature_dim)
        if self.kind == "ucb":
            scores = regression.posterior.scores(rows, regression.alpha)
        elif self.kind == "thompson":
            scores = regression.draw_ranked(items)
        elif self.kind == "greedy":
            scores = regression.posterior.means(rows)
        else:
            scores = regression.rng.random(len(rows))
        return scores.reshape(items.shape[:2])
