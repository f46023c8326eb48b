"""Keeping one diverged client from ruining the average."""

import statistics

from manyarms.jobs.fedex.messages import Report


def within_norm(reports: list[Report], factor: float) -> list[Report]:
    """The reports whose update is finite and at most `factor` times the median's length. 0 sets no limit.

    A client with n times the median's rows takes n times the steps. So it may go n times as far, provided
    that its validation loss fell.
    """
    finite = [report for report in reports if not report.diverged]
    # Clients that did not move say nothing of how long an update should be.
    moved = [report for report in finite if report.norm > 0]
    if not factor or not moved:
        return finite
    limit = factor * statistics.median(report.norm for report in moved)
    usual_rows = statistics.median(report.training_rows for report in moved)

    def allowance(report: Report) -> float:
        return max(1, report.training_rows / usual_rows) if report.after < report.before else 1

    return [report for report in finite if report.norm <= limit * allowance(report)]
