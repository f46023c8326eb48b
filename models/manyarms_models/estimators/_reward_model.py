"""A cross-fitted reward model: a ridge regression for each arm, which never predicts a row that it learnt."""

import math
from dataclasses import dataclass

import numpy as np

_RIDGE = 1.0
_MAX_ENTRIES = 2**25


@dataclass(frozen=True)
class RewardModel:
    thetas: np.ndarray  # (folds, arms, features); each fold's was fitted on the others

    def predict(self, x: np.ndarray, folds: np.ndarray, arms: np.ndarray) -> np.ndarray:
        """q(x, a) for each row's own arm."""
        return np.einsum("ij,ij->i", x, self.thetas[folds, arms])

    def expect(self, x: np.ndarray, folds: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Σₖ π(k|x) q(x, k), for probabilities (rows, arms), or (arms,) if all rows share them."""
        expected = np.empty(len(x))
        for fold, theta in enumerate(self.thetas):
            own = folds == fold
            mixed = (probabilities[own] if probabilities.ndim == 2 else probabilities) @ theta
            expected[own] = (x[own] * mixed).sum(axis=1)
        return expected


class RewardSums:
    """Σ x xᵀ and Σ r x for each fold and arm. The last feature must be a constant 1."""

    def __init__(self, folds: int, arms: int, features: int) -> None:
        self.check_size(folds, arms, features)
        self._gram = np.zeros((folds, arms, features, features))
        self._moment = np.zeros((folds, arms, features))

    @staticmethod
    def max_features(folds: int, arms: int) -> int:
        return math.isqrt(_MAX_ENTRIES // (folds * arms))

    @staticmethod
    def check_size(folds: int, arms: int, features: int) -> None:
        if folds * arms * features**2 > _MAX_ENTRIES:
            raise ValueError(
                f"the reward model would have {folds} folds, {arms:,} arms and {features:,} features, and "
                f"folds × arms × features² may be at most {_MAX_ENTRIES:,}. Name fewer fields."
            )

    def add(self, x: np.ndarray, folds: np.ndarray, arms: np.ndarray, rewards: np.ndarray) -> None:
        cells = np.ravel_multi_index((folds, arms), self._moment.shape[:2])
        order = cells.argsort(kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
            cell = (folds[rows[0]], arms[rows[0]])
            own = x[rows]
            self._gram[cell] += own.T @ own
            self._moment[cell] += rewards[rows] @ own

    def fit(self) -> RewardModel:
        """Arms are shrunk towards the mean reward, which is also what an arm without rows predicts."""
        thetas = np.empty_like(self._moment)
        diagonal = np.arange(self._moment.shape[-1])
        for fold in range(len(thetas)):
            others = [other for other in range(len(thetas)) if other != fold]
            gram = self._gram[others].sum(axis=0)
            moment = self._moment[others].sum(axis=0)
            mean = moment[:, -1].sum() / max(1.0, gram[:, -1, -1].sum())
            centred = moment - mean * gram[:, -1]
            # The relative part keeps large collinear features from rounding the ridge away.
            gram[:, diagonal, diagonal] += _RIDGE + 1e-12 * gram[:, diagonal, diagonal]
            thetas[fold] = np.linalg.solve(gram, centred[..., None])[..., 0]
            thetas[fold, :, -1] += mean
        return RewardModel(thetas)
