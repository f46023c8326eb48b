"""A stack of ridge posteriors on any of torch's devices."""

import numpy as np
import torch
from torch import Tensor

from manyarms_models.bandits.exploration import unique_argmax, unique_argmax_rows
from manyarms_models.bandits.linear import _kernels
from manyarms_models.bandits.linear._posterior import Buffers, Posterior

_CELLS_PER_BLOCK = 2**24
_TIE = 1e-12  # relative


class TorchPosterior(Posterior):
    """The same arithmetic on buffers that are tensors. Arguments and results are still numpy arrays.

    A call makes a fixed few transfers between the host and the device, however many rows it has.
    """

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        super().__init__(buffers, ridge)
        self._features = buffers.weights.shape[1]
        self._device = buffers.weights.device
        self._rows, self._columns = map(self._tensor, _kernels.packed_indices(self._features))
        self._places = unpack(torch.arange(len(self._rows)), self._features).to(self._device)
        """Where each entry of a matrix is packed."""

    def on_host(self) -> Buffers:
        return Buffers(*map(self.read, Buffers._fields))

    def read(self, name: str) -> np.ndarray:
        return getattr(self.buffers, name).cpu().numpy().copy()

    def write(self, name: str, values: np.ndarray) -> None:
        getattr(self.buffers, name).copy_(self._tensor(values))

    def means(self, x: np.ndarray) -> np.ndarray:
        return self._means(self._tensor(x)).cpu().numpy()

    def deviations(self, x: np.ndarray) -> np.ndarray:
        return self._deviations(self._tensor(x)).cpu().numpy()

    def scores(self, x: np.ndarray, alpha: float, noise: np.ndarray | None = None) -> np.ndarray:
        rows = self._tensor(x)
        width = alpha if noise is None else alpha * self._tensor(noise)
        return (self._means(rows) + width * self._deviations(rows)).cpu().numpy()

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
        if not len(x):
            return
        played, counts = np.unique(arms, return_counts=True)
        by_arm = self._tensor(np.column_stack([x, rewards])[arms.argsort(kind="stable")])
        for arm, rows in zip(played.tolist(), by_arm.split(counts.tolist()), strict=True):
            products = rows.T @ rows[:, :-1]  # Σ x xᵀ, and below it Σ r x
            self.buffers.gram[arm].add_(self._pack(products))
            self.buffers.moment[arm].add_(products[-1])
            self.buffers.counts[arm].add_(len(rows))
        self.solve(played)

    def shift_reward(self, x: np.ndarray, change: float, arm: int) -> None:
        self.buffers.moment[arm].add_(self._tensor(change * x))
        self.solve(np.array([arm]))

    def solve(self, arms: np.ndarray) -> None:
        """With the scaling and the jitter that `_solver.solve` explains."""
        size = self._features
        identity = torch.eye(size, dtype=torch.float64, device=self._device)
        for block in self._tensor(arms).split(max(1, _CELLS_PER_BLOCK // size**2)):
            precision = self.buffers.gram[block][:, self._places] + self.ridge * identity
            scale = precision.diagonal(dim1=1, dim2=2).rsqrt()[:, None]
            scaled = precision * scale * scale.mT
            jitter = torch.full_like(scale[..., :1], size * 1e-15)
            for _ in range(16):
                factor, failed = torch.linalg.cholesky_ex(scaled + jitter * identity)
                if not failed.any():
                    break
                jitter = torch.where(failed[:, None, None] > 0, 10 * jitter, jitter)
            root = torch.linalg.solve_triangular(factor, identity, upper=False) * scale  # A⁻¹ = rootᵀ root
            self.buffers.weights[block] = (root.mT @ (root @ self.buffers.moment[block][..., None]))[..., 0]
            self.buffers.inverse[block] = self._pack(root.mT @ root)

    def _means(self, x: Tensor) -> Tensor:
        return _with_exact_ties(x @ self.buffers.weights.T)

    def _deviations(self, x: Tensor) -> Tensor:
        has_mirror = 2 * (self._columns - self._rows) % self._features != 0
        inverse = self.buffers.inverse * (1 + has_mirror)
        blocks = x.split(max(1, _CELLS_PER_BLOCK // inverse.shape[1]))
        variance = torch.cat([(x[:, self._rows] * x[:, self._columns]) @ inverse.T for x in blocks])
        # Rounding can push a tiny variance below zero.
        return _with_exact_ties(variance).clamp_min(0).sqrt()

    def _pack(self, matrices: Tensor) -> Tensor:
        # Always from the upper triangle, so that an entry that is stored twice is the same both times.
        return matrices[..., self._rows.minimum(self._columns), self._rows.maximum(self._columns)]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(
            self._device
        )  # torch takes no negative stride


def _with_exact_ties(values: Tensor) -> Tensor:
    """Make (rows, arms) values equal where only rounding parts them: among arms, or a lone arm's candidates.

    A matrix product rounds an entry by where it lies, so of two equal arms the same one would always win.
    """
    if values.numel() < 2:
        return values
    axis = int(values.shape[1] > 1)
    ordered, order = values.sort(dim=axis)
    rises = ordered.diff(dim=axis, prepend=ordered.narrow(axis, 0, 1) - torch.inf) > _TIE * ordered.abs()
    levels = ordered.where(rises, -torch.inf).cummax(dim=axis).values
    return values.scatter(axis, order, levels)


def unpack(packed: Tensor, size: int) -> Tensor:
    """Packed symmetric matrices (..., packed) as (..., size, size)."""
    rows, columns = _kernels.packed_indices(size)
    matrix = packed.new_empty((*packed.shape[:-1], size, size))
    matrix[..., rows, columns] = packed
    matrix[..., columns, rows] = packed
    return matrix
