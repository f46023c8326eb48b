"""Standardising features by their running mean and deviation, so that their units do not matter."""

import math

import numpy as np

from manyarms_models.bandits.auto._part import Part
from manyarms_models.compiling import compiled

CLIP = 1e3
"""Standardised values end here. Reaching it means that the frozen scale is out of date."""


class Scaler(Part):
    """The moments follow every row, but the transform is frozen between calls of `refit`.

    Attributes:
        origin: The first row. Everything is measured from it, so that a large offset costs no digits.
        centre: The frozen mean.
        gain: The frozen 1 / deviation, or 0 for a feature that has not varied.
    """

    stored = ("weight", "origin", "mean", "scatter", "centre", "gain")

    def __init__(self, features: int) -> None:
        self.weight = 0.0
        self.origin = np.zeros(features)
        self.mean = np.zeros(features)
        self.scatter = np.zeros(features)
        self.centre = np.zeros(features)
        self.gain = np.zeros(features)

    @property
    def varying(self) -> int:
        """How many features the frozen transform uses."""
        return int(np.count_nonzero(self.gain))

    def add(self, x: np.ndarray, weight: float) -> None:
        if not self.weight:
            self.origin = x.copy()
        self.weight += weight
        _welford(x, self.origin, weight, weight / self.weight, self.mean, self.scatter)

    def refit(self, discount: float) -> None:
        self.weight *= discount
        self.scatter *= discount
        deviation = np.sqrt(self.scatter / self.weight)
        self.centre = self.mean.copy()
        # Rounding in the caller's arithmetic can make a constant seem to vary.
        varies = deviation > np.maximum(1e-14 * np.abs(self.origin + self.mean), 1e-100)
        self.gain = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)

    def transform(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A constant 1 and then the standardised features; and `squash` of them."""
        return _standardize(x, self.origin, self.centre, self.gain)

    def squash(self, columns: np.ndarray) -> np.ndarray:
        """asinh of standardised (features, rows), in float32: distances in which no outlier dominates."""
        return _squash(np.ascontiguousarray(columns), self.origin, self.centre, self.gain)


@compiled
def _welford(
    x: np.ndarray, origin: np.ndarray, weight: float, share: float, mean: np.ndarray, scatter: np.ndarray
) -> None:
    for i in range(len(x)):
        away = (x[i] - origin[i]) - mean[i]
        mean[i] += share * away
        scatter[i] += weight * (1.0 - share) * away * away


@compiled
def _standardize(
    x: np.ndarray, origin: np.ndarray, centre: np.ndarray, gain: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    result = np.ones(len(x) + 1)
    for i in range(len(x)):
        result[i + 1] = min(max((x[i] - origin[i] - centre[i]) * gain[i], -CLIP), CLIP)
    return result, _squash(x.reshape(-1, 1), origin, centre, gain).ravel()


@compiled
def _squash(columns: np.ndarray, origin: np.ndarray, centre: np.ndarray, gain: np.ndarray) -> np.ndarray:
    result = np.empty(columns.shape, np.float32)
    for i in range(len(columns)):
        for row in range(columns.shape[1]):
            value = (columns[i, row] - origin[i] - centre[i]) * gain[i]
            size = min(abs(value), CLIP)
            result[i, row] = math.copysign(math.log(size + math.sqrt(1.0 + size * size)), value)
    return result
