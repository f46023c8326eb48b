"""Training any torch model, one client after another."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import InputError, SettingError
from manyarms.federated.data.federation import Federation
from manyarms.federated.messages import Score
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.accuracy import Accuracy
from manyarms.federated.training.inputs import Batch, ModelInputs
from manyarms.federated.training.losses import Objective, load_loss, logits_of
from manyarms.federated.training.models import DropoutRates, build_model
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.tasks import EVAL_BATCH_SIZE, PADDING, Task, TaskResult
from manyarms.federated.training.weights import FlatWeights
from manyarms_models.seeding import seed_globals, seeded_globals


class LoopedTrainer:
    """The `Trainer` that suits every model. Building one checks that the model and the loss fit the data."""

    def __init__(self, settings: FedExSettings, federation: Federation, device: torch.device) -> None:
        self._federation = federation
        self._device = device
        self._keeps_outputs = settings.evaluation.metric is not None
        with seeded_globals(settings.seed):
            self.model = build_model(settings.model, settings.folder, federation.dimensions).to(device).eval()
            self.inputs = ModelInputs(self.model, federation, device)
            self.objective = Objective(load_loss(settings.model.loss, settings.folder), self.inputs, device)
            batch, y = self.inputs.load(np.arange(2) % len(federation.y))
            self._check_model(batch, y)
            classes = max(2, federation.outputs) if federation.classifies else None
            self.accuracy = Accuracy(self.objective, self.model, batch, y, classes)
        self.weights = FlatWeights(self.model)
        self.dropout = DropoutRates(self.model)
        self._has_batch_norm = any(
            isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.model.modules()
        )

    def use(self, federation: Federation) -> None:
        self._federation = federation
        self.inputs.use(federation)

    def receive(self, weights: np.ndarray) -> None:
        self.weights.write(weights)

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        with seeded_globals(0, self._device):
            return [self._train(task) for task in tasks]

    def validate(self, rows: Sequence[np.ndarray]) -> list[Score]:
        scores = []
        with seeded_globals(0, self._device):  # a model may draw even when it only predicts
            for own in rows:
                seed_globals(0, self._device)
                scores.append(self._score(own, detailed=False))
        return scores

    def score(self, rows: np.ndarray) -> Score:
        with seeded_globals(0, self._device):
            return self._score(rows, detailed=True)

    def _train(self, task: Task) -> TaskResult:
        seed_globals(task.seed, self._device)
        before = self._score(task.eval_rows[0], detailed=task.is_fine_tuning)
        self._fit(task)
        after = tuple(self._score(rows, detailed=task.is_fine_tuning) for rows in task.eval_rows)
        update = self.weights.change()
        trainable = self.weights.trainable
        self.weights.undo()
        finite = trainable == len(update) or update[trainable:].isfinite().all()
        return TaskResult(before, after, update, update[:trainable].norm().item() if finite else math.nan)

    def _fit(self, task: Task) -> None:
        parameters = self.weights.parameters
        stack_of_one = [parameter.detach()[None] for parameter in parameters]
        optimizer = ClientOptimizer(stack_of_one, self.weights.received, [task.hyperparameters])
        self.dropout.set(task.hyperparameters.dropout)
        self.model.train()
        for rows in self._batches(task):
            loss = self.objective(self.model, *self.inputs.load(rows))[0]
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            optimizer.step([None if each is None else each.to_dense()[None] for each in gradients])
        self.model.eval()

    def _batches(self, task: Task) -> Iterator[np.ndarray]:
        waiting = None
        for padded in task.batches:
            batch = padded[padded != PADDING] if padded[-1] == PADDING else padded
            batch = batch if waiting is None else np.concatenate([waiting, batch])
            waiting = None
            if len(batch) == 1 and self._has_batch_norm:
                waiting = batch  # batch norm cannot train on a single row, so it joins the next batch
            else:
                yield batch

    def _score(self, rows: np.ndarray, *, detailed: bool) -> Score:
        total = Score()
        for start in range(0, len(rows), EVAL_BATCH_SIZE):
            part = rows[start : start + EVAL_BATCH_SIZE]
            batch, y = self.inputs.load(part)
            with torch.set_grad_enabled(self.objective.is_own):  # it may hold a gradient penalty
                if detailed:
                    loss, output, correct, labels = self.accuracy.measure(self.model, batch, y)
                    outputs = (
                        ((part, self._as_array(output, batch), self._federation.y[part]),)
                        if self._keeps_outputs
                        else ()
                    )
                    total += Score(len(y), loss.item() * len(y), correct, labels, outputs)
                else:
                    total += Score(len(y), self.objective(self.model, batch, y)[0].item() * len(y))
        return total

    def _as_array(self, output: Any, batch: Batch) -> np.ndarray:
        """The predictions that a metric gets. Of several outputs, those are the first."""
        output = logits_of(self.inputs.call(self.model, batch) if output is None else output)
        output = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(output, Tensor):
            raise SettingError(
                "evaluation.metric", f"it needs a tensor, not the model's {type(output).__name__}."
            )
        return output.detach().cpu().numpy()

    def _check_model(self, batch: Batch, y: Tensor) -> None:
        """One pass shows that the model and the loss fit the data, and gives lazy modules their weights."""
        try:
            if not self.objective.is_own:
                self._check_outputs(batch, y)
            loss = self.objective(self.model, batch, y)[0]
        except InputError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            rows = f"{self._describe(batch)} and {y.dtype} targets of shape {tuple(y.shape)}"
            raise SettingError("model", f"it fails on {rows}: {error}") from None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise SettingError("model.loss", "it must give the batch's mean loss, as a tensor of one number.")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise SettingError("model", "it has no parameters to train.")
        if not loss.requires_grad:
            raise SettingError("model.loss", "it is detached from the model, so nothing could be learnt.")

    def _describe(self, batch: Batch) -> str:
        named = self._federation.has_named_inputs
        fields = (
            f"{x.dtype} {name if named else 'inputs'} of shape {tuple(x.shape)}" for name, x in batch.items()
        )
        return ", ".join(fields) + (" (data.drop leaves a field out)" if named and len(batch) > 1 else "")

    def _check_outputs(self, batch: Batch, y: Tensor) -> None:
        classifies = self._federation.classifies
        wanted = (*y.shape, self._federation.outputs) if classifies else tuple(y.shape)
        for member in self.model.values() if type(self.model) is nn.ModuleDict else [self.model]:
            output = logits_of(self.inputs.call(member, batch))
            shape = tuple(output.shape) if isinstance(output, Tensor) else (type(output).__name__,)
            # A model may know of classes that no client has.
            wider = classifies and shape[:-1] == wanted[:-1] and output.shape[-1] > wanted[-1]
            if shape not in (wanted, None if classifies else (*wanted, 1)) and not wider:
                raise SettingError(
                    "model",
                    f"for 2 rows it gives {shape}; it must give a tensor of shape {wanted}, "
                    "or come with a model.loss of its own.",
                )
