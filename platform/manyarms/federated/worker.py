"""What a round asks of its clients, and the worker that simulates them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import as_setting_error
from manyarms.federated.data.federation import Federation, Shard
from manyarms.federated.hyperparameters import Hyperparameters, sets_length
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

_CACHED_CONFIGS = 2**14

States = dict[str, ClientState]
"""The states of the clients that have one, keyed by the client's number as a string."""


@dataclass(frozen=True)
class Assignments:
    """Which clients are to train, and with which of the space's choices."""

    clients: np.ndarray
    arms: np.ndarray | ArmSampler
    """The arms as an array (clients, factors), or a sampler from which the workers draw them."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Hyperparameter values that override those of every client."""
    lr_factor: float = 1.0

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, clients=self.clients[chosen], arms=self.arms[chosen])

    def using(self, optimizer: str, lr: float) -> Self:
        """Return a copy in which every client trains with this optimiser and rate."""
        return replace(self, overrides={"optimizer": optimizer, "lr": lr})


class Planner:
    """Turns arms into hyperparameters. The server and every worker each hold a planner."""

    def __init__(self, settings: FedExSettings, training_rows: np.ndarray) -> None:
        space = SearchSpace(settings.search_space)
        defaults = settings.client_defaults
        self._training_rows = training_rows
        self._config = lru_cache(_CACHED_CONFIGS)(lambda arms: defaults.varied(space.config(arms)))
        self._sets_length = [any(map(sets_length, factor.choices)) for factor in space.factors]
        self._sizes = np.where(self._sets_length, space.sizes, 1).tolist()
        self.varies_lengths = max(self._sizes) > 1

    def lengths(self, assignments: Assignments) -> tuple[np.ndarray, np.ndarray]:
        """Return each client's number of steps and batch size.

        If arms are not yet drawn, use the likeliest.
        """
        arms = assignments.arms.likeliest() if isinstance(assignments.arms, ArmSampler) else assignments.arms
        arms = arms * self._sets_length
        codes = np.ravel_multi_index(tuple(arms.T), self._sizes)
        rows = self._training_rows[assignments.clients]
        steps, batch_sizes = np.empty((2, len(rows)), np.int64)
        for first in np.unique(codes, return_index=True)[1]:
            config = self._config(tuple(arms[first].tolist()))
            alike = codes == codes[first]
            steps[alike] = config.local_steps(rows[alike])
            batch_sizes[alike] = rows[alike].clip(max=config.batch_size)
        return steps, batch_sizes

    def hyperparameters(self, assignments: Assignments) -> list[Hyperparameters]:
        """Return each client's hyperparameters."""
        chosen = list(map(tuple, np.asarray(assignments.arms).tolist()))
        configs = {}
        for arms in set(chosen):
            config = self._config(arms)
            changes = {"lr": assignments.lr_factor * config.lr} | assignments.overrides
            configs[arms] = config.model_copy(update=changes)
        return [configs[arms] for arms in chosen]


@dataclass(frozen=True)
class Trained:
    """The results of training some clients. Adding two workers' results concatenates them in order."""

    figures: np.ndarray  # for each client, the fields of `Reports` and then its arms
    states: States
    weighted_sum: np.ndarray | float

    def __add__(self, other: "Trained") -> "Trained":
        figures = np.concatenate([self.figures, other.figures])
        with np.errstate(all="ignore"):  # a client may have diverged
            return Trained(figures, self.states | other.states, self.weighted_sum + other.weighted_sum)

    def __radd__(self, _zero: int) -> Self:
        return self


