"""The table and the page of a comparison."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from manyarms.comparison.groups import Run
from manyarms.core.job import Tunable
from manyarms.core.kinds import job_type
from manyarms.core.metrics import read_rows
from manyarms.core.yaml_files import dump_yaml
from manyarms.reports.figures import Figure, Intervals, Lines, Listing
from manyarms.reports.page import render_page
from manyarms.reports.reporter import Score
from manyarms.tune.plan import format_value
from manyarms.tune.report import describe_lead
from manyarms_models.estimators.intervals import clearly_differ

_MAX_POINTS = 300
_MAX_SERIES_OF_A_CHART = 3
_MAX_SETTINGS_IN_A_LABEL = 2
_PROBLEM_SETTINGS = {  # runs that differ in one of these have solved different problems
    "data": "data",
    "data_digest": "data",
    "env": "environments",
    "env_options": "environments",
    "benchmark": "benchmarks",
    "objective": "benchmarks",
    "metrics": "metrics",
}
_FEATURE_SETTINGS = ("data.context", "data.categorical", "data.numeric")  # these leave the problem as it is
_CAPTION = (
    "The settings that differ, and the results. ± is the 95% interval of a mean over seeds. "
    "An interval in brackets also covers the uncertainty within each run."
)

_Curve = tuple[np.ndarray, np.ndarray]


def table(summaries: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Return the rows of a table with a column for each group: runs, differing settings and results."""
    settings = summaries[0]["settings"]
    results = dict.fromkeys(key for group in summaries for key in group["results"] if key not in settings)
    return [
        ["runs", *(", ".join(group["runs"]) for group in summaries)],
        ["seed", *(", ".join(map(str, group["seeds"])) for group in summaries)],
        *([key, *(_setting(group["settings"][key]) for group in summaries)] for key in settings),
        *([key, *(_result(group["results"].get(key)) for group in summaries)] for key in results),
    ]


def answer(groups: Sequence[Sequence[Run]], summaries: Sequence[dict[str, Any]]) -> str:
    """Say which group won, or why none did."""
    score = _score(groups[0][0])
    if score is None or any(_score(run) != score for group in groups for run in group):
        return "There is no winner: these runs have no measure in common that can be trusted."
    ranking = _ranking(summaries, score)
    if not ranking:
        return f"There is no winner: no group has a value for {score.key} in all its runs."
    (name, leader), *rivals = ranking.items()
    lead = f"{score.key} {_result(leader['results'][score.key])}"
    if len(summaries) == 1:
        return f"The runs differ only in their seed, and have {lead}."
    differing = {key.partition(".")[0] for key in leader["settings"] if key not in _FEATURE_SETTINGS}
    if problem := next((name for key, name in _PROBLEM_SETTINGS.items() if key in differing), None):
        return f"There is no winner: the runs used different {problem}."
    if rivals and rivals[0][1]["results"][score.key]["mean"] == leader["results"][score.key]["mean"]:
        return f"There is no winner: “{name}” and “{rivals[0][0]}” are level, with {lead}."
    close = [f"“{other}”" for other, rival in rivals if not _is_ahead(leader, rival, score.key)]
    one_seed = any(len(set(group["seeds"])) == 1 for group in ranking.values())
    return describe_lead(f"“{name}”", lead, len(rivals), close, one_seed=one_seed)


def render_comparison(
    groups: Sequence[Sequence[Run]], summaries: Sequence[dict[str, Any]], verdict: str
) -> bytes:
    """Render the page: the answer, the ranking, the curves, and the table."""
    first = groups[0][0]
    figures: list[Figure] = []
    if (score := _score(first)) and len(ranking := _ranking(summaries, score)) > 1:
        results = {name: group["results"][score.key] for name, group in ranking.items()}
        points = {name: (own["low"], own["mean"], own["high"]) for name, own in results.items()}
        caption = "Each group's mean over its seeds, best first, with a 95% interval where one is known."
        figures.append(Intervals("Ranking", caption, score.key, "", points))
    header, *rows = table(summaries)
    figures += [*_overlaid(groups, _labels(summaries)), Listing("Side by side", _CAPTION, header, rows)]
    summary = {
        "Runs": f"{sum(map(len, groups))}. Those that differ only in their seed are averaged as a group.",
        "Groups differ in": ", ".join(summaries[0]["settings"]) or "nothing",
    }
    shared = {key: value for key, value in first.settings.items() if key not in summaries[0]["settings"]}
    name = f"{first.result['job']} runs compared"
    return render_page(name, verdict, summary, figures, dump_yaml(shared))


