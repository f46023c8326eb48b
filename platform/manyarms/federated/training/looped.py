"""Training any torch model, one client after another."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import InputError, SettingError
from manyarms.federated.data.columns import IGNORED, Ragged
from manyarms.federated.data.federation import Federation, Rows
from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.inputs import Batch, ModelInputs
from manyarms.federated.training.losses import Objective, field_of, load_loss, logits_of
from manyarms.federated.training.models import DropoutRates, build_model
from manyarms.federated.training.optimizers import ClientOptimizer
from manyarms.federated.training.tasks import EVAL_BATCH_SIZE, PADDING, ClientState, Score, Task, TaskResult
from manyarms.federated.training.weights import (
    FlatWeights,
    FrozenWeights,
    copy_of,
    stored_tensors,
    travelling_names,
    unchanged,
)
from manyarms_models.seeding import seed_globals, seeded_globals

_TOLERANCE = 1e-4
_LARGE_MODEL = 2**20  # weights
_LARGE_MODELS_EVAL_BATCH_SIZE = 32
_MAX_EVAL_OUTPUTS = 2**24


class LocalBatch(NamedTuple):
    """A batch for a user's client: `x` is a tensor, a tuple or a dict, as the dataset's rows are."""

    x: Any
    y: Tensor
    fields: Batch


@dataclass(frozen=True)
class LocalRound:
    """What a user's client gets for one round, besides the model.

    Attributes:
        batches: The round's batches, over all its epochs.
        loss: Returns the run's loss of the model on a batch.
        step: Applies the parameters' `.grad` with the run's optimiser, and clears them.
        config: This client's hyperparameters, such as `lr`.
        state: The tensors that this client kept from its earlier rounds. Change it to keep others.
        shared: The server's tensors. What the clients add to them is averaged, as the weights' changes are.
        participation: The share of all clients that a round samples.
    """

    batches: Iterator[LocalBatch]
    loss: Callable[[LocalBatch], Tensor]
    step: Callable[[], None]
    config: Hyperparameters
    state: dict[str, Tensor]
    shared: dict[str, Tensor]
    participation: float


class LoopedTrainer:
    """The `Trainer` that suits every model. Building one checks that the model and the loss fit the data.

    Args:
        settings: The experiment.
        federation: The data.
        device: Where to compute.
        model: A model that is built already.
        frozen: Its frozen weights, if they are known already.

    Attributes:
        weights: What travels between the server and the clients.
        personal: What stays with each client.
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
            places = {each.device.type for each in self.model.parameters()}
            if places - {device.type} and (
                model is not None or device.type == "cpu"
            ):  # it is not ours to move
                self.model = copy_of(
                    self.model, lambda _, each: None if each.requires_grad else each.to(device)
                )
            self._first_modes = [(module, module.training) for module in self.model.modules()]
            (frozen.attach(self.model) if frozen and model is None else self.model).to(device).eval()
            # The statistics of batch norm describe a client's rows, so a private run never updates them.
            norms = [
                each for each in self.model.modules() if isinstance(each, nn.modules.batchnorm._NormBase)
            ]
            self._fixed = [each for each in norms if each.track_running_stats] if settings.privacy else []
            self._has_batch_norm = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in norms)
            self.inputs = ModelInputs(self.model, federation.rows, device)
            # These trials use real rows, which a model may record. A private run must not start from that.
            skipped = frozen.tensors if frozen else ()
            trial = partial(unchanged, self.model, skipped) if settings.privacy else nullcontext
            with trial():
                self.objective = self._checked_objective()
            with trial():
                self.frozen = FrozenWeights({}) if settings.send_frozen else frozen or self._find_frozen()
            self._client, self._shared = self._own_client()
        travelling, personal = travelling_names(self.model, self.frozen.tensors, settings.personal)
        self.weights = FlatWeights(self.model, travelling, list(self._shared.values()))
        self.personal = FlatWeights(self.model, personal)
        self.personal_names = personal
        self.initial = self.weights.read()
        self._initial_personal = self.personal.read()
        self.dropout = DropoutRates(self.model)
        stored = set(map(id, stored_tensors(self.model).values()))
        self._scratch = [  # buffers outside the state dict, which every client finds as they began
            (module, name, buffer.clone())
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) not in stored
        ]
        with seeded_globals(settings.seed, device):
            self._first_label = self._find_first_label()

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
        with seeded_globals(0, self._device):
            return [self._train(task) for task in tasks]

    def score(
        self, rows: Sequence[np.ndarray], states: Sequence[ClientState] = (), *, detailed: bool = False
    ) -> list[Score]:
        scores = []
        with seeded_globals(0, self._device):  # a model or a collator may draw even when it only predicts
            for index, own in enumerate(rows):
                seed_globals(0, self._device)
                self.become(states[index] if states else {})
                scores.append(self._score(own, detailed=detailed))
                if self._settings.privacy:  # what the model recorded of one client must not reach the next
                    self.weights.undo()
                    self._reset_scratch()
        return scores

    def become(self, state: ClientState) -> None:
        """Load a client's personal weights. One that has never trained has the initial ones."""
        if self.personal.size:
            self.personal.write(state.get("personal", self._initial_personal))

    def restore(self) -> None:
        """Leave the model as it came, because the user's factory may have returned one that exists."""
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
        return TaskResult(
            before, after, update, update[:trainable].norm().item() if is_finite else math.nan, state
        )

    def _fit(self, task: Task) -> ClientState:
        """Train the model in place, and return what a user's client keeps."""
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
        local = LocalRound(
            (LocalBatch(self.inputs.as_given(batch), y, batch) for batch, y in batches),
            lambda batch: self.objective(self.model, batch.fields, batch.y)[0],
            step,
            task.hyperparameters,
            {
                name: torch.tensor(each, device=self._device)
                for name, each in task.state.get("own", {}).items()
            },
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
        """Test whether a batch may be run in groups, which spares a large model most of the padding.

        Returns:
            The first position whose label counts in the mean loss, which is 1 for a causal model. `None` if
            a trial's gradient differs from the whole batch's, as when rows affect each other.
        """
        x = self._federation.rows.x
        if (
            not self._is_large
            or not isinstance(x, Ragged)
            or self._has_batch_norm
            or self._settings.model.loss
        ):
            return None

        def gradient(groups: list[np.ndarray], first_label: int) -> Tensor:
            loss = self._joint_loss(groups, first_label)
            parts = torch.autograd.grad(loss, self.weights.parameters, materialize_grads=True)
            return torch.cat([_real_gradient(part).flatten() for part in parts])

        rows = x.lengths.argsort(kind="stable")[[0, len(x) // 2, -1]]
        whole = gradient([rows], 0)
        gaps = [
            (gradient([rows[:2], rows[2:]], first) - whole).norm()
            for first in range(min(2, self._federation.rows.y.ndim))
        ]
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
        total = Score()
        size = self._eval_batch_size
        groups = self.inputs.by_length(rows) if len(rows) and self._first_label is not None else [rows]
        for part in (group[start : start + size] for group in groups for start in range(0, len(group), size)):
            batch, y = self.inputs.load(part)
            if y.ndim > 1 and (y == IGNORED).all():  # its mean loss would be 0 / 0
                total = total.plus(Score(len(y)))
                continue
            with torch.set_grad_enabled(self._settings.model.loss is not None):  # for a gradient penalty
                if not detailed:
                    total = total.plus(Score(len(y), self.objective(self.model, batch, y)[0].item() * len(y)))
                    continue
                loss, output, counts = self.objective.measure(
                    self.model, batch, y, max(2, self._federation.outputs)
                )
            outputs = (
                ((part, self._predictions(output, batch), _as_numpy(y)),)
                if self._settings.evaluation.metric
                else ()
            )
            total = total.plus(Score(len(y), loss.item() * len(y), *counts, outputs))
        return total

    def _predictions(self, output: Any, batch: Batch) -> np.ndarray:
        """Return what the user's metric gets. Of several outputs, that is the first."""
        output = logits_of(self.inputs.call(self.model, batch) if output is None else output)
        output = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(output, Tensor):
            raise SettingError(
                "evaluation.metric", f"it needs a tensor, not the model's {type(output).__name__}."
            )
        return _as_numpy(output)

    def _sample_batch(self) -> tuple[Batch, Tensor]:
        x = self._federation.rows.x
        longest = int(x.lengths.argmax()) if isinstance(x, Ragged) else 1 % len(x)
        return self.inputs.load(np.array([0, longest]))

    def _checked_objective(self) -> Objective:
        """Choose the loss, and check it with one pass, which also gives lazy modules their weights."""
        loss = load_loss(self._settings)
        if isinstance(loss, nn.Module):
            loss.to(self._device)
        batch, y = self._sample_batch()
        try:
            objective = Objective(loss, self.inputs, by_model=loss is None and self._has_own_loss(batch, y))
            if objective.is_default:
                self._check_outputs(batch, y)
            mean, output = objective(self.model, batch, y)
        except InputError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            rows = f"{self._describe(batch)} and {y.dtype} targets of shape {tuple(y.shape)}"
            raise SettingError("model", f"it fails on {rows}: {error}") from None
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise SettingError("model.loss", "it must give the batch's mean loss, as a tensor of one number.")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise SettingError("model", "it has no parameters to train.")
        if not mean.requires_grad:
            raise SettingError("model.loss", "it is detached from the model, so nothing could be learnt.")
        self._is_large = sum(parameter.numel() for parameter in self.model.parameters()) > _LARGE_MODEL
        fitting = (
            2 * _MAX_EVAL_OUTPUTS // logits.numel()
            if isinstance(logits := logits_of(output), Tensor)
            else math.inf
        )
        self._eval_batch_size = int(
            max(1, min(fitting, _LARGE_MODELS_EVAL_BATCH_SIZE if self._is_large else EVAL_BATCH_SIZE))
        )
        return objective

    def _has_own_loss(self, batch: Batch, y: Tensor) -> bool:
        """Tell whether the model returns a loss when given `labels`, as Hugging Face's models do."""
        x = batch.get("input_ids", next(iter(batch.values())))
        if x.shape == y.shape and x.ndim == 2 and y.shape[1] > 1 and not torch.equal(x, y):
            is_next = (y[:, :-1] == x[:, 1:]) | (y[:, 1:] == IGNORED)
            if is_next.all() and (y[:, 1:] != IGNORED).any():
                return False  # the targets are the next tokens already, and the model would shift them again
        if not self.inputs.takes_labels or type(self.model) is nn.ModuleDict:
            return False
        return isinstance(field_of(self.inputs.call(self.model, batch, labels=y), "loss"), Tensor)

    def _describe(self, batch: Batch) -> str:
        named = self._federation.rows.has_named_inputs
        fields = (
            f"{x.dtype} {name if named else 'inputs'} of shape {tuple(x.shape)}" for name, x in batch.items()
        )
        return ", ".join(fields) + (" (data.drop leaves a field out)" if named and len(batch) > 1 else "")

    def _check_outputs(self, batch: Batch, y: Tensor) -> None:
        classifies = self._federation.rows.classifies
        wanted = (*y.shape, self._federation.outputs) if classifies else tuple(y.shape)
        tokens = batch.get("input_ids")
        if tokens is not None and tokens.shape == y.shape and ((y == tokens) | (y == IGNORED)).all():
            problem = "its targets are its own input_ids, but it returns no loss when it is given labels."
            raise SettingError("model", f"{problem} Give the next tokens as labels, or a model.loss.")
        for member in self.model.values() if type(self.model) is nn.ModuleDict else [self.model]:
            output = logits_of(self.inputs.call(member, batch))
            shape = tuple(output.shape) if isinstance(output, Tensor) else (type(output).__name__,)
            # A model may know of classes that no client has.
            wider = (
                classifies
                and shape[:-1] == wanted[:-1]
                and isinstance(output, Tensor)
                and output.shape[-1] > wanted[-1]
            )
            if shape not in (wanted, None if classifies else (*wanted, 1)) and not wider:
                raise SettingError(
                    "model",
                    f"for 2 rows it gives {shape}; it must give a tensor of shape {wanted}, "
                    "or come with a model.loss of its own.",
                )

    def _find_frozen(self) -> FrozenWeights:
        def trial_step() -> None:
            self._set_training()
            self.objective(self.model, *self._sample_batch())
            self.model.eval()

        return FrozenWeights.of(self.model, trial_step)

    def _own_client(self) -> tuple[Any, dict[str, Tensor]]:
        """Return the user's client class, if any, and the first values of the tensors that it shares."""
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
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy(
        force=True
    )
