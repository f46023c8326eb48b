"""The linear bandit whose candidates change from one decision to the next."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.bandits.base import Budget, Candidates, ChoiceRule, Context, Policy, Scores
from manyarms_models.bandits.exploration import Alpha, Forgetting, as_costs, as_mask, greedy_probabilities
from manyarms_models.bandits.features import Item, nested_context, stable_hash
from manyarms_models.bandits.linear import _kernels
from manyarms_models.bandits.linear._bandit import Kind, LinearBandit, Ridge
from manyarms_models.settings import Probability, checked_settings

if TYPE_CHECKING:
    import torch

_DRAWS = 2**13
_DRAWS_PER_BLOCK = 256


class ParametricBandit(LinearBandit):
    """A linear bandit over candidates that bring their own features. One ridge regression scores them all.

    `ucb` scores a candidate xᵀθ + α σ(x) (Chu et al. 2011). `thompson` draws one θ from N(θ, α²A⁻¹) for
    each decision and scores all its candidates with it.

    Args:
        features: The length of a candidate's vector, or example candidates with named fields.
        kind: The exploration rule.
        alpha: The width of exploration. `"auto"` follows the scale of the rewards, keeps trying neglected
            options, and ignores outliers. A number is in units of reward, and gives the textbook's rule.
        ridge: The strength of the prior that every weight is 0.
        forgetting: With each reward learnt, every earlier one's weight is multiplied by this.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed rows.
        budget: The most that a decision may cost on average. Report each cost to `learn`.
        seed: Seeds Thompson's draws, the floor and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or the bandit would take more than 4 GiB.

    Examples:
        >>> bandit = ParametricBandit(features=2, seed=0)
        >>> bandit.learn([[0.0, 1.0], [1.0, 0.0]], [1.0, 0.0])
        >>> bandit.choose([[1.0, 0.0], [0.0, 1.0]])
        1
    """

    _stacked = False
    _batch_rank = 3

    @checked_settings
    def __init__(
        self,
        features: Any,
        *,
        kind: Kind = "ucb",
        alpha: Alpha = "auto",
        ridge: Ridge = 1.0,
        forgetting: Forgetting = 1.0,
        epsilon: Probability = 0.0,
        budget: Budget = None,
        seed: int | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        super().__init__(features, epsilon, budget, seed)
        self._build(1, device)

    def choose(self, items: Any, allowed: Any = None) -> Any:
        """Choose a candidate.

        Args:
            items: A row for each candidate. A 3-D array is a batch of decisions.
            allowed: The rows to choose from, as a list or a boolean mask; all by default.

        Returns:
            The row's index, or an array of them for a batch.

        Raises:
            ValueError: If `items` is empty or does not fit the features, or `allowed` leaves no row.
        """
        items = self._items(items)
        if items.ndim == 2 and allowed is None:
            return self._choose_one(items)
        rows = self._choose(*self._decisions(items, allowed))
        return rows if items.ndim == 3 else int(rows[0])

    def rank(self, items: Any, k: int | None = None, allowed: Any = None) -> Any:
        """Order the candidates. The first is chosen as by `choose`.

        Args:
            items: A row for each candidate. A 3-D array is a batch of decisions.
            k: How many rows to give; by default all that are allowed.
            allowed: The rows to choose from; all by default.

        Returns:
            A list of indices, best first, or for a batch an array with a row for each decision.

        Raises:
            ValueError: As `choose` does, or if `k` is below 1.
        """
        items = self._items(items)
        rows = self._rank(*self._decisions(items, allowed), k)
        return rows if items.ndim == 3 else rows[0].tolist()

    def probabilities(self, items: Any, allowed: Any = None) -> np.ndarray:
        """Compute each candidate's probability of being chosen. Thompson's is estimated, to about 0.01.

        Args:
            items: A row for each candidate. A 3-D array is a batch of decisions.
            allowed: The rows to choose from; all by default.

        Returns:
            A probability for each row of `items`.

        Raises:
            ValueError: As `choose` does.
        """
        items = self._items(items)
        batch, mask = self._decisions(items, allowed)
        return self._score(batch).probabilities(mask).reshape(items.shape[:-1])

    def expected_rewards(self, items: Any) -> np.ndarray:
        """Predict each candidate's reward, with no exploration bonus.

        Args:
            items: One candidate, a row for each, or a 3-D batch of decisions.

        Returns:
            A reward for each row of `items`.

        Raises:
            ValueError: If `items` does not fit the features.
        """
        items = self._vectors("items", items, (1, 2, 3))
        return self._expected_rewards(items.reshape(-1, 1, self.features)).reshape(items.shape[:-1])

    def learn(
        self, x: Any, reward: ArrayLike, weight: ArrayLike | None = None, cost: ArrayLike | None = None
    ) -> None:
        """Learn the reward of a candidate that was played.

        Args:
            x: The candidate's features, or a batch of candidates.
            reward: What it earned, or one for each row. Higher is better.
            weight: The sample weight, as one number for all rows or one for each row.
            cost: What the decision cost, or one for each row. A bandit with a `budget` needs it.

        Raises:
            ValueError: If an argument does not fit. Nothing is learnt then.
        """
        played = self._vectors("x", x, keep_sentinels=True)
        costs = as_costs(cost, 1 if played.ndim == 1 else len(played), self.budget)
        self._update(played, 0, reward, weight)
        self._remember_columns(x)
        if costs:
            for vector, spent in zip(np.atleast_2d(played), costs, strict=True):
                self.update_cost({}, {"id": stable_hash(vector.tobytes().hex()), "features": vector}, spent)

    def merge(self, other: Self) -> None:
        """Add everything that another bandit has learnt to this bandit.

        Args:
            other: A bandit on the same features.

        Raises:
            ValueError: If the features differ, or either bandit forgets.
        """
        self._require_mergeable(other)
        self._add_sums(other.get_posterior(), [0])

    # The `Policy` interface.

    @property
    def learnt(self) -> int:
        return int(self._model.posterior.on_cpu("counts")[0])

    def check_context(self, context: Any) -> Context:
        return nested_context(context)

    def check_decision(self, x: Any, allowed: Any = None) -> tuple[Context, Candidates, np.ndarray | None]:
        batch, mask = self._decisions(self._items(self._vectors("items", x, (2,))), allowed)
        candidates = [{"id": row, "features": vector} for row, vector in enumerate(batch[0].tolist())]
        return {}, candidates, None if mask is None else mask[0]

    def score(self, context: Context, candidates: Candidates = None, slot_features: Any = None) -> Scores:
        return self._score(self._vectors_of(context, candidates)[None], 0)

    def choose_among(self, context: Context, candidates: Candidates = None, slots: int = 1) -> list[int]:
        rows = self._vectors_of(context, candidates)
        return [self._choose_one(rows)] if slots == 1 else self._rank(rows[None], None, slots)[0].tolist()

    def update_slate(self, context: Context, candidates: Sequence[Item], reward: float) -> None:
        vector = np.sum([self._vector_of(context, each) for each in candidates], axis=0)
        self._update(vector, 0, reward, None)

    def _items(self, items: Any) -> np.ndarray:
        items = self._vectors("items", items, (2, 3))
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

    def _vectors_of(self, context: Context, candidates: Candidates) -> np.ndarray:
        if not candidates:
            raise ValueError("A ParametricBandit has no arms of its own. Give it one or more candidates.")
        rows = np.array([self._vector_of(context, each) for each in candidates])
        return self._guard.without_sentinels(rows)

    def _vector_of(self, context: Context, candidate: Item) -> np.ndarray:
        """Return a candidate's `features`, or else the encoding of its fields and the context's."""
        if isinstance(candidate.get("features"), list | np.ndarray):
            vector = candidate["features"]
        elif self.encoding is not None and isinstance(context, dict):
            unused = {"id"} - set(self.encoding.fields)
            vector = self.encoding.encode(
                context | {name: candidate[name] for name in candidate.keys() - unused}
            )
        else:
            raise ValueError(
                f"The item {candidate['id']!r} needs `features`, a list of {self.features} numbers."
            )
        return checks.as_features("An item's features", vector, self.features, (1,))

    def _stand_in(self) -> tuple[Policy, Sequence[Item]]:
        candidates = [{"id": id, "features": [1.0, id + 1.0]} for id in range(3)]
        return self._stored_class()(**self.arguments() | {"features": 2}), candidates

    def _row_of(self, context: Context, candidate: Item) -> tuple[np.ndarray, int]:
        return self._vector_of(context, candidate), 0

    def _shape(self, x: np.ndarray) -> tuple[int, ...]:
        return x.shape[:2]

    def _played(self, x: np.ndarray, steps: Any, options: Any) -> tuple[np.ndarray, int]:
        return x[steps, options], 0

    def _thompson_scores(self, x: np.ndarray) -> np.ndarray:
        shifts = self._shifts_of_theta(self.rng.standard_normal((len(x), self.features)))
        return self._expected_rewards(x) + (x @ shifts[..., None])[..., 0]

    def _shifts_of_theta(self, noise: np.ndarray) -> np.ndarray:
        """Turn rows of N(0, I) noise into draws from N(0, α²A⁻¹)."""
        self._update_alpha()
        return _kernels.correlate(self._model.alpha * noise, self._model.posterior.on_cpu("inverse")[0])

    def _thompson_rule(self, x: np.ndarray) -> ChoiceRule:
        return functools.partial(self._thompson_probabilities, x)

    def _thompson_probabilities(self, x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Estimate Thompson's probabilities by counting wins over fixed draws of θ.

        One θ scores all candidates, so there is no closed form.
        """
        shifts = self._shifts_of_theta(_quasi_random_normals(self.features))
        wins = np.zeros(offsets.shape)
        for row, (items, means) in enumerate(zip(x, self._expected_rewards(x), strict=True)):
            # Equal rows are scored once, so that they tie exactly.
            distinct, firsts, copies = np.unique(items, axis=0, return_index=True, return_inverse=True)
            for start in range(0, _DRAWS, _DRAWS_PER_BLOCK):
                scores = shifts[start : start + _DRAWS_PER_BLOCK] @ distinct.T + means[firsts]
                scores = scores.take(copies.ravel(), axis=1) + offsets[row]
                wins[row] += greedy_probabilities(scores).sum(axis=0)
        return wins / _DRAWS


@functools.lru_cache(maxsize=4)
def _quasi_random_normals(features: int) -> np.ndarray:
    """Return fixed standard normal points, (draws, features), that are more even than random ones."""
    from scipy.stats import qmc  # slow to import

    return np.ascontiguousarray(qmc.MultivariateNormalQMC(np.zeros(features), seed=0).random(_DRAWS))
