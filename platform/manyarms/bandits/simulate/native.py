"""The native engine: policies that decide in a plain loop, here or in several actors."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.simulate.runner import EngineReport, EnvRunner, RunnerPlan, Totals
from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.settings import Resources
from manyarms.distributed.actors import ActorPool
from manyarms.errors import RunError
from manyarms_models.bandits.base import Context, Policy
from manyarms_models.bandits.features import Item
from manyarms_models.state import State


class Outcome(NamedTuple):
    """One decision, and what came of it. The cost is NaN if none was reported."""

    context: Context
    chosen: list[Item]
    reward: float
    cost: float

    def update(self, policy: Policy) -> None:
        if len(self.chosen) == 1:
            policy.update(self.context, self.chosen[0], self.reward)
        else:
            policy.update_slate(self.context, self.chosen, self.reward)
        for candidate in () if math.isnan(self.cost) else self.chosen:
            policy.update_cost(self.context, candidate, self.cost / len(self.chosen))


class Outcomes(NamedTuple):
    """Many decisions among named arms, and their rewards."""

    contexts: Any
    arms: list[Item]
    chosen: np.ndarray
    rewards: np.ndarray

    def update(self, policy: Policy) -> None:
        policy.update_batch(*self)


class WorkerReport(NamedTuple):
    stats: Totals
    update: Any
    """What `merge` needs of this worker: its posterior, or a list of `Outcome` and `Outcomes`."""
    state: State


class Worker:
    """A policy with its own random stream, and its environment."""

    def __init__(
        self, settings: BanditSettings, plan: RunnerPlan, states: list[State] | None, worker: int
    ) -> None:
        self._problem = problem = plan.problem
        self._policy: Any = problem.new_policy(settings, worker)
        if states:
            self._policy.rng.bit_generator.state = states[worker]["rng"]
        self._runner = EnvRunner(plan, worker, states[worker]["arena"] if states else None)
        self._batch = settings.batch
        self._arms: list[Item] = [{"id": arm} for arm in problem.arms]
        self._has_arms = self._policy.candidates is not None
        self._reports_outcomes = worker > 0 and not self._policy.additive
        self._outcomes: list[Outcome | Outcomes] = []
        needs_each_step = self._policy.budget is not None or (self._reports_outcomes and not self._has_arms)
        self._simulates = self._runner.can_simulate and self._policy.simulates and not needs_each_step

    def play(self, steps: int, posterior: State | None) -> WorkerReport:
        """Take over the posterior if one is given, and decide and learn for some steps."""
        if posterior is not None:
            self._policy.set_posterior(posterior)
        self._outcomes = []
        if self._simulates:
            self._runner.simulate(steps, self._batch, self._simulate)
        else:
            for done in range(0, steps, self._batch):
                self._learn([self._decide() for _ in range(min(self._batch, steps - done))])
        stats = self._runner.take_stats()
        state = {"arena": self._runner.get_state(), "rng": self._policy.rng.bit_generator.state}
        return WorkerReport(
            stats, self._outcomes if self._reports_outcomes else self._policy.get_posterior(), state
        )

    def close(self) -> None:
        self._runner.close()

    def _simulate(self, observations: Any, rewards: np.ndarray) -> np.ndarray:
        contexts = self._problem.contexts_of(observations)
        try:
            chosen = self._policy.simulate(contexts, rewards, batch=self._batch)
        except ValueError as error:
            raise RunError(f"The bandit cannot use a step: {error}") from None
        if self._reports_outcomes:
            self._outcomes.append(
                Outcomes(contexts, self._arms, chosen, rewards[np.arange(len(chosen)), chosen])
            )
        return chosen

    def _decide(self) -> Outcome:
        slate = self._problem.shape.slate
        context, candidates = self._problem.decision_of(self._runner.observation)
        try:
            offered = candidates or (None if self._has_arms else self._arms)
            chosen = self._policy.choose_among(context, offered, slate or 1)
        except ValueError as error:
            raise RunError(f"The bandit cannot use a context: {error}") from None
        reward, cost = self._runner.act(chosen if slate else chosen[0])
        if self._policy.budget is not None and math.isnan(cost):
            raise RunError("policy.budget needs costs: give data.costs, or a `cost` in each step's info.")
        return Outcome(context, [(candidates or self._arms)[index] for index in chosen], reward, cost)

    def _learn(self, outcomes: list[Outcome]) -> None:
        try:
            for outcome in outcomes:
                outcome.update(self._policy)
        except ValueError as error:
            raise RunError(f"The bandit cannot learn from a step: {error}") from None
        if self._reports_outcomes:
            self._outcomes += outcomes


def merge(policy: Policy, updates: list[Any]) -> None:
    """Learn once all that the workers have learnt since they took over this policy's posterior.

    The first worker's update is its posterior. So are the others' if the policy is additive. Otherwise they
    are their outcomes, which are learnt again here.
    """
    if policy.additive:
        policy.merge_descendants(updates)
        return
    policy.set_posterior(updates[0])
    for outcomes in updates[1:]:
        for outcome in outcomes:
            outcome.update(policy)


class NativeEngine:
    """Between two syncs each worker learns from its own decisions. At a sync it learns from everyone's."""

    def __init__(
        self, settings: BanditSettings, plan: RunnerPlan, resources: Resources | None, state: State | None
    ) -> None:
        self._unsent: State | None = state["posterior"] if state else None
        """A posterior that the workers do not have yet."""
        self._merged = plan.problem.new_policy(settings) if plan.workers > 1 else None
        if self._merged and self._unsent:
            self._merged.set_posterior(self._unsent)
        self._arms = plan.problem.shape.arms
        self._steps_per_sync = settings.steps_between_syncs
        build = partial(Worker, settings, plan, state["workers"] if state else None)
        self._pool = ActorPool.of_workers(build, resources, "BanditWorker")
        self._in_process = resources is None

    def play(self, steps: int) -> EngineReport:
        if self._merged is None:
            (report,) = self._pool.scatter(Worker.play, [steps], self._unsent)
            self._unsent = None
            return EngineReport(report.stats, report.update, [report.state])
        stats = Totals.empty(self._arms)
        workers = self._pool.size
        for done in range(0, steps, self._steps_per_sync):
            count = min(self._steps_per_sync, steps - done)
            shares = [len(range(worker, count, workers)) for worker in range(workers)]
            reports = self._pool.scatter(Worker.play, shares, self._unsent)
            merge(self._merged, [report.update for report in reports])
            self._unsent = posterior = self._merged.get_posterior()
            stats = sum((report.stats for report in reports), stats)
        return EngineReport(stats, posterior, [report.state for report in reports])

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        if self._in_process:
            self._pool.broadcast(Worker.close)
        self._pool.close()
