"""Training many clients' perceptrons at once, with one batched matrix product a layer."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.messages import Score
from manyarms.jobs.fedex.training.tasks import PADDING, Task, Trained

# The numbers in one stack's weights, and in any one of its other arrays. On a CPU they should stay in cache.
_STACK_SIZE = {"cpu": 2**19, "cuda": 2**26}
_ROWS_A_PASS = 256


class StackedTrainer:
    """It does the sums of `LoopedTrainer` for a `Perceptron`, in another order, with the same dropout masks.

    A stack holds each layer's weights as (clients, outputs, inputs) and its bias as (clients, 1, outputs).
    Its clients are sorted by their number of steps, so those still training are always the first few.
    """

    def __init__(self, hidden: Sequence[int], federation: Federation, device: torch.device) -> None:
        self._x = federation.x.reshape(len(federation.x), -1)
        self._y = federation.y
        self._classifies = federation.classifies
        self._device = device
        widths = [federation.features, *hidden, federation.outputs]
        self._shapes = [shape for a, b in pairwise(widths) for shape in ((b, a), (1, b))]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._widest = max(widths)

    def receive(self, weights: np.ndarray) -> None:
        pieces = torch.from_numpy(weights.astype(np.float32)).to(self._device).split(self._sizes)
        self._received = [piece.view(1, *shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def score(self, rows: np.ndarray) -> Score:
        return self._scores(self._received, [rows])[0]

    def train(self, tasks: Sequence[Task]) -> list[Trained]:
        trained: dict[int, Trained] = {}
        for members in self._stacks(tasks):
            trained.update(zip(members, self._train([tasks[member] for member in members]), strict=True))
        return [trained[index] for index in range(len(tasks))]

    def _stacks(self, tasks: Sequence[Task]) -> Iterator[list[int]]:
        """Tasks whose batch sizes are within a factor of two go together, so that little is padding."""

        def band(index: int) -> int:
            return (tasks[index].batches.shape[1] - 1).bit_length()

        members: list[int] = []
        for index in sorted(range(len(tasks)), key=lambda index: (band(index), -len(tasks[index].batches))):
            if members:
                steps = len(tasks[members[0]].batches)
                size = 2 ** band(index)
                each = max(sum(self._sizes), size * steps, size * self._widest)
                if (
                    band(index) != band(members[0])
                    or each * (len(members) + 1) > _STACK_SIZE[self._device.type]
                ):
                    yield members
                    members = []
            members.append(index)
        if members:
            yield members

    def _train(self, tasks: list[Task]) -> list[Trained]:
        stack = [received.repeat(len(tasks), 1, 1) for received in self._received]
        probes = list(zip(*(task.probes for task in tasks), strict=True))
        before = self._scores(stack, probes[0])
        self._descend(stack, tasks)
        after = zip(*(self._scores(stack, rows) for rows in probes), strict=True)
        updates = torch.empty(len(tasks), sum(self._sizes), device=self._device)
        for now, then, update in zip(stack, self._received, updates.split(self._sizes, dim=1), strict=True):
            torch.sub(now.flatten(1), then.flatten(1), out=update)
        return list(map(Trained, before, after, updates, updates.norm(dim=1).tolist()))

    def _descend(self, stack: list[Tensor], tasks: list[Task]) -> None:
        batches = np.full(
            (len(tasks[0].batches), len(tasks), max(t.batches.shape[1] for t in tasks)), PADDING
        )
        for client, task in enumerate(tasks):
            batches[: len(task.batches), client, : task.batches.shape[1]] = task.batches
        counts = (batches != PADDING).sum(axis=2)  # (steps, clients)
        # Scaled by each client's lr here, every gradient below is already that client's step.
        rates = np.array([task.hyperparameters.lr for task in tasks]) / np.maximum(counts, 1)
        scales = self._tensor((batches != PADDING) * rates[:, :, None]).float().unsqueeze(3)
        optimiser = _Optimiser(stack, self._received, tasks)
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
            error = self._loss_gradient(output, y).mul_(scales[step, :active])
            for layer in reversed(range(len(inputs))):
                own = error
                if layer:
                    error = torch.bmm(error, weights[2 * layer]).mul_(inputs[layer].sign())
                    error = error if (mask := masks[layer - 1]) is None else error.mul_(mask)
                optimiser.step(layer, own, inputs[layer])

    def _loss_gradient(self, output: Tensor, y: Tensor) -> Tensor:
        if self._classifies:
            return output.softmax(dim=2).scatter_(2, y.unsqueeze(2), -1.0, reduce="add")
        return output.sub_(y.view(output.shape)).mul_(2 / output.shape[2])

    def _scores(self, stack: list[Tensor], rows: Sequence[np.ndarray]) -> list[Score]:
        """Each client's score on its own rows."""
        totals = np.zeros((2, len(rows)))
        for start in range(0, max(map(len, rows)), _ROWS_A_PASS):
            parts = [own[start : start + _ROWS_A_PASS] for own in rows]
            active = max(client for client, part in enumerate(parts) if len(part)) + 1
            padded = np.full((active, max(map(len, parts))), PADDING)
            for line, part in zip(padded, parts, strict=False):
                line[: len(part)] = part
            output, y = self._rows(padded)
            for depth, (weight, bias) in enumerate(zip(stack[::2], stack[1::2], strict=True)):
                output = torch.baddbmm(bias[:active], output.relu_() if depth else output, weight[:active].mT)
            if self._classifies:
                losses = functional.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none").view(
                    y.shape
                )
                measured = torch.stack([losses, output.argmax(dim=2) == y])
            else:
                losses = (output - y.view(output.shape)).square().mean(dim=2)
                measured = torch.stack([losses, torch.full_like(losses, math.nan)])
            totals[:, :active] += (
                measured.cpu().numpy().sum(axis=2, dtype=np.float64, where=padded != PADDING)
            )
        return list(map(Score, map(len, rows), *totals.tolist()))

    def _rows(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._tensor(self._x.take(rows, axis=0)).float(), self._tensor(self._y.take(rows, axis=0))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


class _Optimiser:
    """SGD for a stack, with the lr inside the velocity: u ← m u + lr (g + wd y + μ (y − x)); y ← y − u."""

    def __init__(self, stack: list[Tensor], received: list[Tensor], tasks: list[Task]) -> None:
        def column(values: list[float]) -> Tensor | None:
            return torch.tensor(values, device=stack[0].device).view(-1, 1, 1) if any(values) else None

        chosen = [task.hyperparameters for task in tasks]
        self._stack = stack
        self._received = received
        self._momentum = column([each.momentum for each in chosen])
        self._decay = column([each.lr * each.weight_decay for each in chosen])
        self._pull = column([each.lr * each.mu for each in chosen])
        self._velocities = [] if self._momentum is None else [torch.zeros_like(tensor) for tensor in stack]

    def step(self, layer: int, error: Tensor, inputs: Tensor) -> None:
        """`error` is lr times the gradient at the layer's outputs, for the clients still training."""
        active = len(error)
        for index in (2 * layer, 2 * layer + 1):
            weights = self._stack[index][:active]
            # Without momentum the step goes straight into the weights, which saves two passes over them.
            target = weights
            sign = -1
            if self._momentum is not None:
                target = self._velocities[index][:active].mul_(self._momentum[:active])
                sign = 1
            drift = None if self._pull is None else weights - self._received[index]
            if self._decay is not None:
                target.addcmul_(weights, self._decay[:active], value=sign)
            if self._pull is not None and drift is not None:
                target.addcmul_(drift, self._pull[:active], value=sign)
            if index % 2:
                target.add_(error.sum(dim=1, keepdim=True), alpha=sign)
            else:
                target.baddbmm_(error.mT, inputs, alpha=sign)
            if target is not weights:
                weights.sub_(target)


class _Dropout:
    """Each client's masks come from its own generator, so its neighbours in the stack make no difference."""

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
