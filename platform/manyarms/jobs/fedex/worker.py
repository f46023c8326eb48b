"""What one actor of the pool does."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from manyarms.errors import as_setting_error
from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.messages import Assignment, Report, Score
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.streams import Stream
from manyarms.jobs.fedex.training.looped import LoopedTrainer
from manyarms.jobs.fedex.training.stacked import StackedTrainer
from manyarms.jobs.fedex.training.tasks import Task, Trainer
from manyarms_models.devices import resolve_device


class ClientWorker:
    """Plays any client. What one does depends only on the seed, the round and its number."""

    def __init__(self, settings: FedExSettings, federation: Federation, _index: int) -> None:
        self._settings = settings
        self._split = federation.split
        self._loss_unit = settings.loss_unit(federation.target_scale)
        with as_setting_error("device"):
            device = resolve_device("cpu" if settings.gpus_per_worker == 0 else settings.device)
        self._trainer: Trainer
        if settings.model.kind in ("linear", "mlp") and settings.model.loss is None:
            self._trainer = StackedTrainer(settings.model.hidden or [], federation, device)
        else:
            self._trainer = LoopedTrainer(settings, federation, device)
        self._updates: dict[int, Tensor] = {}

    def train(self, assignments: list[Assignment], weights: np.ndarray, round_index: int) -> list[Report]:
        """Train each client from `weights`. Their updates stay here until `add_up`."""
        self._updates = {}
        reports = []
        self._trainer.receive(weights)
        tasks = [self._task(assignment, Stream.TRAINING, round_index) for assignment in assignments]
        for (client, arms, _), trained in zip(assignments, self._trainer.train(tasks), strict=True):
            self._updates[client] = trained.update
            before, after = (score.mean_loss(self._loss_unit) for score in (trained.before, *trained.after))
            after, norm = (after, trained.norm) if math.isfinite(trained.norm) else (math.nan, math.nan)
            rows = len(self._split.shard(client).training)
            reports.append(Report(client, arms, before, after, trained.before.rows, rows, norm))
        return reports

    def add_up(self, shares: dict[int, float]) -> np.ndarray | float:
        """The sum of these clients' updates, each times its share."""
        updates = self._updates
        self._updates = {}
        if not shares:
            return 0.0
        total = torch.zeros_like(updates[next(iter(shares))])
        for client, share in shares.items():
            total.add_(updates[client], alpha=share)
        return total.cpu().numpy()

    def score(self, part: tuple[int, int], weights: np.ndarray) -> dict[str, Score]:
        """The global model on part i of n of each set of held-out rows."""
        self._trainer.receive(weights)
        held_out = self._split.held_out
        return {name: self._trainer.score(rows[part[0] :: part[1]]) for name, rows in held_out.items()}

    def fine_tune(
        self, assignments: list[Assignment], weights: np.ndarray, round_index: int
    ) -> tuple[dict[str, Score], int]:
        """The sums of the clients' scores once each has trained a copy of its own, and how many diverged.

        Such a client keeps the global model, as a real one would, and so cannot spoil everyone's mean.
        """
        self._trainer.receive(weights)
        totals: dict[str, Score] = defaultdict(Score)
        unseen = set(self._split.unseen.tolist())
        at_once = self._settings.clients_per_round or 1
        diverged = 0
        for start in range(0, len(assignments), at_once):
            some = assignments[start : start + at_once]
            tasks = [self._task(assignment, Stream.FINE_TUNING, round_index) for assignment in some]
            for assignment, task, trained in zip(some, tasks, self._trainer.train(tasks), strict=True):
                validation, test = trained.after
                if not math.isfinite(trained.norm + validation.loss) or validation.loss > 2 * abs(
                    trained.before.loss
                ):
                    validation = trained.before
                    test = self._trainer.score(task.probes[1])
                    diverged += 1
                totals["validation"] += validation
                totals["unseen" if assignment.client in unseen else "test"] += test
        return dict(totals), diverged

    def _task(self, assignment: Assignment, stream: Stream, round_index: int) -> Task:
        shard = self._split.shard(assignment.client)
        probes = (shard.validation, shard.test) if stream is Stream.FINE_TUNING else (shard.validation,)
        rng = stream.rng(self._settings.seed, round_index, assignment.client, 0)
        return Task.draw(shard.training, probes, assignment.hyperparameters, rng)
