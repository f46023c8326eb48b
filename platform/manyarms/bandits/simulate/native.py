"""The native engine: policies that decide in a plain loop, here or in several actors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.simulate.problem import Problem
from manyarms.bandits.simulate.runner import EnvRunner, Totals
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
        # The budget limits the mean reported cost, so each item of a slate reports the slate's whole cost.
        for candidate in () if policy.budget is None else self.chosen:
            policy.update_cost(self.context, candidate, self.cost)


class Worker:
    """A policy with its own random stream, and its environment."""

    def __init__(self, problem: Problem, state: State | None, worker: int) -> None:
        self._problem = problem
        self._policy: Any = problem.new_policy(worker)
        self._runner = EnvRunner(problem, worker, state and state["workers"][worker]["arena"])
        if state:
            self._policy.set_posterior(state["posterior"])
            self._policy.rng.bit_generator.state = state["workers"][worker]["rng"]
        self._batch = problem.settings.batch
        self._arms: list[Item] = [{"id": arm} for arm in problem.arms]
        self._has_arms = self._policy.candidates is not None
        self._reports_outcomes = worker > 0 and not self._policy.additive
        self._outcomes: list[Outcome] = []
        needs_each_step = self._policy.budget is not None or self._reports_outcomes
        can_simulate = self._runner.can_simulate and hasattr(self._policy, "simulate")
        self._simulates = can_simulate and not needs_each_step

    def play(self, steps: int) -> Totals:
        """Decide and learn for some steps."""
        self._outcomes = []
        if self._simulates:
            self._runner.simulate(steps, self._batch, self._simulate)
        else:
            for done in range(0, steps, self._batch):
                self._learn([self._decide() for _ in range(min(self._batch, steps - done))])
        return self._runner.take_stats()

    def report(self) -> tuple[Any, State]:
        """Return this worker's update for `merge`, and the state of its environment and random generator."""
        update = self._outcomes if self._reports_outcomes else self._policy.get_posterior()
        return update, {"arena": self._runner.get_state(), "rng": self._policy.rng.bit_generator.state}

    def sync(self, steps: int, posterior: State | None) -> tuple[Totals, Any, State]:
        """Load the merged posterior if given, play `steps` steps and report, all in one remote call."""
        if posterior is not None:
            self._policy.set_posterior(posterior)
        return self.play(steps), *self.report()

    def close(self) -> None:
        self._runner.close()

    def _simulate(self, observations: Any, rewards: np.ndarray) -> np.ndarray:
        try:
            return self._policy.simulate(self._problem.contexts_of(observations), rewards, batch=self._batch)
        except ValueError as error:
            raise RunError(f"The bandit cannot use a step: {error}") from None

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


def merge(policy: Policy, updates: Sequence[Any]) -> None:
    """Update `policy` with what each worker has learnt since it last loaded this policy's posterior.

    For an additive policy, every update is a posterior and they are merged. Otherwise the first update is a
    posterior, and the others are lists of outcomes, which are learnt again here.
    """
    if policy.additive:
        policy.merge_descendants(updates)
        return
    policy.set_posterior(updates[0])
    for outcomes in updates[1:]:
        for outcome in outcomes:
            outcome.update(policy)


class NativeEngine:
    """Runs the bandit on workers that each learn from their own decisions, and merges them at every sync."""

    def __init__(self, problem: Problem, state: State | None) -> None:
        self._problem = problem
        self._workers = problem.settings.workers
        self._state = state or {}
        self._merged = problem.new_policy() if self._workers > 1 else None
        if self._merged and state:
            self._merged.set_posterior(state["posterior"])
        build = partial(Worker, problem, state)
        self._pool = ActorPool.of_workers(build, problem.settings.resources(), "BanditWorker")

    def play(self, steps: int) -> Totals:
        if not self._workers:
            return self._pool.scatter(Worker.play, [steps])[0]
        totals = Totals.empty(self._problem.shape.arms)
        stride = self._problem.settings.steps_between_syncs if self._merged else steps
        for done in range(0, steps, stride):
            count = min(stride, steps - done)
            shares = [len(range(worker, count, self._workers)) for worker in range(self._workers)]
            reports = self._pool.scatter(Worker.sync, shares, self._merged and self._state.get("posterior"))
            stats, updates, states = zip(*reports, strict=True)
            if self._merged:
                merge(self._merged, updates)
            posterior = self._merged.get_posterior() if self._merged else updates[0]
            self._state = {"posterior": posterior, "workers": list(states)}
            totals = sum(stats, totals)
        return totals

    def get_state(self) -> State:
        """Return the `posterior` and the states of the `workers`.

        An in-process worker is copied on demand.
        """
        if self._workers:
            return self._state
        ((posterior, state),) = self._pool.broadcast(Worker.report)
        return {"posterior": posterior, "workers": [state]}

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        if not self._workers:
            self._pool.broadcast(Worker.close)
        self._pool.close()
