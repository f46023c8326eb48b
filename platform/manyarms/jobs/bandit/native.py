"""The native engine: bandits that decide in a plain loop, here or in several actors."""

from functools import partial

import numpy as np

from manyarms.errors import RunError
from manyarms.experiment.settings import Resources
from manyarms.jobs.bandit.arena import Arena, ArenaPlan, Tally
from manyarms.jobs.bandit.engine import Stretch, shares
from manyarms.jobs.bandit.learners import new_learner
from manyarms.jobs.bandit.settings import BanditSettings
from manyarms.runtime.actors import ActorPool
from manyarms_models.state import State


class Player:
    """One worker: a bandit, its own random stream and its arena."""

    def __init__(
        self, settings: BanditSettings, plan: ArenaPlan, states: list[State] | None, worker: int
    ) -> None:
        self._learner = new_learner(settings, plan.problem.shape, worker=worker)
        if states:
            self._learner.rng.bit_generator.state = states[worker]["rng"]
        self._arena = Arena(plan, worker, states[worker]["arena"] if states else None)
        self._features_of = plan.problem.shape.features_of
        self._batch = settings.batch

    def play(self, steps: int, posterior: State) -> Stretch:
        """Start from `posterior`, and decide and learn for some steps."""
        learner = self._learner
        learner.adopt(posterior)
        for done in range(0, steps, self._batch):
            for decision in [self._decide() for _ in range(min(self._batch, steps - done))]:
                try:
                    learner.learn(*decision)
                except ValueError as error:
                    raise RunError(f"The bandit cannot learn from a step: {error}") from None
        tally = self._arena.take_tally()
        state = {"arena": self._arena.get_state(), "rng": learner.rng.bit_generator.state}
        return Stretch(tally, learner.lesson(), [state])

    def close(self) -> None:
        self._arena.close()

    def _decide(self) -> tuple[np.ndarray, int, float]:
        features = np.array(self._features_of(self._arena.observation))  # the environment may reuse its array
        try:
            arm = self._learner.bandit.choose(features)
        except ValueError as error:
            raise RunError(f"The bandit cannot use a context: {error}") from None
        return features, arm, self._arena.act(arm)


class NativeEngine:
    """Between two syncs each worker learns from its own decisions; at a sync, from everyone's."""

    def __init__(
        self, settings: BanditSettings, plan: ArenaPlan, resources: Resources | None, state: State | None
    ) -> None:
        self._merged = new_learner(settings, plan.problem.shape)
        if state:
            self._merged.adopt(state["posterior"])
        self._arms = plan.problem.shape.arms
        self._steps_a_sync = settings.steps_between_syncs
        build = partial(Player, settings, plan, state["workers"] if state else None)
        self._pool = ActorPool.of_workers(build, resources, "BanditWorker")
        self._in_process = resources is None

    def play(self, steps: int) -> Stretch:
        tally = Tally.empty(self._arms)
        workers = self._pool.size
        stride = self._steps_a_sync if workers > 1 else steps
        for done in range(0, steps, stride):
            counts = shares(min(stride, steps - done), workers)
            stretches = self._pool.scatter(Player.play, counts, self._merged.posterior())
            self._merged.merge([stretch.posterior for stretch in stretches])
            tally = sum((stretch.tally for stretch in stretches), tally)
        return Stretch(tally, self._merged.posterior(), [stretch.workers[0] for stretch in stretches])

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        if self._in_process:
            self._pool.broadcast(Player.close)
        self._pool.close()
