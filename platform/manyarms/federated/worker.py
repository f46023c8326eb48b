"""What one actor of the pool does."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from manyarms.errors import as_setting_error
from manyarms.federated.assignments import Assignments, Planner
from manyarms.federated.data.federation import Federation, Shard
from manyarms.federated.messages import Score
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.perceptron import PerceptronTrainer
from manyarms.federated.training.tasks import Scorer, Task, Trainer
from manyarms.federated.training.vmapped import VmappedTrainer
from manyarms_models.devices import resolve_device
from manyarms_models.federated import Reports
from manyarms_models.federated.sampling import ArmSampler


class ClientWorker:
    """Simulates any client. What one does depends only on the seed, the round and its number."""

    def __init__(self, settings: FedExSettings, federation: Federation, _index: int) -> None:
        self._settings = settings
        self._federation = federation
        self._planner = Planner(settings, federation.roster.training_rows)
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
        self._updates: list[Tensor] = []

    def draw(self, sampler: ArmSampler) -> Assignments:
        """The configurations of the sampler's clients."""
        return self._planner.assign(sampler.clients, sampler.draw())

    def train(
        self, assignments: Assignments, weights: np.ndarray, round_index: int, stream: Stream
    ) -> np.ndarray:
        """Train each client from `weights`. Their updates stay here until `weighted_sum`.

        Returns:
            A row for each client, with its arms and then the fields of `Reports`.
        """
        assignments = self._planner.drawn(assignments)
        self._updates = []
        self._trainer.receive(weights)
        figures = []
        for tasks in self._tasks(assignments, stream, round_index):
            for trained in self._trainer.train(tasks):
                self._updates.append(trained.update)
                before, after = (each.mean_loss(self._loss_unit) for each in (trained.before, *trained.after))
                is_finite = math.isfinite(trained.norm)
                figures.append((before, after, trained.norm) if is_finite else (before, math.nan, math.nan))
        befores, afters, norms = np.reshape(figures, (-1, 3)).T
        training_rows, validation_rows, _ = self._federation.roster.counts[assignments.clients].T
        reports = Reports(befores, afters, validation_rows, training_rows, norms)
        return np.column_stack([assignments.arms, *reports])

    def weighted_sum(self, shares: np.ndarray) -> np.ndarray | float:
        """The sum of the last `train`'s updates, each times its share. A share of 0 leaves one out."""
        updates = self._updates
        self._updates = []
        if not shares.any():
            return 0.0
        total = torch.zeros_like(updates[0])
        for update, share in zip(updates, shares.tolist(), strict=True):
            if share:
                total.add_(update, alpha=share)
        return total.cpu().numpy()

    def validate(self, clients: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each client's validation loss with these weights."""
        self._trainer.receive(weights)
        losses = []
        for shards in self._shards(clients):
            scores = self._trainer.validate([shard.validation for shard in shards])
            losses += [score.mean_loss(self._loss_unit) for score in scores]
        return np.array(losses)

    def score(self, share: slice, weights: np.ndarray) -> dict[str, Score]:
        """The global model on this worker's share of each set of held-out rows."""
        self._scorer.receive(weights)
        totals: dict[str, Score] = defaultdict(Score)
        for part, held_out in self._federation.load_held_out(share):
            self._scorer.use(part)
            for name, rows in held_out.items():
                totals[name] += self._scorer.score(rows)
        return dict(totals)

    def fine_tune(
        self, assignments: Assignments, weights: np.ndarray, round_index: int
    ) -> tuple[dict[str, Score], int]:
        """The sums of the clients' scores once each has trained a copy of its own, and how many diverged.

        Such a client keeps the global model, as a real one would, and so cannot spoil everyone's mean.
        """
        self._scorer.receive(weights)
        totals: dict[str, Score] = defaultdict(Score)
        are_unseen = iter(np.isin(assignments.clients, self._federation.roster.unseen))
        at_once = self._settings.clients_per_round or 1
        diverged = 0
        for start in range(0, len(assignments), at_once):
            for tasks in self._tasks(assignments[start : start + at_once], Stream.FINE_TUNING, round_index):
                for task, trained in zip(tasks, self._scorer.train(tasks), strict=True):
                    validation, test = trained.after
                    worsened = validation.loss > 2 * abs(trained.before.loss)
                    if worsened or not math.isfinite(trained.norm + validation.loss):
                        validation = trained.before
                        test = self._scorer.score(task.eval_rows[1])
                        diverged += 1
                    totals["validation"] += validation
                    totals["unseen" if next(are_unseen) else "test"] += test
        return dict(totals), diverged

    def _shards(self, clients: np.ndarray) -> Iterator[list[Shard]]:
        """These clients' row numbers, some at a time. The trainers have those rows until the next come."""
        for part, numbers in self._federation.load(clients):
            self._trainer.use(part)
            self._scorer.use(part)
            yield list(map(part.split.shard, numbers.tolist()))

    def _tasks(self, assignments: Assignments, stream: Stream, round_index: int) -> Iterator[list[Task]]:
        """Likewise their tasks."""
        plans = zip(assignments.clients.tolist(), self._planner.hyperparameters(assignments), strict=True)
        for shards in self._shards(assignments.clients):
            tasks = []
            for shard, (client, chosen) in zip(shards, plans, strict=False):
                eval_rows = (
                    (shard.validation, shard.test) if stream is Stream.FINE_TUNING else (shard.validation,)
                )
                rng = stream.rng(self._settings.seed, round_index, client, 0)
                tasks.append(Task.draw(shard.training, eval_rows, chosen, rng))
            yield tasks
