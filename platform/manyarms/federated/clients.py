"""The clients, as the server sees them: a pool of workers that simulates them."""

import heapq
from functools import partial

import numpy as np

from manyarms.core.settings import Resources
from manyarms.distributed.actors import ActorPool
from manyarms.federated.assignments import Assignments, Planner
from manyarms.federated.data.federation import Federation
from manyarms.federated.memory import Capacity
from manyarms.federated.messages import Score
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.worker import ClientWorker
from manyarms_models.federated import Reports
from manyarms_models.federated.sampling import ArmSampler

# With so many clients each, workers' loads even out whatever the draws are.
_CLIENTS_PER_WORKER_TO_DRAW = 32
_VALIDATION_STEPS = 2


class ClientPool:
    """A round has two phases, because the norm guard needs every norm before anything is averaged."""

    def __init__(self, settings: FedExSettings, federation: Federation, resources: Resources | None) -> None:
        self._held_out = list(federation.roster.held_out_rows)
        self._planner = Planner(settings, federation.roster.training_rows)
        self._pool = ActorPool.of_workers(
            partial(ClientWorker, settings, federation), resources, "FedExClients"
        )
        self._has_deadline = settings.availability.deadline is not None
        self._shares: list[np.ndarray] = []

    def draw(self, sampler: ArmSampler) -> Assignments:
        """Each client's configuration. A large cohort's are left for the workers to draw as they train.

        Under a deadline they draw at once, since who is late depends on the draws.
        """
        size = self._pool.size
        if len(sampler.clients) < _CLIENTS_PER_WORKER_TO_DRAW * size:
            return self.assign(sampler.clients, sampler.draw())
        if not self._has_deadline:
            return self._planner.undrawn(sampler)
        shares = [sampler[places] for places in np.array_split(np.arange(len(sampler.clients)), size)]
        return Assignments(
            np.concatenate([each.table for each in self._pool.scatter(ClientWorker.draw, shares)])
        )

    def assign(self, clients: np.ndarray, arms: np.ndarray) -> Assignments:
        """For arms that are chosen already."""
        return self._planner.assign(clients, arms)

    def train(
        self,
        weights: np.ndarray,
        assignments: Assignments,
        round_index: int,
        stream: Stream = Stream.TRAINING,
    ) -> tuple[np.ndarray, Reports]:
        """The arms that the clients trained with, and their reports, in the order of the assignments."""
        self._shares = self._balance(assignments)
        shares = [assignments[share] for share in self._shares]
        answers = self._pool.scatter(ClientWorker.train, shares, weights, round_index, stream)
        figures = np.concatenate(answers)[np.concatenate(self._shares).argsort()]
        factors = assignments.arms.shape[1]
        return figures[:, :factors].astype(np.int64), Reports(*figures[:, factors:].T)

    def average(self, reports: Reports, accepted: np.ndarray) -> np.ndarray | None:
        """The mean, by training rows, of the updates in the mask `accepted`. Each worker adds up its own."""
        weights = np.where(accepted, reports.training_rows, 0)
        weights /= weights.sum() or 1
        total = self._pool.scatter_sum(ClientWorker.weighted_sum, [weights[share] for share in self._shares])
        return np.asarray(total, np.float64) if accepted.any() else None

    def validate(self, weights: np.ndarray, clients: np.ndarray) -> np.ndarray:
        """Each client's validation loss with these weights. NaN for one without such rows."""
        shares = np.array_split(clients, self._pool.size)
        return np.concatenate(self._pool.scatter(ClientWorker.validate, shares, weights))

    def score(self, weights: np.ndarray) -> dict[str, Score]:
        """The model on each set of held-out rows."""
        shares = [slice(worker, None, self._pool.size) for worker in range(self._pool.size)]
        return self._totals(self._pool.scatter(ClientWorker.score, shares, weights))

    def fine_tune(
        self, weights: np.ndarray, assignments: Assignments, round_index: int
    ) -> tuple[dict[str, Score], int]:
        """The same once each client has trained a copy of its own, and how many of them diverged."""
        shares = [assignments[share] for share in self._balance(assignments)]
        answers = self._pool.scatter(ClientWorker.fine_tune, shares, weights, round_index)
        return self._totals([scores for scores, _ in answers]), sum(diverged for _, diverged in answers)

    def capacities(self) -> list[Capacity]:
        """Each worker's memory."""
        return self._pool.broadcast(Capacity.here)

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        self._pool.close()

    def _totals(self, answers: list[dict[str, Score]]) -> dict[str, Score]:
        return {name: sum((a.get(name, Score()) for a in answers), Score()) for name in self._held_out}

    def _balance(self, assignments: Assignments) -> list[np.ndarray]:
        """Each worker's places in the assignments: the longest first, each to the least loaded.

        Loads are in steps, never in time, so runs repeat.
        """
        order = np.argsort(-assignments.steps, kind="stable")
        shares: list[list[int]] = [[] for _ in range(self._pool.size)]
        loads = [(0, worker) for worker in range(self._pool.size)]
        for place, steps in zip(order.tolist(), assignments.steps[order].tolist(), strict=True):
            load, worker = loads[0]
            shares[worker].append(place)
            heapq.heapreplace(loads, (load + steps + _VALIDATION_STEPS, worker))
        return [np.array(share, np.int64) for share in shares]
