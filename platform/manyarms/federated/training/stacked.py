"""Training many clients at once, with their weights stacked along a leading axis."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from manyarms.federated.data.federation import Rows
from manyarms.federated.training.tasks import EVAL_BATCH_SIZE, PADDING, ClientState, Score, Task, TaskResult

# The numbers in one stack's weights, and in any one of its other arrays. On a CPU they should stay in cache.
_STACK_SIZE = {"cpu": 2**19, "cuda": 2**26}
_EVAL_PASS_SIZE = 2**23


class StackedTrainer(ABC):
    """Trains a batch of clients, a stack, at once. A subclass does the forward and backward passes.

    A stack's clients are sorted by their number of steps, so those still training are always the first few.

    Args:
        shapes: Those of the trainable parameters, in the order of the flat weights.
        row_size: About how many numbers one row takes in the widest layer.
        device: Where to compute.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], row_size: int, device: torch.device) -> None:
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        self.row_size = row_size
        self._device = device

    def receive(self, weights: np.ndarray) -> None:
        self._length = len(weights)
        pieces = self._tensor(weights[: sum(self._sizes)].astype(np.float32)).split(self._sizes)
        self._received = [piece.view(1, *shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        results: dict[int, TaskResult] = {}
        for members in self._stacks(tasks):
            results.update(zip(members, self._train([tasks[member] for member in members]), strict=True))
        return [results[index] for index in range(len(tasks))]

    def score(
        self, rows: Sequence[np.ndarray], states: Sequence[ClientState] = (), *, detailed: bool = False
    ) -> list[Score]:
        stack = [received.expand(len(rows), *received.shape[1:]) for received in self._received]
        return self._scores(stack, rows)

    @abstractmethod
    def use(self, rows: Rows) -> None:
        """Make row numbers refer to these rows from now on."""

    @abstractmethod
    def _fit(self, stack: list[Tensor], batches: np.ndarray, tasks: list[Task]) -> None:
        """Train the stack in place. `batches` holds padded row numbers: (steps, clients, batch size)."""

    @abstractmethod
    def _measure(self, stack: list[Tensor], rows: np.ndarray) -> np.ndarray:
        """Sum each client's loss and right answers over padded (clients, rows), as (2, clients)."""

    def _stacks(self, tasks: Sequence[Task]) -> Iterator[list[int]]:
        """Group tasks of one optimiser whose batch sizes are within a factor of two, to limit padding."""
        groups: dict[tuple[str, int], list[int]] = {}
        for index in sorted(range(len(tasks)), key=lambda index: -len(tasks[index].batches)):
            batch_size = 2 ** (tasks[index].batches.shape[1] - 1).bit_length()
            groups.setdefault((tasks[index].hyperparameters.optimizer, batch_size), []).append(index)
        for (_, batch_size), members in groups.items():
            while members:
                steps = len(tasks[members[0]].batches)
                per_client = max(sum(self._sizes), batch_size * steps, batch_size * self.row_size)
                count = max(1, _STACK_SIZE[self._device.type] // per_client)
                yield members[:count]
                members = members[count:]

    def _train(self, tasks: list[Task]) -> list[TaskResult]:
        stack = [received.repeat_interleave(len(tasks), dim=0) for received in self._received]
        eval_rows = list(zip(*(task.eval_rows for task in tasks), strict=True))
        before = self._scores(stack, eval_rows[0])
        batch_size = max(task.batches.shape[1] for task in tasks)
        batches = np.full((len(tasks[0].batches), len(tasks), batch_size), PADDING)
        for client, task in enumerate(tasks):
            batches[: len(task.batches), client, : task.batches.shape[1]] = task.batches
        self._fit(stack, batches, tasks)
        after = zip(*(self._scores(stack, rows) for rows in eval_rows), strict=True)
        updates = torch.empty(len(tasks), self._length, device=self._device)
        *pieces, constants = updates.split([*self._sizes, self._length - sum(self._sizes)], dim=1)
        constants.zero_()
        for now, then, piece in zip(stack, self._received, pieces, strict=True):
            torch.sub(now.view(len(now), -1), then.view(1, -1), out=piece)
        return list(map(TaskResult, before, after, updates, updates.norm(dim=1).tolist()))

    def _scores(self, stack: list[Tensor], rows: Sequence[np.ndarray]) -> list[Score]:
        """Measure each client's model on its own rows."""
        totals = np.zeros((2, len(rows)))
        longest = max(map(len, rows), default=0)
        per_client = max(sum(self._sizes), min(longest, EVAL_BATCH_SIZE) * self.row_size)
        at_once = max(1, _EVAL_PASS_SIZE // per_client)
        for first in range(0, len(rows), at_once):
            own_rows = rows[first : first + at_once]
            for start in range(0, max(map(len, own_rows)), EVAL_BATCH_SIZE):
                parts = [own[start : start + EVAL_BATCH_SIZE] for own in own_rows]
                active = max(client for client, part in enumerate(parts) if len(part)) + 1
                padded = np.full((active, max(map(len, parts))), PADDING)
                for line, part in zip(padded, parts, strict=False):
                    line[: len(part)] = part
                clients = slice(first, first + active)
                totals[:, clients] += self._measure([tensor[clients] for tensor in stack], padded)
        return [
            Score(len(own), loss, correct, len(own))
            for own, (loss, correct) in zip(rows, totals.T.tolist(), strict=True)
        ]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
