"""The reward model: six predictors for each arm, and their blend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manyarms_models.bandits.auto._forest import FINE, Forest
from manyarms_models.bandits.auto._linear import Block, KalmanFilters, Ridges
from manyarms_models.bandits.auto._neighbours import ArmRows, LocalProcess
from manyarms_models.bandits.auto._statistics import (
    PULLS,
    SQUARES,
    TOTAL,
    WINS,
    RewardStats,
    Scaler,
    Stacker,
    add_to_arm,
)
from manyarms_models.state import State, Stateful

GP, LEVERAGE = 5, 6  # a prediction's columns after the three ridges and the two forest predictions

_CURVED_BLEND = (0.18, 0.1, 0.02, 0.4, 0.0, 0.3)
_LINEAR_BLEND = (0.5, 0.45, 0.05, 0.0, 0.0, 0.0)
_SPARSE_BLEND = (0.8, 0.1, 0.0, 0.05, 0.0, 0.05)  # with Kalman filters
_NOISY_BLEND = (0.1, 0.4, 0.3, 0.0, 0.2, 0.0)
_MAX_ROWS = 8192
_MAX_CELLS = 2**21  # the limit on rows × features that one arm stores
_MAX_WIDE_CELLS = 2**22  # the same limit for all arms together, when Kalman filters are used
_REFIT_GROWTH = 0.25
_MAX_REFIT_GAP = 2**16
_MIN_SCATTER = 0.5  # the squared error at which a leaf splits, in variances of the reward


class Prediction(NamedTuple):
    """One context, and what is predicted there. Rewards are measured from `RewardStats.origin`."""

    x: np.ndarray
    """The features that the forest and the Gaussian process read."""
    squashed: np.ndarray
    linear: Any
    """The input of the linear predictors."""
    rough: np.ndarray
    """For each arm, the cheap predictions (a few trees, no Gaussian process) and then the leverage."""
    full: np.ndarray
    """Like `rough`, but with all trees and the Gaussian process for the arms in `refined`."""
    refined: set[int]


class StackedModel(Stateful):
    """The reward model of `AutoBandit`: six predictors for each arm, blended by stacking.

    Only the played arm's predictors learn from a reward, and they need only the decision's context.

    Standardisation and forgetting advance in steps, at each `_refit`.

    Attributes:
        blocks: `None` if the linear predictors are ridge regressions. Otherwise they are Kalman filters, and
            this lists the texts and long vectors, which only the filters read.
        mixed: Whether any arm has earned two different rewards.
        varying: How many of the forest's features have varied.
    """

    stored = (
        "blocks",
        "capacity",
        "steps",
        "last_refit",
        "mixed",
        "scaler",
        "rewards",
        "linear",
        "forest",
        "stacker",
        "rows",
    )

    def __init__(
        self, arms: int, features: int, forgetting: float, seed: int, blocks: Sequence[Block] | None = None
    ) -> None:
        self.blocks = blocks
        self.forgetting = forgetting
        self._columns: np.ndarray | None = None
        if blocks:
            others = np.delete(np.arange(features), np.r_[*(slice(start, stop) for start, stop, _ in blocks)])
            self._columns = others if len(others) else np.arange(1)
        self._width = features if self._columns is None else len(self._columns)
        horizon = 1 / (1 - forgetting) if forgetting < 1 else np.inf
        cells = _MAX_CELLS if blocks is None else min(_MAX_CELLS, _MAX_WIDE_CELLS // arms)
        self.capacity = int(max(64, min(_MAX_ROWS, cells // self._width, 4 * horizon)))
        self._max_refit_gap = min(_MAX_REFIT_GAP, horizon / 8)
        self.steps = 0
        self.last_refit = 0
        self.mixed = False
        self.scaler = Scaler(features)
        self.rewards = RewardStats(arms)
        self.linear = Ridges(arms, features) if blocks is None else KalmanFilters(arms, features, blocks)
        self.forest = Forest(arms, seed, _MAX_ROWS)
        blends = (_CURVED_BLEND, _LINEAR_BLEND) if blocks is None else (_SPARSE_BLEND, _NOISY_BLEND)
        self.stacker = Stacker(*blends)
        self.rows = self._new_rows(arms)
        self._process = LocalProcess(self._width, _MAX_ROWS)
        self.varying = 0
        self._latest: tuple[bytes, Prediction] | None = None

    @property
    def binary(self) -> bool:
        """Whether the rewards take two values, and not just because each arm has a constant one."""
        return len(self.rewards.levels) == 2 and self.mixed

    def screen(self, x: np.ndarray) -> Prediction:
        """Make a cheap prediction for every arm. The result is cached for the next `learn` to reuse."""
        key = x.tobytes()
        if self._latest and self._latest[0] == key:
            return self._latest[1]
        standardized, squashed = self.scaler.transform(x)
        linear: Any = self.linear.prepare(x, standardized, squashed)
        rough = np.empty((len(self.rows), LEVERAGE + 1))
        self.linear.predict(linear, self.rewards, rough)
        columns = self._forest_part(x).copy()
        if self._linear_only:
            rough[:, FINE:LEVERAGE] = rough[:, :1]
        else:
            self.forest.screen(columns, self.rewards.mean, rough)
        prediction = Prediction(columns, self._forest_part(squashed), linear, rough, rough.copy(), set())
        self._latest = key, prediction
        return prediction

    def refine(self, prediction: Prediction, arm: int) -> None:
        """Compute one arm's predictors in full."""
        if arm not in prediction.refined and not self._linear_only:
            prediction.refined.add(arm)
            self.forest.predict(arm, prediction.x, self.rewards.mean, prediction.full)
            prior = self.rewards.modest_mean
            prediction.full[arm, GP] = self._process.predict(
                self.rows[arm], prediction.squashed, self.varying, prior
            )

    def expected_rewards(self, x: np.ndarray) -> np.ndarray:
        """Predict every arm in full, and blend its predictors."""
        prediction = self.screen(x)
        for arm in range(len(self.rows)):
            self.refine(prediction, arm)
        return self.rewards.origin + prediction.full[:, :LEVERAGE] @ self.stacker.weights

    def learn(self, x: np.ndarray, arm: int, reward: float, weight: float) -> None:
        prediction = self.screen(x)
        self.refine(prediction, arm)
        self._latest = None
        each = prediction.full[arm]
        rows = self.rows[arm]
        rewards = self.rewards
        rewards.add(reward, weight)
        reward -= rewards.origin
        sums = rewards.arms[arm]
        error = 0.0
        if self.steps:  # the first prediction was made before the rewards had an origin, so skip its error
            pulls = sums.item(PULLS)
            plain = sums.item(TOTAL) / pulls if pulls else each.item(0)
            error = self.stacker.add(each, plain, reward, weight, rewards.total)
        add_to_arm(sums, reward, error, weight, rewards.mean)
        self.steps += 1
        self.mixed = self.mixed or bool(rows.seen and rows.rewards[0] != reward)
        self.scaler.add(x, weight)
        stale = self.linear.add(x, prediction.linear, self.scaler, arm, reward, weight, rewards.early_mean)
        rows.add(prediction.x, prediction.squashed, reward, weight)
        self.forest.add(arm, rows, prediction.x, self._min_scatter)
        if stale or self.steps - self.last_refit > min(_REFIT_GROWTH * self.last_refit, self._max_refit_gap):
            self._refit()

    def revise(self, x: np.ndarray, arm: int, old: float, new: float) -> None:
        """Correct the reward of a learnt row. The blend's weights are not corrected."""
        rows = self.rows[arm]
        slot = rows.find(self._forest_part(x), old - self.rewards.origin)
        if slot < 0 and rows.seen <= rows.capacity:  # it was never learnt
            return
        self._latest = None
        weight = float(rows.weights[slot] if slot >= 0 else min(1.0, rows.weights.min()))
        self.rewards.revise(old, new, weight)
        squares = (new - old) * (new + old - 2 * self.rewards.origin)
        self.rewards.arms[arm, [TOTAL, SQUARES, WINS]] += weight * np.array([new - old, squares, new > old])
        linear: Any = self.linear.prepare(x, *self.scaler.transform(x))
        self.linear.shift_reward(x, linear, self.scaler, arm, weight * (new - old))
        self.mixed = self.mixed or (rows.seen > 1 and old != new)
        if slot >= 0:
            self.forest.revise(arm, rows, slot, new - self.rewards.origin, self._min_scatter)

    def resize(self, kept: Sequence[int], added: int) -> None:
        for part in (self.rewards, self.linear, self.forest):
            part.resize(kept, added)
        if kept != range(len(self.rows)):
            self.rows = [self.rows[arm] for arm in kept]
        self.rows += self._new_rows(added)
        self._latest = None

    def set_state(self, state: State) -> None:
        self.rows = [ArmRows(self._width, state["capacity"], 0) for _ in state["rows"]]
        super().set_state(state)
        self._rescale_rows(1.0)
        self._latest = None

    @property
    def _linear_only(self) -> bool:
        """Whether only texts and long vectors have varied, so that the other predictors would see nothing."""
        return bool(self.blocks) and not self.varying

    @property
    def _min_scatter(self) -> float:
        return _MIN_SCATTER * self.rewards.deviation**2

    def _forest_part(self, features: np.ndarray) -> np.ndarray:
        return features if self._columns is None else features[self._columns]

    def _new_rows(self, arms: int) -> list[ArmRows]:
        return [ArmRows(self._width, self.capacity, self.forest.roots.shape[1]) for _ in range(arms)]

    def _refit(self) -> None:
        discount = max(self.forgetting ** (self.steps - self.last_refit), 1e-12)
        self.last_refit = self.steps
        self.rewards.discount(discount)
        self.forest.discount(discount)
        self.scaler.refit(discount)
        self.linear.refit(self.scaler, discount)
        self._rescale_rows(discount)

    def _rescale_rows(self, discount: float) -> None:
        self.varying = int(np.count_nonzero(self._forest_part(self.scaler.gain)))
        for rows in self.rows:
            rows.refit(self.scaler, self._columns, discount)