class ClientWorker:
    """Simulates any client. A client's result depends only on the seed, the round, its number and its state.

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
        is_custom = settings.model.loss or settings.evaluation.metric or settings.personal or settings.client
        is_flat = federation.rows.y.ndim == 1 or not federation.rows.classifies
        if (
            settings.model.kind in ("linear", "mlp")
            and is_flat
            and not (is_custom or federation.rows.originals)
        ):
            widths = [federation.dimensions.features, *(settings.model.hidden or []), federation.outputs]
            self._trainer = PerceptronTrainer(widths, federation.rows, device)
        else:
            looped = LoopedTrainer(settings, federation, device, model, frozen)
            self._trainer = fastest_trainer(looped, federation, device)
        self._updates: list[Tensor] = []

    def draw(self, sampler: ArmSampler) -> np.ndarray:
        """Draw the arms of the sampler's clients."""
        return sampler.draw()

    def train(
        self,
        share: tuple[Assignments, States, np.ndarray],
        weights: np.ndarray,
        round_index: int,
        stream: Stream,
    ) -> Trained:
        """Train each client from `weights`, and add up their updates with the coefficients in `share`.

        The updates are kept on this worker, in case the server then asks for other coefficients.
        """
        assignments, states, coefficients = share
        arms = assignments.arms.draw() if isinstance(assignments.arms, ArmSampler) else assignments.arms
        self._trainer.receive(weights)
        self._updates = []
        batches = self._tasks(replace(assignments, arms=arms), states, stream, round_index)
        results = [result for tasks in batches for result in self._trainer.train(tasks)]
        self._updates = [result.update for result in results]
        unit = self._loss_unit
        figures = [
            (each.before.mean_loss(unit), each.after[0].mean_loss(unit), each.norm) for each in results
        ]
        before, after, norm = np.reshape(figures, (-1, 3)).T
        after[~np.isfinite(norm)] = norm[~np.isfinite(norm)] = math.nan
        training_rows, validation_rows, _ = self._federation.roster.counts[assignments.clients].T
        reports = Reports(before, after, validation_rows, training_rows, norm)
        pairs = zip(assignments.clients.tolist(), results, reports.diverged, strict=True)
        states = {str(client): each.state for client, each, diverged in pairs if each.state and not diverged}
        return Trained(np.column_stack([*reports, arms]), states, self.weighted_sum(coefficients))

    def weighted_sum(self, coefficients: np.ndarray) -> np.ndarray | float:
        """Return the weighted sum of the latest `train`'s updates. A coefficient of 0 skips an update."""
        if not coefficients.any():
            return 0.0
        total = torch.zeros_like(self._updates[0])
        for update, coefficient in zip(self._updates, coefficients.tolist(), strict=True):
            if coefficient:
                total.add_(update, alpha=coefficient)
        return total.cpu().numpy()

    def updates(self, accepted: np.ndarray) -> list[np.ndarray]:
        """Return the latest `train`'s updates that the mask `accepted` selects."""
        return [update.cpu().numpy() for update in compress(self._updates, accepted)]

    def validate(self, share: tuple[np.ndarray, States], weights: np.ndarray) -> np.ndarray:
        """Measure each client's validation loss with these weights."""
        scores = self._client_scores(share, weights, "validation", detailed=False)
        return np.array([score.mean_loss(self._loss_unit) for score in scores])

    def test(self, share: tuple[np.ndarray, States], weights: np.ndarray) -> list[Score]:
        """Measure each client on its own test rows."""
        scores = self._client_scores(share, weights, "test", detailed=True)
        return [score._replace(outputs=()) for score in scores]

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
        self._updates = []
        totals: dict[str, Score] = defaultdict(Score)
        is_unseen = iter(np.isin(assignments.clients, self._federation.roster.unseen))
        at_once = self._settings.clients_per_round or 1
        diverged = 0
        for start in range(0, len(assignments), at_once):
            some = assignments[start : start + at_once]
            for tasks in self._tasks(some, states, Stream.FINE_TUNING, round_index):
                for task, trained in zip(tasks, self._trainer.train(tasks), strict=True):
                    validation, test = trained.after
                    has_worsened = validation.loss > 2 * abs(trained.before.loss)
                    if has_worsened or not math.isfinite(trained.norm + validation.loss):
                        validation = trained.before
                        (test,) = self._trainer.score([task.eval_rows[1]], [task.state], detailed=True)
                        diverged += 1
                    for name, score in (
                        ("validation", validation),
                        ("unseen" if next(is_unseen) else "test", test),
                    ):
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
        """Yield these clients' shards in groups, after giving each group's rows to the trainer."""
        remaining = iter(clients.tolist())
        for rows, split, numbers in self._federation.load(clients):
            self._trainer.use(rows)
            yield {next(remaining): split.shard(number) for number in numbers.tolist()}

    def _tasks(
        self, assignments: Assignments, states: States, stream: Stream, round_index: int
    ) -> Iterator[list[Task]]:
        """Yield the clients' tasks in groups, after giving each group's rows to the trainer."""
        configs = iter(self._planner.hyperparameters(assignments))
        for shards in self._shards(assignments.clients):
            tasks = []
            for client, shard in shards.items():
                eval_rows = (shard.validation, shard.test)[: 2 if stream is Stream.FINE_TUNING else 1]
                rng = stream.rng(self._settings.seed, round_index, client, 0)
                state = states.get(str(client))
                tasks.append(Task.draw(shard.training, eval_rows, next(configs), rng, state))
            yield tasks
