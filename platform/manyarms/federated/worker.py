"""What a round asks of its clients, and the worker that simulates them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import as_setting_error
from manyarms.federated.data.federation import Federation, Shard
from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.training.fastest import fastest_trainer
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.stacked import PerceptronTrainer
from manyarms.federated.training.tasks import ClientState, Score, Task, Trainer
from manyarms.federated.training.weights import FrozenWeights
from manyarms_models.devices import resolve_device
from manyarms_models.federated import SearchSpace
from manyarms_models.federated.aggregation import Reports
from manyarms_models.federated.fedex import ArmSampler

_CACHED_CONFIGS = 4096


@dataclass(frozen=True)
class Assignments:
    """A row for each client, so that the server does no work for each. One array is cheap to send."""

    table: np.ndarray  # (clients, 3 + factors): the client, its steps, its batch size and its arms
    sampler: ArmSampler | None = None
    """If set, the arms are still to be drawn from it. Until then they are the likeliest, as an estimate."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Hyperparameters that replace every client's."""
    lr_factor: float = 1.0

    @property
    def clients(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def steps(self) -> np.ndarray:
        return self.table[:, 1]

    @property
    def batch_sizes(self) -> np.ndarray:
        return self.table[:, 2]

    @property
    def arms(self) -> np.ndarray:
        return self.table[:, 3:]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, table=self.table[chosen], sampler=self.sampler and self.sampler[chosen])

    def using(self, optimizer: str, lr: float) -> Self:
        """Return a copy in which every client trains with this optimiser and rate."""
        return replace(self, overrides={"optimizer": optimizer, "lr": lr})


class Planner:
    """Turns arms into hyperparameters. The server and every worker have one."""

    def __init__(self, settings: FedExSettings, training_rows: np.ndarray) -> None:
        space = SearchSpace(settings.search_space)
        defaults = settings.client_defaults
        self._training_rows = training_rows
        self._config = lru_cache(_CACHED_CONFIGS)(lambda arms: defaults.varied(space.config(arms)))

    def assign(self, clients: np.ndarray, arms: np.ndarray) -> Assignments:
        """Work out how long each client will train with its arms."""
        configs = map(self._config, map(tuple, arms.tolist()))
        lengths = [
            (config.local_steps(rows), min(config.batch_size, rows))
            for config, rows in zip(configs, self._training_rows[clients].tolist(), strict=True)
        ]
        return Assignments(np.column_stack([clients, np.array(lengths, np.int64).reshape(-1, 2), arms]))

    def undrawn(self, sampler: ArmSampler) -> Assignments:
        """Leave the draws for later, and estimate every client's steps from the likeliest configuration."""
        likeliest = tuple(int(np.atleast_2d(theta).mean(axis=0).argmax()) for theta in sampler.theta)
        config = self._config(likeliest)
        sizes, size_of_client = np.unique(self._training_rows[sampler.clients], return_inverse=True)
        plans = [
            (config.local_steps(rows), min(config.batch_size, rows), *likeliest) for rows in sizes.tolist()
        ]
        return Assignments(np.column_stack([sampler.clients, np.array(plans)[size_of_client]]), sampler)

    def drawn(self, assignments: Assignments) -> Assignments:
        """Draw the arms, if they are still to be drawn."""
        if assignments.sampler is None:
            return assignments
        table = self.assign(assignments.clients, assignments.sampler.draw()).table
        return replace(assignments, table=table, sampler=None)

    def hyperparameters(self, assignments: Assignments) -> list[Hyperparameters]:
        """Return each client's hyperparameters."""
        chosen = list(map(tuple, assignments.arms.tolist()))
        configs = {arms: self._config(arms) for arms in set(chosen)}
        for arms, config in configs.items() if assignments.overrides or assignments.lr_factor != 1 else ():
            configs[arms] = config.model_copy(
                update={"lr": assignments.lr_factor * config.lr} | assignments.overrides
            )
        return [configs[arms] for arms in chosen]


