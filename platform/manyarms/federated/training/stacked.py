"""Training many clients at once, with their weights stacked along a leading axis."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyarms.federated.data.federation import Rows
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.tasks import EVAL_BATCH_SIZE, PADDING, ClientState, Score, Task, TaskResult

# The most elements in one stack's weights, or in any other of its arrays. On a CPU they should fit in cache.
_STACK_SIZE = {"cpu": 2**19, "cuda": 2**26}
_EVAL_PASS_SIZE = 2**23


class StackedTrainer(ABC):
    """Trains a batch of clients, called a stack, at once. Subclasses do the forward and backward passes.

    A stack's clients are sorted by their number of steps, so those still training are always the first few.

    Args:
        shapes: The shapes of the trainable parameters, in the order of the flat weights.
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
        """Sum each client's loss and correct predictions over padded (clients, rows), as (2, clients)."""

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


class PerceptronTrainer(StackedTrainer):
    """Trains stacked ReLU perceptrons, with the same results and dropout masks as `LoopedTrainer`.

    A stack holds each layer's weights as (clients, outputs, inputs) and its bias as (clients, 1, outputs).
    """

    def __init__(self, widths: Sequence[int], rows: Rows, device: torch.device) -> None:
        shapes = [shape for a, b in pairwise(widths) for shape in ((b, a), (1, b))]
        super().__init__(shapes, max(widths), device)
        self._classifies = rows.classifies
        self.use(rows)

    def use(self, rows: Rows) -> None:
        self._x = np.asarray(rows.x).reshape(len(rows.x), -1)
        self._y = np.asarray(rows.y)

    def _fit(self, stack: list[Tensor], batches: np.ndarray, tasks: list[Task]) -> None:
        chosen = [task.hyperparameters for task in tasks]
        counts = (batches != PADDING).sum(axis=2)  # (steps, clients)
        # Plain SGD scales the errors by lr and subtracts their products in place, with no gradient stored.
        fused = all(each.is_plain_sgd for each in chosen)
        rates = np.array([each.lr if fused else 1 for each in chosen]) / np.maximum(counts, 1)
        scales = self._tensor((batches != PADDING) * rates[:, :, None]).float().unsqueeze(3)
        optimizer = ClientOptimizer(stack, self._received, chosen)
        dropout = _Dropout(tasks)

        for step, active in enumerate((counts > 0).sum(axis=1).tolist()):
            weights = [tensor[:active] for tensor in stack]
            x, y = self._rows(batches[step, :active])
            inputs = [x]
            masks = []
            for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                hidden = torch.baddbmm(bias, inputs[-1], weight.mT).relu_()
                masks.append(dropout.mask(hidden, counts[step, :active]))
                inputs.append(hidden if masks[-1] is None else hidden.mul_(masks[-1]))
            output = torch.baddbmm(weights[-1], inputs[-1], weights[-2].mT)
            errors = [self._loss_gradient(output, y).mul_(scales[step, :active])]
            for layer in reversed(range(1, len(inputs))):
                error = torch.bmm(errors[0], weights[2 * layer]).mul_(inputs[layer].sign())
                errors.insert(0, error if (mask := masks[layer - 1]) is None else error.mul_(mask))
            gradients = []
            for weight, bias, error, below in zip(weights[::2], weights[1::2], errors, inputs, strict=True):
                if fused:
                    weight.baddbmm_(error.mT, below, alpha=-1)
                    bias.sub_(error.sum(dim=1, keepdim=True))
                else:
                    gradients += [torch.bmm(error.mT, below), error.sum(dim=1, keepdim=True)]
            if gradients:
                optimizer.step(gradients)

    def _loss_gradient(self, output: Tensor, y: Tensor) -> Tensor:
        if self._classifies:
            return output.softmax(dim=2).scatter_(2, y.unsqueeze(2), -1.0, reduce="add")
        return output.sub_(y.view(output.shape)).mul_(2 / output.shape[2])

    def _measure(self, stack: list[Tensor], rows: np.ndarray) -> np.ndarray:
        output, y = self._rows(rows)
        for depth, (weight, bias) in enumerate(zip(stack[::2], stack[1::2], strict=True)):
            output = torch.baddbmm(bias, output.relu_() if depth else output, weight.mT)
        if self._classifies:
            losses = functional.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none").view(
                y.shape
            )
            measured = torch.stack([losses, (output.argmax(dim=2) == y) & ~losses.isnan()])
        else:
            losses = (output - y.view(output.shape)).square().mean(dim=2)
            measured = torch.stack([losses, torch.full_like(losses, math.nan)])
        return measured.cpu().numpy().sum(axis=2, dtype=np.float64, where=rows != PADDING)

    def _rows(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._tensor(self._x.take(rows, axis=0)).float(), self._tensor(self._y.take(rows, axis=0))


class _Dropout:
    """Draws each client's dropout masks from its own generator, independently of the other clients."""

    def __init__(self, tasks: list[Task]) -> None:
        self._streams = {
            client: (1 - rate, torch.Generator().manual_seed(task.seed))
            for client, task in enumerate(tasks)
            if (rate := task.hyperparameters.dropout)
        }

    def mask(self, hidden: Tensor, rows: np.ndarray) -> Tensor | None:
        if not self._streams:
            return None
        mask = torch.ones(hidden.shape)
        for client, count in enumerate(rows.tolist()):
            if client in self._streams:
                kept, generator = self._streams[client]
                mask[client, :count].bernoulli_(kept, generator=generator).div_(kept)
        return mask.to(hidden.device)
