"""The clients' loss functions, and how accuracy is computed.

The loss is the user's, the model's own, or else the task's usual one. If it calls one of torch's
classification losses once, accuracy is that of the scores and labels which it passes there. Otherwise, with
one class a row and one output for each class, the largest output is the prediction. In any other case there
is no accuracy.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from manyarms.errors import SettingError
from manyarms.federated.data.columns import IGNORED
from manyarms.federated.settings import FedExSettings
from manyarms.federated.training.inputs import Batch, ModelInputs

NO_ACCURACY = (
    "the loss does not show which class an output stands for. Let it take (model, x, y) and return "
    "(mean, logits), or give evaluation.metric, a function of (output, y)."
)
_MULTICLASS = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_MULTICLASS_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_BINARY_MODULES = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.SoftMarginLoss, nn.MultiLabelSoftMarginLoss)
_THRESHOLDS = {  # of the binary losses
    functional.binary_cross_entropy: 0.5,
    functional.binary_cross_entropy_with_logits: 0.0,
    functional.multilabel_soft_margin_loss: 0.0,
    functional.soft_margin_loss: 0.0,
}
LabelKind = Literal["classes", "binary"]


class Counts(NamedTuple):
    """The fields of a `Score` that concern classes. The defaults mean that there is no accuracy."""

    correct: float = math.nan
    labels: int = 0
    log_loss: float = 0.0


class LossCalls(TorchFunctionMode):
    """Records the function, scores, labels and options of each call of a classification loss."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Tensor, Tensor, dict[str, Any]]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _MULTICLASS or func in _THRESHOLDS:
            self.calls.append((func, args[0].detach(), args[1].detach(), kwargs or {}))
        return func(*args, **kwargs or {})

    def counts(
        self, logits: Any, y: Tensor, classes: int, *, declared: bool, gradient: Tensor | None = None
    ) -> Counts:
        """Count a batch's correct predictions.

        Args:
            logits: The model's output.
            y: The batch's targets.
            classes: How many classes the data has.
            declared: Whether the loss itself returned the logits.
            gradient: The gradient of the loss with respect to the logits, if it is known.
        """
        has_classes = y.ndim == 1 and not y.is_floating_point() and isinstance(logits, Tensor)
        by_output = has_classes and logits.shape == (len(y), classes)
        if by_output and declared:
            return count_classes(logits, y)
        if by_output and len(self.calls) != 1:
            favours = gradient is not None and (gradient.gather(1, y[:, None]) <= gradient).all()
            return count_classes(logits, y) if favours else Counts()
        if len(self.calls) != 1:
            is_one_logit = has_classes and declared and classes == 2 and logits.numel() == len(y)
            return _count_binary(logits, y, 0) if is_one_logit else Counts()
        function, scores, labels, options = self.calls[0]
        weight = options.get("weight")
        if function in _MULTICLASS and labels.shape == scores.shape:  # one-hot, or probabilities
            labels = labels.argmax(dim=1)
        elif function in _MULTICLASS and y.is_floating_point() and labels.numel() != y.numel():
            return Counts()
        if y.ndim > 1 and (options.get("reduction") == "none" or (weight is not None and not weight.all())):
            return Counts()  # the loss may go on to leave padding out
        if function in _THRESHOLDS:
            if labels.numel() == y.numel():
                return _count_binary(scores, labels, _THRESHOLDS[function])
            is_one_hot = by_output and torch.equal(labels > 0.5, functional.one_hot(y, classes).bool())
            return count_classes(logits, y) if is_one_hot else Counts()
        if y.ndim == 1 and not torch.equal(labels.flatten().long(), y.long()):
            return Counts()  # it classifies something else, as a contrastive loss does
        if by_output and scores.shape == logits.shape and not torch.equal(scores.argmax(1), logits.argmax(1)):
            return Counts()  # the loss changes the scores, as a margin does, so the prediction is unclear
        is_sequence = y.ndim == 2 and not y.is_floating_point() and labels.numel() > len(y)
        return count_classes(scores, labels, options.get("ignore_index", IGNORED), is_sequence=is_sequence)


def count_classes(
    scores: Tensor, labels: Tensor, ignored: int = IGNORED, *, is_sequence: bool = False
) -> Counts:
    """Count the labels whose class has the highest score. Classes are on axis 1, as in torch."""
    counted = labels != ignored
    highest, predicted = scores.detach().max(dim=1)
    correct = (predicted == labels) & counted & ~highest.isnan()
    log_loss = 0.0
    if is_sequence:
        log_loss = functional.cross_entropy(
            scores.float(), labels, ignore_index=ignored, reduction="sum"
        ).item()
    return Counts(correct.sum().item(), int(counted.sum()), log_loss)


def _count_binary(scores: Tensor, labels: Tensor, threshold: float) -> Counts:
    values = set(labels.unique().tolist())
    if not (values <= {0, 1} or values <= {-1, 1}):
        return Counts()
    correct = ((scores.flatten() > threshold) == (labels.flatten() > 0)) & ~scores.flatten().isnan()
    return Counts(correct.sum().item(), labels.numel())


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
    """Return `classes` or `binary` if the loss is one of torch's classification losses, else `None`."""
    key = loss if inspect.isfunction(loss) else type(loss)
    if key in (*_MULTICLASS, *_MULTICLASS_MODULES):
        return "classes"
    return "binary" if key in (*_THRESHOLDS, *_BINARY_MODULES) else None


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
        loss: The user's loss, if any.
        inputs: Calls the model.
        by_model: Whether the model computes the loss itself, from the `labels` that it is given.

    Attributes:
        is_default: Whether the loss is the task's default: cross-entropy or squared error.
        takes_output: Whether the loss is a function of the model's output and the targets alone.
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
        """Whether this is the default loss, or torch's cross-entropy with no option set."""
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
        """Return the loss, the model's output, and the counts of correct predictions."""
        if not self.takes_output:
            with LossCalls() as watched:
                loss, output = self(model, batch, y)
            return loss, output, watched.counts(logits_of(output), y, classes, declared=True)
        loss, output = self(model, batch, y)
        logits = logits_of(output)
        if self.is_default and (y.is_floating_point() or y.is_complex()):
            return loss, output, Counts()
        if self.is_default:
            return loss, output, count_classes(logits.flatten(0, -2), y.flatten(), is_sequence=y.ndim == 2)
        with LossCalls() as watched:  # on the final output alone, which for several models is their mean
            again = self._criterion(output, y)
        gradient = None
        if isinstance(output, Tensor) and output.requires_grad and len(watched.calls) != 1:
            (gradient,) = torch.autograd.grad(again, output, allow_unused=True)
        return loss, output, watched.counts(logits, y, classes, declared=False, gradient=gradient)

    def stacked(self, output: Any, y: Tensor, real: np.ndarray) -> Tensor:
        """Return each client's mean loss, for outputs and targets whose first two axes are clients and rows.

        `real` marks the rows that are not padding. They come before the padding.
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
