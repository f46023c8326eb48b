"""Training many clients' copies of the user's own module at once, with `torch.func.vmap`."""

import logging
import math
import random
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator
from torch import Tensor
from torch.func import functional_call, vmap

from manyarms.federated.data.federation import Federation
from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.training.looped import LoopedTrainer
from manyarms.federated.training.losses import logits_of
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.stacked import StackedTrainer
from manyarms.federated.training.tasks import PADDING, Task, TaskResult
from manyarms_models.seeding import seeded_globals

logger = logging.getLogger(__name__)

# Stacking saves the fixed cost of each call into torch. That stops mattering once one client's step touches
# more numbers than this, in its weights and its activations together.
_MAX_STEP_SIZE = {"cpu": 2**16, "cuda": 2**22}
_MIN_CLIENTS = 3
_TOLERANCE = 1e-3


class VmappedTrainer(StackedTrainer):
    """Stacks the tasks for which that pays, and leaves the rest to a `LoopedTrainer` of the same model."""

    def __init__(self, looped: LoopedTrainer, device: torch.device) -> None:
        self._looped = looped
        trainable = {name: each for name, each in looped.model.named_parameters() if each.requires_grad}
        self._names = list(trainable)
        super().__init__([tuple(each.shape) for each in trainable.values()], _activations(looped), device)

    @classmethod
    def if_it_pays(cls, looped: LoopedTrainer, federation: Federation, device: torch.device) -> Self | None:
        """A trainer for a small module that gives the same results stacked as looped. Otherwise `None`."""
        if looped.weights.trainable > _MAX_STEP_SIZE[device.type]:
            reason = "it is too large to gain by stacking"
        elif federation.is_ragged or looped.objective.criterion is None:
            reason = "its rows differ in length, or its loss takes the model"
        else:
            trainer = cls(looped, device)
            if (reason := trainer._obstacle(federation.split.pooled.training)) == "":
                logger.info("Clients train in stacks.")
                return trainer
        logger.info("Clients train one by one, since the model cannot be stacked: %s.", reason)
        return None

    def use(self, federation: Federation) -> None:
        self._looped.use(federation)

    def receive(self, weights: np.ndarray) -> None:
        super().receive(weights)
        self._looped.receive(weights)

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        stacked = [index for index, task in enumerate(tasks) if self._suits(task)]
        if len(stacked) < _MIN_CLIENTS:
            return self._looped.train(tasks)
        looped = sorted(set(range(len(tasks))) - set(stacked))
        results = dict(zip(stacked, super().train([tasks[index] for index in stacked]), strict=True))
        results.update(zip(looped, self._looped.train([tasks[index] for index in looped]), strict=True))
        return [results[index] for index in range(len(tasks))]

    def _suits(self, task: Task) -> bool:
        step_size = sum(self._sizes) + task.batches.shape[1] * self._row_size
        drops = any(self._looped.dropout.rates(task.hyperparameters.dropout))
        return step_size <= _MAX_STEP_SIZE[self._device.type] and not drops

    def _fit(self, stack: list[Tensor], batches: np.ndarray, tasks: list[Task]) -> None:
        optimizer = ClientOptimizer(stack, self._received, [task.hyperparameters for task in tasks])
        self._looped.dropout.set(0)
        self._looped.model.train()
        try:
            for rows in batches:
                active = int((rows[:, 0] != PADDING).sum())
                weights = [tensor[:active].detach().requires_grad_() for tensor in stack]
                loss = self._losses(weights, rows[:active]).sum()
                optimizer.step(torch.autograd.grad(loss, weights, allow_unused=True))
        finally:
            self._looped.model.eval()

    @torch.no_grad()
    def _measure(self, stack: list[Tensor], rows: np.ndarray) -> np.ndarray:
        counts = (rows != PADDING).sum(axis=1)
        losses = np.where(counts > 0, self._losses(stack, rows).cpu().numpy(), 0) * counts
        return np.stack([losses, np.full(len(rows), math.nan)])

    def _losses(self, stack: list[Tensor], rows: np.ndarray) -> Tensor:
        """Each client's mean loss on its rows. The padding repeats its first row, and counts for nothing."""
        real = rows != PADDING
        batch, y = self._looped.inputs.load(np.where(real, rows, rows[:, :1]))
        output = vmap(self._forward)(stack, batch)
        return self._looped.objective.stacked(output, y, real)

    def _forward(self, weights: list[Tensor], batch: dict[str, Tensor]) -> Any:
        named = dict(zip(self._names, weights, strict=True))
        output = functional_call(self._looped.model, named, *self._looped.inputs.arguments(batch))
        return output if self._looped.objective.is_own else logits_of(output)

    def _obstacle(self, rows: np.ndarray) -> str:
        """Train a few unequal clients both ways, and say what went wrong, if anything did."""
        rng = np.random.default_rng(0)
        chosen = Hyperparameters(lr=0.01, batch_size=6, dropout=0)
        tasks = [Task.draw(rng.choice(rows, n), (rng.choice(rows, n),), chosen, rng) for n in (11, 8, 5)]
        initial = self._looped.weights.read()
        weights = initial.copy()
        weights[: sum(self._sizes)] += rng.normal(0, 0.02, sum(self._sizes))  # a zero may hide a whole branch
        try:
            with seeded_globals(0, self._device), warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")  # vmap has no rule for an op
                self.receive(weights)
                state = self._side_effects()
                stacked = super().train(tasks)
                if state != self._side_effects():
                    return "it draws random numbers, or changes a buffer"
            looped = self._looped.train(tasks)
        except Exception as error:  # whatever it is, the loop either copes or reports it properly
            return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        finally:
            self._looped.receive(initial)
        return "" if all(map(_agree, stacked, looped)) else "a row's output depends on the rest of its batch"

    def _side_effects(self) -> tuple[object, ...]:
        buffers = [buffer.tolist() for buffer in self._looped.model.buffers()]
        return random.getstate(), get_bit_generator().state, torch.get_rng_state().tolist(), buffers


def _agree(stacked: TaskResult, looped: TaskResult) -> bool:
    gap = (stacked.update - looped.update).norm().item()
    same_loss = math.isclose(stacked.before.loss, looped.before.loss, rel_tol=_TOLERANCE / 100, abs_tol=1e-6)
    return same_loss and gap <= _TOLERANCE * looped.norm


def _activations(looped: LoopedTrainer) -> int:
    """How many numbers the backward pass needs for each row of a batch."""

    def saved(rows: int) -> int:
        sizes = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel())
            return tensor.detach()

        with seeded_globals(0), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            looped.objective(looped.model, *looped.inputs.load(np.zeros(rows, int)))
        return sum(sizes)

    return max(1, saved(3) - saved(2))
