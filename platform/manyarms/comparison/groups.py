"""Reading runs, and grouping those that differ only in their seed."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyarms.core.folder import RunFolder
from manyarms.core.job import Result
from manyarms.core.source import Source
from manyarms.errors import InputError
from manyarms_models.estimators.intervals import mean_interval

_INCIDENTAL_SETTINGS = ("seed", "folder", "checkpoint_seconds", "log_every")
_ESTIMATE = ("value", "low", "high")


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    seed: int
    settings: dict[str, Any]
    """The settings by dotted key, without the seed and others that leave the experiment the same."""
    result: Result


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read the run folders, which must be two or more finished runs of one kind of job."""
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
    """Group the runs that differ only in their seed, in the order in which they were given.

    If the data changed between runs of equal settings, its digest counts as one more setting.
    """
    groups = _by_settings(runs)
    if any(len({_data_digest(run) for run in group}) > 1 for group in groups):
        marked = [replace(run, settings=run.settings | {"data_digest": _data_digest(run)}) for run in runs]
        return _by_settings(marked)
    return groups


def summarize(groups: Sequence[Sequence[Run]]) -> list[dict[str, Any]]:
    """Describe each group by its `runs`, `seeds`, `results`, and the `settings` in which groups differ."""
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


def _by_settings(runs: Sequence[Run]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    return list(groups.values())


def _data_digest(run: Run) -> str | None:
    return run.result.get("data_digest", run.result.get("data"))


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
    """Collect the runs' `values` for each result, and for numbers their `mean` from `low` to `high`."""
    headlines = [dict(_headlines(run.result)) for run in group]
    seeds = [run.seed for run in group]
    results: dict[str, dict[str, Any]] = {}
    for key in dict.fromkeys(key for own in headlines for key in own):
        entries: list[Any] = [own.get(key) for own in headlines]
        if key.startswith("best_config."):
            results[key] = {"values": entries}
        elif any(map(_is_estimate, entries)):
            results[key] = _pooled_estimates([entry or {} for entry in entries], seeds)
        else:
            results[key] = _pooled(entries, seeds)
    return results


def _pooled(values: Sequence[Any], seeds: Sequence[int]) -> dict[str, Any]:
    # A run that lacks the number must not make its group look better by dropping out.
    if not all(type(value) in (int, float) and math.isfinite(value) for value in values):
        return {"values": values}
    by_seed: dict[int, list[float]] = {}
    for seed, value in zip(seeds, values, strict=True):
        by_seed.setdefault(seed, []).append(value)
    mean, low, high = mean_interval([statistics.fmean(own) for own in by_seed.values()])
    return {"values": values, "mean": mean, "low": low, "high": high}


def _pooled_estimates(estimates: Sequence[Mapping[str, Any]], seeds: Sequence[int]) -> dict[str, Any]:
    """Average estimates. More seeds on one log add no evidence, so they never narrow the interval."""
    pooled, lows, highs = (_pooled([own.get(key) for own in estimates], seeds) for key in _ESTIMATE)
    pooled["intervals"] = [[own.get("low"), own.get("high")] for own in estimates]
    if "mean" in pooled:
        for side, own, outermost in (("low", lows, min), ("high", highs, max)):
            bounds = [bound for bound in (own.get("mean"), pooled[side]) if bound is not None]
            pooled[side] = outermost(bounds) if "mean" in own else None
    return pooled


def _headlines(result: Result) -> Iterator[tuple[str, Any]]:
    """Yield what is worth comparing in a result: plain values, estimates and the best configuration."""
    has_several_readings = len(result.get("best_readings", ())) > 1
    blocks = ("", "best_config", "best_readings") if has_several_readings else ("", "best_config")
    for key, value in _flattened(result):
        block = key.partition(".")[0] if "." in key else ""
        if _is_estimate(value):
            if block != "held_out":
                yield key, value
        elif block in blocks and key not in ("job", "data_digest") and not isinstance(value, list | dict):
            yield key, value
    yield "timing.seconds", result["timing"].get("seconds")


def _is_estimate(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() >= set(_ESTIMATE)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value and not _is_estimate(value):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
