"""Finding the logged steps that are near a state-action pair."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import ExtraTreesRegressor

from manyarms_models.offline._logging_policy import LoggingPolicy
from manyarms_models.offline._transitions import Transitions, moments

SAME_POINT = 1e-3
"""A distance that is only rounding."""

_MAX_DIMENSIONS = 10
_MAX_VALUES = 100_000
_MIN_WEIGHT = 0.1
_RETURN_STEPS = 10
_APART = 1e6  # the distance between two discrete actions
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Embedding:
    """Maps state-action pairs to points, between which Euclidean distance makes sense.

    Features are standardised. Many are reduced to their principal components, so that a tree can search them.
    """

    centre: np.ndarray
    factors: np.ndarray
    components: np.ndarray | None
    action_factors: np.ndarray | float

    @classmethod
    def fit(cls, log: Transitions, rng: np.random.Generator, weights: np.ndarray | float = 1.0) -> Self:
        observations = log.observations
        centre, deviation = moments(observations)
        low = observations.min(axis=0)
        high = observations.max(axis=0)
        # A rare category has a tiny deviation, and would lie far from all others.
        is_flag = (high > low) & ((observations == low) | (observations == high)).all(axis=0)
        factors = weights / np.where(is_flag, (high - low) / 2, deviation)
        components = None
        if len(centre) > _MAX_DIMENSIONS and (high > low).any():
            # Each distinct state counts once, or rare ones would fall on the same point.
            distinct = np.unique(observations[_sample(log, rng)], axis=0)
            svd = TruncatedSVD(_MAX_DIMENSIONS, random_state=int(rng.integers(2**31)))
            with np.errstate(all="ignore"):
                components = svd.fit((distinct - centre) * factors).components_.T
        return cls(centre, factors, components, 1 / moments(log.actions)[1] if log.continuous else _APART)

    def __call__(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        x = (observations - self.centre) * self.factors
        return np.column_stack(
            [x if self.components is None else x @ self.components, actions * self.action_factors]
        )


class Coverage:
    """Tells whether the log has evidence on a state-action pair: a logged step must lie near it.

    With several features that radius spans most of the log. So the logging policy must also be one that
    might take the action.

    Args:
        log: The steps that count as known.
        others: Steps of other episodes, whose distances to those set the radius.
        quantile: Which of those distances is taken.
        factor: By how much it is then stretched.
        rng: For the embedding.
    """

    def __init__(
        self, log: Transitions, others: Transitions, quantile: float, factor: float, rng: np.random.Generator
    ) -> None:
        self._embed = Embedding.fit(log, rng)
        self._tree = KDTree(np.unique(self._embed(log.observations, log.actions), axis=0))
        others = others[_sample(others, rng)]
        distances = self._tree.query(self._embed(others.observations, others.actions))[0]
        distances = distances[distances < _APART / 2]
        self.radius = SAME_POINT + (factor * float(np.quantile(distances, quantile)) if len(distances) else 0)
        self.logger = LoggingPolicy(log[_sample(log, rng)], rng)

    def covers(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        distances = self._tree.query(self._embed(observations, actions), distance_upper_bound=self.radius)[0]
        return (distances < np.inf) & self.logger.might_take(observations, actions)


class Neighbours:
    """Draws one of the logged rows near a point. Every row at one point has the same chance."""

    def __init__(self, points: np.ndarray) -> None:
        distinct, groups, self._sizes = np.unique(points, axis=0, return_inverse=True, return_counts=True)
        self._tree = KDTree(distinct)
        self._rows = np.argsort(groups, kind="stable")
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._ranks = list(range(1, min(_NEIGHBOURS, len(distinct)) + 1))

    def draw(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        distances, groups = self._tree.query(points, self._ranks)
        near = (distances <= 2 * distances[:, :1]).sum(axis=1)  # an exact match stands alone
        chosen = groups[np.arange(len(points)), rng.integers(near)]
        return self._rows[self._starts[chosen] + rng.integers(self._sizes[chosen])]


def relevance(log: Transitions, gamma: float, rng: np.random.Generator) -> np.ndarray:
    """Weigh each feature by its importance to a forest that predicts the next few rewards.

    Without these, a few irrelevant features would decide which rows are near.
    """
    rows = _sample(log, rng)
    ends = log.terminals | log.timeouts
    ends[-1] = True
    ahead = rows.copy()
    running = np.ones(len(rows), bool)
    returns = np.zeros(len(rows))
    for step in range(_RETURN_STEPS):
        # An episode that timed out would have gone on, so its last reward is repeated.
        returns += gamma**step * running * log.rewards[ahead]
        running &= ~log.terminals[ahead]
        ahead += ~ends[ahead]
    forest = ExtraTreesRegressor(16, min_samples_leaf=10, random_state=int(rng.integers(2**31)))
    forest.fit(np.column_stack([log.observations[rows], log.actions[rows]]), returns)
    importances = forest.feature_importances_[: log.observations.shape[1]]
    if not importances.any():
        return np.ones(len(importances))
    return np.sqrt(importances / importances.max()).clip(min=_MIN_WEIGHT)


def _sample(log: Transitions, rng: np.random.Generator) -> np.ndarray:
    """Draw as many row numbers as a quick fit can take."""
    return rng.permutation(len(log))[: np.clip(_MAX_VALUES // log.observations.shape[1], 1000, 10_000)]
