"""Building the federated model, and making sure that it, the loss and the data fit together."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import InputError, SettingError
from manyarms.federated.data import load_federation
from manyarms.federated.data.columns import IGNORED, Ragged, as_classes, side_by_side, values_of
from manyarms.federated.data.encoding import Refit
from manyarms.federated.data.federation import Dimensions, Federation
from manyarms.federated.settings import FedExSettings, ModelSettings
from manyarms.federated.training.inputs import Batch, ModelInputs, members_of
from manyarms.federated.training.losses import (
    LabelKind,
    Objective,
    field_of,
    label_kind,
    load_loss,
    logits_of,
)
from manyarms_models.seeding import seeded_globals

_MAX_WEIGHTS = 2**29
_EMBEDDING_WIDTH = 16


class Perceptron(nn.Sequential):
    """A perceptron, whose state dict is that of an `nn.Sequential` of Linear, ReLU, Dropout, ..."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1).float() if x.ndim > 1 else x[:, None].float())


class SequenceModel(nn.Module):
    """An LSTM over tokens or vectors, with an output at each position or after the last."""

    def __init__(self, dimensions: Dimensions, hidden: list[int]) -> None:
        super().__init__()
        widths = [_step_width(dimensions), *hidden]
        self.per_position = dimensions.per_position
        self.embedding = nn.Embedding(dimensions.tokens, _EMBEDDING_WIDTH) if dimensions.tokens else None
        self.layers = nn.ModuleList(nn.LSTM(a, b, batch_first=True) for a, b in pairwise(widths))
        self.dropout = nn.Dropout(0.0)
        self.head = nn.Linear(widths[-1], dimensions.outputs)

    def forward(self, sequences: Tensor, lengths: Tensor | None = None) -> Tensor:
        hidden = torch.atleast_3d(sequences) if self.embedding is None else self.embedding(sequences.long())
        for layer in self.layers:
            hidden = self.dropout(layer(hidden.float())[0])
        if not self.per_position:
            hidden = hidden[:, -1] if lengths is None else hidden[torch.arange(hidden.shape[0]), lengths - 1]
        return self.head(hidden)


class DropoutRates:
    """Every dropout rate in a model: of its dropout modules, between an RNN's layers, and in attention."""

    def __init__(self, model: nn.Module) -> None:
        self._own: dict[tuple[nn.Module, str], float] = {}
        for module in model.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                self._own[module, "p"] = module.p
            elif isinstance(module, nn.MultiheadAttention) or (
                isinstance(module, nn.RNNBase) and module.num_layers > 1
            ):
                self._own[module, "dropout"] = module.dropout

    def __len__(self) -> int:
        return len(self._own)

    def rates(self, chosen: float | None) -> list[float]:
        """Return the rate that `set(chosen)` would give each dropout layer."""
        return [own if chosen is None else chosen for own in self._own.values()]

    def set(self, chosen: float | None) -> None:
        """Set every dropout rate to `chosen`, or with `None` back to the rate that it was built with."""
        for (module, name), rate in zip(self._own, self.rates(chosen), strict=True):
            setattr(module, name, rate)


def build_model(experiment: FedExSettings, dimensions: Dimensions) -> nn.Module:
    """Build the model, with fresh weights from torch's global generator."""
    settings = experiment.model
    if settings.factory is not None:
        reference = experiment.code.reference("model.factory", settings.factory)
        sizes = {"features": dimensions.features, "outputs": dimensions.outputs}
        model = reference.call(settings.options, "model.options", **sizes)
        if not isinstance(model, nn.Module):
            raise SettingError(
                reference.key, f"the function returned a {type(model).__name__}, not a torch.nn.Module."
            )
        return model
    count_built_in_weights(settings, dimensions)
    hidden = settings.hidden or []
    if settings.kind == "lstm":
        return SequenceModel(dimensions, hidden)
    widths = [dimensions.features, *hidden]
    layers: list[nn.Module] = []
    for inputs, width in pairwise(widths):
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.0)]
    return Perceptron(*layers, nn.Linear(widths[-1], dimensions.outputs))


def count_built_in_weights(settings: ModelSettings, dimensions: Dimensions) -> int:
    """Estimate a built-in model's number of weights without building it, and refuse a model too large."""
    hidden = settings.hidden or []
    if settings.kind == "lstm":
        widths = [_step_width(dimensions), *hidden]
        count = sum(4 * b * (a + b) for a, b in pairwise(widths)) + widths[-1] * dimensions.outputs
        count += _EMBEDDING_WIDTH * dimensions.tokens
    else:
        count = sum(a * b for a, b in pairwise([dimensions.features, *hidden, dimensions.outputs]))
    if count > _MAX_WEIGHTS:
        raise SettingError("model.hidden", f"the model may have at most {_MAX_WEIGHTS:,} weights.")
    return count


def _step_width(dimensions: Dimensions) -> int:
    return _EMBEDDING_WIDTH if dimensions.tokens else dimensions.step_features


