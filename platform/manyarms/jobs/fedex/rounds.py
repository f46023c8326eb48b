"""The rounds of a run with `tuner: fedex`, and what those of `tuner: auto` share with them."""

from typing import NamedTuple

import numpy as np

from manyarms.experiment.job import Metrics, Result
from manyarms.jobs.fedex.availability import Availability
from manyarms.jobs.fedex.clients import ClientPool
from manyarms.jobs.fedex.data.federation import Split
from manyarms.jobs.fedex.messages import Assignment
from manyarms.jobs.fedex.policy_actor import PolicyActor
from manyarms.jobs.fedex.server import Server, broadcast_noise
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms_models.fedex import ClientReport, restore_policy, within_norm
from manyarms_models.state import State


class RoundOutcome(NamedTuple):
    """What the clients made of one model."""

    reports: list[ClientReport]
    update: np.ndarray | None
    """Their mean model less the server's. `None` if no update was accepted."""
    metrics: Metrics


class Rounds:
    """The server's side of each round.

    Args:
        settings: With `clients_per_round` filled in.
        split: Whose rows are whose.
        trainable: How many of the weights, from the first, are parameters and not buffers.
        pool: The clients.
        policy: The policy.
        state: The server's, as `get_state` gave it.
    """

    def __init__(
        self,
        settings: FedExSettings,
        split: Split,
        trainable: int,
        pool: ClientPool,
        policy: PolicyActor,
        state: State,
    ) -> None:
        self._settings = settings
        self._split = split
        self._trainable = trainable
        self._pool = pool
        self._policy = policy
        self._cohort_size = settings.clients_per_round or 1
        self._availability = Availability(settings.availability, split, settings.seed)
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
            self._server.weights, self._policy.assign(cohort, lr_factor=factor), round_index
        )
        self._server.step(outcome.update, round_index)
        return outcome.metrics | ({} if self._settings.train.schedule.is_flat else {"lr_factor": factor})

    def fine_tuning_assignments(self) -> list[Assignment]:
        """Every client's likeliest configuration."""
        return self._policy.likeliest(self._split.seen.tolist(), self._split.unseen.tolist())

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

    def _train(self, weights: np.ndarray, assignments: list[Assignment], round_index: int) -> RoundOutcome:
        """Train those who answer, let the policy learn, and average the updates that the guard accepts."""
        settings = self._settings
        noise: np.ndarray | float = 0.0
        if settings.server.noise:
            noise = broadcast_noise(
                settings.server.noise, settings.seed, round_index, self._trainable, len(weights)
            )
        answering, absences = self._availability.answering(assignments, round_index)
        reports = self._pool.train(weights + noise, answering, round_index)
        stats = self._policy.learn(reports)
        accepted = within_norm(reports, settings.norm_guard)
        update = self._pool.average(accepted)

        diverged = sum(report.diverged for report in reports)
        unvalidated = sum(not report.validation_rows for report in reports)
        metrics: Metrics = {"entropy": stats.entropy, "mle": stats.mle}
        if unvalidated < len(reports):
            metrics |= {"global_loss": stats.global_loss, "refine_loss": stats.refine_loss}
        metrics |= {
            "updates": len(reports),
            "diverged": diverged,
            "dropped": len(reports) - diverged - len(accepted),
            **absences,
            "unvalidated": unvalidated,
            "probabilities": stats.probabilities,
        }
        return RoundOutcome(reports, None if update is None else update + noise, metrics)