def _score(run: Run) -> Score | None:
    kind = job_type(run.result["job"])
    if kind.reporter.score:
        return kind.reporter.score(run.result)
    objectives = kind.objectives if issubclass(kind, Tunable) else {}
    return next((Score(key, mode) for key, mode in objectives.items() if key in run.result), None)


def _ranking(summaries: Sequence[dict[str, Any]], score: Score) -> dict[str, dict[str, Any]]:
    """Return the groups that have a mean score, by label, with the best first."""
    labelled = zip(_labels(summaries), summaries, strict=True)
    scored = [(name, group) for name, group in labelled if "mean" in group["results"].get(score.key, {})]
    scored.sort(key=lambda entry: entry[1]["results"][score.key]["mean"], reverse=score.mode == "max")
    return dict(scored)


def _is_ahead(leader: dict[str, Any], rival: dict[str, Any], key: str) -> bool:
    """Tell whether the leader's score differs from the rival's by more than noise."""
    first = leader["results"][key]
    second = rival["results"][key]
    if "intervals" in first:  # estimates from a log, which more seeds do not make more certain
        ends = [first["low"], first["high"], second["low"], second["high"]]
        return None not in ends and (first["low"] > second["high"] or second["low"] > first["high"])
    return clearly_differ(
        dict(zip(leader["seeds"], first["values"], strict=True)),
        dict(zip(rival["seeds"], second["values"], strict=True)),
    )


def _overlaid(groups: Sequence[Sequence[Run]], labels: Sequence[str]) -> list[Figure]:
    """Return a chart for each line of the runs' own reports, showing each group's mean."""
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
        # A group without this curve keeps its place, so that each has one colour on the whole page.
        means = {label: _mean_curve(curves[title, name].get(label, []), x) for label in labels}
        heading = title if lines_in[title] == 1 else f"{title}: {name}"
        caption = "Each group's mean over its seeds."
        if len(curves[title, name]) < len(labels):
            caption += " Not every group has this curve."
        figures.append(
            Lines(
                heading, caption, chart.x_label, chart.y_label, x.tolist(), means, log_scale=chart.log_scale
            )
        )
    return figures


def _mean_curve(curves: Sequence[_Curve], x: np.ndarray) -> list[float]:
    """Average the curves at each x. The mean is NaN where one of them has no value."""
    values = [np.interp(x, *curve, left=np.nan, right=np.nan) for curve in curves]
    return np.mean(values, axis=0).tolist() if values else [np.nan] * len(x)


def _line_charts(run: Run) -> list[Lines]:
    rows = read_rows(run.folder.metrics)
    reporter = job_type(run.result["job"]).reporter
    figures = (reporter.curves or reporter.figures)(rows) if rows else []
    return [figure for figure in figures if isinstance(figure, Lines)]


def _labels(summaries: Sequence[dict[str, Any]]) -> list[str]:
    """Name each group by its differing settings if they are few, and otherwise by its folders."""
    keys = list(summaries[0]["settings"])
    if len(keys) > _MAX_SETTINGS_IN_A_LABEL:
        keys = [key for key in keys if all(group["settings"][key] is not None for group in summaries)]
    labels = [", ".join(f"{key}={_setting(group['settings'][key])}" for key in keys) for group in summaries]
    if 0 < len(keys) <= _MAX_SETTINGS_IN_A_LABEL and len(set(labels)) == len(labels):
        return labels
    return [", ".join(group["runs"]) for group in summaries]


def _setting(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else _text(value)


def _result(result: dict[str, Any] | None) -> str:
    if result is None:
        return _text(None)
    if "mean" not in result:
        counts = Counter(map(_text, result["values"]))
        return ", ".join(text if len(counts) == 1 else f"{text} ×{count}" for text, count in counts.items())
    if None in (result["low"], result["high"]) or result["high"] == result["low"]:
        return _text(result["mean"])
    if "intervals" in result:
        return f"{_text(result['mean'])} ({_text(result['low'])} to {_text(result['high'])})"
    half = float(f"{result['high'] - result['mean']:.2g}")
    return f"{_text(result['mean'])} ± {_text(half)}"


def _text(value: Any) -> str:
    if isinstance(value, float) and 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return "–" if value is None else format_value(value)
