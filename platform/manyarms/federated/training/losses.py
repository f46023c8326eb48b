"""What clients minimise: the user's loss, the model's own, or else the task's usual one."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten

from manyarms.errors import SettingError
from manyarms.federated.data.columns import IGNORED
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.accuracy import Counts, LossCalls, count_classes
from manyarms.federated.training.inputs import Batch, ModelInputs

LabelKind = Literal["classes", "binary"]

_TORCH_LOSSES: dict[Any, LabelKind] = {
    nn.CrossEntropyLoss: "classes",
    nn.NLLLoss: "classes",
    nn.MultiMarginLoss: "classes",
    functional.cross_entropy: "classes",
    functional.nll_loss: "classes",
    functional.multi_margin_loss: "classes",
    nn.BCELoss: "binary",
    nn.BCEWithLogitsLoss: "binary",
    nn.SoftMarginLoss: "binary",
    functional.soft_margin_loss: "binary",
    nn.MultiLabelSoftMarginLoss: "binary",
    functional.binary_cross_entropy: "binary",
    functional.binary_cross_entropy_with_logits: "binary",
    functional.multilabel_soft_margin_loss: "binary",
}


def load_loss(settings: FedExSettings) -> Callable[..., Any] | None:
    """Return the user's loss as a function of (output, y) or of (model, x, y), or `None` without one."""
    if (loss := settings.code.load("model.loss", settings.model.loss)) is None:
        return None
    if inspect.isclass(loss) or not _required_arguments(loss):
        loss = loss()
    if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        raise SettingError("model.loss", "its parameters would never be trained. Move them into the model.")
    if _required_arguments(loss) not in (2, 3):
        raise SettingError(
            "model.loss", "it must take (output, y) or (model, x, y), or give such a function."
        )
    return loss


def label_kind(loss: Callable[..., Any] | None) -> LabelKind | None:
    """Say what the labels mean, if the loss is one of torch's own classification losses."""
    return _TORCH_LOSSES.get(loss if inspect.isfunction(loss) else type(loss))


def field_of(output: Any, name: str, default: Any = None) -> Any:
    """Return a field of an output record, such as Hugging Face's models give."""
    return output.get(name, default) if isinstance(output, Mapping) else getattr(output, name, default)


def logits_of(output: Any) -> Any:
    """Unwrap the logits from an output record. Half-precision ones become float32."""
    logits = field_of(output, "logits", output)
    return logits.float() if isinstance(logits, Tensor) and logits.itemsize < 4 else logits


