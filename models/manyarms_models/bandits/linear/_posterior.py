"""A stack of ridge posteriors on the CPU."""

from typing import Any, NamedTuple, Self

import numpy as np

from manyarms_models.bandits.exploration import unique_argmax_rows
from manyarms_models.bandits.linear import _kernels, _solver

_MIN_ROWS_TO_SCREEN = 32  # fewer do not repay a float32 copy of every matrix


class Buffers(NamedTuple):
    """Each arm's arrays or tensors, with A = ridge·I + Σ x xᵀ. `_kernels` says how matrices are packed."""

    gram: Any  # Σ x xᵀ, (arms, packed)
    moment: Any  # Σ r x, (arms, features)
    inverse: Any  # A⁻¹, (arms, packed)
    weights: Any  # θ = A⁻¹ Σ r x, (arms, features)
    counts: Any  # rows learnt, (arms,)

    @classmethod
    def prior(cls, arms: int, features: int, ridge: float) -> Self:
        inverse = np.zeros((arms, (features // 2 + 1) * features))
        inverse[:, :features] = 1 / ridge
        vectors = (arms, features)
        return cls(
            np.zeros(inverse.shape), np.zeros(vectors), inverse, np.zeros(vectors), np.zeros(arms, np.int64)
        )


class Posterior:
    """Reads and changes `buffers` in place. Arguments are checked numpy arrays, and so are results.

    A batch is learnt row by row, so how rows are grouped into calls does not change one bit.
    """

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        self.buffers = buffers
        self.ridge = ridge

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.buffers = Buffers(*map(np.array, state["buffers"]))  # Ray unpickles arrays as read-only
        self.ridge = state["ridge"]

    def on_host(self) -> Buffers:
        """The buffers as numpy arrays, copied only if they are on a GPU."""
        return self.buffers

    def read(self, name: str) -> np.ndarray:
        """A copy of a buffer."""
        return getattr(self.buffers, name).copy()

    def write(self, name: str, values: np.ndarray) -> None:
        getattr(self.buffers, name)[:] = values

    def means(self, x: np.ndarray) -> np.ndarray:
        """xᵀθ, shaped (rows, arms)."""
        return _kernels.means(x, self.buffers.weights)

    def deviations(self, x: np.ndarray) -> np.ndarray:
        """σ(x) = √(xᵀA⁻¹x), shaped (rows, arms)."""
        return self._tie_new_arms(_kernels.deviations(x, self.buffers.inverse))

    def scores(self, x: np.ndarray, alpha: float, noise: np.ndarray | None = None) -> np.ndarray:
        """xᵀθ + α σ(x), shaped (rows, arms). `noise`, of that shape, multiplies the second term."""
        scores = _kernels.scores(x, self.buffers.weights, self.buffers.inverse, alpha, noise)
        return self._tie_new_arms(scores) if noise is None else scores

    def best_arm(self, x: np.ndarray, alpha: float) -> int:
        """The arm with the highest xᵀθ + α σ(x) for one context, or -1 if several share it."""
        return _kernels.best_arm(x, self.buffers.weights, self.buffers.inverse, alpha)

    def best_arms(self, x: np.ndarray, alpha: float) -> np.ndarray:
        """The same for each row of a batch. It may also give -1 where the lead is narrow."""
        if len(x) < _MIN_ROWS_TO_SCREEN:
            return unique_argmax_rows(self.scores(x, alpha))
        return _kernels.screen_best_arms(x, self.buffers.weights, self.buffers.inverse, alpha)

    def best_candidate(self, items: np.ndarray, alpha: float) -> int:
        """The row with the highest xᵀθ + α σ(x) under the first arm, or -1 if several share it."""
        return _kernels.best_candidate(items, self.buffers.weights, self.buffers.inverse, alpha)

    def draw_weights(self, arm: int, noise: np.ndarray) -> np.ndarray:
        """Turn rows of N(0, s²I) noise into draws from N(θ, s²A⁻¹)."""
        return self.buffers.weights[arm] + _kernels.correlate(noise, self.buffers.inverse[arm])

    def learn_row(self, x: np.ndarray, reward: float, arm: int) -> None:
        if _kernels.update(x, reward, arm, *self.buffers):
            self.solve(np.array([arm]))

    def learn_rows(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray) -> None:
        order = arms.argsort(kind="stable")  # an arm's matrices stay in cache for all its rows
        while (place := _kernels.update_rows(x, rewards, arms, order, *self.buffers)) >= 0:
            self.solve(arms[order[place : place + 1]])
            order = order[place + 1 :]

    def shift_reward(self, x: np.ndarray, change: float, arm: int) -> None:
        """Add `change` to the reward of a row that was learnt. A⁻¹ does not depend on the rewards."""
        _, moment, inverse, weights, _ = self.buffers
        moment[arm] += change * x
        weights[arm] += change * _kernels.solve_packed(inverse[arm], x)

    def learn_forgetting(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray, factor: float) -> None:
        """Multiply every arm's sums by `factor` before each row. The ridge stays, so A⁻¹ has no shortcut."""
        roots = np.sqrt(factor) ** np.arange(len(x) - 1, -1, -1)
        for sums in (self.buffers.gram, self.buffers.moment):
            sums *= factor ** len(x)
        self.learn_rows(x * roots[:, None], rewards * roots, arms)
        self.solve(np.arange(len(self.buffers.counts)))

    def solve(self, arms: np.ndarray) -> None:
        """Compute these arms' A⁻¹ and θ afresh from their sums."""
        gram, moment, inverse, weights, _ = self.buffers
        _solver.solve(arms, gram, moment, inverse, weights, self.ridge)

    def _tie_new_arms(self, values: np.ndarray) -> np.ndarray:
        """Arms that have learnt nothing tie, but BLAS rounds some columns of a batch differently."""
        counts = self.buffers.counts
        if len(values) > 1 and len(counts) - np.count_nonzero(counts) > 1:
            new = np.flatnonzero(counts == 0)
            values[:, new] = values[:, new[:1]]
        return values
