"""The bandit whose arms have names."""

import reprlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from manyarms_models.linear._bandit import Kind, LinearBandit, best_of, best_of_each, only
from manyarms_models.linear._chances import normal_chances
from manyarms_models.linear._inputs import as_features, as_labels, as_mask, as_reward
from manyarms_models.state import State

Arm: TypeAlias = int | str


class DiscreteBandit(LinearBandit):
    """One context a decision, and one ridge regression for each arm.

    `ucb` scores an arm xᵀθ + α σ(x) (Li et al. 2010), `thompson` draws the score from N(xᵀθ, α²σ(x)²)
    (Agrawal and Goyal 2013), `greedy` takes xᵀθ, and `random` learns but ignores what it knows.

    `x` is one context or a batch of them. `allowed` lists the arms that one call may choose from.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context, which is used as given: add a constant 1 for an intercept. Or
            example contexts, as a DataFrame, a list of dicts, or a dict of lists. Contexts are then dicts
            or DataFrames: numbers are standardised as in the examples, and text is one-hot.
        kind: The exploration rule.
        alpha: The width of exploration, in units of reward.
        ridge: The strength of the prior that every weight is 0.
        forgetting: With each reward learnt, every earlier one's weight is multiplied by this.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed arms.
        seed: Seeds Thompson's draws, the floor and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.
    """

    def __init__(
        self,
        arms: int | Iterable[Arm],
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
        names = checked_names(arms) if isinstance(arms, Iterable) else None
        count: Any = arms if names is None else len(names)
        super().__init__(
            features,
            kind,
            forgetting,
            epsilon,
            alpha=alpha,
            lambda_=ridge,
            arms=count,
            seed=seed,
            device=device,
        )
        self._name_arms(names or tuple(range(count)), numbered=names is None)

    def choose(self, x: Any, allowed: Any = None) -> Any:
        """The arm to play for a context, or an array of arms for a batch."""
        regression = self.regression
        x = as_features("x", self.encoding.encode(x) if self.encoding else x, regression.feature_dim, (1, 2))
        if allowed is not None or self.epsilon:
            best = self._choices(*self._decisions(x, allowed))
            return self._names[best] if x.ndim == 2 else self.arms[best[0]]
        if x.ndim == 2:
            return self._names[self._choose_each(x)]
        if self.kind == "ucb" and (sole := regression.posterior.sole_best_bound(x, regression.alpha)) >= 0:
            return self.arms[sole]
        return self.arms[best_of(self._scores(x[None])[0], regression.rng)]

    def rank(self, x: Any, k: int | None = None, allowed: Any = None) -> Any:
        """The best `k` arms, or all, as a list or a row for each context. The first is as `choose` picks."""
        x = self._contexts(x)
        batch, mask = self._decisions(x, allowed)
        names = self._names[self._rankings(batch, len(self.arms), k, mask)]
        return names if x.ndim == 2 else names[0].tolist()

    def probabilities(self, x: Any, allowed: Any = None) -> np.ndarray:
        """Each arm's chance of being chosen, in the order of `arms`. It draws no random number."""
        x = self._contexts(x)
        batch, mask = self._decisions(x, allowed)
        chances = self._chances(batch, len(self.arms), mask)
        return chances if x.ndim == 2 else chances[0]

    def learn(self, x: Any, arm: Arm | ArrayLike, reward: ArrayLike, weight: ArrayLike | None = None) -> None:
        """Learn the reward that an arm earned in a context, as if `weight` times. A batch has one a row."""
        regression = self.regression
        x = as_features("x", self.encoding.encode(x) if self.encoding else x, regression.feature_dim, (1, 2))
        if x.ndim == 2:
            self._learn(x, self._all_indices(as_labels(arm, len(x))), reward, weight)
        elif weight is None and self.forgetting == 1:
            regression.posterior.learn_row(x, as_reward(reward), self._index(arm))
        else:
            self._learn(x[None], np.array([self._index(arm)]), reward, weight)

    def add_arm(self, arm: Arm) -> None:
        """Add an arm that knows nothing, after the others."""
        names = checked_names([*self.arms, arm])
        self.regression.restack(range(len(self.arms)), 1)
        self._name_arms(names)

    def remove_arm(self, arm: Arm) -> None:
        """Remove an arm and all that it has learnt."""
        gone = self._index(arm)
        if len(self.arms) == 1:
            raise ValueError(f"{arm!r} is the only arm. Add another before removing it.")
        self.regression.restack([index for index in range(len(self.arms)) if index != gone], 0)
        self._name_arms(self.arms[:gone] + self.arms[gone + 1 :])

    def merge(self, other: Self) -> None:
        """Learn all that another bandit has learnt. Arms are matched by name, and its others are added."""
        self._require_mergeable(other)
        if added := [arm for arm in other.arms if arm not in self._indices]:
            self.regression.restack(range(len(self.arms)), len(added))
            self._name_arms((*self.arms, *added))
        self.regression.add_sums(other.regression, [self._indices[arm] for arm in other.arms])

    def _name_arms(self, names: tuple[Arm, ...], *, numbered: bool = False) -> None:
        self.arms = names
        self._indices = {name: index for index, name in enumerate(names)}
        self._names = np.array(names, dtype=None if numbered else object)

    def _contexts(self, x: Any) -> np.ndarray:
        return as_features("x", self.encoding.encode(x) if self.encoding else x, self.features, (1, 2))

    def _decisions(self, x: np.ndarray, allowed: Any) -> tuple[np.ndarray, np.ndarray | None]:
        batch = x if x.ndim == 2 else x[None]
        return batch, as_mask(allowed, (len(batch), len(self.arms)), self._index)

    def _choose_each(self, x: np.ndarray) -> np.ndarray:
        regression = self.regression
        if self.kind != "ucb":
            return best_of_each(self._scores(x), regression.rng)
        best = regression.posterior.clear_best_bounds(x, regression.alpha)
        if (unclear := best < 0).any():
            best[unclear] = best_of_each(self._scores(x[unclear]), regression.rng)
        return best

    def _scores(self, x: np.ndarray) -> np.ndarray:
        regression = self.regression
        if self.kind == "thompson":
            return regression.draw_scores(x)
        if self.kind == "greedy":
            return regression.posterior.means(x)
        return self._bounds(x) if self.kind == "ucb" else regression.rng.random((len(x), len(self.arms)))

    def _thompson_chances(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        posterior = self.regression.posterior
        return normal_chances(only(allowed, posterior.means(x)), self.alpha * posterior.deviations(x))

    def _index(self, arm: Any) -> int:
        try:
            return self._indices[arm]
        except (KeyError, TypeError):
            if isinstance(arm, np.ndarray | torch.Tensor) and arm.ndim == 0:
                return self._index(arm.item())
            raise ValueError(f"Unknown arm {arm!r}. The arms are {reprlib.repr(self.arms)}.") from None

    def _all_indices(self, arms: list[Any]) -> np.ndarray:
        try:
            return np.fromiter(map(self._indices.__getitem__, arms), np.int64, len(arms))
        except (KeyError, TypeError):
            return np.array([self._index(arm) for arm in arms], np.int64)

    def _arguments(self) -> State:
        numbered = self._names.dtype != object
        return {"arms": len(self.arms) if numbered else list(self.arms)} | super()._arguments()


def allowed_mask(bandit: DiscreteBandit, allowed: Any) -> np.ndarray | None:
    """One decision's `allowed`, as a boolean for each arm."""
    mask = as_mask(allowed, (1, len(bandit.arms)), bandit._index)
    return None if mask is None else mask[0]


def checked_names(arms: Iterable[Any]) -> tuple[Arm, ...]:
    if isinstance(arms, str | set | frozenset):
        raise ValueError(f"arms is {arms!r}; give their number, or a list of their names.")
    names: dict[Arm, None] = {}
    for name in arms:
        if isinstance(name, bool) or not isinstance(name, str | Integral):
            raise ValueError(f"The arm {name!r} needs a name that is text or a whole number.")
        if name in names:
            raise ValueError(f"The arm {name!r} is named twice.")
        names[str(name) if isinstance(name, str) else int(name)] = None
    return tuple(names)
