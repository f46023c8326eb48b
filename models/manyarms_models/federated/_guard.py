"""Keeping one diverged client from ruining the average."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np


class ClientReport(NamedTuple):
    """What a client tells the server after a round.

    Attributes:
        client: Its number.
        arms: Its choice of each factor.
        before: The validation loss of the model that it received. NaN without validation rows.
        after: The same for the model that it trained. NaN if any of that model is not finite.
        validation_rows: How many rows those losses are the means of.
        training_rows: Its weight in the average.
        norm: The length of the change in the trainable weights. NaN if any of the model is not finite.
    """

    client: int
    arms: tuple[int, ...]
    before: float
    after: float
    validation_rows: int
    training_rows: int
    norm: float

    @property
    def diverged(self) -> bool:
        """Whether its model or its loss is not finite."""
        return not math.isfinite(self.norm + (self.after if self.validation_rows else 0.0))


class Reports(NamedTuple):
    """The figures of a round's `ClientReport`s, each as an array with an entry for each client."""

    before: np.ndarray
    after: np.ndarray
    validation_rows: np.ndarray
    training_rows: np.ndarray
    norm: np.ndarray

    @property
    def diverged(self) -> np.ndarray:
        """A mask of the clients whose model or loss is not finite."""
        return ~np.isfinite(self.norm) | (self.validation_rows > 0) & ~np.isfinite(self.after)

    def within_norm(self, factor: float) -> np.ndarray:
        """A mask of the clients that the function `within_norm` accepts."""
        finite = ~self.diverged
        # Clients that did not move say nothing of how long an update should be.
        moved = finite & (self.norm > 0)
        if not factor or not moved.any():
            return finite
        limit = factor * np.median(self.norm[moved])
        size = np.maximum(1, self.training_rows / np.median(self.training_rows[moved]))
        return finite & (self.norm <= limit * np.where(self.after < self.before, size, 1))


def within_norm(reports: Sequence[ClientReport], factor: float) -> list[ClientReport]:
    """Apply the norm guard.

    A client with n times the median's rows takes n times the steps. So it may go n times as far, provided
    that its validation loss fell.

    Args:
        reports: One round's.
        factor: The longest update to accept, as a multiple of the median's length. 0 sets no limit.

    Returns:
        The reports whose update is finite and within the limit.
    """
    columns = (np.array([getattr(each, name) for each in reports], np.float64) for name in Reports._fields)
    return list(compress(reports, Reports(*columns).within_norm(factor)))
