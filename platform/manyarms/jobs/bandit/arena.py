"""Where a worker's decisions are played and counted, whichever engine makes them."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from manyarms.errors import RunError
from manyarms.jobs.bandit.episodes import Episodes
from manyarms.jobs.bandit.problem import Problem, stream
from manyarms_models.linear import LARGEST, as_floats
from manyarms_models.state import State


@dataclass
class Tally:
    """Sums over some steps. A sum is NaN where it is unknown: no regret reported, or no baseline played."""

    pulls: np.ndarray
    reward: float = 0.0
    regret: float = 0.0
    random_reward: float = 0.0
    random_regret: float = 0.0

    @classmethod
    def empty(cls, arms: int) -> "Tally":
        return cls(np.zeros(arms, np.int64))

    @property
    def steps(self) -> int:
        return int(self.pulls.sum())

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in asdict(self).items()})


@dataclass(frozen=True)
class ArenaPlan:
    """All that a worker needs to build its arena."""

    problem: Problem
    seed: int
    workers: int
    baseline: bool


class Arena:
    """Beside each decision, a random policy plays a second copy of the environment with the same seed."""

    def __init__(self, plan: ArenaPlan, worker: int, state: State | None) -> None:
        maker = plan.problem.maker(plan.seed, worker, plan.workers)
        self._played = Episodes(maker, state and state["played"])
        self._random = Episodes(maker, state and state["random"]) if plan.baseline else None
        self._rng = np.random.default_rng(stream(plan.seed, worker, 1))
        if state:
            self._rng.bit_generator.state = state["rng"]
        self._arms = plan.problem.shape.arms
        self._tally = Tally.empty(self._arms)
        self._shape = plan.problem.shape
        self.spaces = self._played.env.observation_space, self._played.env.action_space

    @property
    def observation(self) -> Any:
        """What the next decision is about."""
        self._check(self._played.observation)
        return self._played.observation

    def act(self, arm: int) -> float:
        """Play an arm and give its reward."""
        tally = self._tally
        reward, regret = self._played.act(arm)
        if not abs(reward) <= LARGEST:
            raise RunError(
                f"The environment gave the reward {reward}; it must be finite and within ±{LARGEST:g}."
            )
        tally.pulls[arm] += 1
        tally.reward += reward
        tally.regret += np.nan if regret is None else regret
        return reward

    def take_tally(self) -> Tally:
        """The sums since the last call. The random policy catches up here."""
        tally = self._tally
        self._tally = Tally.empty(self._arms)
        if self._random is None:
            tally.random_reward = tally.random_regret = np.nan
            return tally
        for arm in self._rng.integers(self._arms, size=tally.steps).tolist():
            reward, regret = self._random.act(arm)
            tally.random_reward += reward
            tally.random_regret += np.nan if regret is None else regret
        return tally

    def get_state(self) -> State:
        random = None if self._random is None else self._random.get_state()
        return {"played": self._played.get_state(), "random": random, "rng": self._rng.bit_generator.state}

    def close(self) -> None:
        for episodes in filter(None, (self._played, self._random)):
            episodes.env.close()

    def _check(self, observation: Any) -> None:
        shape = self._shape
        expected = (shape.arms, shape.features) if shape.parametric else (shape.features,)
        try:
            features = as_floats("observation", shape.features_of(observation))
            if features.shape != expected:
                raise ValueError(f"its shape is {features.shape}, but its space says {expected}.")
        except (KeyError, ValueError) as error:
            raise RunError(
                f"The environment gave an observation that the bandit cannot use: {error}"
            ) from None
