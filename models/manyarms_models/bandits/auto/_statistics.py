"""Running statistics of the rewards, of the features and of the predictors' errors."""

import math
from collections.abc import Sequence

import numpy as np

from manyarms_models.bandits.arms import restacked
from manyarms_models.compiling import in_place
from manyarms_models.state import Stateful

CLIP = 1e3
"""The limit of a standardised value. Reaching it means that the frozen scale is out of date."""

PULLS, TOTAL, SQUARES, SHORTFALLS, SHORTFALL_WEIGHT, WINS = range(6)  # the columns of `RewardStats.arms`

_MARGIN = 0.2
_EARLY_PULLS = 4  # `early_mean` covers about this many pulls of each arm

_MEMORY = 2000  # the stacker's errors are averaged over at most this many rewards
_PRIOR_STRENGTH = 30.0
_RIVAL_LOG_ODDS = -2.0


class RewardStats(Stateful):
    """Running statistics of the rewards, overall and for each arm.

    Rewards are measured from the first reward, so that a large offset costs no precision.

    Attributes:
        origin: The first reward.
        total: The discounted weight of all rewards.
        mean: Their mean, less `origin`.
        scatter: Σ w (r - mean)².
        lowest: The lowest reward, less `origin`.
        highest: The highest.
        levels: The first three different values.
        early_mean: The mean of the first few rewards of each arm, which is what a random choice earns.
        arms: For each arm: its pulls, the sums of its rewards and of their squares, the sum and the weight of
            the squares by which its recent rewards fell short of their predictions, and how many of its
            rewards were above the mean. All are discounted.
    """

    stored = ("origin", "total", "mean", "scatter", "lowest", "highest", "levels", "early_mean", "arms")

    def __init__(self, arms: int) -> None:
        self.origin = 0.0
        self.total = 0.0
        self.mean = 0.0
        self.scatter = 0.0
        self.lowest = 0.0
        self.highest = 0.0
        self.levels: list[float] = []
        self.early_mean = 0.0
        self.arms = np.zeros((arms, WINS + 1))

    @property
    def deviation(self) -> float:
        return math.sqrt(self.scatter / self.total) if self.total else 0.0

    @property
    def modest_mean(self) -> float:
        """The mean reward, capped at the middle of the rewards' range.

        Arms are played where they pay, so a high mean says little about contexts where an arm was never
        played.
        """
        return min(self.mean, (self.lowest + self.highest) / 2)

    @property
    def plausible(self) -> tuple[float, float]:
        """The range of the rewards so far, and a little more."""
        margin = _MARGIN * (self.highest - self.lowest)
        return self.lowest - margin, self.highest + margin

    def add(self, reward: float, weight: float) -> None:
        if not self.levels:
            self.origin = reward
        if len(self.levels) < 3 and reward not in self.levels:
            self.levels.append(reward)
        self.lowest = min(self.lowest, reward - self.origin)
        self.highest = max(self.highest, reward - self.origin)
        away = reward - self.origin - self.mean
        self.scatter += away**2 * weight * (self.total / (self.total + weight))
        self.total += weight
        self.mean += away * weight / self.total
        if self.total <= _EARLY_PULLS * max(len(self.arms), 5):
            self.early_mean = self.mean

    def revise(self, old: float, new: float, weight: float) -> None:
        """Replace a reward that was added with this weight."""
        self.add(new, 0.0)
        change = weight * (new - old)
        away = (new + old) / 2 - self.origin - self.mean
        self.scatter = max(0.0, self.scatter + change * (2 * away - change / self.total))
        self.mean += change / self.total

    def discount(self, factor: float) -> None:
        self.total *= factor
        self.scatter *= factor
        self.arms *= factor

    def resize(self, kept: Sequence[int], added: int) -> None:
        self.arms = restacked(self.arms, kept, np.zeros((added, WINS + 1)))


class Scaler(Stateful):
    """Standardises features. Every row updates the moments, but the transform changes only at `refit`.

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

    def transform(self, x: np.ndarray, features: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Standardise a row, or rows, of all features or of the listed ones.

        Returns:
            The standardised values, and their asinh in float32, in which no outlier dominates a distance.
        """
        frozen = self.origin, self.centre, self.gain
        origin, centre, gain = frozen if features is None else (each[features] for each in frozen)
        standardized = np.empty(x.shape)
        squashed = np.empty(x.shape, np.float32)
        _standardize(x.ravel(), origin, centre, gain, standardized.ravel(), squashed.ravel())
        return standardized, squashed


@in_place
def add_to_arm(sums: np.ndarray, reward: float, error: float, weight: float, mean: float) -> None:
    """Add a reward, measured from the origin, and its prediction error to one arm's running sums."""
    decay = 1 - min(weight, 1.0) / (sums[PULLS] / 2 + 2)  # early errors fade
    sums[PULLS] += weight
    sums[TOTAL] += weight * reward
    sums[SQUARES] += weight * reward * reward
    sums[SHORTFALLS] = decay * sums[SHORTFALLS] + (weight * error * error if error > 0 else 0.0)
    sums[SHORTFALL_WEIGHT] = decay * sums[SHORTFALL_WEIGHT] + weight
    sums[WINS] += weight * (reward > mean)


@in_place
def _welford(
    x: np.ndarray, origin: np.ndarray, weight: float, share: float, mean: np.ndarray, scatter: np.ndarray
) -> None:
    for i in range(len(x)):
        away = (x[i] - origin[i]) - mean[i]
        mean[i] += share * away
        scatter[i] += weight * (1.0 - share) * away * away


@in_place
def _standardize(
    x: np.ndarray,
    origin: np.ndarray,
    centre: np.ndarray,
    gain: np.ndarray,
    standardized: np.ndarray,
    squashed: np.ndarray,
) -> None:
    for start in range(0, len(x), len(gain)):
        for i in range(len(gain)):
            value = (x[start + i] - origin[i] - centre[i]) * gain[i]
            size = min(abs(value), CLIP)
            standardized[start + i] = math.copysign(size, value)
            asinh = math.log(size + math.sqrt(1.0 + size * size)) if size else 0.0
            squashed[start + i] = math.copysign(asinh, value)


class Stacker(Stateful):
    """Blends the predictors by stacking, from the errors that they made on each row before learning it.

    The weights minimise wᵀGw + 30 σ² ‖w - p‖² on the simplex, for all arms, with σ² = min(diag G) / W.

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

        `age` is the total weight of all rewards. Errors are averaged over half of it, so early errors fade
        fast.
        """
        decay = (1 - 1 / min(_MEMORY, age / 2 + 1)) ** min(weight, 1.0)
        self.total = decay * self.total + weight
        error = _stack(
            self.errors, self.weights, self._priors, predictions, reward, weight, decay, self.total
        )
        self.blend_error = decay * self.blend_error + weight * error**2
        self.plain_error = decay * self.plain_error + weight * (plain - reward) ** 2
        return error


@in_place
def _stack(
    errors: np.ndarray,
    shares: np.ndarray,
    priors: np.ndarray,
    predictions: np.ndarray,
    reward: float,
    weight: float,
    decay: float,
    total: float,
) -> float:
    """Update G, and optimise each pair of weights exactly. Return the blend's error before the update."""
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
