"""What became of each trial, as its folder tells it."""

import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from manyarms.core.folder import RunFolder
from manyarms.core.job import Metrics, Result
from manyarms.core.metrics import read_rows
from manyarms.tune.plan import TrialPlan

ERROR_FILE = "error.txt"
STOPPED_FILE = "stopped"
"""It holds how many of the scheduler's comparisons the trial had passed."""
WORST_SCORE = -sys.float_info.max / 4
"""What a scheduler is told of a trial that failed or diverged. It is finite, so that quantiles are."""

Status = Literal["finished", "stopped", "failed", "unfinished"]


def trial_folder(grid: Path, trial: TrialPlan | str) -> RunFolder:
    return RunFolder(grid / "trials" / (trial if isinstance(trial, str) else trial.name))


def row_at(rows: list[Metrics], unit: str, amount: float) -> Metrics | None:
    """Return the first row at or past that amount of work."""
    return next((row for row in rows if row[unit] >= amount - 1e-9), None)


def stage_value(
    rows: list[Metrics], unit: str, metric: str, stage: tuple[float, float], discount: float = 0.0
) -> float | None:
    """Average the metric over a stage, each row weighing `discount` times the next. 0 takes the last.

    A stage in which it was never measured has the value from before. `None` if it is unknown or not finite.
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
    if (folder.path / ERROR_FILE).exists():
        return "failed"
    return "stopped" if (folder.path / STOPPED_FILE).exists() else "unfinished"


@dataclass(frozen=True)
class Outcome:
    name: str
    config: dict[str, Any]
    varied: dict[str, Any]
    status: Status
    result: Result | None
    """Without its timing. For a trial that did not finish, the latest numbers in its metrics."""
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
        error = (folder.path / ERROR_FILE).read_text(encoding="utf-8").strip() if status == "failed" else None
        passed = int((folder.path / STOPPED_FILE).read_text()) if status == "stopped" else 0
        return cls(name, config, varied, status, result, timing, error, rows, passed)
