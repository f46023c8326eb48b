"""The native engine: bandits that decide in a plain loop, here or in several actors."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.simulate.engine import EngineReport
from manyarms.bandits.simulate.policies import Rows, merge, new_bandit
from manyarms.bandits.simulate.resumable_env import Action
from manyarms.bandits.simulate.runner import EnvRunner, RewardStats, RunnerPlan
from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.settings import Resources
from manyarms.distributed.actors import ActorPool
from manyarms.errors import RunError
from manyarms_models.bandits.vectors import Additive
from manyarms_models.state import State


class AgentReport(NamedTuple):
    stats: RewardStats
    update: Any
    """What `merge` needs of this worker: its knowledge, or a list of `Rows`."""
    state: State


class Agent:
    """One worker: a bandit with its own random stream, and its environment."""

    def __init__(
        self, settings: BanditSettings, plan: RunnerPlan, states: list[State] | None, worker: int
    ) -> None:
        self._shape = plan.problem.shape
        self._bandit: Any = new_bandit(settings, self._shape, worker=worker)
        if states:
            self._bandit.rng.bit_generator.state = states[worker]["rng"]
        self._runner = EnvRunner(plan, worker, states[worker]["arena"] if states else None)
        self._batch = settings.batch
        self._reports_rows = worker > 0 and not isinstance(self._bandit, Additive)
        self._rows: list[Rows] = []

    def play(self, steps: int, knowledge: State | None) -> AgentReport:
        """Take over `knowledge` if it is given, and decide and learn for some steps."""
        if knowledge is not None:
            self._bandit.set_posterior(knowledge)
        self._rows = []
        if self._runner.can_simulate:
            self._runner.simulate(steps, self._batch, self._simulate)
        else:
            for done in range(0, steps, self._batch):
                self._learn([self._decide() for _ in range(min(self._batch, steps - done))])
        stats = self._runner.take_stats()
        state = {"arena": self._runner.get_state(), "rng": self._bandit.rng.bit_generator.state}
        return AgentReport(stats, self._rows if self._reports_rows else self._bandit.get_posterior(), state)

    def close(self) -> None:
        self._runner.close()

    def _simulate(self, features: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        try:
            arms = self._bandit.simulate(features, rewards, batch=self._batch)
        except ValueError as error:
            raise RunError(f"The bandit cannot use a step: {error}") from None
        if self._reports_rows:
            self._rows.append(Rows(features, arms, rewards[np.arange(len(arms)), arms]))
        return arms

    def _decide(self) -> tuple[np.ndarray, Action, float]:
        """Gives the row to learn, the action and its reward. A slate's row is the sum of its candidates'."""
        shape = self._shape
        bandit = self._bandit
        features = np.array(shape.features_of(self._runner.observation), float)  # the env may reuse its array
        try:
            action = bandit.rank(features, shape.slate) if shape.slate else bandit.choose(features)
        except ValueError as error:
            raise RunError(f"The bandit cannot use a context: {error}") from None
        if shape.parametric:
            features = features[action].sum(axis=0) if shape.slate else features[action]
        return features, action, self._runner.act(action)

    def _learn(self, decisions: list[tuple[np.ndarray, Action, float]]) -> None:
        # One row is faster by itself, and a batch needs fewer transfers to a GPU.
        x, actions, rewards = decisions[0] if len(decisions) == 1 else _as_rows(decisions)
        try:
            self._bandit.learn(*((x,) if self._shape.parametric else (x, actions)), rewards)
        except ValueError as error:
            raise RunError(f"The bandit cannot learn from a step: {error}") from None
        if self._reports_rows:
            self._rows.append(_as_rows(decisions))


def _as_rows(decisions: list[tuple[np.ndarray, Action, float]]) -> Rows:
    return Rows(*map(np.array, zip(*decisions, strict=True)))


class NativeEngine:
    """Between two syncs each worker learns from its own decisions; at a sync, from everyone's."""

    def __init__(
        self, settings: BanditSettings, plan: RunnerPlan, resources: Resources | None, state: State | None
    ) -> None:
        self._unsent: State | None = state["posterior"] if state else None
        """Knowledge that the workers do not have yet."""
        self._merged = new_bandit(settings, plan.problem.shape) if plan.workers > 1 else None
        if self._merged and self._unsent:
            self._merged.set_posterior(self._unsent)
        self._arms = plan.problem.shape.arms
        self._steps_per_sync = settings.steps_between_syncs
        build = partial(Agent, settings, plan, state["workers"] if state else None)
        self._pool = ActorPool.of_workers(build, resources, "BanditWorker")
        self._in_process = resources is None

    def play(self, steps: int) -> EngineReport:
        if self._merged is None:
            (report,) = self._pool.scatter(Agent.play, [steps], self._unsent)
            self._unsent = None
            return EngineReport(report.stats, report.update, [report.state])
        stats = RewardStats.empty(self._arms)
        workers = self._pool.size
        for done in range(0, steps, self._steps_per_sync):
            count = min(self._steps_per_sync, steps - done)
            shares = [len(range(worker, count, workers)) for worker in range(workers)]
            reports = self._pool.scatter(Agent.play, shares, self._unsent)
            merge(self._merged, [report.update for report in reports])
            self._unsent = knowledge = self._merged.get_posterior()
            stats = sum((report.stats for report in reports), stats)
        return EngineReport(stats, knowledge, [report.state for report in reports])

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        if self._in_process:
            self._pool.broadcast(Agent.close)
        self._pool.close()
