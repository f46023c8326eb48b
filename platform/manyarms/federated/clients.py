"""The clients as the server sees them: a pool of workers that simulates them within their memory."""

import heapq
import resource
import socket
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np
import psutil
import torch

from manyarms.distributed.actors import ActorPool
from manyarms.errors import SettingError
from manyarms.federated.data.federation import Federation
from manyarms.federated.settings import FedExSettings
from manyarms.federated.streams import Stream
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.tasks import Score
from manyarms.federated.training.weights import copy_of
from manyarms.federated.worker import Assignments, ClientWorker, Planner, States
from manyarms_models.federated.aggregation import Reports
from manyarms_models.federated.fedex import ArmSampler

# From this many clients per worker, the workers' loads even out whichever arms are drawn.
_CLIENTS_PER_WORKER_TO_DRAW = 32
_VALIDATION_STEPS = 2
_BYTES_PER_WEIGHT = 4
_WORKING_COPIES = 4  # as received in float64 and in float32, and in training


class ClientPool:
    """Distributes the clients among the workers, and gathers their reports.

    Attributes:
        states: What the clients keep between rounds. The server holds it, so any worker can simulate any
            client.
    """

    def __init__(self, settings: FedExSettings, federation: Federation, local: LoopedTrainer) -> None:
        self.states: States = {}
        self.planner = Planner(settings, federation.roster.training_rows)
        self._roster = federation.roster
        self._has_deadline = settings.availability.deadline is not None
        self._averages_by_rows = settings.aggregate == "mean" and settings.privacy is None
        is_single = all(each.dtype == torch.float32 for each in local.weights.received)
        self._sent = partial(np.asarray, dtype=np.float32 if is_single else np.float64)
        objects = {key: each for key, each in settings.code.objects.items() if key != "data.factory"}
        if settings.workers and "model.factory" in objects:  # send it without the weights that Ray shares
            stand_ins = {name: torch.empty(0, dtype=t.dtype) for name, t in local.frozen.tensors.items()}
            bare = copy_of(local.model, lambda name, _: stand_ins.get(name))
            objects["model.factory"] = lambda: bare
        model = None if settings.workers else local.model
        build = partial(ClientWorker, settings.with_objects(objects), federation, model, local.frozen)
        self._pool = ActorPool.of_workers(build, settings.resources(), "FedExClients")

    def draw(self, sampler: ArmSampler) -> Assignments:
        """Assign arms to the clients, leaving the draw to the workers where possible.

        The server draws the arms now only if it must know how long each client will train: to balance a few
        clients among the workers, or to tell which clients miss a deadline.
        """
        are_few = len(sampler.clients) < _CLIENTS_PER_WORKER_TO_DRAW * self._pool.size
        if not self.planner.varies_lengths or not (are_few or self._has_deadline):
            return Assignments(sampler.clients, sampler)
        if are_few:
            return Assignments(sampler.clients, sampler.draw())
        shares = [sampler[each] for each in np.array_split(np.arange(len(sampler.clients)), self._pool.size)]
        return Assignments(sampler.clients, np.concatenate(self._pool.scatter(ClientWorker.draw, shares)))

    def train(
        self,
        weights: np.ndarray,
        assignments: Assignments,
        round_index: int,
        stream: Stream = Stream.TRAINING,
    ) -> tuple[np.ndarray, Reports]:
        """Train the clients, and return their arms and reports. Only real training changes client states.

        The row-weighted mean update comes back with the reports. A round needs a second exchange only if
        it combines the updates in another way, as when the norm guard has dropped one.
        """
        rows = self._roster.training_rows[assignments.clients]
        self._expected = rows / (rows.sum() or 1) * self._averages_by_rows
        self._places = self._balance(assignments)
        shares = [
            (each := assignments[places], self._states_of(each.clients), self._expected[places])
            for places in self._places
        ]
        self._trained = self._pool.scatter_sum(
            ClientWorker.train, shares, self._sent(weights), round_index, stream
        )
        if stream is Stream.TRAINING:
            self.states |= self._trained.states
        figures = self._trained.figures[np.concatenate(self._places).argsort()]
        reports, arms = np.hsplit(figures, [len(Reports._fields)])
        return arms.astype(np.int64), Reports(*reports.T)

    def weighted_sum(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the weighted sum of the latest updates. Each worker sums its own clients' updates."""
        total = self._trained.weighted_sum
        if not np.array_equal(coefficients, self._expected):
            shares = [coefficients[each] for each in self._places]
            total = self._pool.scatter_sum(ClientWorker.weighted_sum, shares)
        return np.asarray(total, np.float64)

    def updates(self, accepted: np.ndarray) -> np.ndarray:
        """Fetch the latest updates that the mask `accepted` selects, as (clients, weights), in any order."""
        answers = self._pool.scatter(ClientWorker.updates, [accepted[each] for each in self._places])
        return np.stack([update for answer in answers for update in answer])

    def validate(self, weights: np.ndarray, clients: np.ndarray) -> np.ndarray:
        """Measure each client's validation loss with these weights; NaN if it has no validation rows."""
        answers = self._pool.scatter(ClientWorker.validate, self._dealt(clients), self._sent(weights))
        return np.concatenate(answers)

    def test(self, weights: np.ndarray, clients: np.ndarray) -> list[Score]:
        """Measure each client on its own test rows."""
        answers = self._pool.scatter(ClientWorker.test, self._dealt(clients), self._sent(weights))
        return [score for answer in answers for score in answer]

    def score(self, weights: np.ndarray) -> dict[str, Score]:
        """Measure the model on each set of held-out rows."""
        shares = [slice(worker, None, self._pool.size) for worker in range(self._pool.size)]
        personal = {
            key: {"personal": state["personal"]} for key, state in self.states.items() if "personal" in state
        }
        return self._totals(self._pool.scatter(ClientWorker.score, shares, self._sent(weights), personal))

    def fine_tune(
        self, weights: np.ndarray, assignments: Assignments, round_index: int
    ) -> tuple[dict[str, Score], int]:
        """Fine-tune a copy of the model on each client.

        Return the held-out scores of those copies, and the number of clients that diverged.
        """
        shares = [
            (each := assignments[share], self._states_of(each.clients))
            for share in self._balance(assignments)
        ]
        answers = self._pool.scatter(ClientWorker.fine_tune, shares, self._sent(weights), round_index)
        return self._totals([scores for scores, _ in answers]), sum(diverged for _, diverged in answers)

    def capacities(self) -> "list[Capacity]":
        """Ask each worker how much memory it has."""
        return self._pool.broadcast(Capacity.here)

    def hosts(self) -> list[str]:
        return self._pool.hosts()

    def close(self) -> None:
        self._pool.close()

    def _states_of(self, clients: np.ndarray) -> States:
        keys = map(str, clients) if self.states else ()
        return {key: self.states[key] for key in keys if key in self.states}

    def _dealt(self, clients: np.ndarray) -> list[tuple[np.ndarray, States]]:
        return [(share, self._states_of(share)) for share in np.array_split(clients, self._pool.size)]

    def _totals(self, answers: list[dict[str, Score]]) -> dict[str, Score]:
        return {
            name: reduce(Score.plus, (each.get(name, Score()) for each in answers))
            for name in self._roster.held_out_rows
        }

    def _balance(self, assignments: Assignments) -> list[np.ndarray]:
        """Split the assignments' indices among the workers, longest task first to the least loaded worker.

        Load is counted in training steps rather than in seconds, so that runs are reproducible.
        """
        steps = self.planner.lengths(assignments)[0] + _VALIDATION_STEPS
        order = np.argsort(-steps, kind="stable")
        shares: list[list[int]] = [[] for _ in range(self._pool.size)]
        loads = [(0, worker) for worker in range(self._pool.size)]
        for place, cost in zip(order.tolist(), steps[order].tolist(), strict=True):
            load, worker = loads[0]
            shares[worker].append(place)
            heapq.heapreplace(loads, (load + cost, worker))
        return [np.array(share, np.int64) for share in shares]


class Capacity(NamedTuple):
    """The memory that one worker can count on, in bytes."""

    host: str
    shared: int
    """The machine's total memory, which all workers on it share."""
    own: float
    """The memory left under this process's address-space limit."""

    @classmethod
    def here(cls, _worker: object = None) -> Self:
        """Measure the memory available to this process."""
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        own = float("inf") if limit == resource.RLIM_INFINITY else limit - psutil.Process().memory_info().vms
        return cls(socket.gethostname(), psutil.virtual_memory().total, own)


def require_room(workers: Sequence[Capacity], clients_per_round: int, weights: int, row_numbers: int) -> None:
    """Raise `SettingError` unless each worker can hold its share of a round.

    Args:
        workers: Each worker's memory.
        clients_per_round: How many clients the workers simulate between them in a round.
        weights: The number of weights in the model.
        row_numbers: How many rows all of a round's batches hold together.
    """
    copies = -(-clients_per_round // len(workers)) + _WORKING_COPIES
    updates = _BYTES_PER_WEIGHT * weights * copies
    batches = 8 * row_numbers // len(workers)
    for worker in workers:
        room = min(worker.own, worker.shared / sum(other.host == worker.host for other in workers))
        if updates + batches <= room:
            continue
        need = f"{(updates + batches) / 2**30:,.1f} GiB in a worker that has {room / 2**30:,.1f} GiB"
        if batches > updates:
            raise SettingError("train", f"a round's batches would take {need}. Use fewer epochs or steps.")
        raise SettingError(
            "clients_per_round",
            f"{clients_per_round:,} updates of {weights:,} weights would take {need}. "
            "Use fewer clients a round, a smaller model, or workers on more machines.",
        )
