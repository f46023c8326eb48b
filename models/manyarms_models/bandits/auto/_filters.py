"""Linear predictors for text and embeddings, whose time and memory grow only linearly with the features.

Each arm has three Kalman filters with a diagonal covariance, which differ in how noisy they take rewards to
be. They take the place of the ridge regressions, and have the same methods.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import uint64

from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.auto._statistics import RewardStats, Scaler
from manyarms_models.compiling import compiled
from manyarms_models.state import Stateful

_NOISES = np.array([0.6, 4.0, 20.0])  # as multiples of a block's prior variance
_INTERCEPT_VARIANCES = np.array([0.003, 1.0, 20.0])
_RARE = 0.1  # of the mean over a text's features; rarer ones are not weighted any higher


class Block(NamedTuple):
    """The features of one field of free text, or of one long vector."""

    start: int
    stop: int
    is_text: bool


class SparseRow(NamedTuple):
    indices: np.ndarray
    values: np.ndarray


class KalmanFilters(Stateful):
    """Each block is scaled to length 1, and so are all other features together.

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
        _predict(*row, self.weights, rewards.early_mean, *rewards.plausible, out)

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
        _update(*row, self.weights[arm], reward - prior, weight)
        return False

    def shift_reward(self, x: np.ndarray, row: SparseRow, scaler: Scaler, arm: int, change: float) -> None:
        """Add `change` to the weighted reward of a row that was learnt."""
        _update(*row, self.weights[arm], change, 0.0)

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


@compiled
def _predict(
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


@compiled
def _update(
    indices: np.ndarray, values: np.ndarray, weights: np.ndarray, target: float, weight: float
) -> None:
    """Make one step of each filter. With a weight of 0, `target` is the change of one that was learnt."""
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
