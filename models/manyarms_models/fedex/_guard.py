"""Keeping one diverged client from ruining the average."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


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
    finite = [report for report in reports if not report.diverged]
    # Clients that did not move say nothing of how long an update should be.
    moved = [report for report in finite if report.norm > 0]
    if not factor or not moved:
        return finite
    limit = factor * statistics.median(report.norm for report in moved)
    median_rows = statistics.median(report.training_rows for report in moved)

    def allowance(report: ClientReport) -> float:
        return max(1, report.training_rows / median_rows) if report.after < report.before else 1

    return [report for report in finite if report.norm <= limit * allowance(report)]
