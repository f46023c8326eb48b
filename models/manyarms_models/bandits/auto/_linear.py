"""Each arm's three linear predictors: ridge regressions, or for text and embeddings Kalman filters.

The filters' time and memory grow only linearly with the features. Both classes have the same methods.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import uint64
from scipy.linalg import lapack

from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.auto._statistics import CLIP, RewardStats, Scaler
from manyarms_models.bandits.linear import _kernels
from manyarms_models.compiling import in_place
from manyarms_models.state import Stateful

PENALTIES = (0.05, 1.0, 30.0)
"""The ridge penalties on the slopes, as multiples of the number of features.

The intercept has a penalty of 1, and shrinks towards the mean reward.
"""

_NOISES = np.array([0.6, 4.0, 20.0])  # as multiples of a block's prior variance
_INTERCEPT_VARIANCES = np.array([0.003, 1.0, 20.0])
_RARE = 0.1  # n-grams rarer than this share of the text's mean usage get little extra weight


class Ridges(Stateful):
    """Three ridge regressions for each arm, which differ in their penalty.

    The sums are taken over raw features, so `refit` can solve them exactly for any standardisation.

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
        self._scratch = np.empty(6 * size + self.gram.shape[1])

    def prepare(self, x: np.ndarray, standardized: np.ndarray, squashed: np.ndarray) -> np.ndarray:
        return standardized

    def predict(self, standardized: np.ndarray, rewards: RewardStats, out: np.ndarray) -> None:
        """Write the predictions to the first columns of `out`, and the weakest ridge's √(xᵀA⁻¹x) to its last.

        Predictions are clipped to a plausible range, or one outlying context would dominate the stacking.
        """
        lowest, highest = rewards.plausible
        model = self.inverse, self.theta, self.shrinks, self._scratch
        _predict_ridges(standardized, rewards.mean, lowest, highest, *model, out)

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
        """Learn a row. Return True if it is too extreme for an incremental update and needs a `refit`."""
        model = self.gram[arm], self.moment[arm], self.inverse[arm], self.theta[arm], self.shrinks
        return _update_ridges(x, scaler.origin, standardized, reward, weight, *model, self._scratch)

    def shift_reward(
        self, x: np.ndarray, standardized: np.ndarray, scaler: Scaler, arm: int, change: float
    ) -> None:
        """Add `change` to the weighted reward of a row that was learnt."""
        self.moment[arm] += change * np.append(1.0, x - scaler.origin)
        for ridge, shrink in enumerate(self.shrinks.tolist()):
            row = change * np.append(1.0, shrink * standardized)
            self.theta[arm, ridge] += _kernels.solve_packed(self.inverse[arm, ridge], row)

    def refit(self, scaler: Scaler, discount: float) -> None:
        self.gram *= discount
        self.moment *= discount
        self.shrinks = 1 / np.sqrt(np.multiply(PENALTIES, np.count_nonzero(scaler.gain) or 1))
        size = self.moment.shape[1]
        rows, columns = _kernels.packed_indices(size)
        upper = np.minimum(rows, columns) * size + np.maximum(rows, columns)
        centre = np.append(0.0, scaler.centre)
        gains = np.column_stack([np.ones(len(PENALTIES)), np.outer(self.shrinks, scaler.gain)])
        gram = np.empty((size, size))
        for arm in np.flatnonzero(self.gram[:, 0]):
            gram[rows, columns] = gram[columns, rows] = self.gram[arm]
            gram -= np.outer(centre, gram[0])
            gram -= np.outer(gram[:, 0], centre)
            moment = self.moment[arm] - centre * self.moment[arm, 0]
            for ridge, gain in enumerate(gains):
                root = _inverse_root(gram, gain)
                self.inverse[arm, ridge] = (root.T @ root).take(upper)
                self.theta[arm, ridge] = root.T @ (root @ (gain * moment))

    def resize(self, kept: Sequence[int], added: int) -> None:
        fresh = Ridges(added, self.moment.shape[1] - 1)
        for name in ("gram", "moment", "inverse", "theta"):
            setattr(self, name, restacked(getattr(self, name), kept, getattr(fresh, name)))


