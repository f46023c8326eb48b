"""The kinds of bandit, behind the one interface through which the native engine plays and merges them."""

from typing import Any, Protocol

import numpy as np

from manyarms.jobs.bandit.settings import BanditSettings
from manyarms_models.episodic import EpisodicBandit
from manyarms_models.linear import Arm, BanditShape, DiscreteBandit, ParametricBandit, runner_stream
from manyarms_models.state import State


class Learner(Protocol):
    bandit: Any
    rng: np.random.Generator

    def learn(self, features: np.ndarray, arm: int, reward: float) -> None: ...

    def posterior(self) -> State:
        """A copy of all that it has learnt."""

    def adopt(self, posterior: State) -> None: ...

    def lesson(self) -> State:
        """What `merge` needs of a worker that has played since it adopted a posterior."""

    def merge(self, lessons: list[State]) -> None:
        """Learn once all that the workers have, who each began with this one's posterior."""


class _Linear:
    def __init__(self, bandit: DiscreteBandit | ParametricBandit, rng: np.random.Generator) -> None:
        self.bandit: Any = bandit
        self._regression = bandit.regression
        self.rng = bandit.regression.rng = rng

    def learn(self, features: np.ndarray, arm: int, reward: float) -> None:
        if isinstance(self.bandit, DiscreteBandit):
            self.bandit.learn(features, arm, reward)
        else:
            self.bandit.learn(features[arm], reward)

    def posterior(self) -> State:
        return self._regression.get_arrays()

    def adopt(self, posterior: State) -> None:
        self._regression.set_arrays(posterior)

    def lesson(self) -> State:
        return self.posterior()

    def merge(self, lessons: list[State]) -> None:
        self._regression.merge_descendants(lessons)


class _Episodic:
    """Memories do not add up. So the first worker hands in its whole memory, and the others their rows."""

    def __init__(self, bandit: EpisodicBandit, rng: np.random.Generator, *, first: bool) -> None:
        self.bandit: Any = bandit
        self.rng = bandit.rng = rng
        self._first = first
        self._rows: list[tuple[np.ndarray, int, float]] = []

    def learn(self, features: np.ndarray, arm: int, reward: float) -> None:
        self.bandit.learn(features, arm, reward)
        if not self._first:
            self._rows.append((features, arm, reward))

    def posterior(self) -> State:
        return self.bandit.get_knowledge()

    def adopt(self, posterior: State) -> None:
        self.bandit.set_knowledge(posterior)
        self._rows = []

    def lesson(self) -> State:
        return self.posterior() if self._first else {"rows": self._rows}

    def merge(self, lessons: list[State]) -> None:
        self.adopt(lessons[0])
        for lesson in lessons[1:]:
            for row in lesson["rows"]:
                self.bandit.learn(*row)


def new_learner(
    settings: BanditSettings, shape: BanditShape, *, worker: int | None = None, arms: list[Arm] | None = None
) -> Learner:
    """One that knows nothing yet: a worker's, or else the driver's. Arms are numbered unless named."""
    device = "cuda" if settings.device == "cuda" and worker is not None else "cpu"
    rng = runner_stream(settings.seed, worker + 1 if settings.workers and worker is not None else 0)
    options: dict[str, Any] = settings.policy.options() | {"seed": settings.seed, "device": device}
    if settings.policy.kind == "episodic":
        return _Episodic(EpisodicBandit(arms or shape.arms, shape.features, **options), rng, first=not worker)
    if shape.parametric:
        return _Linear(ParametricBandit(shape.features, **options), rng)
    return _Linear(DiscreteBandit(arms or shape.arms, shape.features, **options), rng)
