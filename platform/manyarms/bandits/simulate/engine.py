"""What the job asks of an engine."""

from dataclasses import dataclass
from typing import Protocol

from manyarms.bandits.simulate.runner import RewardStats
from manyarms_models.state import State


@dataclass(frozen=True)
class EngineReport:
    """What came of some steps, and where they left the engine."""

    stats: RewardStats
    knowledge: State
    """All that the bandit has learnt."""
    workers: list[State]
    """Each worker's `EnvRunner`, stored as `arena`, and its random stream, `rng`."""


class Engine(Protocol):
    def play(self, steps: int) -> EngineReport: ...

    def hosts(self) -> list[str]: ...

    def close(self) -> None: ...
