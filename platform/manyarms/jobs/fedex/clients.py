"""The clients, simulated by a pool of workers."""

import math
from functools import partial

import numpy as np

from manyarms.experiment.errors import blaming
from manyarms.experiment.job import Resources
from manyarms.jobs.fedex.federation import Federation
from manyarms.jobs.fedex.messages import Assignment, Report
from manyarms.jobs.fedex.models import seeded_torch
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.trainer import Trainer
from manyarms.runtime.actors import Pool
from manyarms_models.devices import resolve_device


class ClientWorker:
    """Plays any client. What one does depends only on the seed, the round and its number."""

    def __init__(self, settings: FedExSettings, federation: Federation, _index: int) -> None:
        self._settings, self._federation = settings, federation
        with blaming("device"):
            self._device = resolve_device("cpu" if settings.gpus_per_worker == 0 else settings.device)
        self._trainer = Trainer(settings, federation, self._device)
        self._updates: dict[int, np.ndarray] = {}

    def train(self, assignments: list[Assignment], weights: np.ndarray) -> list[Report]:
        """Train each client from `weights`. Their updates stay here until `add_up`."""
        self._updates = {}
        return [self._train_client(assignment, weights) for assignment in assignments]

    def add_up(self, shares: dict[int, float]) -> np.ndarray | float:
        """The sum of these clients' updates, each times its share."""
        updates, self._updates = self._updates, {}
        return sum((share * updates[client] for client, share in shares.items()), 0.0)

    def _train_client(self, assignment: Assignment, weights: np.ndarray) -> Report:
        trainer, settings = self._trainer, self._settings
        training, validation = self._federation.rows_of(assignment.client)
        key = (2, assignment.round, assignment.client, 0)
        rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=key))
        with seeded_torch(int(rng.integers(2**63)), self._device):
            trainer.weights.write(weights)
            before = trainer.evaluate(validation).loss
            trainer.train(training, settings.train.varied(assignment.draw.config), rng)
            after = trainer.evaluate(validation).loss
        update = self._updates[assignment.client] = trainer.weights.read() - weights
        if not np.isfinite(update).all():
            return Report(assignment, before, math.nan, len(validation), len(training), math.nan)
        norm = float(np.linalg.norm(update[: trainer.weights.trainable]))
        return Report(assignment, before, after, len(validation), len(training), norm)


class ClientPool:
    """A round has two phases, because the norm guard needs every norm before anything is averaged."""

    def __init__(self, settings: FedExSettings, federation: Federation, resources: Resources | None) -> None:
        self._settings, self._federation = settings, federation
        self._pool = Pool.of_workers(partial(ClientWorker, settings, federation), resources, "FedExClients")
        self._worker_of: dict[int, int] = {}

    def train(self, weights: np.ndarray, assignments: list[Assignment]) -> list[Report]:
        """The reports, in client order."""
        shares: list[list[Assignment]] = [[] for _ in range(self._pool.size)]
        loads = np.zeros(self._pool.size)
        for cost, assignment in sorted(((self._cost(a), a) for a in assignments), key=lambda pair: -pair[0]):
            worker = self._worker_of[assignment.client] = int(loads.argmin())
            shares[worker].append(assignment)
            loads[worker] += cost
        answers = self._pool.scatter(ClientWorker.train, shares, weights)
        return sorted(
            (report for reports in answers for report in reports), key=lambda r: r.assignment.client
        )

    def average(self, reports: list[Report]) -> np.ndarray | float:
        """The mean of these clients' updates by training rows: one partial sum a worker, added in order."""
        rows = sum(report.training_rows for report in reports)
        shares: list[dict[int, float]] = [{} for _ in range(self._pool.size)]
        for report in reports:
            client = report.assignment.client
            shares[self._worker_of[client]][client] = report.training_rows / rows
        self._worker_of = {}
        return sum(self._pool.scatter(ClientWorker.add_up, shares), 0.0)

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        self._pool.close()

    def _cost(self, assignment: Assignment) -> int:
        """Roughly a client's time, in gradient steps. It never depends on a clock, so runs repeat."""
        chosen = self._settings.train.varied(assignment.draw.config)
        batches = math.ceil(len(self._federation.rows_of(assignment.client)[0]) / chosen.batch_size)
        return 2 + (chosen.steps or batches * (chosen.epochs or 1))
