"""Online ridge regression as a torch module, and its posterior on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from manyarms_models import checks
from manyarms_models.bandits.arms import as_labels
from manyarms_models.bandits.linear import _kernels
from manyarms_models.bandits.linear._posterior import Buffers, Posterior, RidgeRegression
from manyarms_models.checks import as_features
from manyarms_models.devices import resolve_device

_CELLS_PER_BLOCK = 2**24
_TIE = 1e-12  # scores that differ by less than this share count as a tie


class OnlineLinearRegression(RidgeRegression, nn.Module):
    """Bayesian ridge regression that learns a row at a time.

    It keeps A = λI + Σ x xᵀ and b = Σ y x, so that θ = A⁻¹b and σ(x)² = xᵀA⁻¹x. All of it stays float64,
    whatever the module is cast to. Results are tensors on the module's device.

    Args:
        feature_dim: The length of x.
        alpha: The width of exploration: the bonus is α σ(x), and θ is drawn from N(θ, α²A⁻¹).
        lambda_: The ridge λ.
        arms: Stack this many independent regressions, which gives every result an axis of that length.
        seed: Seeds the draws of θ.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or the regression would take more than 4 GiB.

    Examples:
        >>> regression = OnlineLinearRegression(2)
        >>> regression.partial_fit([1.0, 0.0], 3.0)
        >>> regression.theta.tolist()
        [1.5, 0.0]
    """

    gram: Tensor
    moment: Tensor
    inverse: Tensor
    weights: Tensor
    counts: Tensor

    def __init__(
        self,
        feature_dim: int,
        alpha: float = 1.0,
        lambda_: float = 1.0,
        *,
        arms: int | None = None,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        nn.Module.__init__(self)
        target = resolve_device(device)
        super().__init__(feature_dim, alpha, lambda_, 1 if arms is None else arms, seed)
        self._stacked = arms is not None
        self._register_buffers(target)

    @property
    def theta(self) -> Tensor:
        """The posterior mean θ, shaped ([arms,] features)."""
        return self._per_arm(self.weights.clone(), axis=0)

    @property
    def covariance(self) -> Tensor:
        """A⁻¹, shaped ([arms,] features, features)."""
        return self._per_arm(unpack(self.inverse, self.feature_dim), axis=0)

    @property
    def precision(self) -> Tensor:
        """A, shaped ([arms,] features, features)."""
        precision = unpack(self.gram, self.feature_dim)
        precision.diagonal(dim1=1, dim2=2).add_(self.lambda_)
        return self._per_arm(precision, axis=0)

    def partial_fit(self, x: ArrayLike, y: ArrayLike, arm: ArrayLike | None = None) -> None:
        """Learn one row, or a batch of rows.

        Args:
            x: Shaped ([rows,] features).
            y: Each row's target.
            arm: Each row's arm, for a stack.

        Raises:
            ValueError: If a shape does not fit, a value is not finite, or an arm is unknown.
        """
        rows = as_features("x", x, self.feature_dim).reshape(-1, self.feature_dim)
        arms = [0] * len(rows) if arm is None and self.arms == 1 else as_labels(arm, len(rows))
        for index in arms:
            if checks.whole_number("arm", index, at_least=0) >= self.arms:
                raise ValueError(f"arm is {index}; it must be from 0 to {self.arms - 1}.")
        self.posterior.learn_rows(rows, checks.as_values("reward", y, len(rows)), np.array(arms, np.int64))

    def forward(self, x: ArrayLike, sample_theta: bool = False) -> Tensor:
        """Predict xᵀθ.

        Args:
            x: Shaped `([batch,] [candidates,] features)`.
            sample_theta: Draw a θ for each row of the batch, which scores all its candidates.

        Returns:
            A prediction for each row of `x`, and for each arm of a stack.

        Raises:
            ValueError: If the shape does not fit, or a value is not finite.
        """
        x = as_features("x", x, self.feature_dim, (1, 2, 3))
        rows = x.reshape(-1, self.feature_dim)
        if sample_theta and x.ndim == 3:
            return self._per_row(x @ self._draws(len(x)).transpose(1, 2, 0), x)
        scores = self.posterior.means(rows)
        if sample_theta:  # each row has a θ of its own, so its score can be drawn directly
            deviations = self.alpha * np.sqrt(self.posterior.variances(rows))
            scores += self.rng.standard_normal(scores.shape) * deviations
        return self._per_row(scores, x)

    def get_ucbs(self, x: ArrayLike) -> Tensor:
        """Compute the exploration bonus α σ(x). Add it to `forward(x)` for the upper confidence bound.

        Args:
            x: Shaped `([batch,] [candidates,] features)`.

        Returns:
            A bonus for each row of `x`, and for each arm of a stack.

        Raises:
            ValueError: If the shape does not fit, or a value is not finite.
        """
        x = as_features("x", x, self.feature_dim, (1, 2, 3))
        variances = self.posterior.variances(x.reshape(-1, self.feature_dim))
        return self._per_row(self.alpha * np.sqrt(variances), x)

    def sample_theta(self) -> Tensor:
        """Draw from N(θ, α²A⁻¹).

        Returns:
            One draw, shaped ([arms,] features).
        """
        return self._per_arm(torch.from_numpy(self._draws(1)[:, 0]).to(self.weights.device), axis=0)

    def restack(self, kept: Sequence[int], added: int) -> None:
        super().restack(kept, added)
        self._register_buffers(self.weights.device)

    def _draws(self, count: int) -> np.ndarray:
        """Draw `count` samples of θ for each arm, shaped (arms, count, features)."""
        noise = self.rng.standard_normal((self.arms, count, self.feature_dim))
        weights, inverse = map(self.posterior.on_cpu, ("weights", "inverse"))
        return weights[:, None] + list(map(_kernels.correlate, self.alpha * noise, inverse))

    def _per_row(self, values: np.ndarray, x: np.ndarray) -> Tensor:
        shaped = torch.from_numpy(values.reshape(*x.shape[:-1], self.arms))
        return self._per_arm(shaped.to(self.weights.device), axis=-1)

    def _per_arm(self, values: Tensor, axis: int) -> Tensor:
        return values if self._stacked else values.squeeze(axis)

    # The posterior holds views of the buffers, so whatever replaces or copies them must bind it anew.

    def _register_buffers(self, device: torch.device) -> None:
        for name, array in self.posterior.buffers._asdict().items():
            self.register_buffer(name, torch.from_numpy(array).to(device))
        # On the CPU, the tensors already share the posterior's arrays, which may have spare rows.
        if device.type != "cpu":
            self._bind()

    def _bind(self) -> None:
        tensors = Buffers(*(getattr(self, name) for name in Buffers._fields))
        if self.weights.device.type == "cpu":
            self.posterior = Posterior(Buffers(*map(Tensor.numpy, tensors)), self.lambda_)
        else:
            self.posterior = TorchPosterior(tensors, self.lambda_)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(buffer: Tensor) -> Tensor:
            changed = fn(buffer)
            return changed if changed.dtype == buffer.dtype else buffer.to(changed.device)

        super()._apply(keeping_dtype, recurse)
        self._bind()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._bind()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "posterior"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bind()


def as_module(ridge: RidgeRegression, *, stacked: bool, device: str | torch.device) -> OnlineLinearRegression:
    """Return a module that takes over a plain regression's arrays and random stream."""
    module = OnlineLinearRegression(1, arms=1 if stacked else None)
    vars(module).update(vars(ridge))
    module._register_buffers(resolve_device(device))
    return module


