"""How each trial of a grid ended, and the ranking of the trials."""

import csv
import io
import json
import math
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.folder import RunFolder
from manyarms.core.job import Metrics, Result
from manyarms.core.metrics import read_rows
from manyarms.core.search import TuneSettings
from manyarms.tune.plan import TrialPlan
from manyarms_models.estimators.intervals import mean_interval

STOPPED_FILE = "stopped"
"""The file that marks a trial as stopped early. It holds the number of rungs that the trial passed."""
WORST_SCORE = -sys.float_info.max / 4
"""The score reported for a trial that failed or diverged. It is finite, to keep quantiles finite."""

Status = Literal["finished", "stopped", "failed", "unfinished"]

_STATUS_ORDER = ("finished", "stopped", "unfinished", "failed")


def trial_folder(grid: Path, trial: TrialPlan | str) -> RunFolder:
    return RunFolder(grid / "trials" / (trial if isinstance(trial, str) else trial.name))


def row_at(rows: list[Metrics], unit: str, amount: float) -> Metrics | None:
    """Return the first metrics row whose progress, in `unit`, is at least `amount`, or `None`."""
    return next((row for row in rows if row[unit] >= amount - 1e-9), None)


def stage_value(
    rows: list[Metrics], unit: str, metric: str, stage: tuple[float, float], discount: float = 0.0
) -> float | None:
    """Return the exponentially weighted mean of a metric over a stage, the range of work between two rungs.

    Each row weighs `discount` times as much as the next, so 0 gives the last value. If the stage has no
    measurement, the latest earlier one is used. The result is `None` if the metric is unknown or not finite.
    """
    last = row_at(rows, unit, stage[1])
    measured = [row for row in rows if metric in row and (last is None or row[unit] <= last[unit])]
    within = [row for row in measured if row[unit] > stage[0]] if discount else []
    values = [row[metric] for row in reversed(within or measured[-1:])]
    if not values or None in values:
        return None
    weights = [discount**age for age in range(len(values))]
    return statistics.fmean(values, weights)


def status_of(folder: RunFolder) -> Status:
    if folder.result.exists():
        return "finished"
    if folder.error.exists():
        return "failed"
    return "stopped" if (folder.path / STOPPED_FILE).exists() else "unfinished"


@dataclass(frozen=True)
class Outcome:
    name: str
    config: dict[str, Any]
    varied: dict[str, Any]
    status: Status
    result: Result | None
    """The trial's result without `timing`. For an unfinished trial, the latest values in its metrics."""
    timing: dict[str, Any]
    error: str | None
    rows: list[Metrics]
    comparisons_passed: int = 0

    @classmethod
    def read(cls, grid: Path, name: str, config: dict[str, Any], varied: dict[str, Any]) -> "Outcome":
        folder = trial_folder(grid, name)
        status = status_of(folder)
        rows = read_rows(folder.metrics)
        result = folder.read_result()
        timing = result.pop("timing") if result else {}
        if result is None and rows and status != "failed":
            result = {key: value for row in rows for key, value in row.items() if not isinstance(value, dict)}
        error = folder.error.read_text(encoding="utf-8").strip() if status == "failed" else None
        passed = int((folder.path / STOPPED_FILE).read_text()) if status == "stopped" else 0
        return cls(name, config, varied, status, result, timing, error, rows, passed)


def read_outcomes(folder: RunFolder) -> list[Outcome]:
    listed = (Checkpoint.read(folder.checkpoint).state or {})["trials"]
    return [Outcome.read(folder.path, **trial) for trial in listed]


def grid_result(job: str, tune: TuneSettings, outcomes: list[Outcome]) -> Result:
    """Build a grid's result: all `trials` in order, the seed `groups` best first, and the `best` trial."""
    trials = [
        {"name": o.name, "status": o.status, "varied": o.varied, "config": o.config, "result": o.result}
        | ({"comparisons_passed": o.comparisons_passed} if o.status == "stopped" else {})
        | ({"diverged": True} if _has_diverged(o, tune.metric) else {})
        | ({"error": o.error.splitlines()[-1]} if o.error else {})
        for o in outcomes
    ]
    result: Result = {"job": job, "metric": tune.metric, "mode": tune.mode, "trials": trials}
    leader = next(iter(ranked(result)), {"status": "unfinished"})
    ended = leader["status"] in ("finished", "stopped")  # a stopped trial leads if all that went on failed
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
    """Sort the trials, best first. A trial that was stopped early never ranks above one that ran longer."""

    def order(trial: dict[str, Any]) -> tuple[float, ...]:
        status = _STATUS_ORDER.index(trial["status"])
        return status, -trial.get("comparisons_passed", 0), _sort_key(value_of(trial, result), result)

    return sorted(result["trials"], key=order)


def as_csv(result: Result) -> str:
    keys = list(dict.fromkeys(key for trial in result["trials"] for key in trial["varied"]))
    # An unfinished trial's result is a metrics row. Its other keys mean something else, so omit them.
    figures = {
        t["name"]: t["result"] if t["status"] == "finished" else {result["metric"]: value_of(t, result)}
        for t in result["trials"]
    }
    numbers = (
        key for own in figures.values() for key, value in own.items() if isinstance(value, int | float)
    )
    metrics = list(dict.fromkeys([result["metric"], *numbers]))
    group_of = {name: group for group in result["groups"] for name in group["trials"]}
    header = ["rank", "trial", "status", *keys, *metrics, "group_mean", "group_low", "group_high"]
    rows = [[*header, "error", "diverged"]]
    for rank, trial in enumerate(ranked(result), 1):
        name = trial["name"]
        row = [rank, f"trials/{name}", trial["status"], *map(trial["varied"].get, keys)]
        row += [*map(figures[name].get, metrics), *map(group_of.get(name, {}).get, ("mean", "low", "high"))]
        rows.append([*row, trial.get("error"), "yes" if trial.get("diverged") else None])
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
