"""The arithmetic on a stack of ridge posteriors: torch on any device, compiled loops on the CPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyarms_models.linear import _kernels, _solver

_MIN_ROWS_TO_SCREEN = 32  # fewer do not repay a float32 copy of every matrix


class Buffers(NamedTuple):
    """What each arm keeps, with A = ridge·I + Σ x xᵀ. Matrices are packed as `_kernels` describes."""

    gram: Tensor  # Σ x xᵀ, (arms, packed)
    moment: Tensor  # Σ r x, (arms, features)
    inverse: Tensor  # A⁻¹, (arms, packed)
    weights: Tensor  # θ = A⁻¹ Σ r x, (arms, features)
    counts: Tensor  # rows learnt, (arms,)

    @classmethod
    def prior(cls, arms: int, features: int, ridge: float) -> "Buffers":
        rows, columns = map(torch.from_numpy, _kernels.packed_indices(features))
        inverse = ((rows == columns).double() / ridge).repeat(arms, 1)
        weights = torch.zeros(arms, features, dtype=torch.float64)
        counts = torch.zeros(arms, dtype=torch.int64)
        return cls(torch.zeros_like(inverse), weights.clone(), inverse, weights, counts)


class TorchPosterior:
    """Reads and changes `buffers` in place. Arguments are checked numpy arrays, and so are results."""

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        self._buffers = buffers
        self._ridge = ridge
        self._features = buffers.weights.shape[1]
        self._device = buffers.weights.device
        self._rows, self._columns = map(self._tensor, _kernels.packed_indices(self._features))

    def means(self, x: np.ndarray) -> np.ndarray:
        """xᵀθ, shaped (rows, arms)."""
        return (self._tensor(x) @ self._buffers.weights.T).cpu().numpy()

    def deviations(self, x: np.ndarray) -> np.ndarray:
        """σ(x) = √(xᵀA⁻¹x), shaped (rows, arms)."""
        has_mirror = 2 * (self._columns - self._rows) % self._features != 0
        inverse = self._buffers.inverse * (1 + has_mirror)
        blocks = self._tensor(x).split(max(1, 2**24 // inverse.shape[1]))
        variance = torch.cat([(x[:, self._rows] * x[:, self._columns]) @ inverse.T for x in blocks])
        # Rounding can push a tiny variance below zero.
        return variance.clamp_min(0).sqrt().cpu().numpy()

    def scores(self, x: np.ndarray, alpha: float, noise: np.ndarray | None = None) -> np.ndarray:
        """xᵀθ + α σ(x), shaped (rows, arms). `noise`, of that shape, multiplies the second term."""
        return self.means(x) + (alpha if noise is None else alpha * noise) * self.deviations(x)

    def sole_best_bound(self, x: np.ndarray, alpha: float) -> int:
        """The arm with the highest xᵀθ + α σ(x) for one context, or -1 if several share it."""
        return _kernels.sole_best(self.scores(x[None], alpha)[0])

    def clear_best_bounds(self, x: np.ndarray, alpha: float) -> np.ndarray:
        """The same for each row of a batch. It may also give -1 where the lead is narrow."""
        return _kernels.sole_bests(self.scores(x, alpha))

    def sole_best_candidate(self, items: np.ndarray, alpha: float) -> int:
        """The row with the highest xᵀθ + α σ(x) under the first arm, or -1 if several share it."""
        return _kernels.sole_best(self.scores(items, alpha)[:, 0].copy())

    def draw_weights(self, arm: int, noise: np.ndarray) -> np.ndarray:
        """Turn rows of N(0, s²I) noise into draws from N(θ, s²A⁻¹)."""
        covariance = self._buffers.inverse[arm].cpu().numpy()
        theta = self._buffers.weights[arm].cpu().numpy()
        return theta + _kernels.correlate(noise, covariance)

    def learn_row(self, x: np.ndarray, reward: float, arm: int) -> None:
        self.learn_rows(x[None], np.array([reward]), np.array([arm]))

    def learn_rows(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray) -> None:
        for arm in np.unique(arms).tolist():
            rows = self._tensor(x[arms == arm])
            self._buffers.gram[arm] += self._pack(rows.T @ rows)
            self._buffers.moment[arm] += self._tensor(rewards[arms == arm]) @ rows
            self._buffers.counts[arm] += len(rows)
            self.solve(arm)

    def learn_forgetting(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray, factor: float) -> None:
        """Multiply every arm's sums by `factor` before each row. The ridge stays, so A⁻¹ has no shortcut."""
        roots = np.sqrt(factor) ** np.arange(len(x) - 1, -1, -1)
        self._buffers.gram.mul_(factor ** len(x))
        self._buffers.moment.mul_(factor ** len(x))
        self.learn_rows(x * roots[:, None], rewards * roots, arms)
        self.solve_all()

    def solve_all(self) -> None:
        for arm in range(len(self._buffers.counts)):
            self.solve(arm)

    def solve(self, arm: int) -> None:
        """Compute an arm's A⁻¹ and θ afresh from its sums."""
        identity = torch.eye(self._features, dtype=torch.float64, device=self._device)
        precision = self.unpack(self._buffers.gram[arm]) + self._ridge * identity
        # Large collinear features round the ridge away. At unit diagonal, a jitter of the size of that
        # rounding puts it back without disturbing features on other scales.
        scale = precision.diagonal().rsqrt()
        scaling = torch.outer(scale, scale)
        for jitter in self._features * np.logspace(-15, 0, 16):
            factor, failed = torch.linalg.cholesky_ex(precision * scaling + jitter * identity)
            if not failed:
                break
        moment = (scale * self._buffers.moment[arm]).unsqueeze(1)
        self._buffers.weights[arm] = scale * torch.cholesky_solve(moment, factor).squeeze(1)
        self._buffers.inverse[arm] = self._pack(torch.cholesky_inverse(factor) * scaling)

    def unpack(self, packed: Tensor) -> Tensor:
        matrix = packed.new_empty((*packed.shape[:-1], self._features, self._features))
        matrix[..., self._rows, self._columns] = packed
        matrix[..., self._columns, self._rows] = packed
        return matrix

    def _pack(self, matrix: Tensor) -> Tensor:
        # Always from the upper triangle, so that an entry that is stored twice is the same both times.
        return matrix[self._rows.minimum(self._columns), self._rows.maximum(self._columns)]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self._device)