class Objective:
    """The loss of a model on a batch.

    Args:
        loss: The user's, if any.
        inputs: Calls the model.
        by_model: Whether the model computes the loss itself, from the `labels` that it is given.

    Attributes:
        is_default: Whether it is the task's usual loss: cross-entropy or squared error.
        takes_output: Whether it is a function of the model's output and the targets alone.
    """

    def __init__(
        self, loss: Callable[..., Any] | None, inputs: ModelInputs, *, by_model: bool = False
    ) -> None:
        self.is_default = loss is None and not by_model
        self._loss: Callable[..., Any] = loss or _default_loss
        self._label_kind = label_kind(loss)
        self._inputs = inputs
        self._by_model = by_model
        self.takes_output = not by_model and _required_arguments(self._loss) == 2

    @property
    def is_plain(self) -> bool:
        """Whether it is the usual loss, or torch's cross-entropy with no option set."""
        loss = self._loss
        if type(loss) is nn.CrossEntropyLoss:
            options = (loss.weight is None, loss.ignore_index, loss.reduction, loss.label_smoothing)
            return options == (True, IGNORED, "mean", 0)
        return self.is_default or loss is functional.cross_entropy

    def __call__(self, model: nn.Module, batch: Batch, y: Tensor) -> tuple[Tensor, Any]:
        """Return the batch's mean loss, and the model's output if that is known."""
        if self._by_model:
            output = self._inputs.call(model, batch, labels=y)
            return field_of(output, "loss"), output
        if not self.takes_output:
            answer = self._loss(model, self._inputs.as_given(batch), y)
            return answer if isinstance(answer, tuple) else (answer, None)
        if type(model) is nn.ModuleDict:  # each member learns as it would alone, and they predict together
            losses, outputs = zip(*(self(member, batch, y) for member in model.values()), strict=True)
            return torch.stack(losses).sum(), torch.stack(outputs).mean(dim=0)
        output = self._inputs.call(model, batch)
        return self._criterion(output, y), output

    def measure(self, model: nn.Module, batch: Batch, y: Tensor, classes: int) -> tuple[Tensor, Any, Counts]:
        """Return the loss and the output, and count the right answers among so many classes."""
        if not self.takes_output:
            with LossCalls() as watched:
                loss, output = self(model, batch, y)
            return loss, output, watched.counts(logits_of(output), y, classes, declared=True)
        loss, output = self(model, batch, y)
        if not self.is_default:
            with LossCalls() as watched:  # on the final output alone, which for several models is their mean
                again = self._criterion(output, y)
            gradient = None
            if isinstance(output, Tensor) and output.requires_grad and len(watched.calls) != 1:
                (gradient,) = torch.autograd.grad(again, output, allow_unused=True)
            return (
                loss,
                output,
                watched.counts(logits_of(output), y, classes, declared=False, gradient=gradient),
            )
        if _is_continuous(y):
            return loss, output, Counts()
        return (
            loss,
            output,
            count_classes(logits_of(output).flatten(0, -2), y.flatten(), is_sequence=y.ndim == 2),
        )

    def stacked(self, output: Any, y: Tensor, real: np.ndarray) -> Tensor:
        """Return each client's mean loss, for outputs and targets whose first two axes are clients and rows.

        `real` says which rows are no padding. They come first.
        """
        if self.is_default:
            counted = torch.from_numpy(real).to(y.device).view(*real.shape, *[1] * (y.ndim - 2))
            counted = counted.expand(y.shape)
            if y.is_floating_point():
                losses = (output.reshape(y.shape) - y).square()
            else:
                losses = functional.cross_entropy(output.flatten(0, -2), y.flatten(), reduction="none")
                counted = counted & (y != IGNORED)
            totals = losses.view(y.shape).where(counted, 0).flatten(1).sum(dim=1)
            return totals / counted.flatten(1).sum(dim=1)
        # A user's loss need not be a mean over rows, so it sees each batch at its true size.
        leaves, structure = tree_flatten(output)
        clients = zip(real.sum(axis=1).tolist(), y, *leaves, strict=True)
        means = []
        for count, *tensors in clients:
            own_y, *own = tensors if count == real.shape[1] else (tensor[:count] for tensor in tensors)
            mean = self._criterion(tree_unflatten(own, structure), own_y) if count else y.new_zeros(())
            means.append(mean.reshape(()).float())
        return torch.stack(means)

    def _criterion(self, output: Any, y: Tensor) -> Tensor:
        if self._label_kind or self.is_default:
            output = logits_of(output)
        elif isinstance(output, Tensor) and output.itemsize < 4:
            output = output.float()
        if self._label_kind == "binary" or (self._label_kind and y.shape == output.shape):  # or one-hot
            y = y.float()
        if self._loss is functional.soft_margin_loss or type(self._loss) is nn.SoftMarginLoss:
            y = y.where(y != 0, -1)  # its negative class
        if y.is_floating_point() and isinstance(output, Tensor):
            if output.shape == (*y.shape, 1):
                output = output.squeeze(-1)  # or the user's loss would broadcast it against y
            elif self._label_kind and y.shape == (*output.shape, 1):
                y = y.squeeze(-1)
        return self._loss(output, y)


def _is_continuous(y: Tensor) -> bool:
    return y.is_floating_point() or y.is_complex()


def _default_loss(output: Tensor, y: Tensor) -> Tensor:
    if y.is_complex() or output.is_complex():
        return (output.reshape(y.shape) - y).abs().square().mean()
    if y.is_floating_point():
        return functional.mse_loss(output.reshape(y.shape), y.to(output.dtype))
    return functional.cross_entropy(output.flatten(0, -2), y.flatten())


def _required_arguments(function: Any) -> int | None:
    if not callable(function):
        return None
    parameters = inspect.signature(
        function.forward if isinstance(function, nn.Module) else function
    ).parameters
    if any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):  # a wrapper is taken for (output, y)
        return 2
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
