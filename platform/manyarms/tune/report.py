"""The summary and the page of a grid."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from manyarms.core.files import write_atomically
from manyarms.core.folder import ERROR_FILE, RunFolder
from manyarms.core.job import Job, Result
from manyarms.reports.figures import Figure, Intervals, Lines, Link, Listing
from manyarms.reports.page import chart_library
from manyarms.tune.leaderboard import Outcome, ranked, stage_value, trial_folder, value_of
from manyarms.tune.plan import format_config, format_value
from manyarms_models.estimators.intervals import clearly_differ

_Group: TypeAlias = dict[str, Any]

_LEADERS = 10
_CURVES = 8
_KEYS_IN_A_LABEL = 3
_STANDALONE_PAGES = 20
_LIBRARY = "plotly.min.js"


def grid_summary(job_type: type[Job[Any]], result: Result) -> dict[str, str]:
    """Return a grid's summary lines for the terminal: an overview, then the best settings."""
    rows = [f"{_score(group)}  {format_config(group['varied'])}" for group in result["groups"][:_LEADERS]]
    stopped = [trial for trial in ranked(result) if trial["status"] == "stopped"]
    for trial in stopped[: max(0, _LEADERS // 2 - len(rows))]:
        rows.append(f"{_number(value_of(trial, result))} when stopped  {format_config(trial['varied'])}")
    return _overview(job_type, result) | {f"{rank}.": row for rank, row in enumerate(rows, 1)}


def report_grid(job_type: type[Job[Any]], folder: RunFolder, result: Result, outcomes: list[Outcome]) -> None:
    """Write the page of a grid, and the page of each trial that it links to."""
    pages = _report_trials(job_type, folder, result, outcomes)
    metric = result["metric"]
    unit = job_type.unit
    groups = result["groups"]
    leaders = [group for group in groups if group["mean"] is not None][: 2 * _LEADERS]
    stopped = [t for t in ranked(result) if t["status"] in ("stopped", "unfinished") and t["result"]]
    figures: list[Figure] = [_ranking(leaders, metric)] if len(leaders) > 1 else []
    if curves := [*leaders, *({"varied": t["varied"], "trials": [t["name"]]} for t in stopped)][:_CURVES]:
        figures.append(_curves(unit, metric, curves, outcomes))
    if any(len(group["trials"]) > 1 for group in groups):
        place = {trial["name"]: rank for rank, trial in enumerate(ranked(result))}
        rows = [
            [str(rank), pages[min(g["trials"], key=place.__getitem__)], _score(g), format_config(g["varied"])]
            for rank, g in enumerate(groups, 1)
        ]
        header = ["rank", "best trial", metric, "settings"]
        figures.append(Listing("Leaderboard", "Means over seeds, with 95% intervals.", header, rows))
    rows = [
        [pages[t["name"]], _number(value_of(t, result)), format_config(t["varied"]), _status(t, unit)]
        for t in ranked(result)
    ]
    caption = "The best comes first. A trial's number leads to its own report."
    figures.append(Listing("Trials", caption, ["trial", metric, "settings", "status"], rows))
    folder.write_report(grid_answer(result), _overview(job_type, result), figures)


def _report_trials(
    job_type: type[Job[Any]], grid: RunFolder, result: Result, outcomes: list[Outcome]
) -> dict[str, Link | str]:
    """Write a page for each trial that has a folder, and return a table cell for every trial.

    Only the best trials' pages hold the chart library. The others share one copy, which saves 2 MB each.
    """
    outcome_of = {outcome.name: outcome for outcome in outcomes}
    cells: dict[str, Link | str] = {name: name for name in outcome_of}
    begun = [trial for trial in ranked(result) if trial_folder(grid.path, trial["name"]).experiment.exists()]
    if len(begun) > _STANDALONE_PAGES:
        write_atomically(grid.path / _LIBRARY, chart_library())
    for rank, trial in enumerate(begun):
        name = trial["name"]
        folder = trial_folder(grid.path, name)
        rows = outcome_of[name].rows
        answer, summary, figures = job_type.reporter.describe(folder.read_result(), rows, job_type.unit)
        if trial["status"] == "failed":
            answer = f"The trial failed: {trial['error']} (see {ERROR_FILE})"
        elif trial["status"] == "stopped":
            answer = f"The trial fell behind the others, and was {_status(trial, job_type.unit)}."
        summary = {"Trial's settings": format_config(trial["varied"])} | summary
        library = None if rank < _STANDALONE_PAGES else f"../../{_LIBRARY}"
        folder.write_report(answer, summary, figures, library)
        cells[name] = Link(name, folder.report.relative_to(grid.path).as_posix())
    return cells


def grid_answer(result: Result) -> str:
    """Say which settings did best, and whether their lead is more than noise."""
    metric = result["metric"]
    groups = [group for group in result["groups"] if group["mean"] is not None]
    waiting = sum(trial["status"] == "unfinished" for trial in result["trials"])
    if not groups:
        return f"No trial has finished with a value for {metric}."
    leader, *rivals = groups
    settings = format_config(leader["varied"])
    score = f"{metric} {_score(leader)}"
    if waiting:
        lead = f"{settings} leads with {score}" if leader["varied"] else f"the mean is {score}"
        return f"The grid has not finished, with {waiting:,} of its trials to go; so far {lead}."
    if not leader["varied"]:
        return f"The mean over the seeds is {score}."
    # Only groups with at least as many finished seeds as the leader can contest its lead.
    whole = [rival for rival in rivals if len(rival["trials"]) >= len(leader["trials"])]
    close = [g for g in whole if not clearly_differ(_by_seed(leader, result), _by_seed(g, result))]
    names = [format_config(group["varied"]) for group in close]
    return describe_lead(settings, score, len(rivals), names, one_seed=len(leader["trials"]) == 1)


def describe_lead(leader: str, score: str, rivals: int, close: Sequence[str], *, one_seed: bool) -> str:
    """Return a sentence on whether the best entry of a grid or a comparison clearly beats the others.

    Args:
        leader: Its name.
        score: Its metric and value.
        rivals: How many others have a value.
        close: The names of those that it does not clearly beat.
        one_seed: Whether the leader ran with only one seed, so that noise cannot be estimated.
    """
    if not rivals:
        return f"Only {leader} has a value to rank: {score}."
    if not close:
        return f"{leader} wins, with {score}."
    if one_seed:
        return f"{leader} did best, with {score}, but one seed cannot show whether its lead is noise."
    others = f"{len(close):,} others" if close[1:] else close[0]
    return f"There is no clear winner: {leader} leads with {score}, but is within noise of {others}."


def _by_seed(group: _Group, result: Result) -> dict[int, Any]:
    return {
        trial["varied"].get("seed", position): value_of(trial, result)
        for position, trial in enumerate(result["trials"])
        if trial["name"] in group["trials"]
    }


def _ranking(leaders: list[_Group], metric: str) -> Intervals:
    points = {f"#{n}: {_name(g)}": (g["low"], g["mean"], g["high"]) for n, g in enumerate(leaders, 1)}
    keys = leaders[0]["varied"]
    caption = f"Each row gives {', '.join(keys)}. " if len(keys) <= _KEYS_IN_A_LABEL else ""
    caption += "Trials that differ only in their seed are one point, with a 95% interval."
    return Intervals("Ranking", caption, metric, "", points, highlighted=tuple(points)[:1])


def _overview(job_type: type[Job[Any]], result: Result) -> dict[str, str]:
    counts = Counter(trial["status"] for trial in result["trials"])
    lines = {
        "Trials": ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items())),
        "Ranked by": f"{result['metric']}, {'highest' if result['mode'] == 'max' else 'lowest'} first",
    }
    if best := result["best"]:
        lines["Best trial"] = (
            f"{best['name']}: {_number(value_of(best, result))} with {format_config(best['varied'])}"
        )
        if best["status"] == "finished":
            lines |= job_type.reporter.winner_summary(best["result"])
        else:
            lines["Best trial"] += "; it was stopped, but no trial that went further finished"
    else:
        lines["Best trial"] = f"none: no trial has finished with a value for {result['metric']}"
    if failed := next((trial for trial in result["trials"] if "error" in trial), None):
        lines["First failure"] = f"{failed['error']} (see trials/{failed['name']}/{ERROR_FILE})"
    return lines


