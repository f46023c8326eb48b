"""Stacking: blending the predictors by the errors that they made before they learnt each row."""

import math
from collections.abc import Sequence

import numpy as np

from manyarms_models.auto._part import Part
from manyarms_models.compiling import compiled

_MEMORY = 2000  # rewards
_PRIOR_STRENGTH = 20.0


class Stacker(Part):
    """The weights minimise wᵀGw + (20 / W) min(diag G) ‖w - prior‖² on the simplex, for all arms.

    Attributes:
        weights: Each predictor's share of the blend.
        errors: G, the discounted sum of the outer products of the predictors' errors.
        total: W, the discounted weight of those rows.
        blend_error: The discounted sum of the blend's squared errors.
        plain_error: The same for each arm's mean reward, which ignores the context.
    """

    stored = ("weights", "errors", "total", "blend_error", "plain_error")

    def __init__(self, prior: Sequence[float]) -> None:
        self._prior = np.array(prior)
        self.weights = np.array(prior)
        self.errors = np.zeros((len(prior), len(prior)))
        self.total = 0.0
        self.blend_error = 0.0
        self.plain_error = 0.0

    @property
    def noise(self) -> float:
        """The blend's root mean squared error."""
        return math.sqrt(self.blend_error / self.total) if self.total else 0.0

    def add(self, predictions: np.ndarray, plain: float, reward: float, weight: float, age: float) -> None:
        """Early errors fade fast: the memory is half of `age`, the weight of all rewards, up to a limit."""
        decay = (1 - 1 / min(_MEMORY, age / 2 + 1)) ** min(weight, 1.0)
        self.total = decay * self.total + weight
        error = _step(
            self.errors,
            self.weights,
            self._prior,
            predictions,
            reward,
            weight,
            decay,
            _PRIOR_STRENGTH / self.total,
        )
        self.blend_error = decay * self.blend_error + weight * error**2
        self.plain_error = decay * self.plain_error + weight * (plain - reward) ** 2


@compiled
def _step(
    errors: np.ndarray,
    shares: np.ndarray,
    prior: np.ndarray,
    predictions: np.ndarray,
    reward: float,
    weight: float,
    decay: float,
    strength: float,
) -> float:
    """Update G, and make one sweep of exact steps between pairs of weights. Gives the blend's error."""
    size = len(shares)
    blend_error = 0.0
    least = np.inf
    for i in range(size):
        blend_error += shares[i] * (predictions[i] - reward)
        for j in range(size):
            errors[i, j] = decay * errors[i, j] + weight * (predictions[i] - reward) * (
                predictions[j] - reward
            )
        least = min(least, errors[i, i])
    penalty = strength * least
    for i in range(size):
        for j in range(i):
            slope = penalty * (shares[i] - prior[i] - shares[j] + prior[j])
            for k in range(size):
                slope += (errors[i, k] - errors[j, k]) * shares[k]
            curvature = errors[i, i] + errors[j, j] - 2 * errors[i, j] + 2 * penalty
            if curvature > 0:
                step = min(max(slope / curvature, -shares[j]), shares[i])
                shares[i] -= step
                shares[j] += step
    return blend_error