class TorchPosterior(Posterior):
    """A `Posterior` whose buffers are tensors, for a GPU. Arguments and results are still numpy arrays.

    A call makes a fixed few transfers between the host and the device, however many rows it has.
    """

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        super().__init__(buffers, ridge)
        self._features = buffers.weights.shape[1]
        self._device = buffers.weights.device
        self._rows, self._columns = map(self._tensor, _kernels.packed_indices(self._features))
        self._places = unpack(torch.arange(len(self._rows)), self._features).to(self._device)
        """For each entry of a full matrix, its index in the packed form."""

    def on_cpu(self, name: str) -> np.ndarray:
        return getattr(self.buffers, name).cpu().numpy()

    def write(self, name: str, values: np.ndarray) -> None:
        getattr(self.buffers, name).copy_(self._tensor(values))

    def means(self, x: np.ndarray) -> np.ndarray:
        return _with_exact_ties(self._tensor(x) @ self.buffers.weights.T).cpu().numpy()

    def variances(self, x: np.ndarray) -> np.ndarray:
        has_mirror = 2 * (self._columns - self._rows) % self._features != 0
        inverse = self.buffers.inverse * (1 + has_mirror)
        blocks = self._tensor(x).split(max(1, _CELLS_PER_BLOCK // inverse.shape[1]))
        variance = torch.cat([(rows[:, self._rows] * rows[:, self._columns]) @ inverse.T for rows in blocks])
        # Rounding can push a tiny variance below zero.
        return _with_exact_ties(variance).clamp_min(0).cpu().numpy()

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
        """Solve with the scaling and the jitter that `_kernels.solve` explains."""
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

    def _pack(self, matrices: Tensor) -> Tensor:
        # Always from the upper triangle, so that an entry that is stored twice is the same both times.
        return matrices[..., self._rows.minimum(self._columns), self._rows.maximum(self._columns)]

    def _tensor(self, values: np.ndarray) -> Tensor:
        contiguous = np.array(values, order="C")  # torch takes no negative stride
        return torch.from_numpy(contiguous).to(self._device)


def _with_exact_ties(values: Tensor) -> Tensor:
    """Make values equal where they differ only by rounding: among arms, or among one arm's candidates.

    A matrix product's rounding depends on an entry's position, so ties would always go to the same arm.
    """
    if values.numel() < 2:
        return values
    axis = int(values.shape[1] > 1)
    ordered, order = values.sort(dim=axis)
    rises = ordered.diff(dim=axis, prepend=ordered.narrow(axis, 0, 1) - torch.inf) > _TIE * ordered.abs()
    levels = ordered.where(rises, -torch.inf).cummax(dim=axis).values
    return values.scatter(axis, order, levels)


def unpack(packed: Tensor, size: int) -> Tensor:
    """Unpack symmetric matrices from (..., packed) to (..., size, size)."""
    rows, columns = _kernels.packed_indices(size)
    matrix = packed.new_empty((*packed.shape[:-1], size, size))
    matrix[..., rows, columns] = packed
    matrix[..., columns, rows] = packed
    return matrix
