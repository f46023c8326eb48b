"""Hyperparameter search: the `tune` block, and expanding an experiment's search ranges into trials."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import Field

from manyarms.core.settings import Block, Count
from manyarms.core.source import KeyPath, Source
from manyarms.errors import SettingError, did_you_mean

Mode = Literal["max", "min"]

_LISTS = ("grid_search", "choice")
_INTERVALS = ("uniform", "loguniform", "randint")
_MAX_TRIALS = 10_000


class TuneSettings(Block):
    """How a grid is run and ranked."""

    metric: str | None = None
    """What trials are ranked by. By default the job's first metric."""
    mode: Mode | None = None
    """Whether the highest or the lowest value is best. By default the metric's own direction."""
    samples: Count | None = None
    """How many times the random ranges are drawn. By default once."""
    budget: Count | None = None
    """In place of `samples`: the steps or rounds of all trials together."""
    search: Literal["random", "bandit"] = "random"
    """With `bandit`, the knob tuner chooses each sample from the results so far. That takes no `grid_search`
    and no `sha`, and can differ between runs if trials run side by side."""
    scheduler: Literal["none", "asha", "sha"] | None = None
    """Stop weak trials early, by asynchronous or synchronous successive halving. By default `none`."""
    reduction: int = Field(3, ge=2, le=100)
    """At each rung, one trial in this many goes on."""
    rungs: int = Field(2, ge=1, le=10)
    """How many times trials are compared. With the defaults, after a ninth and a third of their length."""
    discount: float = Field(0.0, ge=0, le=1)
    """A rung scores a mean over the stage, in which each row weighs this times the next. 0 is the latest."""
    concurrency: Count | None = None
    """The most trials at once. By default as many as fit."""
    seed: int | None = Field(None, ge=0)
    """Seeds the draws. By default the experiment's seed, or 0 if that is a range."""

    @property
    def levels(self) -> list[int]:
        """The iteration numbers that a trial reports to the scheduler at each rung, and at its end."""
        return [self.reduction**rung for rung in range(self.rungs + 1)] if self.scheduler != "none" else [1]


class _WithTune(Block):
    tune: TuneSettings = TuneSettings()


@dataclass(frozen=True)
class Point:
    """One point of the search space: the experiment with a value in place of each range."""

    source: Source
    varied: dict[str, Any]
    """The values that were drawn from the search ranges, by dotted key."""
    ranges: dict[str, tuple[str, list[Any]]]
    """Each search range's kind and its bounds or options, by dotted key."""
    sample: int


def tune_settings(source: Source, objectives: Mapping[str, Mode]) -> TuneSettings:
    """Validate the `tune` block and fill in its defaults. The first objective is the default metric."""
    given = replace(source, values={"tune": source.values.get("tune") or {}}).validated(_WithTune).tune
    metric = given.metric or next(iter(objectives))
    if metric not in objectives:
        raise SettingError(
            "tune.metric", f"this job has no metric {metric}. {did_you_mean(metric, objectives)}"
        )
    if given.budget and (given.samples or given.scheduler == "asha"):
        raise SettingError(
            "tune.budget",
            "a budget sets the samples itself. Remove samples, and use the scheduler none or sha.",
        )
    seed = source.values.get("seed")
    defaults = {
        "mode": objectives[metric],
        "scheduler": "none",
        "seed": seed if isinstance(seed, int) and seed > 0 else 0,
    }
    return TuneSettings(**defaults | {"metric": metric} | given.model_dump(exclude_none=True))


def without_tune(source: Source) -> Source:
    return replace(source, values={key: value for key, value in source.values.items() if key != "tune"})


def has_ranges(source: Source) -> bool:
    return any(True for _ in _ranges(without_tune(source).values, ()))


