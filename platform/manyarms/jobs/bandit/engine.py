"""What the job asks of an engine."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from manyarms.jobs.bandit.arena import ArenaPlan, Tally
from manyarms.jobs.bandit.settings import BanditSettings
from manyarms_models.linear import Arm, DiscreteBandit, ParametricBandit
from manyarms_models.state import State


@dataclass(frozen=True)
class Stretch:
    """What came of some steps, and where they left the engine."""

    tally: Tally
    posterior: dict[str, np.ndarray]
    workers: list[State]
    """Each worker's `arena` and random stream, `rng`."""


class Engine(Protocol):
    def play(self, steps: int) -> Stretch: ...

    def hosts(self) -> list[str]: ...

    def close(self) -> None: ...


def new_bandit(
    settings: BanditSettings, plan: ArenaPlan, *, arms: list[Arm] | None = None, device: str = "cpu"
) -> DiscreteBandit | ParametricBandit:
    """A bandit that knows nothing yet. Its arms are numbered unless `arms` names them."""
    shape = plan.problem.shape
    options: dict[str, Any] = settings.policy.model_dump() | {"seed": settings.seed, "device": device}
    if shape.parametric:
        return ParametricBandit(shape.features, **options)
    return DiscreteBandit(arms or shape.arms, shape.features, **options)


def shares(steps: int, workers: int) -> list[int]:
    """Steps dealt out to workers in turn."""
    return [len(range(worker, steps, workers)) for worker in range(workers)]
