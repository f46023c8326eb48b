"""Three ridge regressions for each arm, from a weak penalty to a strong one."""

import math
from collections.abc import Sequence

import numpy as np

from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.auto._statistics import CLIP, RewardStats, Scaler
from manyarms_models.bandits.linear import _kernels
from manyarms_models.compiling import compiled
from manyarms_models.state import Stateful

PENALTIES = (0.05, 1.0, 30.0)
"""On the slopes, as multiples of the number of features. The intercept's is 1, about the mean reward."""


class Ridges(Stateful):
    """The sums are of raw features, so `refit` can solve them exactly for any standardisation.

    A penalty λ on the slopes is a penalty of 1 on features that are divided by √λ. That is how all three run
    on the kernels of the linear bandits. Rows have a constant 1 first.

    Attributes:
        gram: Σ w x xᵀ, (arms, packed).
        moment: Σ w r x, (arms, 1 + features).
        inverse: A⁻¹, (arms, ridges, packed).
        theta: (arms, ridges, 1 + features).
        shrinks: Each ridge's 1 / √λ.
    """

    stored = ("gram", "moment", "inverse", "theta", "shrinks")

    def __init__(self, arms: int, features: int) -> None:
        size = features + 1
        self.gram = np.zeros((arms, (size // 2 + 1) * size))
        self.moment = np.zeros((arms, size))
        self.inverse = np.zeros((arms, len(PENALTIES), self.gram.shape[1]))
        self.inverse[..., :size] = 1
        self.theta = np.zeros((arms, len(PENALTIES), size))
        self.shrinks = np.ones(len(PENALTIES))

    def prepare(self, x: np.ndarray, standardized: np.ndarray, squashed: np.ndarray) -> np.ndarray:
        return standardized

    def predict(self, standardized: np.ndarray, rewards: RewardStats, out: np.ndarray) -> np.ndarray:
        """Write the predictions to the first columns of `out`. Return the weakest ridge's √(xᵀA⁻¹x) by arm.

        Predictions are clipped to a plausible range, or one outlying context would dominate the stacking.
        """
        return _predict(
            standardized, rewards.mean, *rewards.plausible, self.inverse, self.theta, self.shrinks, out
        )

    def add(
        self,
        x: np.ndarray,
        standardized: np.ndarray,
        scaler: Scaler,
        arm: int,
        reward: float,
        weight: float,
        prior: float,
    ) -> bool:
        """Learn a row. True means that it was too far out for an update, and `refit` must follow."""
        _add_raw(x, scaler.origin, reward, weight, self.gram[arm], self.moment[arm])
        return _update(standardized, reward, weight, self.inverse[arm], self.theta[arm], self.shrinks)

    def shift_reward(
        self, x: np.ndarray, standardized: np.ndarray, scaler: Scaler, arm: int, change: float
    ) -> None:
        """Add `change` to the weighted reward of a row that was learnt."""
        self.moment[arm] += change * np.append(1.0, x - scaler.origin)
        for ridge, shrink in enumerate(self.shrinks.tolist()):
            row = _shrunk(standardized, shrink, change)
            self.theta[arm, ridge] += _kernels.solve_packed(self.inverse[arm, ridge], row)

    def refit(self, scaler: Scaler, discount: float) -> None:
        self.gram *= discount
        self.moment *= discount
        self.shrinks = 1 / np.sqrt(np.multiply(PENALTIES, np.count_nonzero(scaler.gain) or 1))
        size = self.moment.shape[1]
        rows, columns = _kernels.packed_indices(size)
        upper = np.minimum(rows, columns), np.maximum(rows, columns)
        centre = np.append(0.0, scaler.centre)
        gains = np.column_stack([np.ones(len(PENALTIES)), np.outer(self.shrinks, scaler.gain)])
        products = gains[:, rows] * gains[:, columns]
        for arm in np.flatnonzero(self.gram[:, 0]):
            gram = _kernels.unpack(self.gram[arm], size)
            gram -= np.outer(centre, gram[0])
            gram -= np.outer(gram[:, 0], centre)
            np.fill_diagonal(gram, gram.diagonal().clip(0))  # rounding can take a constant's below 0
            moment = self.moment[arm] - centre * self.moment[arm, 0]
            scaled = np.ascontiguousarray(products * gram[upper]), gains * moment
            _kernels.solve(np.arange(len(PENALTIES)), *scaled, self.inverse[arm], self.theta[arm], 1.0)

    def resize(self, kept: Sequence[int], added: int) -> None:
        fresh = Ridges(added, self.moment.shape[1] - 1)
        for name in ("gram", "moment", "inverse", "theta"):
            setattr(self, name, restacked(getattr(self, name), kept, getattr(fresh, name)))


@compiled
def _shrunk(standardized: np.ndarray, shrink: float, factor: float) -> np.ndarray:
    row = np.empty(len(standardized))
    row[0] = factor
    for i in range(1, len(row)):
        row[i] = factor * shrink * standardized[i]
    return row


@compiled
def _predict(
    standardized: np.ndarray,
    prior: float,
    lowest: float,
    highest: float,
    inverse: np.ndarray,
    theta: np.ndarray,
    shrinks: np.ndarray,
    out: np.ndarray,
) -> np.ndarray:
    """A prior mean μ for the intercept adds μ A⁻¹e₀ to θ, so μ can move without any refit."""
    size = len(standardized)
    for arm in range(len(theta)):
        for ridge in range(len(shrinks)):
            packed = inverse[arm, ridge]
            slopes = 0.0
            for i in range(1, size):
                # Entry (i, 0), which `_kernels` packs in the wrapped diagonal i, or else size - i.
                first_column = packed[i * size] if 2 * i <= size else packed[(size - i) * size + i]
                slopes += standardized[i] * (theta[arm, ridge, i] + prior * first_column)
            value = theta[arm, ridge, 0] + prior * packed[0] + shrinks[ridge] * slopes
            out[arm, ridge] = min(max(value, lowest), highest)
    square = _kernels.packed_square(_shrunk(standardized, shrinks[0], 1.0))
    leverage = np.empty(len(theta))
    for arm in range(len(theta)):
        leverage[arm] = math.sqrt(max(_kernels.dot(inverse[arm, 0], square), 0.0))
    return leverage


@compiled
def _add_raw(
    x: np.ndarray, origin: np.ndarray, reward: float, weight: float, gram: np.ndarray, moment: np.ndarray
) -> None:
    root = math.sqrt(weight)
    row = np.empty(len(x) + 1)
    row[0] = root
    for i in range(len(x)):
        row[i + 1] = root * (x[i] - origin[i])
    _kernels.add_row(row, root * reward, gram, moment)


@compiled
def _update(
    standardized: np.ndarray,
    reward: float,
    weight: float,
    inverse: np.ndarray,
    theta: np.ndarray,
    shrinks: np.ndarray,
) -> bool:
    root = math.sqrt(weight)
    stale = False
    for value in standardized:
        stale |= abs(value) == CLIP
    for ridge in range(len(shrinks)):
        row = _shrunk(standardized, shrinks[ridge], root)
        stale |= _kernels.sherman_morrison(row, root * reward, inverse[ridge], theta[ridge])
    return stale