class CpuPosterior(TorchPosterior):
    """The same arithmetic through compiled loops, on numpy views of the buffers' memory.

    A batch is learnt row by row, so how rows are grouped into calls does not change one bit.
    """

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        super().__init__(buffers, ridge)
        self._arrays = tuple(buffer.numpy() for buffer in buffers)
        self._inverse = buffers.inverse.numpy()
        self._weights = buffers.weights.numpy()
        self._counts = buffers.counts.numpy()

    def means(self, x: np.ndarray) -> np.ndarray:
        return _kernels.means(x, self._weights)

    def deviations(self, x: np.ndarray) -> np.ndarray:
        return self._level_new_arms(_kernels.deviations(x, self._inverse))

    def scores(self, x: np.ndarray, alpha: float, noise: np.ndarray | None = None) -> np.ndarray:
        scores = _kernels.scores(x, self._weights, self._inverse, alpha, noise)
        return self._level_new_arms(scores) if noise is None else scores

    def sole_best_bound(self, x: np.ndarray, alpha: float) -> int:
        return _kernels.sole_best_bound(x, self._weights, self._inverse, alpha)

    def clear_best_bounds(self, x: np.ndarray, alpha: float) -> np.ndarray:
        if len(x) < _MIN_ROWS_TO_SCREEN:
            return super().clear_best_bounds(x, alpha)
        return _kernels.clear_best_bounds(x, self._weights, self._inverse, alpha)

    def sole_best_candidate(self, items: np.ndarray, alpha: float) -> int:
        return _kernels.sole_best_candidate(items, self._weights, self._inverse, alpha)

    def draw_weights(self, arm: int, noise: np.ndarray) -> np.ndarray:
        return self._weights[arm] + _kernels.correlate(noise, self._inverse[arm])

    def learn_row(self, x: np.ndarray, reward: float, arm: int) -> None:
        if _kernels.update(x, reward, arm, *self._arrays):
            self.solve(arm)

    def learn_rows(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray) -> None:
        order = arms.argsort(kind="stable")  # an arm's matrices stay in cache for all its rows
        while (place := _kernels.update_rows(x, rewards, arms, order, *self._arrays)) >= 0:
            self.solve(int(arms[order[place]]))
            order = order[place + 1 :]

    def solve_all(self) -> None:
        gram, moment, inverse, weights, _ = self._arrays
        places = self._rows.numpy(), self._columns.numpy()
        for arm in _solver.solve_all(gram, moment, inverse, weights, self._ridge, *places).tolist():
            self.solve(arm)

    def _level_new_arms(self, values: np.ndarray) -> np.ndarray:
        """Arms that have learnt nothing tie, but BLAS rounds some columns of a batch differently."""
        if len(values) > 1 and len(self._counts) - np.count_nonzero(self._counts) > 1:
            new = np.flatnonzero(self._counts == 0)
            values[:, new] = values[:, new[:1]]
        return values