def _inverse_root(gram: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Return R with RᵀR = (I + gain · gram · gain)⁻¹, by the scaling and the jitter of `_kernels.solve`.

    This uses LAPACK, because `_kernels.solve` takes longer to compile than all the refits of a run take.
    """
    # Rounding can make a constant feature's sum of squares negative.
    scale = 1 / np.sqrt(1 + gain**2 * gram.diagonal().clip(0))
    matrix = gram * np.outer(gain * scale, gain * scale)
    for digits in range(-15, 2):
        matrix.flat[:: len(gain) + 1] = 1 + len(gain) * 10.0**digits
        factor, failed = lapack.dpotrf(matrix.T, lower=True)
        if not failed:
            return lapack.dtrtri(factor, lower=True)[0] * scale
    return np.diag(scale)


@in_place
def _predict_ridges(
    standardized: np.ndarray,
    prior: float,
    lowest: float,
    highest: float,
    inverse: np.ndarray,
    theta: np.ndarray,
    shrinks: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each arm's ridge predictions and its leverage to `out`.

    A prior mean μ for the intercept adds μ A⁻¹e₀ to θ, so μ can change without a refit.
    """
    size = len(standardized) + 1
    row = scratch[:size]
    square = scratch[6 * size :]
    for i in range(size):
        row[i] = shrinks[0] * standardized[i - 1] if i else 1.0
    _kernels.pack_square(row, scratch[size:], square)
    for arm in range(len(theta)):
        for ridge in range(len(shrinks)):
            slopes = 0.0
            for i in range(1, size):
                # Entry (i, 0), which `_kernels` packs in the wrapped diagonal i, or else size - i.
                place = i * size if 2 * i <= size else (size - i) * size + i
                slope = theta[arm, ridge, uint64(i)] + prior * inverse[arm, ridge, uint64(place)]
                slopes += standardized[uint64(i - 1)] * slope
            value = theta[arm, ridge, 0] + prior * inverse[arm, ridge, 0] + shrinks[ridge] * slopes
            out[arm, ridge] = min(max(value, lowest), highest)
        out[arm, -1] = math.sqrt(max(_kernels.dot(square, inverse[arm, 0]), 0.0))


@in_place
def _update_ridges(
    x: np.ndarray,
    origin: np.ndarray,
    standardized: np.ndarray,
    reward: float,
    weight: float,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    shrinks: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    row = scratch[: len(moment)]
    rest = scratch[len(moment) :]
    row[0] = root = math.sqrt(weight)
    stale = False
    for i in range(len(x)):
        row[i + 1] = root * (x[i] - origin[i])
        stale |= abs(standardized[i]) == CLIP
    _kernels.add_row(row, root * reward, gram, moment, rest)
    for ridge in range(len(shrinks)):
        for i in range(len(x)):
            row[i + 1] = root * shrinks[ridge] * standardized[i]
        stale |= _kernels.sherman_morrison(row, root * reward, inverse[ridge], theta[ridge], rest)
    return stale


class Block(NamedTuple):
    """The features of one field of free text, or of one long vector."""

    start: int
    stop: int
    is_text: bool


class SparseRow(NamedTuple):
    indices: np.ndarray
    values: np.ndarray


class KalmanFilters(Stateful):
    """Three diagonal Kalman filters for each arm, which differ in the noise that they assume.

    Each block is scaled to length 1, and so are all other features together.

    Attributes:
        weights: (arms, 1 + features, filters, 2): each weight's mean and variance. The intercept comes first.
        usage: The sum of each feature's squares, by which a text's common n-grams are weighted down.
        gains: Those weights, which change only at `refit`.
    """

    stored = ("weights", "usage", "gains")

    def __init__(self, arms: int, features: int, blocks: Sequence[Block]) -> None:
        self._texts = [slice(start, stop) for start, stop, is_text in blocks if is_text]
        self._vectors = [slice(start, stop) for start, stop, is_text in blocks if not is_text]
        self._others = np.delete(np.arange(features), np.r_[*self._texts, *self._vectors, :0])
        self._prior = np.zeros((1 + features, len(_NOISES), 2))
        self._prior[..., 1] = 1
        self._prior[0, :, 1] = _INTERCEPT_VARIANCES
        self.weights = np.tile(self._prior, (arms, 1, 1, 1))
        self.usage = np.zeros(features)
        self.gains = np.ones(features)

    def prepare(self, x: np.ndarray, standardized: np.ndarray, squashed: np.ndarray) -> SparseRow:
        """Return the nonzero inputs of the filters. Text is not centred, so that it stays sparse."""
        row = np.append(1.0, squashed)
        for text in self._texts:
            row[1:][text] = x[text] * self.gains[text]
        parts: list[slice | np.ndarray] = [*self._texts, *self._vectors, self._others]
        for part in parts:
            values = row[1:][part]
            row[1:][part] = values / (np.sqrt(values @ values) or 1.0)
        indices = np.flatnonzero(row != 0)
        return SparseRow(indices, row[indices])

    def predict(self, row: SparseRow, rewards: RewardStats, out: np.ndarray) -> None:
        """Write the predictions to the first columns of `out`, and each arm's uncertainty to its last."""
        _predict_filters(*row, self.weights, rewards.early_mean, *rewards.plausible, out)

    def add(
        self,
        x: np.ndarray,
        row: SparseRow,
        scaler: Scaler,
        arm: int,
        reward: float,
        weight: float,
        prior: float,
    ) -> bool:
        used = row.indices[1:] - 1
        self.usage[used] += weight * x[used] ** 2
        _update_filters(*row, self.weights[arm], reward - prior, weight)
        return False

    def shift_reward(self, x: np.ndarray, row: SparseRow, scaler: Scaler, arm: int, change: float) -> None:
        """Add `change` to the weighted reward of a row that was learnt."""
        _update_filters(*row, self.weights[arm], change, 0.0)

    def refit(self, scaler: Scaler, discount: float) -> None:
        self.usage *= discount
        for text in self._texts:
            scaler.gain[text] = 0  # so that no time is spent on standardising it
            if typical := self.usage[text].mean():
                self.gains[text] = (self.usage[text] / typical + _RARE) ** -0.25
        if discount < 1:
            variances = self.weights[..., 1]
            variances[:] = 1 / (discount / variances + (1 - discount) / self._prior[..., 1])

    def resize(self, kept: Sequence[int], added: int) -> None:
        self.weights = restacked(self.weights, kept, np.tile(self._prior, (added, 1, 1, 1)))


@in_place
def _predict_filters(
    indices: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    prior: float,
    lowest: float,
    highest: float,
    out: np.ndarray,
) -> None:
    for arm in range(len(weights)):
        own = weights[arm]
        first = second = third = prior
        variance = 0.0
        for entry in range(uint64(len(indices))):
            feature = uint64(indices[entry])
            value = values[entry]
            first += value * own[feature, 0, 0]
            second += value * own[feature, 1, 0]
            third += value * own[feature, 2, 0]
            variance += value * value * own[feature, 0, 1]
        for column, mean in enumerate((first, second, third)):
            out[arm, column] = min(max(mean, lowest), highest)
        out[arm, -1] = np.sqrt(variance)


@in_place
def _update_filters(
    indices: np.ndarray, values: np.ndarray, weights: np.ndarray, target: float, weight: float
) -> None:
    """Make one update step of each Kalman filter.

    With a weight of 0, `target` is the correction to a target that was learnt earlier.
    """
    for column in range(len(_NOISES)):
        own = weights[:, column]
        mean = 0.0
        total = _NOISES[column] / (weight or 1.0)
        for entry, feature in enumerate(indices):
            mean += values[entry] * own[feature, 0]
            total += values[entry] ** 2 * own[feature, 1]
        error = target - mean if weight else target
        for entry, feature in enumerate(indices):
            gain = own[feature, 1] * values[entry] / total
            own[feature, 0] += gain * error
            if weight:
                own[feature, 1] *= max(1 - gain * values[entry], 1e-9)
