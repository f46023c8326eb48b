"""Training any torch model, one client after another."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm

from manyarms.errors import SettingError
from manyarms.federated.data.columns import IGNORED, Ragged
from manyarms.federated.data.federation import Federation, Rows
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.inputs import Batch, ModelInputs
from manyarms.federated.training.losses import logits_of
from manyarms.federated.training.models import DropoutRates, build_model, checked_objective
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.tasks import (
    EVAL_BATCH_SIZE,
    PADDING,
    ClientState,
    LocalBatch,
    LocalRound,
    Score,
    Task,
    TaskResult,
)
from manyarms.federated.training.weights import (
    FlatWeights,
    FrozenWeights,
    copy_of,
    large_frozen_layers,
    stored_tensors,
    through_onednn,
    travelling_names,
    unchanged,
)
from manyarms_models.seeding import seed_globals, seeded_globals

_TOLERANCE = 1e-4
_LARGE_MODEL = 2**20  # weights
_LARGE_MODELS_EVAL_BATCH_SIZE = 32
_MAX_EVAL_OUTPUTS = 2**24


class LoopedTrainer:
    """The `Trainer` that works for any model. Its constructor checks that the model and loss fit the data.

    Args:
        settings: The experiment.
        federation: The data.
        device: Where to compute.
        model: A model that is built already.
        frozen: The model's frozen weights, if they are known already.

    Attributes:
        weights: The weights that the server and the clients exchange.
        personal: The weights that stay on each client.
    """

    def __init__(
        self,
        settings: FedExSettings,
        federation: Federation,
        device: torch.device,
        model: nn.Module | None = None,
        frozen: FrozenWeights | None = None,
    ) -> None:
        self._settings = settings
        self._federation = federation
        self._device = device
        with seeded_globals(settings.seed):
            self.model = build_model(settings, federation.dimensions) if model is None else model
            is_elsewhere = any(each.device.type != device.type for each in self.model.parameters())
            # Do not move a model that the caller owns.
            if is_elsewhere and (model is not None or device.type == "cpu"):
                self.model = copy_of(self.model, lambda _, t: None if t.requires_grad else t.to(device))
            self._first_modes = [(module, module.training) for module in self.model.modules()]
            (frozen.attach(self.model) if frozen and model is None else self.model).to(device).eval()
            # The statistics of batch norm describe a client's rows, so a private run never updates them.
            norms = [each for each in self.model.modules() if isinstance(each, batchnorm._NormBase)]
            self._fixed = [each for each in norms if each.track_running_stats] if settings.privacy else []
            self._has_batch_norm = any(isinstance(each, batchnorm._BatchNorm) for each in norms)
            self.inputs = ModelInputs(self.model, federation.rows, device)
            # These test passes use real rows, which a model may record, so a private run undoes their
            # effects.
            skipped = frozen.tensors if frozen else ()
            trial = partial(unchanged, self.model, skipped) if settings.privacy else nullcontext
            with trial():
                self.objective, output = checked_objective(settings, federation, self.model, self.inputs)
            with trial():
                self.frozen = FrozenWeights({}) if settings.send_frozen else frozen or self._find_frozen()
            self._client, self._shared = self._own_client()
        travelling, personal = travelling_names(self.model, self.frozen.tensors, settings.personal)
        self.weights = FlatWeights(self.model, travelling, list(self._shared.values()))
        self.personal = FlatWeights(self.model, personal)
        self.personal_names = personal
        self.initial = self.weights.read()
        self._initial_personal = self.personal.read()
        self._frozen_layers = large_frozen_layers(self.model)
        self.dropout = DropoutRates(self.model)
        stored = set(map(id, stored_tensors(self.model).values()))
        self._scratch = [  # buffers outside the state dict, which are reset for every client
            (module, name, buffer.clone())
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) not in stored
        ]
        is_large = sum(parameter.numel() for parameter in self.model.parameters()) > _LARGE_MODEL
        self._eval_batch_size = _LARGE_MODELS_EVAL_BATCH_SIZE if is_large else EVAL_BATCH_SIZE
        if isinstance(logits := logits_of(output), Tensor):
            self._eval_batch_size = max(
                1, min(self._eval_batch_size, 2 * _MAX_EVAL_OUTPUTS // logits.numel())
            )
        with seeded_globals(settings.seed, device):
            self._first_label = self._find_first_label() if is_large else None

    @property
    def is_plain(self) -> bool:
        """Whether every client trains the same float32 weights in the usual way, on rows of one length."""
        rows = self._federation.rows
        parameters = {each.dtype for each in self.model.parameters()}
        special = self._client or self.personal.size or rows.is_ragged or rows.originals
        return not special and parameters == {torch.float32} and rows.y.dtype.kind != "c"

    def use(self, rows: Rows) -> None:
        self.inputs.use(rows)

    def receive(self, weights: np.ndarray) -> None:
        self.weights.write(weights)

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        with seeded_globals(0, self._device), through_onednn(self._frozen_layers):
            return [self._train(task) for task in tasks]

    def score(
        self, rows: Sequence[np.ndarray], states: Sequence[ClientState] = (), *, detailed: bool = False
    ) -> list[Score]:
        scores = []
        # A model or a collator may draw random numbers even in evaluation.
        with seeded_globals(0, self._device), through_onednn(self._frozen_layers):
            for index, own in enumerate(rows):
                seed_globals(0, self._device)
                self.become(states[index] if states else {})
                scores.append(self._score(own, detailed=detailed))
                if self._settings.privacy:  # what the model recorded of one client must not reach the next
                    self.weights.undo()
                    self._reset_scratch()
        return scores

    def become(self, state: ClientState) -> None:
        """Load a client's personal weights, or the initial ones if the client has never trained."""
        if self.personal.size:
            self.personal.write(state.get("personal", self._initial_personal))

    def restore(self) -> None:
        """Restore the model's initial state, since the user's factory may return an existing module."""
        self.receive(self.initial)
        self.become({})
        self._reset_scratch()
        self.dropout.set(None)
        for module, was_training in self._first_modes:
            module.training = was_training

    def _train(self, task: Task) -> TaskResult:
        self.become(task.state)
        before = self._seeded_score(task.eval_rows[0], task)
        seed_globals(task.seed, self._device)
        state = self._fit(task)
        after = tuple(self._seeded_score(rows, task) for rows in task.eval_rows)
        update = self.weights.change()
        trainable = self.weights.trainable
        is_finite = trainable == len(update) or bool(update[trainable:].isfinite().all())
        if self.personal.size:
            state["personal"] = self.personal.read().astype(np.float32)
            is_finite = is_finite and not np.isnan(state["personal"]).any()
        self.weights.undo()
        self._reset_scratch()
        norm = update[:trainable].norm().item() if is_finite else math.nan
        return TaskResult(before, after, update, norm, state)

    def _fit(self, task: Task) -> ClientState:
        """Train the model in place, and return the state that a user-defined client keeps."""
        groups = (self.weights, self.personal)
        parameters = [parameter for group in groups for parameter in group.parameters]
        optimizer = ClientOptimizer(
            [master[None] for group in groups for master in group.masters],
            [each for group in groups for each in group.received[: len(group.masters)]],
            [task.hyperparameters],
        )

        def step(gradients: Sequence[Tensor | None]) -> None:
            optimizer.step([None if each is None else _real_gradient(each)[None] for each in gradients])
            self.weights.publish()
            self.personal.publish()

        def step_by_grad() -> None:
            step([parameter.grad for parameter in parameters])
            self.model.zero_grad()

        self.dropout.set(task.hyperparameters.dropout)
        self._set_training()
        try:
            if self._client is not None:
                return self._fit_by_client(task, step_by_grad)
            for rows in self._batches(task):
                step(torch.autograd.grad(self._loss(rows), parameters, allow_unused=True))
            return {}
        finally:
            self.model.eval()

    def _fit_by_client(self, task: Task, step: Callable[[], None]) -> ClientState:
        assert self._settings.clients_per_round is not None
        batches = map(self.inputs.load, self._batches(task))
        own = task.state.get("own", {})
        local = LocalRound(
            (LocalBatch(self.inputs.as_given(batch), y, batch) for batch, y in batches),
            lambda batch: self.objective(self.model, batch.fields, batch.y)[0],
            step,
            task.hyperparameters,
            {name: torch.tensor(each, device=self._device) for name, each in own.items()},
            dict(self._shared),
            self._settings.clients_per_round / len(self._federation.roster.seen),
        )
        self.model.zero_grad()
        self._client().train(self.model, local)
        self.model.zero_grad()
        for name, tensor in self._shared.items():
            tensor.copy_(local.shared[name].detach())
        return {"own": {name: _as_numpy(torch.as_tensor(each)).copy() for name, each in local.state.items()}}

    def _batches(self, task: Task) -> Iterator[np.ndarray]:
        waiting = None
        for padded in task.batches:
            rows = padded[padded != PADDING] if padded[-1] == PADDING else padded
            rows = rows if waiting is None else np.concatenate([waiting, rows])
            waiting = None
            if len(rows) == 1 and self._has_batch_norm and not self._fixed:
                waiting = rows  # batch norm cannot train on a single row, so it joins the next batch
            else:
                yield rows

    def _loss(self, rows: np.ndarray) -> Tensor:
        groups = [rows] if self._first_label is None else self.inputs.by_length(rows)
        return self._joint_loss(groups, self._first_label or 0)

    def _joint_loss(self, groups: list[np.ndarray], first_label: int) -> Tensor:
        """Compute a batch's mean loss with one pass for each group of its rows."""
        batches = list(map(self.inputs.load, groups))
        if len(batches) > 1:
            counts = [int((y.reshape(len(y), -1)[:, first_label:] != IGNORED).sum()) for _, y in batches]
            if all(counts):
                losses = torch.stack([self.objective(self.model, *batch)[0].reshape(()) for batch in batches])
                return losses @ losses.new_tensor(counts) / sum(counts)
            batches = [self.inputs.load(np.concatenate(groups))]
        return self.objective(self.model, *batches[0])[0]

    def _find_first_label(self) -> int | None:
        """Test whether a batch may be split into groups by length, which saves a large model most padding.

        Returns:
            The first position whose label counts in the mean loss, which is 1 for a causal model. `None` if
            a trial's gradient differs from the whole batch's, as when rows affect each other.
        """
        x = self._federation.rows.x
        if not isinstance(x, Ragged) or self._has_batch_norm or self._settings.model.loss:
            return None

        def gradient(groups: list[np.ndarray], first_label: int) -> Tensor:
            loss = self._joint_loss(groups, first_label)
            parts = torch.autograd.grad(loss, self.weights.parameters, materialize_grads=True)
            return torch.cat([_real_gradient(part).flatten() for part in parts])

        rows = x.lengths.argsort(kind="stable")[[0, len(x) // 2, -1]]
        whole = gradient([rows], 0)
        firsts = range(min(2, self._federation.rows.y.ndim))
        gaps = [(gradient([rows[:2], rows[2:]], first) - whole).norm() for first in firsts]
        return gaps.index(min(gaps)) if min(gaps) < _TOLERANCE * whole.norm() else None

    def _set_training(self) -> None:
        self.model.train()
        for module in self._fixed:
            module.eval()

    def _reset_scratch(self) -> None:
        for module, name, first in self._scratch:
            setattr(module, name, first.clone())

    def _seeded_score(self, rows: np.ndarray, task: Task) -> Score:
        if self._federation.rows.originals:  # so that a collator masks the same tokens in every measurement
            seed_globals(0, self._device)
        return self._score(rows, detailed=task.is_fine_tuning)

    def _score(self, rows: np.ndarray, *, detailed: bool) -> Score:
        size = self._eval_batch_size
        groups = self.inputs.by_length(rows) if len(rows) and self._first_label is not None else [rows]
        parts = (group[start : start + size] for group in groups for start in range(0, len(group), size))
        with torch.set_grad_enabled(self._settings.model.loss is not None):  # for a gradient penalty
            return reduce(Score.plus, (self._score_batch(part, detailed) for part in parts), Score())

    def _score_batch(self, rows: np.ndarray, detailed: bool) -> Score:
        batch, y = self.inputs.load(rows)
        if y.ndim > 1 and (y == IGNORED).all():  # its mean loss would be 0 / 0
            return Score(len(y))
        if not detailed:
            return Score(len(y), self.objective(self.model, batch, y)[0].item() * len(y))
        loss, output, counts = self.objective.measure(self.model, batch, y, max(2, self._federation.outputs))
        score = Score(len(y), loss.item() * len(y), *counts)
        if self._settings.evaluation.metric is None:
            return score
        return score._replace(outputs=((rows, self._predictions(output, batch), _as_numpy(y)),))

    def _predictions(self, output: Any, batch: Batch) -> np.ndarray:
        """Return the model output to pass to the user's metric. Of several outputs, the first is used."""
        output = logits_of(self.inputs.call(self.model, batch) if output is None else output)
        output = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(output, Tensor):
            raise SettingError(
                "evaluation.metric", f"the metric needs a tensor, not the model's {type(output).__name__}."
            )
        return _as_numpy(output)

    def _find_frozen(self) -> FrozenWeights:
        def trial_step() -> None:
            self._set_training()
            self.objective(self.model, *self.inputs.sample())
            self.model.eval()

        return FrozenWeights.of(self.model, trial_step)

    def _own_client(self) -> tuple[Any, dict[str, Tensor]]:
        """Return the user's client class, if any, and the initial values of its shared tensors."""
        if (client := self._settings.code.load("client", self._settings.client)) is None:
            return None, {}
        if not isinstance(client, type) or not hasattr(client, "train"):
            raise SettingError("client", "it must be a class with a method train(self, model, local).")
        shared = client().shared(self.model) if hasattr(client, "shared") else {}
        if shared and self._settings.privacy:
            raise SettingError(
                "client", "its shared tensors would leave the clients without noise. Remove them, or privacy."
            )
        return client, {name: each.detach().to(self._device, copy=True) for name, each in shared.items()}


def _real_gradient(gradient: Tensor) -> Tensor:
    if gradient.is_complex():
        return torch.view_as_real(gradient.resolve_conj())
    return gradient.to_dense().float() if gradient.itemsize < 4 else gradient.to_dense()


def _as_numpy(tensor: Tensor) -> np.ndarray:
    is_half = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_half else tensor).numpy(force=True)
