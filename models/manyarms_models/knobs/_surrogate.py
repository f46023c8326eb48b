"""A Gaussian process over a knob space, and the scores that it is fitted to."""

import math

import numpy as np
from scipy.linalg import lapack
from scipy.special import ndtri

from manyarms_models.knobs._space import KnobSpace

_STEPS = 4
_PRIOR_WEIGHT = 2.0
_PRIOR_DENSE_WEIGHT = 4.0
_PRIOR_TREND = (-1.0, -1.0, 1.5)  # log variances of its linear, quadratic and bowl-shaped parts
_PRIOR_NOISE = math.log(0.02)
_PRIOR_DEVIATION = 2.0
_TREND = slice(-4, -1)
_FOLDS = 5
# Costs are capped this far above the median, in units of the median's distance from the best.
_MAX_EXCESS = 30


def gaussian_ranks(costs: np.ndarray) -> np.ndarray:
    """Turn costs into normal scores.

    Only the order is kept, so that a few very slow trials cannot hide the differences among the good ones.

    Args:
        costs: One for each trial. A failure is NaN, and ranks last.

    Returns:
        Scores with mean 0 and deviation 1, the best highest.
    """
    ordered = np.sort(costs)
    # Ties get their mean rank.
    ranks = (ordered.searchsorted(costs, "left") + ordered.searchsorted(costs, "right")) / 2
    return standardised(-ndtri(ranks / len(costs)))


def capped_scores(costs: np.ndarray) -> np.ndarray:
    """Turn costs into standard scores, the best highest. Extreme costs and failures count as the worst.

    Unlike ranks, these are smooth around an optimum, and show how little a plateau has left to give.
    """
    if np.isfinite(costs).sum() < 4:
        return gaussian_ranks(costs)
    lowest, median, highest = np.nanquantile(costs, [0, 0.5, 1])
    cap = min(highest, median + _MAX_EXCESS * (median - lowest)) if median > lowest else highest
    costs = np.fmin(costs, cap)
    return standardised(-costs / (np.abs(costs).max() or 1.0))  # scaled, so that no square overflows


def standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)


