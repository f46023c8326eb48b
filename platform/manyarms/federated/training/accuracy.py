"""Counting a model's right answers.

If the loss calls one of torch's classification losses once, accuracy is that of the scores and labels which
it passes there. Otherwise, with one class a row and one output for each class, the largest output is the
prediction, provided that the loss's gradient favours each row's own class. In any other case there is none.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from manyarms.federated.data.columns import IGNORED

NO_ACCURACY = (
    "the loss does not show which class an output stands for. Let it take (model, x, y) and return "
    "(mean, logits), or give evaluation.metric, a function of (output, y)."
)
_MULTICLASS = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_THRESHOLDS = {
    functional.binary_cross_entropy: 0.5,
    functional.binary_cross_entropy_with_logits: 0.0,
    functional.multilabel_soft_margin_loss: 0.0,
    functional.soft_margin_loss: 0.0,
}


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
        """Count a batch's right answers.

        Args:
            logits: The model's output.
            y: The batch's targets.
            classes: How many classes the data has.
            declared: Whether the loss itself returned the logits.
            gradient: The loss's gradient by the logits, if it is known.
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
    """Count the labels that have the highest score. The classes are on the second axis, as in torch."""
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
