"""The bandit with a fixed set of arms."""

import reprlib
from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from manyarms_models.linear._bandit import Kind, LinearBandit, best_of, best_of_each
from manyarms_models.linear._inputs import as_features, as_labels, as_reward, as_rewards
from manyarms_models.linear._regression import OnlineLinearRegression
from manyarms_models.state import State

Arm: TypeAlias = int | str


class DiscreteBandit(LinearBandit):
    """One context a decision, and one ridge regression for each arm.

    `ucb` scores an arm xᵀθ + α σ(x) (Li et al. 2010), `thompson` draws the score from N(xᵀθ, α²σ(x)²)
    (Agrawal and Goyal 2013), `greedy` takes xᵀθ, and `random` learns but ignores what it knows.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context. It is used as given: add a constant 1 for an intercept.
        kind: The exploration rule.
        alpha: The width of exploration, in units of reward.
        ridge: The strength of the prior that every weight is 0.
        seed: Seeds Thompson's draws and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.
    """

    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: int,
        *,
        kind: Kind = "ucb",
        alpha: float = 0.25,
        ridge: float = 1.0,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        names = _checked_names(arms) if isinstance(arms, Iterable) else None
        count: Any = arms if names is None else len(names)
        super().__init__(
            kind, OnlineLinearRegression(features, alpha, ridge, arms=count, seed=seed, device=device)
        )
        self.arms: tuple[Arm, ...] = names or tuple(range(count))
        self._indices = {name: index for index, name in enumerate(self.arms)}
        self._names = np.array(self.arms, dtype=None if names is None else object)

    def choose(self, x: ArrayLike) -> Any:
        """The arm to play for a context, or an array of arms for a 2-D batch of them."""
        regression = self.regression
        x = as_features("x", x, regression.feature_dim, (1, 2))
        if x.ndim == 2:
            return self._names[self._choose_each(x)]
        if self.kind == "ucb" and (best := regression.posterior.sole_best_bound(x, regression.alpha)) >= 0:
            return self.arms[best]
        return self.arms[best_of(self._scores(x[None])[0], regression.rng)]

    def learn(self, x: ArrayLike, arm: Arm | ArrayLike, reward: ArrayLike) -> None:
        """Learn the reward that an arm earned in a context. A 2-D `x` takes an arm and a reward a row."""
        regression = self.regression
        x = as_features("x", x, regression.feature_dim, (1, 2))
        if x.ndim == 1:
            regression.posterior.learn_row(x, as_reward(reward), self._index(arm))
        else:
            indices = self._all_indices(as_labels(arm, len(x)))
            regression.posterior.learn_rows(x, as_rewards(reward, len(x)), indices)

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
        if self.kind == "ucb":
            return regression.posterior.scores(x, regression.alpha)
        if self.kind == "thompson":
            return regression.draw_scores(x)
        if self.kind == "greedy":
            return regression.posterior.means(x)
        return regression.rng.random((len(x), len(self.arms)))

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


def _checked_names(arms: Iterable[Any]) -> tuple[Arm, ...]:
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
