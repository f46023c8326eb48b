"""The clients, as the server sees them: a pool of workers that simulates them."""

from functools import partial

import numpy as np

from manyarms.experiment.settings import Resources
from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.memory import Capacity
from manyarms.jobs.fedex.messages import Assignment, Score
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.streams import Stream
from manyarms.jobs.fedex.worker import ClientWorker
from manyarms.runtime.actors import ActorPool
from manyarms_models.fedex import ClientReport


class ClientPool:
    """A round has two phases, because the norm guard needs every norm before anything is averaged."""

    def __init__(self, settings: FedExSettings, federation: Federation, resources: Resources | None) -> None:
        self._split = federation.split
        self._pool = ActorPool.of_workers(
            partial(ClientWorker, settings, federation), resources, "FedExClients"
        )
        self._worker_of: dict[int, int] = {}

    def train(
        self,
        weights: np.ndarray,
        assignments: list[Assignment],
        round_index: int,
        stream: Stream = Stream.TRAINING,
    ) -> list[ClientReport]:
        """The reports, in client order."""
        shares = self._balance(assignments)
        self._worker_of = {each.client: worker for worker, share in enumerate(shares) for each in share}
        answers = self._pool.scatter(ClientWorker.train, shares, weights, round_index, stream)
        return sorted(report for reports in answers for report in reports)

    def average(self, reports: list[ClientReport]) -> np.ndarray | None:
        """The mean of these clients' updates by training rows: one partial sum a worker, added in order."""
        rows = sum(report.training_rows for report in reports)
        shares: list[dict[int, float]] = [{} for _ in range(self._pool.size)]
        for report in reports:
            shares[self._worker_of[report.client]][report.client] = report.training_rows / rows
        self._worker_of = {}
        total = sum(self._pool.scatter(ClientWorker.weighted_sum, shares), np.zeros(1))
        return np.asarray(total) if reports else None

    def validate(self, weights: np.ndarray, clients: list[int]) -> list[float]:
        """Each client's validation loss with these weights. NaN for one without such rows."""
        shares = [share.tolist() for share in np.array_split(np.array(clients, int), self._pool.size)]
        return [
            loss for losses in self._pool.scatter(ClientWorker.validate, shares, weights) for loss in losses
        ]

    def score(self, weights: np.ndarray) -> dict[str, Score]:
        """The model on each set of held-out rows."""
        parts = [(worker, self._pool.size) for worker in range(self._pool.size)]
        return self._totals(self._pool.scatter(ClientWorker.score, parts, weights))

    def fine_tune(
        self, weights: np.ndarray, assignments: list[Assignment], round_index: int
    ) -> tuple[dict[str, Score], int]:
        """The same once each client has trained a copy of its own, and how many of them diverged."""
        answers = self._pool.scatter(ClientWorker.fine_tune, self._balance(assignments), weights, round_index)
        return self._totals([scores for scores, _ in answers]), sum(diverged for _, diverged in answers)

    def capacities(self) -> list[Capacity]:
        """Each worker's memory."""
        return self._pool.broadcast(Capacity.here)

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        self._pool.close()

    def _totals(self, answers: list[dict[str, Score]]) -> dict[str, Score]:
        return {name: sum((a.get(name, Score()) for a in answers), Score()) for name in self._split.held_out}

    def _balance(self, assignments: list[Assignment]) -> list[list[Assignment]]:
        """The longest first, each to the least loaded. Loads are in steps, never in time, so runs repeat."""
        shares: list[list[Assignment]] = [[] for _ in range(self._pool.size)]
        loads = [0] * self._pool.size
        costs = [
            2 + a.hyperparameters.local_steps(len(self._split.shard(a.client).training)) for a in assignments
        ]
        for cost, assignment in sorted(zip(costs, assignments, strict=True), key=lambda pair: -pair[0]):
            worker = loads.index(min(loads))
            shares[worker].append(assignment)
            loads[worker] += cost
        return shares
