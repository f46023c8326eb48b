"""Keeping one diverged client from ruining the average."""

import statistics

from manyarms.jobs.fedex.messages import Report


def within_norm(reports: list[Report], factor: float) -> list[Report]:
    """The reports whose update is finite and at most `factor` times the median's length. 0 sets no limit."""
    finite = [report for report in reports if not report.diverged]
    # Clients that did not move say nothing of how long an update should be.
    norms = [report.norm for report in finite if report.norm > 0]
    if not factor or not norms:
        return finite
    limit = factor * statistics.median(norms)
    return [report for report in finite if report.norm <= limit]
