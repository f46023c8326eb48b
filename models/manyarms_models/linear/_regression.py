"""Online ridge regression with a Gaussian posterior."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from manyarms_models import checks
from manyarms_models.checks import LARGEST
from manyarms_models.devices import resolve_device
from manyarms_models.linear._inputs import as_features, as_labels, as_rewards
from manyarms_models.linear._posterior import Buffers, CpuPosterior, TorchPosterior

_MAX_ENTRIES = 2**29


def check_size(arms: int, features: int) -> None:
    """Refuse a regression that would take more than 4 GiB, before any of it is allocated."""
    if arms * features**2 > _MAX_ENTRIES:
        raise ValueError(
            f"{arms:,} arm(s) with {features:,} features need {arms * features**2 / 2**27:,.1f} GiB; "
            f"arms × features² may be at most {_MAX_ENTRIES:,}. Use fewer arms or features."
        )


def runner_stream(seed: int | None, runner: int) -> np.random.Generator:
    """Runner 0 draws as a lone learner with that seed would. Every other has a stream of its own."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(runner,) if runner else ()))


class OnlineLinearRegression(nn.Module):
    """Ridge regression that learns a row at a time and knows how sure it is.

    It keeps A = λI + Σ x xᵀ and b = Σ y x, so that θ = A⁻¹b and σ(x)² = xᵀA⁻¹x. All of it stays float64,
    whatever the module is cast to. Results are tensors on the module's device.

    Args:
        feature_dim: The length of x.
        alpha: The width of exploration: the bonus is α σ(x), and θ is drawn from N(θ, α²A⁻¹).
        lambda_: The ridge λ.
        arms: Stack this many independent regressions, which gives every result an axis of that length.
        seed: Seeds the draws of θ.
        device: `cpu`, `cuda` or `auto`.
    """

    gram: Tensor
    moment: Tensor
    inverse: Tensor
    weights: Tensor
    counts: Tensor
    posterior: TorchPosterior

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
        super().__init__()
        self.feature_dim = checks.whole_number("features", feature_dim, at_least=1)
        self.alpha = checks.number("alpha", alpha, at_least=0, at_most=LARGEST)
        self.lambda_ = checks.number("ridge (lambda_)", lambda_, at_least=1 / LARGEST, at_most=LARGEST)
        self.arms = 1 if arms is None else checks.whole_number("arms", arms, at_least=1)
        self.rng = np.random.default_rng(checks.seed_or_entropy(seed))
        self._stacked = arms is not None
        check_size(self.arms, self.feature_dim)
        target = resolve_device(device)
        for name, buffer in Buffers.prior(self.arms, self.feature_dim, self.lambda_)._asdict().items():
            self.register_buffer(name, buffer.to(target))
        self._bind()

    @property
    def theta(self) -> Tensor:
        """The posterior mean θ, shaped ([arms,] features)."""
        return self._per_arm(self.weights.clone(), axis=0)

    @property
    def covariance(self) -> Tensor:
        """A⁻¹, shaped ([arms,] features, features)."""
        return self._per_arm(self.posterior.unpack(self.inverse), axis=0)

    @property
    def precision(self) -> Tensor:
        """A, shaped ([arms,] features, features)."""
        precision = self.posterior.unpack(self.gram)
        precision.diagonal(dim1=1, dim2=2).add_(self.lambda_)
        return self._per_arm(precision, axis=0)

    def partial_fit(self, x: ArrayLike, y: ArrayLike, arm: ArrayLike | None = None) -> None:
        """Learn one row, or a batch of rows. A stack also needs each row's arm."""
        rows = as_features("x", x, self.feature_dim, (1, 2)).reshape(-1, self.feature_dim)
        arms = [0] * len(rows) if arm is None and self.arms == 1 else as_labels(arm, len(rows))
        for index in arms:
            if checks.whole_number("arm", index, at_least=0) >= self.arms:
                raise ValueError(f"arm is {index}; it must be from 0 to {self.arms - 1}.")
        self.posterior.learn_rows(rows, as_rewards(y, len(rows)), np.array(arms, dtype=np.int64))

    def forward(self, x: ArrayLike, sample_theta: bool = False) -> Tensor:
        """xᵀθ for x shaped ([batch,] [candidates,] features).

        With `sample_theta`, each row of the batch gets a θ of its own, which scores all its candidates.
        """
        x = as_features("x", x, self.feature_dim, (1, 2, 3))
        rows = x.reshape(-1, self.feature_dim)
        if not sample_theta:
            return self._per_row(self.posterior.means(rows), x)
        return self._per_row(self.draw_ranked(x) if x.ndim == 3 else self.draw_scores(rows), x)

    def get_ucbs(self, x: ArrayLike) -> Tensor:
        """The exploration bonus α σ(x); add it to `forward(x)` for the upper confidence bound."""
        x = as_features("x", x, self.feature_dim, (1, 2, 3))
        return self._per_row(self.alpha * self.posterior.deviations(x.reshape(-1, self.feature_dim)), x)

    def sample_theta(self) -> Tensor:
        """One draw from N(θ, α²A⁻¹), shaped ([arms,] features)."""
        draws = np.concatenate([self._draw_weights(arm, 1) for arm in range(self.arms)])
        return self._per_arm(torch.from_numpy(draws).to(self.weights.device), axis=0)

    def draw_scores(self, rows: np.ndarray) -> np.ndarray:
        """Thompson scores (rows, arms) of checked rows. Arms are independent, so no θ need be drawn."""
        return self.posterior.scores(rows, self.alpha, self.rng.standard_normal((len(rows), self.arms)))

    def draw_ranked(self, items: np.ndarray) -> np.ndarray:
        """Thompson scores (batch, candidates, arms) of checked items, from one θ for each decision."""
        draws = [self._draw_weights(arm, len(items)) for arm in range(self.arms)]
        return items @ np.array(draws).transpose(1, 2, 0)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """A copy of all that was learnt. The random stream is no part of it."""
        return {name: getattr(self, name).cpu().numpy().copy() for name in Buffers._fields}

    def set_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take over what `get_arrays` gave, bit for bit."""
        for name in Buffers._fields:
            shape = tuple(getattr(self, name).shape)
            if name not in arrays or np.shape(arrays[name]) != shape:
                raise ValueError(f"The stored {name} does not fit this regression, which needs {shape}.")
        for name in Buffers._fields:
            getattr(self, name).copy_(torch.tensor(arrays[name]))

    def merge_descendants(self, descendants: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Learn all that copies of this regression have learnt since they were taken, from their arrays.

        The sums add up exactly, and what they began with, the ridge included, counts once.
        """
        start = self.get_arrays()
        merged = {name: np.array(array) for name, array in descendants[0].items()}
        for other in descendants[1:]:
            for name in ("gram", "moment", "counts"):
                merged[name] += other[name] - start[name]
        self.set_arrays(merged)
        for arm in np.flatnonzero(merged["counts"] != descendants[0]["counts"]).tolist():
            self.posterior.solve(arm)

    def add_sums(self, other: "OnlineLinearRegression", arms: Sequence[int]) -> None:
        """Learn all that `other` has learnt. Its first arm is `arms[0]` here, and so on."""
        for name in ("gram", "moment", "counts"):
            getattr(self, name)[list(arms)] += getattr(other, name).to(self.weights.device)
        for arm, count in zip(arms, other.counts.tolist(), strict=True):
            if count:
                self.posterior.solve(arm)

    def restack(self, kept: Sequence[int], added: int) -> None:
        """Keep these arms of the stack, and put some after them that know nothing."""
        check_size(len(kept) + added, self.feature_dim)
        fresh = Buffers.prior(added, self.feature_dim, self.lambda_)._asdict()
        device = self.weights.device
        stacks = {
            name: torch.cat([getattr(self, name)[list(kept)], fresh[name].to(device)]) for name in fresh
        }
        for name, stack in stacks.items():
            setattr(self, name, stack)
        self.arms = len(kept) + added
        self._bind()

    def _draw_weights(self, arm: int, count: int) -> np.ndarray:
        return self.posterior.draw_weights(arm, self.rng.normal(0.0, self.alpha, (count, self.feature_dim)))

    def _per_row(self, values: np.ndarray, x: np.ndarray) -> Tensor:
        shaped = torch.from_numpy(values.reshape(*x.shape[:-1], self.arms))
        return self._per_arm(shaped.to(self.weights.device), axis=-1)

    def _per_arm(self, values: Tensor, axis: int) -> Tensor:
        return values if self._stacked else values.squeeze(axis)

    # The posterior holds views of the buffers, so whatever replaces or copies them must bind it anew.

    def _bind(self) -> None:
        buffers = Buffers(*(getattr(self, name) for name in Buffers._fields))
        on_cpu = buffers.weights.device.type == "cpu"
        self.posterior = (CpuPosterior if on_cpu else TorchPosterior)(buffers, self.lambda_)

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
