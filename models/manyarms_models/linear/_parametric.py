"""The bandit whose candidates change from one decision to the next."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.linear._bandit import Kind, LinearBandit, best_of, only
from manyarms_models.linear._chances import even_normals, shares_of_best
from manyarms_models.linear._inputs import as_features, as_mask, as_reward

_DRAWS_AT_ONCE = 256


class ParametricBandit(LinearBandit):
    """Candidates bring their own features, and one ridge regression scores them all.

    `ucb` scores a candidate xᵀθ + α σ(x) (Chu et al. 2011). `thompson` draws one θ from N(θ, α²A⁻¹) for
    each decision and scores all its candidates with it. The arguments are those of `DiscreteBandit`.

    `items` has a row for each candidate, and a 3-D array is a batch of decisions. `allowed` lists rows.
    """

    def __init__(
        self,
        features: Any,
        *,
        kind: Kind = "ucb",
        alpha: float = 0.25,
        ridge: float = 1.0,
        forgetting: float = 1.0,
        epsilon: float = 0.0,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(
            features, kind, forgetting, epsilon, alpha=alpha, lambda_=ridge, seed=seed, device=device
        )

    def choose(self, items: Any, allowed: Any = None) -> Any:
        """The row to play, or an array of rows for a batch of decisions."""
        regression = self.regression
        items = self._items(items)
        if items.ndim == 3 or allowed is not None or self.epsilon:
            rows = self._choices(*self._decisions(items, allowed))
            return rows if items.ndim == 3 else int(rows[0])
        if (
            self.kind == "ucb"
            and (best := regression.posterior.sole_best_candidate(items, regression.alpha)) >= 0
        ):
            return best
        return best_of(self._scores(items[None])[0], regression.rng)

    def rank(self, items: Any, k: int | None = None, allowed: Any = None) -> Any:
        """A list of the best `k` rows, or of all. The first is chosen as by `choose`."""
        items = self._items(items)
        batch, mask = self._decisions(items, allowed)
        rows = self._rankings(batch, batch.shape[1], k, mask)
        return rows if items.ndim == 3 else rows[0].tolist()

    def probabilities(self, items: Any, allowed: Any = None) -> np.ndarray:
        """Each row's chance of being chosen. For `thompson` it is estimated, to within about 0.01."""
        items = self._items(items)
        batch, mask = self._decisions(items, allowed)
        return self._chances(batch, batch.shape[1], mask).reshape(items.shape[:-1])

    def learn(self, x: Any, reward: ArrayLike, weight: ArrayLike | None = None) -> None:
        """Learn the reward of the candidate that was played. A 2-D `x` takes one reward a row."""
        regression = self.regression
        x = as_features("x", self.encoding.encode(x) if self.encoding else x, regression.feature_dim, (1, 2))
        if x.ndim == 1 and weight is None and self.forgetting == 1:
            regression.posterior.learn_row(x, as_reward(reward), 0)
        else:
            x = np.atleast_2d(x)
            self._learn(x, np.zeros(len(x), np.int64), reward, weight)

    def merge(self, other: Self) -> None:
        """Learn all that another bandit has learnt."""
        self._require_mergeable(other)
        self.regression.add_sums(other.regression, [0])

    def _items(self, items: Any) -> np.ndarray:
        items = self.encoding.encode(items) if self.encoding else items
        items = as_features("items", items, self.regression.feature_dim, (2, 3))
        if items.shape[-2] == 0:
            raise ValueError("items is empty; a decision needs at least one candidate.")
        return items

    def _decisions(self, items: np.ndarray, allowed: Any) -> tuple[np.ndarray, np.ndarray | None]:
        batch = items if items.ndim == 3 else items[None]

        def index(row: Any) -> int:
            if checks.whole_number("An allowed row", row, at_least=0) >= batch.shape[1]:
                raise ValueError(f"An allowed row is {row}, but items has {batch.shape[1]} row(s).")
            return row

        return batch, as_mask(allowed, batch.shape[:2], index)

    def _scores(self, x: np.ndarray) -> np.ndarray:
        if self.kind == "thompson":
            return self.regression.draw_ranked(x).reshape(x.shape[:2])
        return self.regression.rng.random(x.shape[:2]) if self.kind == "random" else self._bounds(x)

    def _thompson_chances(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """One θ ties the candidates' scores together, so there is no closed form. The draws are fixed."""
        thetas = self.regression.posterior.draw_weights(0, self.alpha * even_normals(self.features))
        chances = np.zeros(x.shape[:2])
        for row, items in enumerate(x):
            distinct, copies = np.unique(items, axis=0, return_inverse=True)  # so that equal rows tie exactly
            for start in range(0, len(thetas), _DRAWS_AT_ONCE):
                scores = (thetas[start : start + _DRAWS_AT_ONCE] @ distinct.T).take(copies.ravel(), axis=1)
                chances[row] += shares_of_best(only(None if allowed is None else allowed[row], scores)).sum(0)
        return chances / len(thetas)
