"""Stacking: blending the predictors by the errors that they made before they learnt each row."""

import math
from collections.abc import Sequence

import numpy as np

from manyarms_models.compiling import compiled
from manyarms_models.state import Stateful

_MEMORY = 2000  # rewards
_PRIOR_STRENGTH = 30.0
_RIVAL_LOG_ODDS = -2.0


class Stacker(Stateful):
    """The weights minimise wᵀGw + 30 σ² ‖w - p‖² on the simplex, for all arms, with σ² = min(diag G) / W.

    p lies between two blends, `prior` and `rival`, by the posterior odds that their errors so far give them.
    So a blend that is far from `prior`, as on linear rewards, is reached long before the penalty has faded.

    Attributes:
        weights: Each predictor's share of the blend.
        errors: G, the discounted sum of the outer products of the predictors' errors.
        total: W, the discounted weight of those rows.
        blend_error: The discounted sum of the blend's squared errors.
        plain_error: The same for each arm's mean reward, which ignores the context.
    """

    stored = ("weights", "errors", "total", "blend_error", "plain_error")

    def __init__(self, prior: Sequence[float], rival: Sequence[float]) -> None:
        self._priors = np.array([prior, rival])
        self.weights = np.array(prior)
        self.errors = np.zeros((len(prior), len(prior)))
        self.total = 0.0
        self.blend_error = 0.0
        self.plain_error = 0.0

    @property
    def noise(self) -> float:
        """The blend's root mean squared error."""
        return math.sqrt(self.blend_error / self.total) if self.total else 0.0

    def add(self, predictions: np.ndarray, plain: float, reward: float, weight: float, age: float) -> float:
        """Learn from one reward, and return the blend's error.

        Errors are remembered for half of `age`, the weight of all rewards, so early ones fade fast.
        """
        decay = (1 - 1 / min(_MEMORY, age / 2 + 1)) ** min(weight, 1.0)
        self.total = decay * self.total + weight
        error = _learn(
            self.errors, self.weights, self._priors, predictions, reward, weight, decay, self.total
        )
        self.blend_error = decay * self.blend_error + weight * error**2
        self.plain_error = decay * self.plain_error + weight * (plain - reward) ** 2
        return error


@compiled
def _learn(
    errors: np.ndarray,
    shares: np.ndarray,
    priors: np.ndarray,
    predictions: np.ndarray,
    reward: float,
    weight: float,
    decay: float,
    total: float,
) -> float:
    """Update G, and make an exact step between each pair of weights. Return the blend's error before."""
    blend_error = 0.0
    variance = np.inf
    rivals_lead = 0.0
    for i in range(len(shares)):
        error = predictions[i] - reward
        blend_error += shares[i] * error
        for j in range(len(shares)):
            errors[i, j] = decay * errors[i, j] + weight * error * (predictions[j] - reward)
            rivals_lead += errors[i, j] * (priors[0, i] * priors[0, j] - priors[1, i] * priors[1, j])
        variance = min(variance, errors[i, i] / total)
    log_odds = _RIVAL_LOG_ODDS + (rivals_lead / (2 * variance) if variance > 0 else 0.0)
    belief = 0.5 + 0.5 * math.tanh(log_odds / 2)
    penalty = _PRIOR_STRENGTH * variance
    for i in range(len(shares)):
        for j in range(i):
            prior_gap = (1 - belief) * (priors[0, i] - priors[0, j]) + belief * (priors[1, i] - priors[1, j])
            slope = penalty * (shares[i] - shares[j] - prior_gap)
            for k in range(len(shares)):
                slope += (errors[i, k] - errors[j, k]) * shares[k]
            curvature = errors[i, i] + errors[j, j] - 2 * errors[i, j] + 2 * penalty
            if curvature > 0:
                step = min(max(slope / curvature, -shares[j]), shares[i])
                shares[i] -= step
                shares[j] += step
    return blend_error
