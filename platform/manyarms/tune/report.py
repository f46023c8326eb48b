"""The summary and the report of a grid."""

import statistics
from collections import Counter
from typing import Any

from manyarms.core.folder import RunFolder
from manyarms.core.job import Job, Result
from manyarms.reports.figures import Figure, Intervals, Lines, Listing
from manyarms.tune.leaderboard import ranked, value_of
from manyarms.tune.outcomes import Outcome, stage_value
from manyarms.tune.plan import format_config, format_value

_LEADERS = 10
_CURVES = 8
_KEYS_IN_A_LABEL = 3


def grid_summary(job_type: type[Job[Any]], result: Result) -> dict[str, str]:
    lines = _overview(job_type, result)
    rows = [f"{_score(group)}  {format_config(group['varied'])}" for group in result["groups"][:_LEADERS]]
    stopped = [trial for trial in ranked(result) if trial["status"] == "stopped"]
    for trial in stopped[: max(0, _LEADERS // 2 - len(rows))]:
        rows.append(f"{_number(value_of(trial, result))} when stopped  {format_config(trial['varied'])}")
    return lines | {f"{rank}.": row for rank, row in enumerate(rows, 1)}


def report_grid(job_type: type[Job[Any]], folder: RunFolder, result: Result, outcomes: list[Outcome]) -> None:
    metric = result["metric"]
    groups = result["groups"]
    figures: list[Figure] = []
    leaders = [group for group in groups if group["mean"] is not None][: 2 * _LEADERS]
    if len(leaders) > 1:
        points = {f"#{n}: {_name(g)}": (g["low"], g["mean"], g["high"]) for n, g in enumerate(leaders, 1)}
        caption = "Trials that differ only in seed are one point, with a 95% interval."
        keys = ", ".join(leaders[0]["varied"]) if len(leaders[0]["varied"]) <= _KEYS_IN_A_LABEL else ""
        figures.append(Intervals("Ranking", caption, metric, keys or "settings", points))
    stopped = [t for t in ranked(result) if t["status"] in ("stopped", "unfinished") and t["result"]]
    if curves := [*leaders, *({"varied": t["varied"], "trials": [t["name"]]} for t in stopped)][:_CURVES]:
        figures.append(_curves(job_type.unit, metric, curves, outcomes))
    if any(len(group["trials"]) > 1 for group in groups):
        rows = [[str(n), format_config(g["varied"]), _score(g)] for n, g in enumerate(groups, 1)]
        figures.append(Listing("Leaderboard", "Means over seeds.", ["rank", "settings", metric], rows))
    rows = [
        [t["name"], _number(value_of(t, result)), _status(t, job_type.unit), format_config(t["varied"])]
        for t in ranked(result)
    ]
    caption = "Each has a run folder of its own, under trials/."
    figures.append(Listing("Trials", caption, ["trial", metric, "status", "settings"], rows))
    folder.write_report(f"manyarms: {result['job']} grid", _overview(job_type, result), figures)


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
        lines["First failure"] = f"{failed['error']} (see trials/{failed['name']}/error.txt)"
    return lines


def _curves(unit: str, metric: str, groups: list[dict[str, Any]], outcomes: list[Outcome]) -> Lines:
    rows_of = {outcome.name: outcome.rows for outcome in outcomes}
    longest = max((rows_of[group["trials"][0]] for group in groups), key=lambda rows: rows[-1][unit])
    x = [row[unit] for row in longest[:: -max(1, len(longest) // 100)]][::-1]

    def mean_at(group: dict[str, Any], amount: float) -> float | None:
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


def _name(group: dict[str, Any]) -> str:
    if len(group["varied"]) > _KEYS_IN_A_LABEL:
        return f"trial {', '.join(group['trials'])}"
    return ", ".join(map(format_value, group["varied"].values())) or "all seeds"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _score(group: dict[str, Any]) -> str:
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