def load_for_training(
    settings: FedExSettings, refit: Refit | None = None
) -> tuple[FedExSettings, Federation]:
    """Load the federation, and return it with settings whose default model suits it."""
    federation = load_federation(settings.data, settings.seed, settings.code, refit)
    is_sequential = federation.rows.is_ragged or "alphabet" in federation.encoding
    if settings.model.kind is None and settings.model.factory is None:
        model = settings.model.model_copy(update={"kind": "lstm" if is_sequential else "mlp"})
        settings = settings.model_copy(update={"model": model})
    if settings.model.kind == "lstm":
        _check_sequences(federation)
    elif settings.model.kind is not None:
        if is_sequential:
            raise SettingError(
                "model.kind", "the inputs are text, or differ in length. Use lstm, or a model.factory."
            )
        if len(inputs := federation.rows.inputs) > 1:  # a perceptron takes them as one vector
            rows = replace(federation.rows, inputs={"0": side_by_side(inputs.values())})
            federation = replace(federation, rows=rows)
    with seeded_globals(settings.seed):
        kind = label_kind(load_loss(settings))
    return settings, federation if kind is None else _with_labels(federation, kind)


def _check_sequences(federation: Federation) -> None:
    x = federation.rows.x
    if len(federation.rows.inputs) > 1 or x.ndim not in (2, 3):
        raise SettingError(
            "model.kind", "lstm takes one sequence a row, of tokens or of vectors. See data.drop."
        )
    if federation.dimensions.tokens and values_of(x).min() < 0:
        raise SettingError("model.kind", "lstm takes whole numbers for tokens, which are numbered from 0.")


def _with_labels(federation: Federation, kind: LabelKind) -> Federation:
    """Convert the targets to what one of torch's classification losses takes, whatever their dtype."""
    y = federation.rows.y
    if "target" in federation.encoding:
        raise SettingError("data.target", "model.loss classifies; name this column as label.")
    if kind == "binary":
        if federation.rows.classifies and federation.outputs > 2:
            raise SettingError(
                "model.loss", f"it is binary, but the data has {federation.outputs:,} classes."
            )
        return replace(federation, outputs=int(np.prod(y.shape[1:])))
    are_probabilities = (
        y.shape[1:2] > (1,) and not isinstance(y, Ragged) and np.allclose(y.sum(axis=1), 1, atol=1e-3)
    )
    if federation.rows.classifies or are_probabilities:
        return federation
    labels, classes = as_classes(y, "model.loss")
    return replace(federation, rows=replace(federation.rows, y=labels), outputs=classes)


def checked_objective(
    settings: FedExSettings, federation: Federation, model: nn.Module, inputs: ModelInputs
) -> tuple[Objective, Any]:
    """Choose the loss, and check it with one pass, which also gives lazy modules their weights.

    Returns:
        The loss, and the model's output for two rows if that is known.
    """
    batch, y = inputs.sample()
    if isinstance(loss := load_loss(settings), nn.Module):
        loss.to(y.device)
    try:
        objective = Objective(loss, inputs, by_model=loss is None and _has_own_loss(model, inputs, batch, y))
        if objective.is_default:
            _check_outputs(federation, [inputs.call(member, batch) for member in members_of(model)], batch, y)
        mean, output = objective(model, batch, y)
    except InputError:
        raise
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        named = federation.rows.has_named_inputs
        fields = (
            f"{x.dtype} {name if named else 'inputs'} of shape {tuple(x.shape)}" for name, x in batch.items()
        )
        hint = " (data.drop leaves a field out)" if named and len(batch) > 1 else ""
        rows = f"{', '.join(fields)}{hint} and {y.dtype} targets of shape {tuple(y.shape)}"
        raise SettingError("model", f"it fails on {rows}: {error}") from None
    if not isinstance(mean, Tensor) or mean.numel() != 1:
        raise SettingError("model.loss", "it must give the batch's mean loss, as a tensor of one number.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("model", "the model has no parameters to train.")
    if not mean.requires_grad:
        raise SettingError("model.loss", "it is detached from the model, so nothing could be learnt.")
    return objective, output


def _has_own_loss(model: nn.Module, inputs: ModelInputs, batch: Batch, y: Tensor) -> bool:
    """Tell whether the model returns a loss when given `labels`, as Hugging Face's models do."""
    x = batch.get("input_ids", next(iter(batch.values())))
    if x.shape == y.shape and x.ndim == 2 and y.shape[1] > 1 and not torch.equal(x, y):
        is_next = (y[:, :-1] == x[:, 1:]) | (y[:, 1:] == IGNORED)
        if is_next.all() and (y[:, 1:] != IGNORED).any():
            return False  # the targets are the next tokens already, and the model would shift them again
    if not inputs.takes_labels or type(model) is nn.ModuleDict:
        return False
    return isinstance(field_of(inputs.call(model, batch, labels=y), "loss"), Tensor)


def _check_outputs(federation: Federation, outputs: list[Any], batch: Batch, y: Tensor) -> None:
    """Check that the task's usual loss can take these outputs."""
    tokens = batch.get("input_ids")
    if tokens is not None and tokens.shape == y.shape and ((y == tokens) | (y == IGNORED)).all():
        problem = "its targets are its own input_ids, but it returns no loss when it is given labels."
        raise SettingError("model", f"{problem} Give the next tokens as labels, or a model.loss.")
    classifies = federation.rows.classifies
    wanted = (*y.shape, federation.outputs) if classifies else tuple(y.shape)
    for output in map(logits_of, outputs):
        shape: Any = tuple(output.shape) if isinstance(output, Tensor) else (type(output).__name__,)
        if classifies:  # a model may know of classes that no client has
            fits = shape[:-1] == wanted[:-1] and shape[-1] >= wanted[-1]
        else:
            fits = shape in (wanted, (*wanted, 1))
        if not fits:
            problem = f"for 2 rows it gives {shape}; it must give a tensor of shape {wanted}"
            raise SettingError("model", f"{problem}, or come with a model.loss of its own.")