def points(source: Source, tune: TuneSettings, samples: int) -> list[Point]:
    """List the trials: every grid point for each random sample, without repeats. Tune generates them."""
    from ray.tune.search.variant_generator import generate_variants

    source = without_tune(source)
    space = _as_tune_space(source.values, ())
    kinds = {kind for _, kind in _ranges(source.values, ())}
    if tune.budget and "grid_search" in kinds:
        raise SettingError("tune.budget", "a budget sets the number of trials, so no range may be a grid.")
    paths = [path for path, _ in _ranges(source.values, ())]
    nested = any(path[:n] in paths for path in paths for n in range(len(path)))
    if tune.search == "bandit" and (nested or "grid_search" in kinds or tune.scheduler == "sha"):
        raise SettingError(
            "tune.search",
            "bandit picks each trial after seeing the last. Use choice for grid_search, asha for sha, and no "
            "range inside another.",
        )
    if samples > 1 and kinds == {"grid_search"}:
        raise SettingError(
            "tune.samples",
            "every range is a grid, so more samples would repeat it. For repeats, put a grid on seed.",
        )
    if (count := samples * _grid_size(source.values)) > _MAX_TRIALS:
        raise SettingError("tune", f"the ranges give {count:,} trials, and the limit is {_MAX_TRIALS:,}.")

    rng = np.random.default_rng(tune.seed)
    found: dict[str, Point] = {}
    for sample in range(samples):
        # One draw serves a whole grid, so that trials which differ only in seed stay comparable.
        for chosen, values in generate_variants(space, constant_grid_search=True, random_state=rng):
            trial = replace(source, values=Source.of(values).values)
            drawn = sorted(tuple(map(str, path)) for path in chosen)
            outermost = [path for path in drawn if not any(path[:n] in drawn for n in range(len(path)))]
            varied = {".".join(path): _at(trial.values, path) for path in outermost}
            ranges = {".".join(path): next(iter(_at(source.values, path).items())) for path in outermost}
            found.setdefault(json.dumps(varied, default=str), Point(trial, varied, ranges, sample))
    return list(found.values())


def with_values(source: Source, varied: Mapping[str, Any]) -> Source:
    """Return the experiment with these values, by dotted key, in place of its ranges."""

    def filled(value: Any, path: KeyPath) -> Any:
        if _kind(value):
            return varied[".".join(path)]
        inner = {name: filled(item, (*path, str(name))) for name, item in _children(value)}
        return (
            inner if isinstance(value, dict) else list(inner.values()) if isinstance(value, list) else value
        )

    return replace(source, values=filled(without_tune(source).values, ()))


def _kind(value: Any) -> str | None:
    keys = list(value) if isinstance(value, dict) else []
    return keys[0] if len(keys) == 1 and keys[0] in (*_LISTS, *_INTERVALS) else None


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _ranges(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if kind := _kind(value):
        yield path, kind
    for key, inner in _children(value):
        yield from _ranges(inner, (*path, str(key)))


def _grid_size(value: Any) -> int:
    if (kind := _kind(value)) in _LISTS:
        sizes = [_grid_size(option) for option in value[kind]]
        return sum(sizes) if kind == "grid_search" else max(sizes)
    return math.prod(_grid_size(inner) for _, inner in _children(value))


def _at(value: Any, path: KeyPath) -> Any:
    for name in path:
        value = next(inner for key, inner in _children(value) if str(key) == name)
    return value


def _as_tune_space(value: Any, path: KeyPath) -> Any:
    from ray import tune

    kind = _kind(value)
    key = ".".join(path)
    if kind is None:
        if isinstance(value, dict) and list(value) == ["eval"]:  # Tune would run it as Python
            raise SettingError(key, "Tune would run a mapping whose only key is eval as code. Rename it.")
        converted = {name: _as_tune_space(inner, (*path, str(name))) for name, inner in _children(value)}
        if isinstance(value, dict):
            return converted
        return list(converted.values()) if isinstance(value, list) else value
    given = value[kind]
    if path in ((), ("folder",)):
        raise SettingError(key, "this cannot be a range.")
    if kind in _LISTS:
        if not isinstance(given, list) or not given:
            raise SettingError(key, f"{kind} takes a list of one or more values.")
        return getattr(tune, kind)([_as_tune_space(option, path) for option in given])
    types = (int,) if kind == "randint" else (int, float)
    pair = isinstance(given, list) and len(given) == 2 and all(type(bound) in types for bound in given)
    if not pair or not (0 if kind == "loguniform" else -math.inf) < given[0] < given[1] < math.inf:
        extra = {"randint": ", both whole; high is left out", "loguniform": ", both above 0"}.get(kind, "")
        raise SettingError(key, f"{kind} takes [low, high] with low under high{extra}.")
    if max(map(abs, given)) > (largest := 10**18 if kind == "randint" else 1e300):
        raise SettingError(key, f"the bounds of {kind} must be within ±{largest:g}.")
    return getattr(tune, kind)(*given)
