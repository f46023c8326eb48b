"""The rounds of a run with `tuner: fedex`, and what those of `tuner: auto` share with them."""

from typing import NamedTuple

import numpy as np

from manyarms.core.job import Metrics, Result
from manyarms.federated.assignments import Assignments
from manyarms.federated.availability import Availability
from manyarms.federated.clients import ClientPool
from manyarms.federated.data.federation import Roster
from manyarms.federated.policy_actor import PolicyActor
from manyarms.federated.server import Server, broadcast_noise
from manyarms.federated.settings import FedExSettings
from manyarms_models.federated import Reports, restore_policy
from manyarms_models.state import State


class RoundOutcome(NamedTuple):
    """What the clients made of one model."""

    clients: np.ndarray
    """Those who answered."""
    reports: Reports
    update: np.ndarray | None
    """Their mean model less the server's. `None` if no update was accepted."""
    metrics: Metrics


class Rounds:
    """The server's side of each round.

    Args:
        settings: With `clients_per_round` filled in.
        roster: Which clients there are.
        trainable: How many of the weights, from the first, are parameters and not buffers.
        pool: The clients.
        policy: The policy.
        state: The server's, as `get_state` gave it.
    """

    def __init__(
        self,
        settings: FedExSettings,
        roster: Roster,
        trainable: int,
        pool: ClientPool,
        policy: PolicyActor,
        state: State,
    ) -> None:
        self._settings = settings
        self._roster = roster
        self._trainable = trainable
        self._pool = pool
        self._policy = policy
        self._cohort_size = settings.clients_per_round or 1
        self._availability = Availability(settings.availability, roster, settings.seed)
        self._restore(state)

    @property
    def weights(self) -> np.ndarray:
        """The model to evaluate and to keep."""
        return self._server.weights

    def run(self, round_index: int) -> Metrics:
        """Run one round: assign, train, learn from the reports, step."""
        factor = self._settings.train.schedule.factor(round_index, self._settings.rounds)
        cohort = self._availability.cohort(self._cohort_size, round_index)
        outcome = self._train(
            self._server.weights, self._assign(cohort).with_rate(factor=factor), round_index
        )
        self._server.step(outcome.update, round_index)
        return outcome.metrics | ({} if self._settings.train.schedule.is_flat else {"lr_factor": factor})

    def fine_tuning_assignments(self) -> Assignments:
        """Every client's likeliest configuration."""
        roster = self._roster
        arms = self._policy.likeliest(roster.seen, len(roster.unseen))
        return self._pool.assign(np.concatenate([roster.seen, roster.unseen]), arms)

    def get_state(self) -> State:
        return self._server.get_state()

    def result(self) -> Result:
        """What this tuner adds to the job's result."""
        return {}

    def saved_policy(self) -> object:
        """The learner for `policy.safetensors`."""
        return restore_policy(self._policy.state)

    def _restore(self, state: State) -> None:
        self._server = Server(self._settings.server, self._trainable, state)

    def _assign(self, clients: np.ndarray) -> Assignments:
        return self._pool.draw(self._policy.sampler(clients))

    def _train(self, weights: np.ndarray, assignments: Assignments, round_index: int) -> RoundOutcome:
        """Train those who answer, let the policy learn, and average the updates that the guard accepts."""
        settings = self._settings
        noise: np.ndarray | float = 0.0
        if settings.server.noise:
            noise = broadcast_noise(
                settings.server.noise, settings.seed, round_index, self._trainable, len(weights)
            )
        answering, absences = self._availability.answering(assignments, round_index)
        arms, reports = self._pool.train(weights + noise, answering, round_index)
        stats = self._policy.learn(answering.clients, arms, reports)
        accepted = reports.within_norm(settings.norm_guard)
        update = self._pool.average(reports, accepted)

        diverged = int(reports.diverged.sum())
        unvalidated = int((reports.validation_rows == 0).sum())
        metrics: Metrics = {"entropy": stats.entropy, "mle": stats.mle}
        if unvalidated < len(answering):
            metrics |= {"global_loss": stats.global_loss, "refine_loss": stats.refine_loss}
        metrics |= {
            "updates": len(answering),
            "diverged": diverged,
            "dropped": len(answering) - diverged - int(accepted.sum()),
            **absences,
            "unvalidated": unvalidated,
            "probabilities": stats.probabilities,
        }
        return RoundOutcome(answering.clients, reports, None if update is None else update + noise, metrics)
