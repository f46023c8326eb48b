"""How a kind of job presents its runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from manyarms.reports.figures import Figure


def _scalar_entries(result: dict[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in result.items() if not isinstance(value, dict | list)}


@dataclass(frozen=True, kw_only=True)
class Reporter:
    """Functions of a run's result and metrics rows. They need neither the job nor its data.

    Attributes:
        summary: From the result, a few labelled lines for the terminal and the top of the report.
        figures: From one or more metrics rows, the body of the report.
        curves: Likewise, the lines that a comparison of runs overlays. By default, those in `figures`.
        failure: From the result, why the run failed, if it did. The command then exits with 1.
        winner_summary: From the result of a grid's best trial, lines on data that did not select it.
    """

    summary: Callable[[dict[str, Any]], dict[str, str]] = _scalar_entries
    figures: Callable[[list[dict[str, Any]]], list[Figure]] = lambda _rows: []
    curves: Callable[[list[dict[str, Any]]], list[Figure]] | None = None
    failure: Callable[[dict[str, Any]], str | None] = lambda _result: None
    winner_summary: Callable[[dict[str, Any]], dict[str, str]] = lambda _result: {}
