"""The bandit's linear posterior in kernel form, with a learnt weight for each knob."""

import math

import numpy as np
from scipy.linalg import lapack
from scipy.special import ndtri

from manyarms_models.knobs._knobs import Knob
from manyarms_models.knobs._space import KnobSpace

MAX_LEVELS = 16
_STRETCH = 4.0
_MAX_FITTED = 300
_STEPS = 6
_NOISE = math.log(0.02)
_SPREAD = 2.0


def gaussian_ranks(costs: np.ndarray) -> np.ndarray:
    """Costs as normal scores, the best highest. A failure, NaN, ranks last.

    Only the order is kept, so that a few very slow trials cannot hide the differences among the good ones.
    """
    ordered = np.sort(costs)
    ranks = (ordered.searchsorted(costs, "left") + ordered.searchsorted(costs, "right")) / 2  # ties share one
    scores = -ndtri(ranks / len(costs))
    return (scores - scores.mean()) / (scores.std() or 1.0)


def capped_scores(costs: np.ndarray) -> np.ndarray:
    """Costs as standard scores, the best highest, with the worst quarter and the failures all alike.

    Unlike ranks, these stay smooth around an optimum, so the surrogate can tell where between trials it lies.
    """
    known = costs[~np.isnan(costs)]
    if len(known) < 4:
        return gaussian_ranks(costs)
    capped = np.fmin(costs, np.quantile(known, 0.75))
    capped = capped / (np.abs(capped).max() or 1.0)
    return (capped.mean() - capped) / spread if (spread := capped.std()) > 1e-12 else gaussian_ranks(costs)


class Surrogate:
    """Ridge regression in the feature space of a Matérn 3/2 kernel, which is a Gaussian process.

    The squared distance between two points is Σ wₖ dₖ over the knobs. For unrelated options dₖ is 0 or 1. For
    ordered ones it grows with the gap. The weights w and the noise follow the marginal likelihood, under
    log-normal priors.
    """

    def __init__(self, space: KnobSpace) -> None:
        self._space = space
        origin = space.at(np.zeros((1, len(space.knobs))))
        widths = [_features(knob, codes).shape[1] for knob, codes in zip(space.knobs, origin.T, strict=True)]
        self._owners = np.repeat(np.arange(len(widths)), widths)
        self._prior = np.append(np.full(len(widths), math.log(1 / len(widths))), _NOISE)
        self.parameters = self._prior.copy()
        """The logarithms of the knobs' weights, and of the noise's variance."""

    def fit(self, points: np.ndarray, scores: np.ndarray, pending: np.ndarray, steps: int = _STEPS) -> None:
        """Pending points count as average, which steers the next suggestion away from them."""
        kept = np.argsort(-scores, kind="stable")
        if len(kept) > _MAX_FITTED:  # the best half of the limit, and an even spread of the rest
            half = _MAX_FITTED // 2
            kept = np.concatenate([kept[:half], kept[np.linspace(half, len(kept) - 1, half).astype(int)]])
        features = self._encode(points[kept])
        scores = scores[kept]
        for step in range(steps):
            gradient = self._gradient(features, scores)
            self.parameters = self.parameters + np.clip(gradient * 0.5 / (1 + step / 3), -0.5, 0.5)
        if len(pending):
            features = np.vstack([features, self._encode(pending)])
            scores = np.pad(scores, (0, len(pending)))
        self._known = features * self._scales()
        self._inverse = self._inverted(_kernel(_distances(self._known, self._known)))
        self._coefficients = self._inverse @ scores

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each point's score."""
        similar = _kernel(_distances(self._encode(points) * self._scales(), self._known))
        variance = 1 - np.einsum("ij,ij->i", similar @ self._inverse, similar)
        return similar @ self._coefficients, np.sqrt(np.maximum(variance, 0))

    def importance(self, rng: np.random.Generator) -> np.ndarray:
        """Each knob's share of how much the prediction moves when it alone is drawn again."""
        points = self._space.random(256, rng)
        others = self._space.random(256, rng)
        mean = self.predict(points)[0]
        knobs = np.arange(points.shape[1])
        moved = np.array(
            [np.square(self.predict(np.where(knobs == k, others, points))[0] - mean).mean() for k in knobs]
        )
        return moved / (moved.sum() or 1.0)

    def _encode(self, points: np.ndarray) -> np.ndarray:
        return np.hstack(
            [_features(knob, codes) for knob, codes in zip(self._space.knobs, points.T, strict=True)]
        )

    def _scales(self) -> np.ndarray:
        return np.exp(self.parameters[self._owners] / 2)

    def _inverted(self, kernel: np.ndarray) -> np.ndarray:
        kernel[np.diag_indices_from(kernel)] += math.exp(self.parameters[-1]) + 1e-6
        factor = lapack.dtrtri(lapack.dpotrf(kernel, lower=True)[0], lower=True)[0]
        return factor.T @ factor

    def _gradient(self, features: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Of the log posterior of the parameters."""
        scaled = features * self._scales()
        distances = _distances(scaled, scaled)
        inverse = self._inverted(_kernel(distances))
        coefficients = inverse @ scores
        surprise = (np.outer(coefficients, coefficients) - inverse) / 2
        pull = surprise * -1.5 * np.exp(-distances)  # times ∂kernel / ∂r²
        by_feature = 2 * (pull.sum(axis=1) @ np.square(scaled) - np.einsum("ij,ij->j", pull @ scaled, scaled))
        likelihood = np.append(
            np.bincount(self._owners, by_feature), np.trace(surprise) * math.exp(self.parameters[-1])
        )
        return likelihood - (self.parameters - self._prior) / _SPREAD**2


def _features(knob: Knob, codes: np.ndarray) -> np.ndarray:
    """The farthest of a few options are about 1 apart. A long range has room for several hills, so more."""
    if not knob.ordered:
        return (codes[:, None] == np.arange(knob.size)) * math.sqrt(0.5)
    if not 2 <= knob.size <= MAX_LEVELS:
        return knob.positions(codes)[:, None] * _STRETCH
    # A thermometer lets one level differ sharply from the next.
    last = knob.size - 1
    return np.column_stack([(codes[:, None] > np.arange(last)) / math.sqrt(last), codes / last]) * math.sqrt(
        0.5
    )


def _distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """√3 r."""
    squares = np.square(rows).sum(axis=1)[:, None] + np.square(columns).sum(axis=1) - 2 * rows @ columns.T
    return np.sqrt(3 * np.maximum(squares, 0))


def _kernel(distances: np.ndarray) -> np.ndarray:
    return (1 + distances) * np.exp(-distances)
