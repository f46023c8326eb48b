"""Validation losses over a cohort of clients."""

import math

import numpy as np


def mean_loss(losses: np.ndarray, counts: np.ndarray, where: np.ndarray | bool = True) -> float:
    """The clients' mean loss, weighted by their validation rows. NaN if no client counts.

    Args:
        losses: One for each client.
        counts: Each client's validation rows. One that has none does not count, whatever its loss.
        where: Which clients may count.
    """
    counted = (counts > 0) & where
    with np.errstate(all="ignore"):  # a diverged model's losses may overflow
        return float(np.average(losses[counted], weights=counts[counted])) if counted.any() else math.nan
