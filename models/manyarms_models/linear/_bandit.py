"""What the discrete and the parametric bandit share."""

from abc import ABC, abstractmethod
from numbers import Number
from typing import Any, Literal, Self, get_args

import numpy as np
import torch

from manyarms_models import checks
from manyarms_models.features import Encoding
from manyarms_models.linear._chances import mix_with_uniform, shares_of_best
from manyarms_models.linear._inputs import as_rewards, as_weights
from manyarms_models.linear._kernels import sole_best, sole_bests
from manyarms_models.linear._regression import OnlineLinearRegression
from manyarms_models.state import State

Kind = Literal["ucb", "thompson", "greedy", "random"]
KINDS: tuple[Kind, ...] = get_args(Kind)


def best_of(scores: np.ndarray, rng: np.random.Generator) -> int:
    """The index of the highest score. Ties fall at random, so that the order of arms means nothing."""
    best = sole_best(scores)
    if best >= 0:
        return best
    tied = np.flatnonzero(scores == scores.max())
    return int(tied[rng.integers(len(tied))])


def best_of_each(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    best = sole_bests(scores)
    for row in np.flatnonzero(best < 0):
        best[row] = best_of(scores[row], rng)
    return best


def only(allowed: np.ndarray | None, scores: np.ndarray) -> np.ndarray:
    return scores if allowed is None else np.where(allowed, scores, -np.inf)


class LinearBandit(ABC):
    """An exploration rule, `kind`, on top of a reward model, `regression`.

    Its own methods take a checked batch of decisions, and `allowed` as a mask (decisions, options) or `None`.
    """

    def __init__(
        self, features: Any, kind: Kind, forgetting: float, epsilon: float, **regression: Any
    ) -> None:
        checks.one_of("kind", kind, KINDS)
        self.kind = kind
        self.forgetting = checks.number("forgetting", forgetting, at_most=1)
        if self.forgetting <= 0:
            raise ValueError(f"forgetting is {forgetting!r}; it must be above 0. Give 1 to forget nothing.")
        self.epsilon = checks.number("epsilon", epsilon, at_least=0, at_most=1)
        self.encoding: Encoding | None = None
        if not isinstance(features, Number):
            self.encoding = features if isinstance(features, Encoding) else Encoding.of(features)
            features = self.encoding.width
        self.regression = OnlineLinearRegression(features, **regression)

    @property
    def features(self) -> int:
        return self.regression.feature_dim

    @property
    def alpha(self) -> float:
        return self.regression.alpha

    @property
    def ridge(self) -> float:
        return self.regression.lambda_

    def get_state(self) -> State:
        """Everything that `from_state` needs to go on with identical choices."""
        return {
            "arguments": self._arguments(),
            "encoding": self.encoding and self.encoding.recipe,
            "posterior": self.regression.get_arrays(),
            "rng": self.regression.rng.bit_generator.state,
        }

    @classmethod
    def from_state(cls, state: State, *, device: str | torch.device = "cpu") -> Self:
        arguments = state["arguments"] | {"device": device}
        if state.get("encoding"):
            arguments["features"] = Encoding(state["encoding"])
        bandit = cls(**arguments)
        bandit.regression.set_arrays(state["posterior"])
        bandit.regression.rng.bit_generator.state = state["rng"]
        return bandit

    @abstractmethod
    def _scores(self, x: np.ndarray) -> np.ndarray:
        """What `kind` ranks by, shaped (decisions, options)."""

    @abstractmethod
    def _thompson_chances(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray: ...

    def _floored_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        scores = self._scores(x)
        rng = self.regression.rng
        if self.epsilon:
            at_random = rng.random(len(scores)) < self.epsilon
            scores[at_random] = rng.random((int(at_random.sum()), scores.shape[1]))
        return only(allowed, scores)

    def _choices(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        return best_of_each(self._floored_scores(x, allowed), self.regression.rng)

    def _rankings(self, x: np.ndarray, options: int, k: int | None, allowed: np.ndarray | None) -> np.ndarray:
        fewest = options if allowed is None else int(allowed.sum(axis=1).min(initial=options))
        k = fewest if k is None else min(fewest, checks.whole_number("k", k, at_least=1))
        scores = self._floored_scores(x, allowed)
        return np.lexsort((self.regression.rng.random(scores.shape), -scores))[:, :k]

    def _chances(self, x: np.ndarray, options: int, allowed: np.ndarray | None) -> np.ndarray:
        if self.kind == "thompson" and self.alpha:
            chances = self._thompson_chances(x, allowed)
        elif self.kind == "random":
            chances = shares_of_best(only(allowed, np.zeros((len(x), options))))
        else:
            chances = shares_of_best(only(allowed, self._bounds(x)))
        if self.epsilon:
            mix_with_uniform(chances, self.epsilon, allowed)
        return chances

    def _bounds(self, x: np.ndarray) -> np.ndarray:
        """The scores of `ucb`, or for any other kind the expected rewards, shaped (decisions, options)."""
        posterior = self.regression.posterior
        rows = x if x.ndim == 2 else x.reshape(-1, self.features)
        bounds = posterior.scores(rows, self.alpha) if self.kind == "ucb" else posterior.means(rows)
        return bounds.reshape(x.shape[:2]) if x.ndim == 3 else bounds

    def _learn(self, x: np.ndarray, arms: np.ndarray, reward: Any, weight: Any) -> None:
        rewards = as_rewards(reward, len(x))
        if weight is not None:
            roots = np.sqrt(as_weights(weight, len(x)))
            x = x * roots[:, None]
            rewards = rewards * roots
        if self.forgetting == 1:
            self.regression.posterior.learn_rows(x, rewards, arms)
        elif len(x):
            self.regression.posterior.learn_forgetting(x, rewards, arms, self.forgetting)

    def _require_mergeable(self, other: Any) -> None:
        if type(other) is not type(self) or other is self:
            raise ValueError(f"A {type(self).__name__} merges with another {type(self).__name__} only.")
        if self.forgetting < 1 or other.forgetting < 1:
            raise ValueError("Bandits that forget cannot be merged: their sums have aged apart.")
        recipes = [bandit.encoding and bandit.encoding.recipe for bandit in (self, other)]
        if self.features != other.features or recipes[0] != recipes[1]:
            raise ValueError("The bandits have different features. Build both from the same ones.")

    def _arguments(self) -> State:
        names = ("features", "kind", "alpha", "ridge", "forgetting", "epsilon")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"
