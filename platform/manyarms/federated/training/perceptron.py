"""Training many clients' perceptrons at once, with one batched matrix product a layer."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyarms.federated.data.federation import Rows
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.stacked import StackedTrainer
from manyarms.federated.training.tasks import PADDING, Task


class PerceptronTrainer(StackedTrainer):
    """Gives the results of `LoopedTrainer` for linear layers with ReLU between, with the same dropout masks.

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
    """Draws each client's masks from its own generator, so the rest of its stack makes no difference."""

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
