"""Online ridge regression with a Gaussian posterior for each arm, on numpy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.linear import _kernels
from manyarms_models.checks import LARGEST

SUMS = ("gram", "moment", "counts")
"""The sufficient statistics, from which the other buffers follow. Adding them merges two regressions."""

_MAX_ENTRIES = 2**29
_MIN_BLOCK = 32  # with at least this many rows of one arm in a batch, solve that arm afresh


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
    """The ridge posterior of each arm. It updates `buffers` in place, and takes and returns numpy arrays.

    Arguments must already be checked. An arm learns a batch row by row, which is bit-identical to single
    calls, unless it has so many rows that solving afresh is quicker.
    """

    def __init__(self, buffers: Buffers, ridge: float) -> None:
        self.buffers = buffers
        self.ridge = ridge

    def on_cpu(self, name: str) -> np.ndarray:
        """Return a buffer as a numpy array, copied only if it is on a GPU."""
        return getattr(self.buffers, name)

    def on_host(self) -> Buffers:
        return Buffers(*map(self.on_cpu, Buffers._fields))

    def write(self, name: str, values: np.ndarray) -> None:
        getattr(self.buffers, name)[:] = values

    def means(self, x: np.ndarray) -> np.ndarray:
        """Compute xᵀθ, shaped (rows, arms)."""
        return _kernels.means(x, self.buffers.weights)

    def variances(self, x: np.ndarray) -> np.ndarray:
        """Compute σ(x)² = xᵀA⁻¹x, shaped (rows, arms)."""
        values = _kernels.variances(x, self.buffers.inverse)
        counts = self.buffers.counts
        if len(values) > 1 and len(counts) - np.count_nonzero(counts) > 1:
            new = np.flatnonzero(counts == 0)
            # Untrained arms must tie, but BLAS rounds some columns differently.
            values[:, new] = values[:, new[:1]]
        return values

    def learn_rows(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray) -> None:
        # An arm's matrices stay in cache for all its rows. numpy sorts small integers by radix.
        order = arms.astype(np.min_scalar_type(arms.max(initial=0))).argsort(kind="stable")
        if len(x) >= (least := max(_MIN_BLOCK, x.shape[1])):
            gram, moment, _, _, counts = self.buffers
            added = np.bincount(arms, minlength=len(counts))
            ends = added.cumsum().tolist()
            for arm in (busy := np.flatnonzero(added >= least)).tolist():
                _kernels.add_rows(
                    x, rewards, order[ends[arm] - added[arm] : ends[arm]], gram[arm], moment[arm]
                )
            counts[busy] += added[busy]
            self.solve(busy)
            order = order[(added < least).repeat(added)]
        while (place := _kernels.update_rows(x, rewards, arms, order, *self.buffers)) >= 0:
            self.solve(arms[order[place : place + 1]])
            order = order[place + 1 :]

    def shift_reward(self, x: np.ndarray, change: float, arm: int) -> None:
        """Add `change` to the reward of a row that was learnt. A⁻¹ does not depend on the rewards."""
        _, moment, inverse, weights, _ = self.buffers
        moment[arm] += change * x
        weights[arm] += change * _kernels.solve_packed(inverse[arm], x)

    def learn_forgetting(self, x: np.ndarray, rewards: np.ndarray, arms: np.ndarray, factor: float) -> None:
        """Learn rows, multiplying every arm's sums by `factor` before each row.

        The ridge term is not discounted, so A⁻¹ has no rank-one update and is recomputed.
        """
        roots = np.sqrt(factor) ** np.arange(len(x) - 1, -1, -1)
        for sums in (self.buffers.gram, self.buffers.moment):
            sums *= factor ** len(x)
        self.learn_rows(x * roots[:, None], rewards * roots, arms)
        self.solve(np.arange(len(self.buffers.counts)))

    def solve(self, arms: np.ndarray) -> None:
        """Compute these arms' A⁻¹ and θ afresh from their sums."""
        gram, moment, inverse, weights, _ = self.buffers
        _kernels.solve(arms, gram, moment, inverse, weights, self.ridge)


def check_size(arms: int, features: int) -> None:
    """Refuse a regression that is too large, before any of it is allocated.

    Args:
        arms: How many regressions are stacked.
        features: The length of x.

    Raises:
        ValueError: If it would take more than 4 GiB.
    """
    if arms * features**2 > _MAX_ENTRIES:
        raise ValueError(
            f"{arms:,} arm(s) with {features:,} features need {arms * features**2 / 2**27:,.1f} GiB; "
            f"arms × features² may be at most {_MAX_ENTRIES:,}. Use fewer arms or features."
        )


def runner_stream(seed: int | None, runner: int) -> np.random.Generator:
    """Make the random stream of one of several workers.

    Args:
        seed: The run's seed.
        runner: The worker's index. Worker 0 gets the same stream as a single learner with that seed.

    Returns:
        A generator that is independent of the other workers'.
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(runner,) if runner else ()))


class RidgeRegression:
    """A stack of regressions, one for each arm. `OnlineLinearRegression` is this as a torch module."""

    def __init__(self, feature_dim: int, alpha: float, lambda_: float, arms: int, seed: int | None) -> None:
        self.feature_dim = checks.whole_number("features", feature_dim, at_least=1)
        self.alpha = checks.number("alpha", alpha, at_least=0, at_most=LARGEST)
        self.lambda_ = checks.number("ridge (lambda_)", lambda_, at_least=1 / LARGEST, at_most=LARGEST)
        self.arms = checks.whole_number("arms", arms, at_least=1)
        self.rng = np.random.default_rng(checks.seed_or_entropy(seed))
        check_size(self.arms, self.feature_dim)
        self.posterior = Posterior(Buffers.prior(self.arms, self.feature_dim, self.lambda_), self.lambda_)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Copy all that was learnt.

        Returns:
            The buffers by name. The random stream is no part of them.
        """
        return {name: self.posterior.on_cpu(name).copy() for name in Buffers._fields}

    def set_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Replace all that was learnt, bit for bit.

        Args:
            arrays: What `get_arrays` gave.

        Raises:
            ValueError: If an array is missing or has the wrong shape.
        """
        for name, buffer in self.posterior.buffers._asdict().items():
            if name not in arrays or np.shape(arrays[name]) != tuple(buffer.shape):
                shape = tuple(buffer.shape)
                raise ValueError(f"The stored {name} does not fit this regression, which needs {shape}.")
        for name in Buffers._fields:
            self.posterior.write(name, arrays[name])

    def add_sums(self, arrays: Mapping[str, np.ndarray], arms: Sequence[int]) -> None:
        """Add everything that another regression on the same features has learnt.

        Args:
            arrays: What its `get_arrays` gave. Only the sums are read.
            arms: For each of its arms, the index of that arm here.
        """
        for name in SUMS:
            sums = self.posterior.on_cpu(name)
            sums[list(arms)] += arrays[name]
            self.posterior.write(name, sums)
        self.posterior.solve(np.array(arms)[arrays["counts"] > 0])

    def restack(self, kept: Sequence[int], added: int) -> None:
        """Change the arms of the stack, within the limit of `check_size`.

        Args:
            kept: The indices of the arms that stay.
            added: The number of untrained arms to append.
        """
        fresh = Buffers.prior(added, self.feature_dim, self.lambda_)
        stacks = [restacked(old, kept, new) for old, new in zip(self.posterior.on_host(), fresh, strict=True)]
        self.posterior = Posterior(Buffers(*stacks), self.lambda_)
        self.arms = len(kept) + added
