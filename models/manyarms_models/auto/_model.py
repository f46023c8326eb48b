"""The reward model: six predictors for each arm, and their blend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyarms_models.auto._forest import Forest
from manyarms_models.auto._neighbours import local_gp
from manyarms_models.auto._part import Part
from manyarms_models.auto._rewards import RewardStats
from manyarms_models.auto._ridges import PENALTIES, Ridges
from manyarms_models.auto._rows import Rows
from manyarms_models.auto._scaler import Scaler
from manyarms_models.auto._stacking import Stacker
from manyarms_models.state import State

_FINE = len(PENALTIES)  # the columns after the ridges: the forest's two readings, and the Gaussian process
_GP = _FINE + 2
_PRIOR_WEIGHTS = (0.1, 0.1, 0.05, 0.4, 0.05, 0.3)
_CONTENDERS = 4
_MAX_ROWS = 8192
_MAX_CELLS = 2**21  # of one arm's rows
_REFIT_GROWTH = 0.25
_MAX_REFIT_GAP = 2**16
_MIN_SCATTER = 0.5  # to split a leaf, in variances of the reward
_PARTS = ("scaler", "rewards", "ridges", "forest", "stacker")


class Prediction(NamedTuple):
    """One context, and what is predicted there. Rewards are measured from `RewardStats.origin`."""

    standardized: np.ndarray
    squashed: np.ndarray
    each: np.ndarray
    """(arms, predictors)."""
    leverage: np.ndarray
    contenders: list[int]
    """The arms that were predicted in full."""


class StackedModel(Part):
    """Only the played arm's predictors learn, and they need nothing of the decision but its context.

    Standardisation and forgetting advance in steps, at each `_refit`.
    """

    stored = ("steps", "last_refit", "mixed")

    def __init__(self, arms: int, features: int, forgetting: float, seed: int) -> None:
        self._features = features
        self._forgetting = forgetting
        horizon = 1 / (1 - forgetting) if forgetting < 1 else np.inf
        self._capacity = int(max(64, min(_MAX_ROWS, _MAX_CELLS // features, 4 * horizon)))
        self._max_refit_gap = min(_MAX_REFIT_GAP, horizon / 8)
        self.steps = 0
        self.last_refit = 0
        self.mixed = False
        """Whether any arm has earned two different rewards."""
        self.scaler = Scaler(features)
        self.rewards = RewardStats()
        self.ridges = Ridges(arms, features)
        self.forest = Forest(arms, seed)
        self.stacker = Stacker(_PRIOR_WEIGHTS)
        self.rows = [Rows(features, self._capacity) for _ in range(arms)]
        self.varying = 0
        self._latest: tuple[bytes, Prediction] | None = None

    @property
    def binary(self) -> bool:
        """Whether the rewards take two values, and not just because each arm has a constant one."""
        return len(self.rewards.levels) == 2 and self.mixed

    @property
    def linearity(self) -> float:
        """The share of the blend that the two weaker ridges have."""
        return float(self.stacker.weights[0] + self.stacker.weights[1])

    def predict(self, x: np.ndarray) -> Prediction:
        """Predict for a decision: in full for the arms that lead, and roughly for the others.

        A rough prediction reads a few trees, and lets their fine reading stand in for the Gaussian process.
        """
        if recalled := self._recalled(x):
            return recalled
        prediction = self._screen(x)
        leaders = (prediction.each @ self.stacker.weights).argsort(kind="stable")[-_CONTENDERS:]
        for arm in leaders.tolist():
            self._refine(prediction, x, arm)
        self._latest = x.tobytes(), prediction
        return prediction

    def expected_rewards(self, x: np.ndarray) -> np.ndarray:
        """Every arm's blend, predicted in full."""
        prediction = self._screen(x)
        for arm in range(len(self.rows)):
            self._refine(prediction, x, arm)
        return self.rewards.origin + prediction.each @ self.stacker.weights

    def learn(self, x: np.ndarray, arm: int, reward: float, weight: float) -> None:
        prediction = self._recalled(x) or self._screen(x)
        self._latest = None
        if arm not in prediction.contenders:
            self._refine(prediction, x, arm)
        rows = self.rows[arm]
        self.rewards.add(reward, weight)
        reward -= self.rewards.origin
        if self.steps:  # the first prediction had no origin to start from
            plain = self.ridges.mean_reward(arm) if self.ridges.pulls[arm] else prediction.each[arm, 0]
            self.stacker.add(prediction.each[arm], float(plain), reward, weight, self.rewards.total)
        self.steps += 1
        self.mixed = self.mixed or bool(rows.seen and rows.rewards[0] != reward)
        self.scaler.add(x, weight)
        stale = self.ridges.add(x, prediction.standardized, self.scaler.origin, arm, reward, weight)
        rows.add(x, prediction.squashed, reward, weight)
        self.forest.add(arm, rows, _MIN_SCATTER * self.rewards.deviation**2)
        if stale or self.steps - self.last_refit > min(_REFIT_GROWTH * self.last_refit, self._max_refit_gap):
            self._refit()

    def resize(self, kept: Sequence[int], added: int) -> None:
        self.ridges.resize(kept, added)
        self.forest.resize(kept, added)
        self.rows = [self.rows[arm] for arm in kept] + [
            Rows(self._features, self._capacity) for _ in range(added)
        ]
        self._latest = None

    def get_state(self) -> State:
        parts = {name: getattr(self, name).get_state() for name in _PARTS}
        return super().get_state() | parts | {"rows": [rows.get_state() for rows in self.rows]}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        for name in _PARTS:
            getattr(self, name).set_state(state[name])
        for rows, stored in zip(self.rows, state["rows"], strict=True):
            rows.set_state(stored, self.scaler)
        self.varying = self.scaler.varying
        self._latest = None

    def _recalled(self, x: np.ndarray) -> Prediction | None:
        """The last decision's prediction, if it was for `x` and nothing was learnt since."""
        return self._latest[1] if self._latest and self._latest[0] == x.tobytes() else None

    def _screen(self, x: np.ndarray) -> Prediction:
        standardized = self.scaler.transform(x)
        each = np.empty((len(self.rows), _GP + 1))
        leverage = self.ridges.predict(standardized, self.rewards.mean, each)
        self.forest.screen(x, self.rewards.mean, each, _FINE)
        each[:, _GP] = each[:, _FINE]
        return Prediction(standardized, self.scaler.squash(x[:, None]).ravel(), each, leverage, [])

    def _refine(self, prediction: Prediction, x: np.ndarray, arm: int) -> None:
        self.forest.predict(arm, x, self.rewards.mean, prediction.each, _FINE)
        prediction.each[arm, _GP] = local_gp(
            self.rows[arm], prediction.squashed, self.varying, self.rewards.mean
        )
        prediction.contenders.append(arm)

    def _refit(self) -> None:
        discount = max(self._forgetting ** (self.steps - self.last_refit), 1e-12)
        self.last_refit = self.steps
        self.rewards.discount(discount)
        self.forest.discount(discount)
        self.scaler.refit(discount)
        self.varying = self.scaler.varying
        self.ridges.refit(self.scaler, discount)
        for rows in self.rows:
            rows.refit(self.scaler, discount)