def _curves(unit: str, metric: str, groups: list[_Group], outcomes: list[Outcome]) -> Lines:
    rows_of = {outcome.name: outcome.rows for outcome in outcomes}
    longest = max((rows_of[group["trials"][0]] for group in groups), key=lambda rows: rows[-1][unit])
    x = [row[unit] for row in longest[:: -max(1, len(longest) // 100)]][::-1]

    def mean_at(group: _Group, amount: float) -> float | None:
        if any(rows_of[name][-1][unit] < amount for name in group["trials"]):
            return None
        values = [stage_value(rows_of[name], unit, metric, (0, amount)) for name in group["trials"]]
        return None if None in values else statistics.fmean(value for value in values if value is not None)

    series = {f"#{n}: {_name(g)}": [mean_at(g, amount) for amount in x] for n, g in enumerate(groups, 1)}
    return Lines(
        "The leaders over the run",
        "Means over seeds. A line that ends early is a trial that was stopped.",
        unit,
        metric,
        x,
        series,
        log_scale=metric.endswith("loss"),
    )


def _name(group: _Group) -> str:
    if len(group["varied"]) > _KEYS_IN_A_LABEL:
        return f"trial {', '.join(group['trials'])}"
    return ", ".join(map(format_value, group["varied"].values())) or "all seeds"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _score(group: _Group) -> str:
    interval = "" if group["low"] is None else f" ± {group['high'] - group['mean']:.2g}"
    some = f"{len(group['trials'])} of " if len(group["trials"]) < group["seeds"] else ""
    seeds = f" ({some}{group['seeds']} seeds)" if group["seeds"] > 1 else ""
    diverged = f" [{group['diverged']} diverged]" if group.get("diverged") else ""
    return _number(group["mean"]) + interval + seeds + diverged


def _status(trial: dict[str, Any], unit: str) -> str:
    if trial["status"] == "failed":
        return f"failed: {trial['error']}"
    if trial.get("diverged"):
        return f"{trial['status']}, diverged"
    reached = trial["status"] != "finished" and trial["result"]
    return f"{trial['status']} at {unit} {trial['result'][unit]:,}" if reached else trial["status"]
