"""The roles of a job: every job is a `Job`, and some are also `Tunable`, `Reversible` or `Exportable`.

A job's settings say what it needs of Ray, and its `Reporter` how its runs are shown.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from manyarms.core.search import Mode, Point, TuneSettings
from manyarms.core.settings import JobSettings
from manyarms.reports.reporter import Reporter
from manyarms_models.exporting import Traceable
from manyarms_models.state import State

Metrics: TypeAlias = dict[str, Any]
"""One row of `metrics.jsonl`: JSON values, the same in every run of one seed."""

Result: TypeAlias = dict[str, Any]

_S = TypeVar("_S", bound=JobSettings)


class Job(ABC, Generic[_S]):
    """A resumable job. Its state can be saved between any two steps.

    The constructor reads and checks the data, sets `total`, and starts nothing. The runner then calls
    `start`, `step` until `finished`, `result` and `close`. After `close`, it may call `start` again with an
    earlier state, and the job must repeat the same steps exactly. Resuming and recovery both rest on that.

    Attributes:
        settings_type: The pydantic model of the job's keys.
        unit: What `done` and `total` count. Every metrics row holds `done` under this name.
        reporter: How its runs are shown.
        settings: Its settings, with the defaults that depend on the data filled in.
        fingerprint: A digest of the data, by which `resume` knows that it has not changed.
        description: One line on the data, as it was understood.
        status: A few words for the progress bar.
        wants_checkpoint: Whether to save the state after the latest step, however recent the last save.
        folder: The run folder, set before `start`, for what must reach the disk in the middle of a step.
    """

    settings_type: ClassVar[type[JobSettings]]
    unit: ClassVar[str] = "step"
    reporter: ClassVar[Reporter] = Reporter()

    total: int
    done: int = 0
    fingerprint: str = ""
    description: str = ""
    status: str = ""
    wants_checkpoint: bool = False
    folder: Path

    def __init__(self, settings: _S) -> None:
        self.settings = settings

    @property
    def finished(self) -> bool:
        """Whether no step is left."""
        return self.done >= self.total

    @property
    def data_identity(self) -> str:
        """A string that changes with the data but not the seed.

        Runs are averaged only if theirs are equal.
        """
        return self.fingerprint

    @abstractmethod
    def start(self, state: State | None) -> None:
        """Start the actors and learners, from a state that `get_state` returned or else from scratch."""

    @abstractmethod
    def step(self) -> Metrics:
        """Do the next piece of work. Raises `WorkerLost` if an actor died."""

    @abstractmethod
    def get_state(self) -> State | None:
        """Return a snapshot that later steps leave unchanged. Before the first step it may be `None`."""

    @abstractmethod
    def result(self) -> Result:
        """Return the result as JSON values.

        Apart from `timing`, it is identical for runs with the same seed.
        """

    def artifacts(self) -> dict[str, Any]:
        """Return the files to write, by name: JSON values, a state, or what `manyarms.save` takes."""
        return {}

    def close(self) -> None:
        """Stop the actors that `start` started. It is safe to call at any time, and more than once."""


class Tunable(Job[_S]):
    """A job that can run as the trials of a grid.

    Attributes:
        objectives: What a grid may rank by, the default first. Each is in the result, and in the metrics
            rows that measure it.
    """

    objectives: ClassVar[dict[str, Mode]]

    def check_objective(self, metric: str, by: float) -> None:
        """Raise `SettingError` if the job would not measure `metric` within its first `by` units of work."""

    @staticmethod
    def complete_trial(point: Point, tune: TuneSettings) -> Point:
        """Return the trial with any settings that the job derives from its search ranges.

        By default, none.
        """
        return point


class Reversible(ABC):
    """A job that changes things outside its run folder, and records in the folder how to undo the changes."""

    @staticmethod
    @abstractmethod
    def undo(folder: Path) -> dict[str, str]:
        """Undo the changes of the run in that folder, and return the restored values by name."""


class Exportable(ABC):
    """A job whose runs leave a model that can be written as ONNX."""

    @staticmethod
    @abstractmethod
    def traceable(folder: Path) -> Traceable:
        """Rebuild the model of the run in that folder."""
