"""Checking one round's reports before a policy learns from them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models.federated.aggregation import mean_loss

# A larger loss counts as diverged, so that squared gradients stay finite.
_MAX_LOSS = 1e50


@dataclass(frozen=True)
class Feedback:
    """The reports of the clients that validated on at least one row."""

    arms: np.ndarray  # (clients, factors)
    before: np.ndarray
    after: np.ndarray
    counts: np.ndarray
    probabilities: np.ndarray | None  # (clients, factors)
    clients: np.ndarray
    """Each report's sender; all 0 where that does not matter."""

    @classmethod
    def validated(
        cls,
        sizes: tuple[int, ...],
        arms: ArrayLike,
        before: ArrayLike,
        after: ArrayLike,
        counts: ArrayLike,
        probabilities: ArrayLike | None = None,
        senders: tuple[ArrayLike, int] | None = None,
    ) -> "Feedback":
        """Check the reports, or raise `ValueError`. `senders` is each one's client, and the client count."""
        counts = as_counts(counts)
        shape = (len(counts), len(sizes))
        arms = as_numbers("arms", arms, shape)
        for client, factor in np.argwhere(~((arms >= 0) & (arms < sizes) & (arms == arms.round())))[:1]:
            raise ValueError(
                f"arms[{client}][{factor}] is {arms[client, factor]:g}; "
                f"it must be a whole number from 0 to {sizes[factor] - 1}."
            )
        before = as_numbers("before", before, shape[:1])
        after = as_numbers("after", after, shape[:1])
        kept = counts > 0
        if probabilities is not None:
            probabilities = as_numbers("probabilities", probabilities, shape)
            if not ((probabilities > 0) & (probabilities <= 1)).all():
                raise ValueError("probabilities must all be above 0 and at most 1.")
            probabilities = probabilities[kept]
        clients = np.zeros(len(counts))
        if senders is not None:
            clients = as_numbers("clients", senders[0], shape[:1])
            if not ((clients >= 0) & (clients < senders[1]) & (clients == clients.round())).all():
                raise ValueError(f"clients must all be whole numbers from 0 to {senders[1] - 1}.")
        arms = arms.astype(np.int64)
        clients = clients.astype(np.int64)
        return cls(arms[kept], before[kept], after[kept], counts[kept], probabilities, clients[kept])

    @property
    def finite(self) -> np.ndarray:
        """Which clients did not diverge."""
        return (np.abs(self.before) <= _MAX_LOSS) & (np.abs(self.after) <= _MAX_LOSS)

    def mean(self, losses: np.ndarray) -> float:
        """Average over the clients that did not diverge, by validation rows. It is NaN without any."""
        return mean_loss(losses, self.counts, self.finite)


def as_counts(counts: ArrayLike) -> np.ndarray:
    """Convert each client's number of validation rows, or raise `ValueError`."""
    array = as_numbers("counts", counts)
    if array.ndim != 1 or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError("counts must hold one finite number, 0 or more, for each client.")
    return array


def as_numbers(name: str, values: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Convert to floats, or raise `ValueError`. NaN and infinity are how a client reports divergence."""
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers only, in rows of equal length.") from None
    if shape is None or array.shape == shape:
        return array
    # With one factor, or no clients, a plain list says the same.
    if array.ndim == 1 and len(array) == shape[0] == np.prod(shape):
        return array.reshape(shape)
    axes = "(clients,)" if len(shape) == 1 else "(clients, factors)"
    raise ValueError(f"{name} has shape {array.shape}; it must be {axes}, which is {shape}.")
