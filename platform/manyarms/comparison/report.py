"""The table and the page of a comparison."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyarms.comparison.groups import Run
from manyarms.experiment.yaml_files import dump_yaml
from manyarms.grids.plan import format_value
from manyarms.jobs import job_type
from manyarms.reports.figures import Figure, Lines, Listing
from manyarms.reports.page import render_page
from manyarms.runs.metrics import read_rows

_MAX_POINTS = 300
_MAX_SERIES_OF_A_CHART = 3
_MAX_SETTINGS_IN_A_LABEL = 2

_Curve = tuple[np.ndarray, np.ndarray]


def table(summaries: Sequence[dict[str, Any]]) -> list[list[str]]:
    """A column for each group, under a header: its runs, the settings that differ, and the results."""
    results = dict.fromkeys(key for group in summaries for key in group["results"])
    return [
        ["", *(f"{number}." for number in range(1, len(summaries) + 1))],
        ["runs", *(", ".join(group["runs"]) for group in summaries)],
        ["seed", *(", ".join(map(str, group["seeds"])) for group in summaries)],
        *([key, *(_text(g["settings"][key]) for g in summaries)] for key in summaries[0]["settings"]),
        *([key, *(_result(group["results"].get(key)) for group in summaries)] for key in results),
    ]


def render_comparison(groups: Sequence[Sequence[Run]], summaries: Sequence[dict[str, Any]]) -> bytes:
    first = groups[0][0]
    labels = [f"{number}. {_label(group)}" for number, group in enumerate(summaries, 1)]
    header, *rows = table(summaries)
    caption = "The settings that differ, and the results. ± is the 95% interval of a mean over seeds."
    figures = [*_overlaid(groups, labels), Listing("Side by side", caption, header, rows)]
    summary = {
        "Runs": f"{sum(map(len, groups))}, in {len(groups)} group(s) whose runs differ only in their seed",
        "Differ in": ", ".join(summaries[0]["settings"]) or "nothing else",
    }
    shared = {key: value for key, value in first.settings.items() if key not in summaries[0]["settings"]}
    return render_page(f"manyarms: {first.result['job']} runs compared", summary, figures, dump_yaml(shared))


def _overlaid(groups: Sequence[Sequence[Run]], labels: Sequence[str]) -> list[Figure]:
    """A chart for each line of the runs' own reports, with each group's mean."""
    charts: dict[tuple[str, str], Lines] = {}
    curves: dict[tuple[str, str], dict[str, list[_Curve]]] = {}
    for label, group in zip(labels, groups, strict=True):
        for chart in (chart for run in group for chart in _line_charts(run)):
            names = [name for name in chart.series if name not in chart.references]
            for name in names if len(names) <= _MAX_SERIES_OF_A_CHART else ():
                y = np.array(chart.series[name], float)
                if (known := np.isfinite(y)).any():
                    charts[chart.title, name] = chart
                    own = curves.setdefault((chart.title, name), {}).setdefault(label, [])
                    own.append((np.array(chart.x)[known], y[known]))
    lines_in = Counter(title for title, _ in charts)
    figures: list[Figure] = []
    for (title, name), chart in charts.items():
        x = np.unique(np.concatenate([x for own in curves[title, name].values() for x, _ in own]))
        if len(x) > _MAX_POINTS:
            x = np.linspace(x[0], x[-1], _MAX_POINTS)
        means = {
            label: np.mean(
                [np.interp(x, *curve, left=np.nan, right=np.nan) for curve in own], axis=0
            ).tolist()
            for label, own in curves[title, name].items()
        }
        heading = title if lines_in[title] == 1 else f"{title}: {name}"
        caption = "Each group's mean over its seeds."
        figures.append(
            Lines(
                heading, caption, chart.x_label, chart.y_label, x.tolist(), means, log_scale=chart.log_scale
            )
        )
    return figures


def _line_charts(run: Run) -> list[Lines]:
    rows = read_rows(run.folder.metrics)
    figures = job_type(run.result["job"]).reporter.figures(rows) if rows else []
    return [figure for figure in figures if isinstance(figure, Lines)]


def _label(group: dict[str, Any]) -> str:
    if 0 < len(group["settings"]) <= _MAX_SETTINGS_IN_A_LABEL:
        return ", ".join(
            f"{key.rpartition('.')[2]} {_text(value)}" for key, value in group["settings"].items()
        )
    return ", ".join(group["runs"])


def _result(result: dict[str, Any] | None) -> str:
    if result is None:
        return _text(None)
    if "mean" not in result:
        counts = Counter(map(_text, result["values"]))
        return ", ".join(text if len(counts) == 1 else f"{text} ×{count}" for text, count in counts.items())
    if result["low"] is None or result["high"] == result["mean"]:
        return _text(result["mean"])
    half = float(f"{result['high'] - result['mean']:.2g}")
    return f"{_text(result['mean'])} ± {_text(half)}"


def _text(value: Any) -> str:
    if isinstance(value, float) and 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return "–" if value is None else format_value(value)
