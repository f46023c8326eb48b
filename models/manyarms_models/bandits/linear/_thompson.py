"""The probabilities of Thompson sampling. A mean of -inf marks an option that is not allowed."""

import math

import numpy as np

from manyarms_models.compiling import compiled, inlined

_TAIL = 7.5  # in standard deviations; a normal has 3e-14 of its mass beyond
_PANEL = 1.5  # the width of a quadrature panel, in standard deviations
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


@compiled
def normal_argmax_probabilities(means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Compute the probability that each independent normal score is its row's highest, to about 1e-8."""
    options = means.shape[1]
    probabilities = np.zeros(means.shape)
    mean = np.empty(options)
    deviation = np.empty(options)
    for row in range(len(means)):
        highest = means[row].max()
        for k in range(options):
            mean[k] = means[row, k] - highest
            # A deviation that is lost in rounding the mean leaves a fixed score.
            deviation[k] = deviations[row, k] if deviations[row, k] > 1e-15 * abs(means[row, k]) else 0.0
        _add_fixed(mean, deviation, probabilities[row])
        _add_varying(mean, deviation, probabilities[row])
        total = probabilities[row].sum()
        for k in range(options):
            probabilities[row, k] /= total
    return probabilities


@inlined
def _normal_cdf(z: float) -> float:
    return 0.5 * math.erfc(-z / math.sqrt(2.0))


@compiled
def _add_fixed(mean: np.ndarray, deviation: np.ndarray, probabilities: np.ndarray) -> None:
    """Set the win probability of the best zero-variance scores: that every other score falls below them."""
    best = -np.inf
    tied = 0
    below = 1.0
    for k in range(len(mean)):
        if deviation[k] == 0.0 and mean[k] >= best:
            tied = 1 if mean[k] > best else tied + 1
            best = mean[k]
    if best == -np.inf:
        return
    for k in range(len(mean)):
        if deviation[k]:
            below *= _normal_cdf((best - mean[k]) / deviation[k])
    for k in range(len(mean)):
        if deviation[k] == 0.0 and mean[k] == best:
            probabilities[k] = below / tied


@compiled
def _add_varying(mean: np.ndarray, deviation: np.ndarray, probabilities: np.ndarray) -> None:
    """Integrate φₖ(t) Πⱼ≠ₖ Φⱼ(t) by Gauss-Legendre panels, each sized by the narrowest score in it."""
    start = -np.inf
    reaching = np.empty(len(mean), np.int64)
    hazards = np.empty(len(mean))
    for k in range(len(mean)):
        start = max(start, mean[k] - _TAIL * deviation[k])
    while True:
        count = 0
        half = np.inf
        for k in range(len(mean)):
            if mean[k] + _TAIL * deviation[k] > start:
                reaching[count] = k
                count = count + 1
                half = min(half, 0.5 * _PANEL * deviation[k])
        if not count:
            return
        for node in range(len(_NODES)):
            score = start + half * (1.0 + _NODES[node])
            mass = half * _WEIGHTS[node] / math.sqrt(2.0 * math.pi)
            for k in reaching[:count]:
                z = (score - mean[k]) / deviation[k]
                below = _normal_cdf(z)
                hazards[k] = math.exp(-0.5 * z * z) / (deviation[k] * below)
                mass *= below
            for k in reaching[:count]:
                probabilities[k] += mass * hazards[k]
        start += max(2.0 * half, 1e-15 * abs(start))
