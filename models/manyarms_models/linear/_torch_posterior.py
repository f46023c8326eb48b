"""A stack of ridge posteriors on any of torch's devices."""

import numpy as np
import torch
from torch import Tensor

from manyarms_models.exploration import unique_argmax, unique_argmax_rows
from manyarms_models.linear import _kernels
from manyarms_models.linear._posterior import Buffers, Posterior


class TorchPosterior(Posterior):
    """The same arithmetic on buffers that are tensors. Arguments and results are still numpy arrays."""

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        super().__init__(buffers, ridge)
        self._features = buffers.weights.shape[1]
        self._device = buffers.weights.device
        self._rows, self._columns = map(self._tensor, _kernels.packed_indices(self._features))

    def on_host(self) -> Buffers:
        return Buffers(*map(self.read, Buffers._fields))

    def read(self, name: str) -> np.ndarray:
        return getattr(self.buffers, name).cpu().numpy().copy()

    def write(self, name: str, values: np.ndarray) -> None:
        getattr(self.buffers, name).copy_(self._tensor(values))

    def means(self, x: np.ndarray) -> np.ndarray:
        return (self._tensor(x) @ self.buffers.weights.T).cpu().numpy()

    def deviations(self, x: np.ndarray) -> np.ndarray:
        has_mirror = 2 * (self._columns - self._rows) % self._features != 0
        inverse = self.buffers.inverse * (1 + has_mirror)
        blocks = self._tensor(x).split(max(1, 2**24 // inverse.shape[1]))
        variance = torch.cat([(x[:, self._rows] * x[:, self._columns]) @ inverse.T for x in blocks])
        # Rounding can push a tiny variance below zero.
        return variance.clamp_min(0).sqrt().cpu().numpy()

    def scores(self, x: np.ndarray, alpha: float, noise: np.ndarray | None = None) -> np.ndarray:
        return self.means(x) + (alpha if noise is None else alpha * noise) * self.deviations(x)

    def best_arm(self, x: np.ndarray, alpha: float) -> int:
        return unique_argmax(self.scores(x[None], alpha)[0])

    def best_arms(self, x: np.ndarray, alpha: float) -> np.ndarray:
        return unique_argmax_rows(self.scores(x, alpha))

    def best_candidate(self, items: np.ndarray, alpha: float) -> int:
        return unique_argmax(self.scores(items, alpha)[:, 0].copy())

    def draw_weights(self, arm: int, noise: np.ndarray) -> np.ndarray:
        covariance = self.buffers.inverse[arm].cpu().numpy()
        return self.buffers.weights[arm].cpu().numpy() + _kernels.correlate(noise, covariance)

    def learn_row(self, x: np.ndarray, reward: float, arm: int) -> None:
        self.learn_rows(x[None], np.array([reward]), np.array([arm]))

    def learn_rows(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray) -> None:
        played = np.unique(arms)
        for arm in played.tolist():
            rows = self._tensor(x[arms == arm])
            self.buffers.gram[arm] += self._pack(rows.T @ rows)
            self.buffers.moment[arm] += self._tensor(rewards[arms == arm]) @ rows
            self.buffers.counts[arm] += len(rows)
        self.solve(played)

    def solve(self, arms: np.ndarray) -> None:
        """With the scaling and the jitter that `_solver.solve` explains."""
        identity = torch.eye(self._features, dtype=torch.float64, device=self._device)
        for arm in arms.tolist():
            precision = unpack(self.buffers.gram[arm], self._features) + self.ridge * identity
            scale = precision.diagonal().rsqrt()
            scaling = torch.outer(scale, scale)
            for jitter in self._features * np.logspace(-15, 0, 16):
                factor, failed = torch.linalg.cholesky_ex(precision * scaling + jitter * identity)
                if not failed:
                    break
            moment = (scale * self.buffers.moment[arm]).unsqueeze(1)
            self.buffers.weights[arm] = scale * torch.cholesky_solve(moment, factor).squeeze(1)
            self.buffers.inverse[arm] = self._pack(torch.cholesky_inverse(factor) * scaling)

    def _pack(self, matrix: Tensor) -> Tensor:
        # Always from the upper triangle, so that an entry that is stored twice is the same both times.
        return matrix[self._rows.minimum(self._columns), self._rows.maximum(self._columns)]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self._device)


def unpack(packed: Tensor, size: int) -> Tensor:
    """Packed symmetric matrices (..., packed) as (..., size, size)."""
    rows, columns = _kernels.packed_indices(size)
    matrix = packed.new_empty((*packed.shape[:-1], size, size))
    matrix[..., rows, columns] = packed
    matrix[..., columns, rows] = packed
    return matrix
