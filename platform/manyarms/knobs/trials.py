"""One run of the benchmark, as `metrics.jsonl` keeps it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from manyarms.core.folder import RunFolder
from manyarms.core.metrics import read_rows
from manyarms.errors import InputError
from manyarms_models.knobs import Config

BASELINE = 1
"""The number of the baseline's first trial. A configuration goes by that of its first trial."""

Readings = dict[str, float]


@dataclass(frozen=True)
class Trial:
    """Those taken over from earlier runs are numbered from -1 down."""

    number: int
    phase: Literal["baseline", "search", "probe", "final"]
    repeats: int | None
    """The trial whose configuration it measures again."""
    config: Config
    value: float | None = None
    readings: Readings | None = None
    error: str | None = None
    slow: bool = False
    """It was cut short, so it has neither readings nor an error."""

    @property
    def is_baseline(self) -> bool:
        return BASELINE in (self.number, self.repeats)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"config": config_to_json(self.config)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        config = {name: _from_json(value) for name, value in stored["config"].items()}
        return replace(cls(**stored), config=config)


def config_to_json(config: Config) -> Config:
    """JSON has no infinity, so that option is spelt as in YAML."""
    return {name: _INFINITIES.get(v, v) if isinstance(v, float) else v for name, v in config.items()}


_INFINITIES = {math.inf: ".inf", -math.inf: "-.inf"}


def _from_json(value: Any) -> Any:
    return next((number for number, text in _INFINITIES.items() if value == text), value)


def read_units(folder: Path) -> dict[str, str]:
    """Each metric's unit in the knobs run in this folder. Version 0.1 recorded none."""
    last = read_rows(RunFolder(folder).metrics)[-1]
    return {metric["name"]: metric["unit"] for metric in last.get("metrics", [])}


def read_trials(folder: Path) -> tuple[list[Trial], list[Trial]]:
    """The trials that the knobs run in this folder took over from earlier ones, and its own."""
    rows = read_rows(RunFolder(folder).metrics)
    try:
        earlier = [Trial.from_json(trial) for trial in rows[0].get("earlier_trials", [])]
        return earlier, [Trial.from_json(trial) for row in rows for trial in row["trials"]]
    except (AttributeError, IndexError, KeyError, TypeError):
        raise InputError(f"{folder} holds no trials of a knobs run. Name the folder of one.") from None
