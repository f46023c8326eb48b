"""Ranking a grid's trials, and its summary and report."""

import csv
import io
import json
import math
import statistics
from collections import Counter
from typing import Any

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.folder import RunFolder
from manyarms.core.job import Job, Result
from manyarms.core.search import TuneSettings
from manyarms.reports.figures import Figure, Intervals, Lines, Listing
from manyarms.tune.outcomes import Outcome, stage_value
from manyarms.tune.plan import format_config, format_value
from manyarms_models.estimators.intervals import mean_interval

_STATUS_ORDER = ("finished", "stopped", "unfinished", "failed")
_LEADERS = 10
_CURVES = 8
_KEYS_IN_A_LABEL = 3


def read_outcomes(folder: RunFolder) -> list[Outcome]:
    listed = (Checkpoint.read(folder.checkpoint).state or {})["trials"]
    return [Outcome.read(folder.path, **trial) for trial in listed]


def grid_result(job: str, tune: TuneSettings, outcomes: list[Outcome]) -> Result:
    """Build the result: `trials` in order, `groups` with the best first, and the `best` trial."""
    trials = [
        {"name": o.name, "status": o.status, "varied": o.varied, "config": o.config, "result": o.result}
        | ({"comparisons_passed": o.comparisons_passed} if o.status == "stopped" else {})
        | ({"diverged": True} if _has_diverged(o, tune.metric) else {})
        | ({"error": o.error.splitlines()[-1]} if o.error else {})
        for o in outcomes
    ]
    result: Result = {"job": job, "metric": tune.metric, "mode": tune.mode, "trials": trials}
    leader = next(iter(ranked(result)), {"status": "unfinished"})
    ended = leader["status"] in ("finished", "stopped")  # a stopped one leads if every survivor failed
    hosts = sorted({host for outcome in outcomes for host in outcome.timing.get("hosts", ())})
    return result | {
        "best": leader if ended and value_of(leader, result) is not None else None,
        "groups": _groups(result),
        "timing": {"hosts": hosts, "trials": {o.name: o.timing for o in outcomes if o.timing}},
    }


def _has_diverged(outcome: Outcome, metric: str | None) -> bool:
    """Tell whether a trial's loss or metric became NaN or infinite. It still ranks by its earlier best."""
    result = outcome.result or {}
    lost_metric = metric in result and result[metric] is None
    failed_so = "diverged" in (outcome.error or "").rpartition("\n")[2].lower()
    return result.get("ended_by") == "nan_loss" or lost_metric or failed_so


def value_of(trial: dict[str, Any], result: Result) -> float | None:
    return (trial["result"] or {}).get(result["metric"])


def ranked(result: Result) -> list[dict[str, Any]]:
    """Sort the trials, best first. One that was stopped never ranks above one that went further."""

    def order(trial: dict[str, Any]) -> tuple[float, ...]:
        status = _STATUS_ORDER.index(trial["status"])
        return status, -trial.get("comparisons_passed", 0), _sort_key(value_of(trial, result), result)

    return sorted(result["trials"], key=order)


def as_csv(result: Result) -> str:
    keys = list(dict.fromkeys(key for trial in result["trials"] for key in trial["varied"]))
    # A trial that did not finish has a metrics row for a result, whose other names mean other things.
    figures = {
        t["name"]: t["result"] if t["status"] == "finished" else {result["metric"]: value_of(t, result)}
        for t in result["trials"]
    }
    numbers = (
        key for own in figures.values() for key, value in own.items() if isinstance(value, int | float)
    )
    metrics = list(dict.fromkeys([result["metric"], *numbers]))
    group_of = {name: group for group in result["groups"] for name in group["trials"]}
    rows = [
        [
            "rank",
            "trial",
            "status",
            *keys,
            *metrics,
            "group_mean",
            "group_low",
            "group_high",
            "error",
            "diverged",
        ]
    ]
    for rank, trial in enumerate(ranked(result), 1):
        group = group_of.get(trial["name"], {})
        rows.append(
            [
                rank,
                f"trials/{trial['name']}",
                trial["status"],
                *map(trial["varied"].get, keys),
                *map(figures[trial["name"]].get, metrics),
                *map(group.get, ("mean", "low", "high")),
                trial.get("error"),
                "yes" if trial.get("diverged") else None,
            ]
        )
    text = io.StringIO()
    csv.writer(text).writerows([_escaped(cell) for cell in row] for row in rows)
    return text.getvalue()


def _groups(result: Result) -> list[dict[str, Any]]:
    """Group the finished trials that differ only in seed, with their mean and its 95% t interval."""
    members: dict[str, list[dict[str, Any]]] = {}
    for trial in result["trials"]:
        varied = {key: value for key, value in trial["varied"].items() if key != "seed"}
        members.setdefault(json.dumps(varied), []).append(trial)
    groups = []
    for varied_text, planned in members.items():
        if not (trials := [trial for trial in planned if trial["status"] == "finished"]):
            continue
        values = [value for trial in trials if (value := value_of(trial, result)) is not None]
        # A seed whose metric is not finite must not make its group look better by dropping out.
        mean, low, high = mean_interval(values) if len(values) == len(trials) else (None, None, None)
        names = [trial["name"] for trial in trials]
        groups.append(
            {
                "varied": json.loads(varied_text),
                "trials": names,
                "seeds": len(planned),
                "diverged": sum("diverged" in trial for trial in planned),
                "mean": mean,
                "low": low,
                "high": high,
            }
        )
    # The surviving seeds are a biased sample, so a group that lost some ranks lower.
    return sorted(
        groups,
        key=lambda g: (g["mean"] is None, -len(g["trials"]) / g["seeds"], _sort_key(g["mean"], result)),
    )


def _sort_key(value: float | None, result: Result) -> float:
    return math.inf if value is None else -value if result["mode"] == "max" else value


def _escaped(cell: Any) -> Any:
    """Escape a cell that a spreadsheet would run as a formula."""
    text = json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict | list) else cell
    return f"'{text}" if isinstance(text, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text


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
