"""What the job asks of an engine."""

from dataclasses import dataclass
from typing import Protocol

from manyarms.jobs.bandit.arena import Tally
from manyarms_models.state import State


@dataclass(frozen=True)
class Stretch:
    """What came of some steps, and where they left the engine."""

    tally: Tally
    posterior: State
    """From an engine, all that was learnt. From one worker, its learner's `lesson`."""
    workers: list[State]
    """Each worker's `arena` and random stream, `rng`."""


class Engine(Protocol):
    def play(self, steps: int) -> Stretch: ...

    def hosts(self) -> list[str]: ...

    def close(self) -> None: ...


def shares(steps: int, workers: int) -> list[int]:
    """Steps dealt out to workers in turn."""
    return [len(range(worker, steps, workers)) for worker in range(workers)]
