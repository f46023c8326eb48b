"""What clients minimise: the task's usual loss, or the user's own."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten

from manyarms.core.imports import Reference
from manyarms.errors import SettingError
from manyarms.federated.data.columns import IGNORED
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


def load_loss(name: str | None, folder: Path) -> Callable[..., Any] | None:
    """The user's loss, as a function of (output, y) or of (model, x, y). `None` if they gave none."""
    if name is None:
        return None
    loss = Reference("model.loss", name, folder).load()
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
    """What the labels mean, if the loss is one of torch's own classification losses."""
    return _TORCH_LOSSES.get(loss if inspect.isfunction(loss) else type(loss))


def logits_of(output: Any) -> Any:
    """Hugging Face's models wrap theirs in a record."""
    return getattr(output, "logits", output)


class Objective:
    """The loss of a model on a batch.

    Attributes:
        is_own: Whether the user gave the loss.
        criterion: The loss as a function of (output, y). `None` if it takes the model.
    """

    def __init__(self, loss: Callable[..., Any] | None, inputs: ModelInputs, device: torch.device) -> None:
        self.is_own = loss is not None
        self._loss: Callable[..., Any] = loss or _default_loss
        if isinstance(loss, nn.Module):
            loss.to(device)
        self._label_kind = label_kind(loss)
        self._inputs = inputs
        self.criterion = self._criterion if _required_arguments(self._loss) == 2 else None

    def __call__(self, model: nn.Module, batch: Batch, y: Tensor) -> tuple[Tensor, Any]:
        """The batch's mean loss, and the model's output if that is known."""
        if self.criterion is None:
            answer = self._loss(model, self._inputs.as_given(batch), y)
            return answer if isinstance(answer, tuple) else (answer, None)
        if type(model) is nn.ModuleDict:  # each member learns as it would alone, and they predict together
            losses, outputs = zip(*(self(member, batch, y) for member in model.values()), strict=True)
            return torch.stack(losses).sum(), torch.stack(outputs).mean(dim=0)
        output = self._inputs.call(model, batch)
        return self._criterion(output, y), output

    def stacked(self, output: Any, y: Tensor, real: np.ndarray) -> Tensor:
        """Each client's mean loss, for outputs and targets whose first two axes are clients and rows.

        `real` says which rows are no padding. They come first.
        """
        if not self.is_own:
            counted = (
                torch.from_numpy(real).to(y.device).view(*real.shape, *[1] * (y.ndim - 2)).expand(y.shape)
            )
            if y.is_floating_point():
                losses = (output.reshape(y.shape) - y).square()
            else:
                losses = functional.cross_entropy(output.flatten(0, -2), y.flatten(), reduction="none")
                counted = counted & (y != IGNORED)
            return losses.view(y.shape).where(counted, 0).flatten(1).sum(dim=1) / counted.flatten(1).sum(
                dim=1
            )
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
        if self._label_kind or not self.is_own:
            output = logits_of(output)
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


def _default_loss(output: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return functional.mse_loss(output.reshape(y.shape), y)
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
