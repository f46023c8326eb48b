"""How far apart two state-action pairs are, for the purpose of predicting returns."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from manyarms_models.offline._fqe import Points
from manyarms_models.offline._transitions import Transitions, moments

_MAX_VALUES = 200_000
_MAX_ROWS = 10_000
_MIN_WEIGHT = 0.1
_ACTION_WEIGHT = 1.0
_RETURN_STEPS = 10


@dataclass(frozen=True)
class Distance:
    """Euclidean, after each feature is standardised and weighted by how much it tells of the rewards.

    Without the weights, a few irrelevant features would decide which rows are near.
    """

    centre: np.ndarray
    factors: np.ndarray
    action_factors: np.ndarray | None
    """For continuous actions. Different discrete ones are never near."""

    @classmethod
    def fit(cls, log: Transitions, gamma: float, rng: np.random.Generator) -> Self:
        observations = log.observations
        centre, deviation = moments(observations)
        # A rare category has a tiny deviation, and would lie far from all others.
        spread = np.ptp(observations, axis=0)
        rows = rng.permutation(len(log))[: min(_MAX_ROWS, max(1000, _MAX_VALUES // len(centre)))]
        sample = observations[rows]
        is_flag = (spread > 0) & ((sample == sample.min(axis=0)) | (sample == sample.max(axis=0))).all(axis=0)
        factors = _relevance(log, rows, gamma, rng) / np.where(is_flag, spread / 2, deviation)
        return cls(centre, factors, _ACTION_WEIGHT / moments(log.actions)[1] if log.continuous else None)

    def points(self, observations: np.ndarray, actions: np.ndarray) -> Points:
        coordinates = (observations - self.centre) * self.factors
        if self.action_factors is None:
            return Points(coordinates, actions.astype(np.int64))
        return Points(
            np.hstack([coordinates, actions * self.action_factors]), np.zeros(len(actions), np.int64)
        )


def _relevance(log: Transitions, rows: np.ndarray, gamma: float, rng: np.random.Generator) -> np.ndarray:
    """Each feature's weight, from its importance to a forest that predicts the next few rewards."""
    ends = log.terminals | log.timeouts
    ahead = rows.copy()
    running = np.ones(len(rows), bool)
    returns = np.zeros(len(rows))
    for step in range(_RETURN_STEPS):
        # An episode that timed out would have gone on, so its last reward is repeated.
        returns += gamma**step * running * log.rewards[ahead]
        running &= ~log.terminals[ahead]
        ahead += ~ends[ahead]
    forest = ExtraTreesRegressor(16, min_samples_leaf=20, random_state=int(rng.integers(2**31)))
    forest.fit(np.column_stack([log.observations[rows], log.actions[rows]]), returns)
    importances = forest.feature_importances_[: log.observations.shape[1]]
    if not importances.any():
        return np.ones(len(importances))
    return np.sqrt(importances / importances.max()).clip(min=_MIN_WEIGHT)
