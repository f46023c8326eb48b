"""Reading runs, and grouping those that differ only in their seed."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyarms.errors import InputError
from manyarms.experiment.job import Result
from manyarms.experiment.source import Source
from manyarms.runs.folder import RunFolder
from manyarms_models.intervals import mean_interval

_INCIDENTAL_SETTINGS = ("seed", "folder", "checkpoint_seconds")


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    seed: int
    settings: dict[str, Any]
    """By dotted key, less those that say nothing of the experiment."""
    result: Result


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Raises `InputError` unless they are two or more finished runs of one kind of job."""
    runs = list({run.folder: run for run in map(_read_run, paths)}.values())
    if len(runs) < 2:
        raise InputError("Give two or more different run folders to compare.")
    first = runs[0]
    for run in runs:
        if run.result["job"] != first.result["job"]:
            raise InputError(
                f"{first.name} is a run of job: {first.result['job']}, and {run.name} one of job: "
                f"{run.result['job']}. Compare runs of one kind."
            )
    return runs


def grouped(runs: Sequence[Run]) -> list[list[Run]]:
    """In the order in which they were given."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    return list(groups.values())


def summarize(groups: Sequence[Sequence[Run]]) -> list[dict[str, Any]]:
    """Each group's `runs`, `seeds`, the `settings` in which the groups differ, and its `results`."""
    settings = [group[0].settings for group in groups]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    return [
        {
            "runs": [run.name for run in group],
            "seeds": [run.seed for run in group],
            "settings": {key: group[0].settings.get(key) for key in differing},
            "results": _results(group),
        }
        for group in groups
    ]


def _read_run(path: Path) -> Run:
    folder = RunFolder.open(path)
    if (result := folder.read_result()) is None:
        raise InputError(f"{path}: the run has not finished. Continue it with `manyarms resume {path}`.")
    if "groups" in result:
        raise InputError(f"{path} is a grid, whose report compares its trials. Or give {path / 'trials'}/*.")
    settings = dict(_flattened(Source.of(folder.experiment).values))
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL_SETTINGS}
    return Run(str(path), folder, settings.get("seed", 0), kept, result)


def _results(group: Sequence[Run]) -> dict[str, dict[str, Any]]:
    """Each run's `values`. Numbers also get their `mean` over the seeds, between `low` and `high`."""
    headlines = [dict(_headlines(run.result)) for run in group]
    results: dict[str, dict[str, Any]] = {}
    for key in dict.fromkeys(key for own in headlines for key in own):
        values: list[Any] = [own.get(key) for own in headlines]
        results[key] = {"values": values}
        # A run that lacks the number must not make its group look better by dropping out.
        if all(type(value) in (int, float) and math.isfinite(value) for value in values):
            by_seed: dict[int, list[Any]] = {}
            for run, value in zip(group, values, strict=True):
                by_seed.setdefault(run.seed, []).append(value)
            interval = mean_interval([statistics.fmean(own) for own in by_seed.values()])
            results[key] |= dict(zip(("mean", "low", "high"), interval, strict=True))
    return results


def _headlines(result: Result) -> Iterator[tuple[str, Any]]:
    """A result's plain entries, its estimates and its best configuration."""
    for key, value in _flattened(result):
        block, _, last = key.rpartition(".")
        if last == "value" and not block.startswith("held_out."):
            yield block, value
        elif (
            block.partition(".")[0] in ("", "best_config")
            and key != "job"
            and not isinstance(value, list | dict)
        ):
            yield key, value
    yield "timing.seconds", result["timing"].get("seconds")


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
