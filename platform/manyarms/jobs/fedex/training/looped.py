"""Training any torch model, one client after another."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import InputError, SettingError
from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.messages import Score
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.jobs.fedex.training.losses import accuracy, build_loss
from manyarms.jobs.fedex.training.models import build_model
from manyarms.jobs.fedex.training.tasks import PADDING, Task, Trained
from manyarms.jobs.fedex.training.weights import FlatWeights
from manyarms_models.seeding import seed_globals, seeded_globals

_ROWS_A_PASS = 512


class LoopedTrainer:
    def __init__(self, settings: FedExSettings, federation: Federation, device: torch.device) -> None:
        self._federation = federation
        self._device = device
        self._own_loss = settings.model.loss is not None
        with seeded_globals(settings.seed):
            model = build_model(settings.model, settings.folder, federation.features, federation.outputs)
            self.model = model.to(device)
            self._loss = build_loss(settings.model.loss, settings.folder, device)
            self._check_model()
        self.weights = FlatWeights(self.model)
        modules = list(self.model.modules())
        self.dropouts = {m: m.p for m in modules if isinstance(m, nn.modules.dropout._DropoutNd)}
        self._normalises_batches = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in modules)

    def receive(self, weights: np.ndarray) -> None:
        self.weights.write(weights)

    def score(self, rows: np.ndarray) -> Score:
        with seeded_globals(0, self._device):  # a model may draw even when it only predicts
            return self._score(rows)

    def train(self, tasks: Sequence[Task]) -> list[Trained]:
        with seeded_globals(0, self._device):
            return [self._train(task) for task in tasks]

    def _train(self, task: Task) -> Trained:
        seed_globals(task.seed, self._device)
        before = self._score(task.probes[0])
        self._descend(task)
        after = tuple(map(self._score, task.probes))
        update = self.weights.change()
        trainable = self.weights.trainable
        self.weights.undo()
        intact = trainable == len(update) or update[trainable:].isfinite().all()
        return Trained(before, after, update, update[:trainable].norm().item() if intact else math.nan)

    def _descend(self, task: Task) -> None:
        chosen = task.hyperparameters
        parameters = self.weights.parameters
        self.model.train()
        for module, own_rate in self.dropouts.items():
            module.p = own_rate if chosen.dropout is None else chosen.dropout
        velocities: dict[int, Tensor] = {}
        for batch in self._batches(task):
            loss = self._loss(self.model, *self._tensors(batch))[0]
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            # torch.optim.SGD would do this, but takes seconds to import and costs more than a small step.
            for index, gradient in enumerate(gradients):
                if gradient is None:
                    continue
                weight = parameters[index].detach()
                if chosen.mu:
                    gradient = (weight - self.weights.received[index]).mul_(chosen.mu).add_(gradient)
                if chosen.weight_decay:
                    gradient = (weight * chosen.weight_decay).add_(gradient)
                if chosen.momentum and index in velocities:
                    gradient = velocities[index].mul_(chosen.momentum).add_(gradient)
                elif chosen.momentum:
                    velocities[index] = gradient.clone()
                weight.add_(gradient, alpha=-chosen.lr)
        self.model.eval()

    def _batches(self, task: Task) -> Iterator[np.ndarray]:
        waiting = None
        for padded in task.batches:
            batch = padded[padded != PADDING] if padded[-1] == PADDING else padded
            batch = batch if waiting is None else np.concatenate([waiting, batch])
            waiting = None
            if len(batch) == 1 and self._normalises_batches:
                waiting = batch  # batch norm cannot train on a single row, so it joins the next batch
            else:
                yield batch

    def _score(self, rows: np.ndarray) -> Score:
        total = Score()
        for start in range(0, len(rows), _ROWS_A_PASS):
            x, y = self._tensors(rows[start : start + _ROWS_A_PASS])
            with torch.set_grad_enabled(self._own_loss):  # it may hold a gradient penalty
                loss, output = self._loss(self.model, x, y)
            total += Score(len(y), loss.item() * len(y), accuracy(output, y) * len(y))
        return total

    def _tensors(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        x = self._federation.x[rows]
        y = self._federation.y[rows]
        return torch.from_numpy(x).to(self._device), torch.from_numpy(y).to(self._device)

    def _check_model(self) -> None:
        """One pass shows that the model and the loss fit the data, and gives lazy modules their weights."""
        x, y = self._tensors(np.arange(2) % len(self._federation.y))
        self.model.eval()
        try:
            if not self._own_loss:
                self._check_outputs(x, y)
            loss = self._loss(self.model, x, y)[0]
        except InputError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            rows = (
                f"{x.dtype} inputs of shape {tuple(x.shape)} and {y.dtype} targets of shape {tuple(y.shape)}"
            )
            raise SettingError("model", f"it fails on {rows}: {error}") from None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise SettingError("model.loss", "it must give the batch's mean loss, as a tensor of one number.")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise SettingError("model", "it has no parameters to train.")
        if not loss.requires_grad:
            raise SettingError("model.loss", "it is detached from the model, so nothing could be learnt.")

    def _check_outputs(self, x: Tensor, y: Tensor) -> None:
        wanted = (*y.shape, self._federation.outputs) if self._federation.classifies else tuple(y.shape)
        for member in self.model.values() if type(self.model) is nn.ModuleDict else [self.model]:
            output = member(x)
            shape = tuple(output.shape) if isinstance(output, Tensor) else (type(output).__name__,)
            # A model may know of classes that no client has.
            wider = (
                self._federation.classifies and shape[:-1] == wanted[:-1] and output.shape[-1] > wanted[-1]
            )
            if shape not in (wanted, None if self._federation.classifies else (*wanted, 1)) and not wider:
                raise SettingError(
                    "model",
                    f"for 2 rows it gives {shape}; it must give a tensor of shape {wanted}, "
                    "or come with a model.loss of its own.",
                )
