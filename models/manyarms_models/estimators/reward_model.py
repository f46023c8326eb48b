"""A cross-fitted linear reward model, which never predicts a row that it has learnt."""

import math
from dataclasses import dataclass

import numpy as np

_RIDGES = (1.0, 10.0, 100.0, 1000.0)
_MAX_ENTRIES = 2**25
_PROJECTED_FEATURES = 256


@dataclass(frozen=True)
class RewardModel:
    """For each fold, the model that was fitted on the other folds. The last feature is a constant 1.

    Attributes:
        thetas: Each arm's coefficients, shaped (folds, arms, features).
        shared: The coefficients of a model that ignores the arm, shaped (folds, features).
    """

    thetas: np.ndarray
    shared: np.ndarray

    def predict(self, x: np.ndarray, folds: np.ndarray, arms: np.ndarray | None) -> np.ndarray:
        """Return q(x, a) for each row's own arm, or without `arms` the reward of an unknown arm."""
        if arms is None:
            return _row_products(x, self.shared, folds)
        return _row_products(x, self.thetas.reshape(-1, x.shape[1]), folds * self.thetas.shape[1] + arms)

    def expect(
        self, x: np.ndarray, folds: np.ndarray, probabilities: np.ndarray, arms: np.ndarray
    ) -> np.ndarray:
        """Return Σₖ π(k|x) q(x, k). Probability that is left over goes to an unknown arm.

        Args:
            x: The features of each row.
            folds: The fold of each row.
            probabilities: Shaped (rows, arms), or (arms,) if all rows share them.
            arms: The arm that each column of `probabilities` refers to.
        """
        deviations = self.thetas[:, arms] - self.shared[:, None]
        if probabilities.ndim == 1:
            return _row_products(x, self.shared + probabilities @ deviations, folds)
        expected = np.empty(len(x))
        for fold, (shared, deviation) in enumerate(zip(self.shared, deviations, strict=True)):
            rows = np.flatnonzero(folds == fold)
            thetas = shared + probabilities.take(rows, axis=0) @ deviation
            expected[rows] = np.einsum("ij,ij->i", x.take(rows, axis=0), thetas)
        return expected


@dataclass(frozen=True)
class RewardSums:
    """Σ x xᵀ and Σ r x for each fold and arm. The last feature must be a constant 1."""

    gram: np.ndarray
    moment: np.ndarray

    @classmethod
    def empty(cls, folds: int, arms: int, features: int) -> "RewardSums":
        return cls(np.zeros((folds, arms, features, features)), np.zeros((folds, arms, features)))

    @staticmethod
    def max_features(folds: int, arms: int) -> int:
        """Return the most features whose sums fit the memory limit."""
        return math.isqrt(_MAX_ENTRIES // (folds * arms))

    def add(self, x: np.ndarray, folds: np.ndarray, arms: np.ndarray, rewards: np.ndarray) -> None:
        cells = np.ravel_multi_index((folds, arms), self.moment.shape[:2])
        order = cells.astype(np.min_scalar_type(cells.max())).argsort(kind="stable")  # a radix sort
        for rows in np.split(order, np.flatnonzero(np.diff(cells[order])) + 1):
            cell = (folds[rows[0]], arms[rows[0]])
            own = x.take(rows, axis=0)
            self.gram[cell] += own.T @ own
            self.moment[cell] += rewards[rows] @ own

    def fit(self) -> RewardModel:
        """Fit in stages: the mean, slopes that all arms share, each arm's level, and each arm's own slopes.

        Each stage is a ridge regression on the residuals of the earlier stages. Cross-validation picks the
        stage's penalty, or drops the stage, so an arm with few rows borrows from the others and a useless
        field costs little.
        """
        gram = self.gram.sum(axis=1, keepdims=True)
        moment = self.moment.sum(axis=1, keepdims=True)
        shared = np.zeros(moment.shape)
        shared[..., -1] = _of_other_folds(moment[..., -1]) / np.maximum(1, _of_other_folds(gram[..., -1, -1]))
        shared = _with_stage(shared, gram, moment, slice(None))
        thetas = shared.repeat(self.moment.shape[1], axis=1)
        for features in (slice(-1, None), slice(None)):
            thetas = _with_stage(thetas, self.gram, self.moment, features)
        return RewardModel(thetas, shared[:, 0])


def random_projection(features: int, limit: int) -> np.ndarray | None:
    """Return a random projection to at most `limit` features, or `None` if there are no more than that.

    The last feature, the constant, is kept.

    A coarser reward model widens the doubly robust interval, but biases nothing.
    """
    if features <= limit:
        return None
    width = min(limit, _PROJECTED_FEATURES)
    matrix = np.random.default_rng(0).normal(0, width**-0.5, (features, width))
    matrix[-1] = 0
    matrix[:, -1] = np.arange(features) == features - 1
    return matrix


def _with_stage(thetas: np.ndarray, gram: np.ndarray, moment: np.ndarray, features: slice) -> np.ndarray:
    """Add to `thetas` the ridge regression on these features that best predicts the held-out folds."""

    def held_out_error(candidate: np.ndarray) -> float:
        return float((candidate * ((gram @ candidate[..., None])[..., 0] - 2 * moment)).sum())

    training = _of_other_folds(gram)
    residual = (_of_other_folds(moment) - (training @ thetas[..., None])[..., 0])[..., features, None]
    training = training[..., features, features]
    diagonal = np.arange(training.shape[-1])
    squares = training[..., diagonal, diagonal]
    candidates = [thetas]
    for ridge in _RIDGES:
        # The relative term keeps the ridge penalty from being lost to rounding with large collinear features.
        training[..., diagonal, diagonal] = squares * (1 + 1e-12) + ridge
        candidates.append(thetas.copy())
        candidates[-1][..., features] += np.linalg.solve(training, residual)[..., 0]
    return min(candidates, key=held_out_error)


def _of_other_folds(sums: np.ndarray) -> np.ndarray:
    """Sum, for each fold, all other folds. Subtracting the fold from the total would lose precision."""
    return np.tensordot(1 - np.eye(len(sums)), sums, 1)


def _row_products(x: np.ndarray, thetas: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x, thetas.take(rows, axis=0))