States = dict[str, ClientState]
"""The state of those clients that have one, by their number as text."""


class ClientWorker:
    """Simulates any client. What one does depends only on the seed, the round, its number and its state.

    Each method's first argument is this worker's share of the clients, with their states.
    """

    def __init__(
        self,
        settings: FedExSettings,
        federation: Federation,
        model: nn.Module | None,
        frozen: FrozenWeights,
        _: int,
    ) -> None:
        self._settings = settings
        self._federation = federation
        self._planner = Planner(settings, federation.roster.training_rows)
        self._loss_unit = settings.loss_unit(federation.target_scale)
        with as_setting_error("device"):
            device = resolve_device("cpu" if settings.gpus_per_worker == 0 else settings.device)
        self._trainer: Trainer
        is_usual = not (
            settings.model.loss or settings.evaluation.metric or settings.personal or settings.client
        )
        is_flat = federation.rows.y.ndim == 1 or not federation.rows.classifies
        if (
            settings.model.kind in ("linear", "mlp")
            and is_usual
            and is_flat
            and not federation.rows.originals
        ):
            widths = [federation.dimensions.features, *(settings.model.hidden or []), federation.outputs]
            self._trainer = PerceptronTrainer(widths, federation.rows, device)
        else:
            looped = LoopedTrainer(settings, federation, device, model, frozen)
            self._trainer = fastest_trainer(looped, federation, device)
        self._updates: list[Tensor] = []

    def draw(self, sampler: ArmSampler) -> Assignments:
        """Draw the configurations of the sampler's clients."""
        return self._planner.assign(sampler.clients, sampler.draw())

    def train(
        self, share: tuple[Assignments, States], weights: np.ndarray, round_index: int, stream: Stream
    ) -> tuple[np.ndarray, States]:
        """Train each client from `weights`. Their updates stay here until `weighted_sum` or `updates`.

        Returns:
            A row for each client, with its arms and then the fields of `Reports`; and their new states.
        """
        assignments = self._planner.drawn(share[0])
        self._trainer.receive(weights)
        self._updates = []
        batches = self._tasks(assignments, share[1], stream, round_index)
        results = [result for tasks in batches for result in self._trainer.train(tasks)]
        self._updates = [result.update for result in results]
        unit = self._loss_unit
        figures = [
            (each.before.mean_loss(unit), each.after[0].mean_loss(unit), each.norm) for each in results
        ]
        before, after, norm = np.reshape(figures, (-1, 3)).T
        after[~np.isfinite(norm)] = norm[~np.isfinite(norm)] = math.nan
        training_rows, validation_rows, _ = self._federation.roster.counts[assignments.clients].T
        pairs = zip(assignments.clients.tolist(), results, strict=True)
        states = {str(client): result.state for client, result in pairs if result.state}
        return np.column_stack(
            [assignments.arms, *Reports(before, after, validation_rows, training_rows, norm)]
        ), states

    def weighted_sum(self, shares: np.ndarray) -> np.ndarray | float:
        """Add up the last `train`'s updates, each times its share. A share of 0 leaves one out."""
        updates, self._updates = self._updates, []
        if not shares.any():
            return 0.0
        total = torch.zeros_like(updates[0])
        for update, share in zip(updates, shares.tolist(), strict=True):
            if share:
                total.add_(update, alpha=share)
        return total.cpu().numpy()

    def updates(self, accepted: np.ndarray) -> list[np.ndarray]:
        """Hand over those of the last `train`'s updates that are in the mask."""
        updates, self._updates = self._updates, []
        return [update.cpu().numpy() for update, is_kept in zip(updates, accepted, strict=True) if is_kept]

    def validate(self, share: tuple[np.ndarray, States], weights: np.ndarray) -> np.ndarray:
        """Measure each client's validation loss with these weights."""
        scores = self._client_scores(share, weights, "validation", detailed=False)
        return np.array([score.mean_loss(self._loss_unit) for score in scores])

    def test(self, share: tuple[np.ndarray, States], weights: np.ndarray) -> list[Score]:
        """Measure each client on its own test rows."""
        return [
            score._replace(outputs=()) for score in self._client_scores(share, weights, "test", detailed=True)
        ]

    def score(self, share: slice, weights: np.ndarray, states: States) -> dict[str, Score]:
        """Measure the model on this worker's share of each set of held-out rows."""
        totals: dict[str, Score] = defaultdict(Score)
        if self._settings.personal or self._federation.rows.originals:  # clients' rows cannot be pooled
            roster = self._federation.roster
            sets = {"validation": roster.seen, "test": roster.seen, "unseen": roster.unseen}
            for name, clients in sets.items():
                part = "validation" if name == "validation" else "test"
                for score in self._client_scores((clients[share], states), weights, part, detailed=True):
                    totals[name] = totals[name].plus(score)
            return dict(totals)
        self._trainer.receive(weights)
        for rows, held_out in self._federation.load_held_out(share):
            self._trainer.use(rows)
            for name, numbers in held_out.items():
                totals[name] = totals[name].plus(self._trainer.score([numbers], detailed=True)[0])
        return dict(totals)

    def fine_tune(
        self, share: tuple[Assignments, States], weights: np.ndarray, round_index: int
    ) -> tuple[dict[str, Score], int]:
        """Let each client train a copy of its own. Return the sums of their scores, and how many diverged.

        A client that diverges keeps the global model, as a real one would, and so cannot spoil the mean.
        """
        assignments, states = share
        self._trainer.receive(weights)
        totals: dict[str, Score] = defaultdict(Score)
        tests = iter(
            np.where(np.isin(assignments.clients, self._federation.roster.unseen), "unseen", "test").tolist()
        )
        at_once = self._settings.clients_per_round or 1
        diverged = 0
        for start in range(0, len(assignments), at_once):
            for tasks in self._tasks(
                assignments[start : start + at_once], states, Stream.FINE_TUNING, round_index
            ):
                for task, trained in zip(tasks, self._trainer.train(tasks), strict=True):
                    validation, test = trained.after
                    has_worsened = validation.loss > 2 * abs(trained.before.loss)
                    if has_worsened or not math.isfinite(trained.norm + validation.loss):
                        validation = trained.before
                        (test,) = self._trainer.score([task.eval_rows[1]], [task.state], detailed=True)
                        diverged += 1
                    for name, score in (("validation", validation), (next(tests), test)):
                        totals[name] = totals[name].plus(score)
        return dict(totals), diverged

    def _client_scores(
        self, share: tuple[np.ndarray, States], weights: np.ndarray, part: str, *, detailed: bool
    ) -> Iterator[Score]:
        clients, states = share
        self._trainer.receive(weights)
        for shards in self._shards(clients):
            rows = [getattr(shard, part) for shard in shards.values()]
            own = [states.get(str(client), {}) for client in shards] if states else ()
            yield from self._trainer.score(rows, own, detailed=detailed)

    def _shards(self, clients: np.ndarray) -> Iterator[dict[int, Shard]]:
        """Yield these clients' shards, some at a time. The trainer has their rows until the next come."""
        remaining = iter(clients.tolist())
        for rows, split, numbers in self._federation.load(clients):
            self._trainer.use(rows)
            yield {next(remaining): split.shard(number) for number in numbers.tolist()}

    def _tasks(
        self, assignments: Assignments, states: States, stream: Stream, round_index: int
    ) -> Iterator[list[Task]]:
        """Yield their tasks in the same way."""
        configs = iter(self._planner.hyperparameters(assignments))
        for shards in self._shards(assignments.clients):
            tasks = []
            for client, shard in shards.items():
                eval_rows = (
                    (shard.validation, shard.test) if stream is Stream.FINE_TUNING else (shard.validation,)
                )
                rng = stream.rng(self._settings.seed, round_index, client, 0)
                tasks.append(
                    Task.draw(shard.training, eval_rows, next(configs), rng, states.get(str(client)))
                )
            yield tasks
