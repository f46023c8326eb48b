"""The protocol through which the runners drive every kind of job."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

from manyarms.experiment.errors import InputError
from manyarms.experiment.figures import Figure
from manyarms.experiment.search import Point, TuneSettings
from manyarms.experiment.settings import JobSettings
from manyarms_models.state import State

Metrics: TypeAlias = dict[str, Any]
"""One row of `metrics.jsonl`: JSON values, the same in every run of one seed."""

Result: TypeAlias = dict[str, Any]

_S = TypeVar("_S", bound=JobSettings)


@dataclass(frozen=True)
class Resources:
    """The Ray actors that a job starts. Actors that take no CPU are not counted."""

    workers: int
    cpus_each: float
    gpus_each: float | None
    """`None` shares out whatever GPUs the cluster has, if `device` can use them."""
    device: Literal["auto", "cpu", "cuda"]


class Job(ABC, Generic[_S]):
    """Work that advances in steps and can be put down between any two.

    The constructor reads and checks the data, and starts nothing. Then come `start`, `step` until
    `finished`, `result` and `close`. After `close`, `start` may be called again with an earlier state, and
    must then repeat the same steps exactly: resuming and surviving a lost actor both rest on that.
    """

    settings_type: ClassVar[type[JobSettings]]
    unit: ClassVar[str]
    """What `done` and `total` count. Every metrics row holds `done` under this name."""

    objectives: ClassVar[dict[str, Literal["max", "min"]]]
    """What a grid may rank by, the default first. Each is in the result, and in the metrics rows
    that measure it."""

    settings: _S
    """With the defaults that depend on the data filled in."""
    total: int
    done: int = 0
    fingerprint: str
    """A digest of the data, by which `resume` knows that it has not changed."""
    description: str
    """One line on the data, as it was understood."""
    status: str = ""
    """A few words on how it is going, for the progress bar."""
    folder: Path
    """The run folder, set before `start`, for what must reach the disk in the middle of a step."""

    def __init__(self, settings: _S) -> None:
        self.settings = settings

    @property
    def finished(self) -> bool:
        return self.done >= self.total

    def resources(self) -> Resources | None:
        """What it needs of Ray, or `None` if it runs without."""
        return self.worker_resources(self.settings.workers) if self.settings.workers else None

    def worker_resources(self, workers: int) -> Resources:
        settings = self.settings
        return Resources(workers, settings.cpus_per_worker, settings.gpus_per_worker, settings.device)

    def check_objective(self, metric: str, by: float) -> None:
        """Raise `SettingError` if these settings do not measure that objective within `by` units of work."""

    @staticmethod
    def complete_trial(point: Point, tune: TuneSettings) -> Point:
        """Derive any of a trial's settings that follow from the ranges it was drawn from."""
        return point

    @abstractmethod
    def start(self, state: State | None) -> None:
        """Start actors and learners, afresh or from what `get_state` gave."""

    @abstractmethod
    def step(self) -> Metrics:
        """Do the next piece of work. Raises `WorkerLost` if an actor died."""

    @abstractmethod
    def get_state(self) -> State | None:
        """A snapshot that later steps leave unchanged. Before the first step, `None` will do."""

    @abstractmethod
    def result(self) -> Result:
        """The outcome, as JSON values. All but `timing` is the same in every run of one seed."""

    @abstractmethod
    def products(self) -> dict[str, Any]:
        """What was learnt, by file name: JSON values, a state, or an object that `manyarms.save` takes."""

    @abstractmethod
    def close(self) -> None:
        """End whatever `start` began. Safe at any time, and more than once."""

    @staticmethod
    def undo(folder: Path) -> dict[str, str]:
        """Put back whatever the run in that folder changed outside it, and say what now stands."""
        raise InputError(f"{folder} is not a knobs run, so it changed nothing that could be put back.")

    @staticmethod
    def failure(result: Result) -> str | None:
        """Why the run failed, if it did so and still has this result. The command then exits with 1."""
        return None

    @staticmethod
    def verdict_on_winner(result: Result) -> dict[str, str]:
        """Lines on a grid's best trial, from data that played no part in choosing it."""
        return {}

    @staticmethod
    @abstractmethod
    def summary(result: Result) -> dict[str, str]:
        """A few labelled lines, for the terminal and the top of the report."""

    @staticmethod
    @abstractmethod
    def figures(rows: list[Metrics]) -> list[Figure]:
        """The body of the report, from one or more metrics rows."""
