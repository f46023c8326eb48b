"""How a kind of job presents its runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from manyarms.reports.figures import Figure

_Result: TypeAlias = dict[str, Any]
_Rows: TypeAlias = list[dict[str, Any]]


class Score(NamedTuple):
    """The dotted key of the result that ranks runs, and whether its highest or lowest value is best."""

    key: str
    mode: Literal["max", "min"]


def _scalar_entries(result: _Result) -> dict[str, str]:
    return {key: str(value) for key, value in result.items() if not isinstance(value, dict | list)}


@dataclass(frozen=True, kw_only=True)
class Reporter:
    """Functions that describe a run from its result and its metrics rows, without the job or its data.

    Attributes:
        answer: Returns what the run found, in the one sentence that heads its page.
        summary: Returns a few labelled lines, for the terminal and the top of the page.
        result_figures: Returns the figures that come first on the page.
        figures: Returns the other figures, from one or more metrics rows.
        curves: Returns the lines that a comparison overlays. By default, those among `figures`.
        failure: Returns why the run failed, or `None`. After a failure, the command exits with 1.
        winner_summary: Returns lines on how a grid's best trial did on data that did not select it.
        score: Returns what a comparison ranks by, if anything. By default, the job's first objective.
    """

    answer: Callable[[_Result], str] = lambda _result: "The run finished."
    summary: Callable[[_Result], dict[str, str]] = _scalar_entries
    result_figures: Callable[[_Result], list[Figure]] = lambda _result: []
    figures: Callable[[_Rows], list[Figure]] = lambda _rows: []
    curves: Callable[[_Rows], list[Figure]] | None = None
    failure: Callable[[_Result], str | None] = lambda _result: None
    winner_summary: Callable[[_Result], dict[str, str]] = lambda _result: {}
    score: Callable[[_Result], Score | None] | None = None

    def headline(self, result: _Result) -> str:
        """Return why the run failed, or else its answer."""
        failure = self.failure(result)
        return f"The run failed. {failure}" if failure else self.answer(result)

    def describe(
        self, result: _Result | None, rows: _Rows, unit: str
    ) -> tuple[str, dict[str, str], list[Figure]]:
        """Return a page's answer, summary and figures. An unfinished run has no `result`."""
        figures = self.figures(rows) if rows else []
        if result is None:
            reached = f"at {unit} {rows[-1][unit]:,}" if rows else "before its first step"
            return f"The run has not finished: it stands {reached}.", {}, figures
        return self.headline(result), self.summary(result), [*self.result_figures(result), *figures]
