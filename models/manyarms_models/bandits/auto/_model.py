"""The reward model: six predictors for each arm, and their blend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyarms_models.bandits.auto._forest import Forest
from manyarms_models.bandits.auto._neighbours import local_gp
from manyarms_models.bandits.auto._part import Part
from manyarms_models.bandits.auto._rewards import RewardStats
from manyarms_models.bandits.auto._ridges import PENALTIES, Ridges
from manyarms_models.bandits.auto._rows import Rows
from manyarms_models.bandits.auto._scaler import Scaler
from manyarms_models.bandits.auto._stacking import Stacker
from manyarms_models.state import State

_FINE = len(PENALTIES)  # the columns after the ridges: the forest's two readings, and the Gaussian process
_GP = _FINE + 2
_CURVED_BLEND = (0.18, 0.1, 0.02, 0.4, 0.0, 0.3)
_LINEAR_BLEND = (0.5, 0.45, 0.05, 0.0, 0.0, 0.0)
_MAX_ROWS = 8192
_MAX_CELLS = 2**21  # of one arm's rows
_REFIT_GROWTH = 0.25
_MAX_REFIT_GAP = 2**16
_MIN_SCATTER = 0.5  # to split a leaf, in variances of the reward
_PARTS = ("scaler", "rewards", "ridges", "forest", "stacker")


class Prediction(NamedTuple):
    """One context, and what is predicted there. Rewards are measured from `RewardStats.origin`."""

    x: np.ndarray
    standardized: np.ndarray
    squashed: np.ndarray
    rough: np.ndarray
    """(arms, predictors), from a few trees. Their fine reading stands in for the Gaussian process."""
    leverage: np.ndarray
    full: dict[int, np.ndarray]
    """The arms that have been predicted in full so far, and their predictors' values."""


class StackedModel(Part):
    """Only the played arm's predictors learn, and they need nothing of the decision but its context.

    Standardisation and forgetting advance in steps, at each `_refit`.
    """

    stored = ("steps", "last_refit", "mixed")

    def __init__(self, arms: int, features: int, forgetting: float, seed: int) -> None:
        self._features = features
        self.forgetting = forgetting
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
        self.stacker = Stacker(_CURVED_BLEND, _LINEAR_BLEND)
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

    def screen(self, x: np.ndarray) -> Prediction:
        """Predict every arm roughly. The answer is kept until the next `learn`, which often needs it."""
        key = x.tobytes()
        if self._latest and self._latest[0] == key:
            return self._latest[1]
        standardized, squashed = self.scaler.transform(x)
        rough = np.empty((len(self.rows), _GP + 1))
        leverage = self.ridges.predict(standardized, self.rewards.mean, self.rewards.plausible, rough)
        self.forest.screen(x, self.rewards.mean, rough, _FINE)
        rough[:, _GP] = rough[:, _FINE]
        self._latest = key, Prediction(x.copy(), standardized, squashed, rough, leverage, {})
        return self._latest[1]

    def refine(self, prediction: Prediction, arm: int) -> np.ndarray:
        """One arm's predictors, in full."""
        if arm not in prediction.full:
            each = prediction.rough[arm : arm + 1].copy()
            self.forest.predict(arm, prediction.x, self.rewards.mean, each, _FINE)
            each[0, _GP] = local_gp(
                self.rows[arm], prediction.squashed, self.varying, self.rewards.modest_mean
            )
            prediction.full[arm] = each[0]
        return prediction.full[arm]

    def expected_rewards(self, x: np.ndarray) -> np.ndarray:
        """Every arm's blend, predicted in full."""
        prediction = self.screen(x)
        each = [self.refine(prediction, arm) for arm in range(len(self.rows))]
        return self.rewards.origin + np.dot(each, self.stacker.weights)

    def learn(self, x: np.ndarray, arm: int, reward: float, weight: float) -> None:
        prediction = self.screen(x)
        each = self.refine(prediction, arm)
        self._latest = None
        rows = self.rows[arm]
        self.rewards.add(reward, weight)
        reward -= self.rewards.origin
        if self.steps:  # the first prediction had no origin to start from
            plain = self.ridges.mean_reward(arm) if self.ridges.pulls[arm] else each[0]
            self.stacker.add(each, float(plain), reward, weight, self.rewards.total)
        self.steps += 1
        self.mixed = self.mixed or bool(rows.seen and rows.rewards[0] != reward)
        self.scaler.add(x, weight)
        stale = self.ridges.add(x, prediction.standardized, self.scaler.origin, arm, reward, weight)
        rows.add(x, prediction.squashed, reward, weight)
        self.forest.add(arm, rows, self._min_scatter)
        if stale or self.steps - self.last_refit > min(_REFIT_GROWTH * self.last_refit, self._max_refit_gap):
            self._refit()

    def revise(self, x: np.ndarray, arm: int, old: float, new: float) -> None:
        """Correct the reward of a row. The blend's weights keep the error that they saw at the time."""
        if not self.steps:
            return
        self._latest = None
        rows = self.rows[arm]
        slot = rows.find(x, old - self.rewards.origin)
        if slot < 0 and rows.seen <= rows.capacity:  # it was never learnt
            return
        weight = float(rows.weights[slot] if slot >= 0 else min(1.0, rows.weights.min()))
        self.rewards.revise(old, new, weight)
        self.ridges.shift_reward(x, self.scaler, arm, weight * (new - old))
        self.mixed = self.mixed or (rows.seen > 1 and old != new)
        if slot >= 0:
            self.forest.revise(arm, rows, slot, new - self.rewards.origin, self._min_scatter)

    @property
    def _min_scatter(self) -> float:
        return _MIN_SCATTER * self.rewards.deviation**2

    def resize(self, kept: Sequence[int], added: int) -> None:
        self.ridges.resize(kept, added)
        self.forest.resize(kept, added)
        if kept != range(len(self.rows)):
            self.rows = [self.rows[arm] for arm in kept]
        self.rows += [Rows(self._features, self._capacity) for _ in range(added)]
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

    def _refit(self) -> None:
        discount = max(self.forgetting ** (self.steps - self.last_refit), 1e-12)
        self.last_refit = self.steps
        self.rewards.discount(discount)
        self.forest.discount(discount)
        self.scaler.refit(discount)
        self.varying = self.scaler.varying
        self.ridges.refit(self.scaler, discount)
        for rows in self.rows:
            rows.refit(self.scaler, discount)
