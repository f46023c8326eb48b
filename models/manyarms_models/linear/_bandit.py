"""What the discrete and the parametric bandit share."""

from typing import Literal, Self, get_args

import numpy as np
import torch

from manyarms_models import checks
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


class LinearBandit:
    """An exploration rule, `kind`, on top of a reward model, `regression`."""

    def __init__(self, kind: Kind, regression: OnlineLinearRegression) -> None:
        checks.one_of("kind", kind, KINDS)
        self.kind = kind
        self.regression = regression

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
            "posterior": self.regression.get_arrays(),
            "rng": self.regression.rng.bit_generator.state,
        }

    @classmethod
    def from_state(cls, state: State, *, device: str | torch.device = "cpu") -> Self:
        arguments = state["arguments"] | {"device": device}
        bandit = cls(**arguments)
        bandit.regression.set_arrays(state["posterior"])
        bandit.regression.rng.bit_generator.state = state["rng"]
        return bandit

    def _arguments(self) -> State:
        return {"features": self.features, "kind": self.kind, "alpha": self.alpha, "ridge": self.ridge}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"
