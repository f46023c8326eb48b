"""A run's checkpoint: the state, settings and metrics position that it resumes from."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from manyarms.core.metrics import LogPosition
from manyarms.core.state_file import read_state, write_state
from manyarms.errors import InputError
from manyarms_models.state import State

_KIND = "checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    settings: dict[str, Any]
    fingerprint: str
    state: State | None = None
    """The job's state, or `None` before its first step."""
    metrics: LogPosition = field(default_factory=LogPosition)
    seconds: float = 0.0
    recoveries: int = 0
    pinned: dict[str, Any] = field(default_factory=dict)
    """The defaults of the release that began the run, by dotted key. They override the current defaults."""

    def write(self, path: Path) -> None:
        write_state(path, _KIND, vars(self) | {"metrics": asdict(self.metrics)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        kind, stored = read_state(path)
        if not kind.endswith(_KIND):
            raise InputError(f"{path}: it holds a {kind}, not a checkpoint.")
        stored["metrics"] = LogPosition(**stored["metrics"])
        return cls(**stored)

    def require_same(self, settings: dict[str, Any], fingerprint: str, experiment: Path) -> None:
        """Raise `InputError` if the settings or the data have changed. Settings may have been added."""
        for key, value in self.settings.items():
            if settings.get(key) != value:
                raise InputError(
                    f"{experiment}: {key} is {settings.get(key)!r}, but the run began with {value!r}. "
                    "Change it back, or start a new run."
                )
        if fingerprint != self.fingerprint:
            raise InputError(
                f"{experiment}: the data has changed since the run began. Put it back, or start a new run."
            )