class Surrogate:
    """Gaussian-process regression with a Matérn 5/2 kernel and a learnt weight for each knob.

    The squared distance between two points is Σ wₖ dₖ over the knobs. For unrelated options dₖ is 0 or 1. For
    ordered options it grows with the gap. Dense knobs, which have many ordered values, also get a quadratic
    trend: a slope, products of pairs, and one curvature that they all share. It lets a few trials show where
    a broad valley lies, and keeps the search from spending its trials in the corners.

    The weights, the trend's variances and the noise follow the marginal likelihood, under log-normal priors.
    The amplitude has a closed form, and a constant in the kernel stands for the mean.

    Args:
        space: The knobs.

    Attributes:
        parameters: The logarithms of the knobs' weights, the trend's three variances and the noise's.
    """

    def __init__(self, space: KnobSpace) -> None:
        self._space = space
        widths = [knob.features(knob.codes(np.zeros(1))).shape[1] for knob in space.knobs]
        self._owners = np.repeat(np.arange(len(widths)), widths)
        self._is_dense = space.is_dense[self._owners]
        self._centre = self._features(space.at(np.full((1, len(widths)), 0.5))) * self._is_dense
        weights = np.where(space.is_dense, _PRIOR_DENSE_WEIGHT, _PRIOR_WEIGHT) / len(widths)
        self._prior = np.array([*np.log(weights), *_PRIOR_TREND, _PRIOR_NOISE])
        self.parameters = self._prior.copy()

    @property
    def noise(self) -> float:
        """The fitted deviation of one measurement."""
        return math.sqrt(self._amplitude * math.exp(self.parameters[-1]))

    def fit(self, points: np.ndarray, scores: np.ndarray, pending: np.ndarray, steps: int = _STEPS) -> None:
        """Fit the GP to trials, after a few gradient steps from the current hyperparameters.

        Args:
            points: Codes, as (trials, knobs).
            scores: A standardised score for each trial, the best highest.
            pending: Points still being measured. They count as average, which steers the search elsewhere.
            steps: How many gradient steps the parameters take.
        """
        features = self._encode(points)
        for step in range(steps):
            gradient = self._gradient(features, scores)
            self.parameters = self.parameters + np.clip(gradient * 0.5 / (1 + step / 3), -0.5, 0.5)
        if len(pending):
            features = np.vstack([features, self._encode(pending)])
            scores = np.pad(scores, (0, len(pending)))
        self._known = features
        self._inverse = self._inverted(self._covariance(features, features))
        self._coefficients = self._inverse @ scores
        self._amplitude = _amplitude(self._coefficients, scores)

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Predict the scores of points, after `fit`.

        Args:
            points: Codes, as (rows, knobs).

        Returns:
            The posterior mean and deviation of each.
        """
        features = self._encode(points)
        covariance = self._covariance(features, self._known)
        norms = np.square(features * self._scales()) @ self._is_dense
        variance = _matern(np.zeros(1)) + self._trend(norms, np.square(self._bowl(features)))
        variance -= np.einsum("ij,ij->i", covariance @ self._inverse, covariance)
        return covariance @ self._coefficients, np.sqrt(self._amplitude * np.maximum(variance, 1e-12))

    def importance(self, rng: np.random.Generator) -> np.ndarray:
        """Estimate the total Sobol indices of the prediction, after `fit`.

        Args:
            rng: Draws the points.

        Returns:
            Each knob's share of how much the prediction moves when it alone is drawn again.
        """
        points = self._space.random(256, rng)
        others = self._space.random(256, rng)
        mean = self.predict(points)[0]
        knobs = np.arange(points.shape[1])
        moved = np.array(
            [np.square(self.predict(np.where(knobs == k, others, points))[0] - mean).mean() for k in knobs]
        )
        return moved / (moved.sum() or 1.0)

    def _encode(self, points: np.ndarray) -> np.ndarray:
        return self._features(points) - self._centre

    def _features(self, points: np.ndarray) -> np.ndarray:
        return np.hstack([k.features(codes) for k, codes in zip(self._space.knobs, points.T, strict=True)])

    def _scales(self) -> np.ndarray:
        return np.exp(self.parameters[self._owners] / 2)

    def _bowl(self, features: np.ndarray) -> np.ndarray:
        """Return the points' squared distance from the centre, shifted to average 0 over uniform points."""
        return (np.square(features) - 1 / 3) @ self._is_dense / math.sqrt(max(1, self._is_dense.sum()))

    def _trend(self, products: np.ndarray, bowls: np.ndarray) -> np.ndarray:
        linear, quadratic, bowl = np.exp(self.parameters[_TREND])
        return (linear + quadratic * products) * products + bowl * bowls

    def _covariance(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        scales = self._scales()
        products = (rows * scales**2 * self._is_dense) @ columns.T
        bowls = np.outer(self._bowl(rows), self._bowl(columns))
        return _matern(_distances(rows * scales, columns * scales)) + self._trend(products, bowls)

    def _inverted(self, kernel: np.ndarray) -> np.ndarray:
        kernel.flat[:: len(kernel) + 1] += math.exp(self.parameters[-1]) + 1e-6
        factor = lapack.dtrtri(lapack.dpotrf(kernel, lower=True)[0], lower=True)[0]
        return factor.T @ factor

    def _gradient(self, features: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the gradient of the parameters' log posterior, with the amplitude at its best value."""
        scaled = features * self._scales()
        dense = scaled * self._is_dense
        distances = _distances(scaled, scaled)
        products = dense @ dense.T
        bowls = np.outer(self._bowl(features), self._bowl(features))
        inverse = self._inverted(_matern(distances) + self._trend(products, bowls))
        coefficients = inverse @ scores
        by_kernel = (np.outer(coefficients, coefficients) / _amplitude(coefficients, scores) - inverse) / 2

        variances = np.exp(self.parameters[_TREND])
        by_square = by_kernel * (-5 / 6) * (1 + distances) * np.exp(-distances)  # times ∂kernel / ∂r²
        by_product = by_kernel * (variances[0] + 2 * variances[1] * products)
        by_feature = 2 * (by_square.sum(axis=1) @ scaled**2 - (by_square @ scaled * scaled).sum(axis=0))
        by_feature += (by_product @ dense * dense).sum(axis=0)
        by_trend = variances * [np.vdot(by_kernel, part) for part in (products, products**2, bowls)]
        by_noise = np.trace(by_kernel) * math.exp(self.parameters[-1])
        likelihood = np.array([*np.bincount(self._owners, by_feature), *by_trend, by_noise])
        return likelihood - (self.parameters - self._prior) / _PRIOR_DEVIATION**2


def predicts_out_of_sample(space: KnobSpace, points: np.ndarray, scores: np.ndarray) -> bool:
    """Test by cross-validation whether the surrogate predicts held-out trials better than chance."""
    if len(scores) < _FOLDS or not scores.any():
        return False
    folds = np.random.default_rng(0).permutation(len(scores)) % _FOLDS
    predicted = np.zeros(len(scores))
    for fold in range(_FOLDS):
        held_out = folds == fold
        surrogate = Surrogate(space)
        surrogate.fit(points[~held_out], scores[~held_out], points[:0], steps=20)
        predicted[held_out] = surrogate.predict(points[held_out])[0]
    explained = 1 - np.mean((scores - predicted) ** 2) / scores.var()
    # Noise explains a share of about 1 / n by luck.
    return bool(explained > 3 / (len(scores) + 3))


def _amplitude(coefficients: np.ndarray, scores: np.ndarray) -> float:
    return max(float(coefficients @ scores) / len(scores), 1e-6)


def _distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the Euclidean distances times √5, as the Matérn 5/2 kernel takes them."""
    squares = np.square(rows).sum(axis=1)[:, None] + np.square(columns).sum(axis=1) - 2 * rows @ columns.T
    return np.sqrt(5 * np.maximum(squares, 0))


def _matern(distances: np.ndarray) -> np.ndarray:
    return 1 + (1 + distances + distances**2 / 3) * np.exp(-distances)
