"""What one actor of the pool does."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from manyarms.errors import as_setting_error
from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.messages import Assignment, Score
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.streams import Stream
from manyarms.jobs.fedex.training.looped import LoopedTrainer
from manyarms.jobs.fedex.training.perceptron import PerceptronTrainer
from manyarms.jobs.fedex.training.tasks import Scorer, Task, Trainer
from manyarms.jobs.fedex.training.vmapped import VmappedTrainer
from manyarms_models.devices import resolve_device
from manyarms_models.fedex import ClientReport


class ClientWorker:
    """Simulates any client. What one does depends only on the seed, the round and its number."""

    def __init__(self, settings: FedExSettings, federation: Federation, _index: int) -> None:
        self._settings = settings
        self._split = federation.split
        self._loss_unit = settings.loss_unit(federation.target_scale)
        with as_setting_error("device"):
            device = resolve_device("cpu" if settings.gpus_per_worker == 0 else settings.device)
        self._trainer: Trainer
        self._scorer: Scorer
        """For the held-out rows and fine-tuning, where more than the loss is wanted."""
        if settings.model.kind in ("linear", "mlp") and settings.model.loss is None:
            perceptron = PerceptronTrainer(settings.model.hidden or [], federation, device)
            self._trainer = perceptron
            self._scorer = (
                LoopedTrainer(settings, federation, device) if settings.evaluation.metric else perceptron
            )
        else:
            looped = LoopedTrainer(settings, federation, device)
            self._trainer = VmappedTrainer.if_it_pays(looped, federation, device) or looped
            self._scorer = looped
        self._updates: dict[int, Tensor] = {}

    def train(
        self, assignments: list[Assignment], weights: np.ndarray, round_index: int, stream: Stream
    ) -> list[ClientReport]:
        """Train each client from `weights`. Their updates stay here until `weighted_sum`."""
        self._updates = {}
        reports = []
        self._trainer.receive(weights)
        tasks = [self._task(assignment, stream, round_index) for assignment in assignments]
        for (client, arms, _), trained in zip(assignments, self._trainer.train(tasks), strict=True):
            self._updates[client] = trained.update
            before, after = (score.mean_loss(self._loss_unit) for score in (trained.before, *trained.after))
            norm = trained.norm
            if not math.isfinite(norm):
                after = norm = math.nan
            rows = len(self._split.shard(client).training)
            reports.append(ClientReport(client, arms, before, after, trained.before.rows, rows, norm))
        return reports

    def weighted_sum(self, shares: dict[int, float]) -> np.ndarray | float:
        """The sum of these clients' updates, each times its share."""
        updates = self._updates
        self._updates = {}
        if not shares:
            return 0.0
        total = torch.zeros_like(updates[next(iter(shares))])
        for client, share in shares.items():
            total.add_(updates[client], alpha=share)
        return total.cpu().numpy()

    def validate(self, clients: list[int], weights: np.ndarray) -> list[float]:
        """Each client's validation loss with these weights."""
        self._trainer.receive(weights)
        scores = self._trainer.validate([self._split.shard(client).validation for client in clients])
        return [score.mean_loss(self._loss_unit) for score in scores]

    def score(self, part: tuple[int, int], weights: np.ndarray) -> dict[str, Score]:
        """The global model on part i of n of each set of held-out rows."""
        self._scorer.receive(weights)
        held_out = self._split.held_out
        return {name: self._scorer.score(rows[part[0] :: part[1]]) for name, rows in held_out.items()}

    def fine_tune(
        self, assignments: list[Assignment], weights: np.ndarray, round_index: int
    ) -> tuple[dict[str, Score], int]:
        """The sums of the clients' scores once each has trained a copy of its own, and how many diverged.

        Such a client keeps the global model, as a real one would, and so cannot spoil everyone's mean.
        """
        self._scorer.receive(weights)
        totals: dict[str, Score] = defaultdict(Score)
        unseen = set(self._split.unseen.tolist())
        at_once = self._settings.clients_per_round or 1
        diverged = 0
        for start in range(0, len(assignments), at_once):
            some = assignments[start : start + at_once]
            tasks = [self._task(assignment, Stream.FINE_TUNING, round_index) for assignment in some]
            for assignment, task, trained in zip(some, tasks, self._scorer.train(tasks), strict=True):
                validation, test = trained.after
                worsened = validation.loss > 2 * abs(trained.before.loss)
                if worsened or not math.isfinite(trained.norm + validation.loss):
                    validation = trained.before
                    test = self._scorer.score(task.eval_rows[1])
                    diverged += 1
                totals["validation"] += validation
                totals["unseen" if assignment.client in unseen else "test"] += test
        return dict(totals), diverged

    def _task(self, assignment: Assignment, stream: Stream, round_index: int) -> Task:
        shard = self._split.shard(assignment.client)
        eval_rows = (shard.validation, shard.test) if stream is Stream.FINE_TUNING else (shard.validation,)
        rng = stream.rng(self._settings.seed, round_index, assignment.client, 0)
        return Task.draw(shard.training, eval_rows, assignment.hyperparameters, rng)
