"""Reading a model's predictions in the way that its loss does.

A tensor's shape does not say which axis holds the classes, nor whether 0.3 is a logit or a probability. The
loss knows. So we watch what it passes to torch's classification losses, or else try it on made-up outputs.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from manyarms.federated.data.columns import IGNORED
from manyarms.federated.training.inputs import Batch
from manyarms.federated.training.losses import Objective, logits_of

_MULTICLASS = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_THRESHOLDS = {
    functional.binary_cross_entropy: 0.5,
    functional.binary_cross_entropy_with_logits: 0.0,
    functional.multilabel_soft_margin_loss: 0.0,
    functional.soft_margin_loss: 0.0,
}
_CLASSES_PROBED = 4
_NEGLIGIBLE_LOSS = 1e-4  # under it, a focal weight may round to 0 though the position counts


@dataclass(frozen=True)
class _Rule:
    """Scores become a prediction by their argmax along `axis`, or without one by exceeding `threshold`."""

    axis: int | None = None
    threshold: float = 0.0
    ignored: int = IGNORED

    def count(self, scores: Tensor, labels: Tensor) -> tuple[float, int]:
        """How many labels are predicted, and how many there are. The first is NaN if they are no classes."""
        if self.axis is None:
            scores = scores.reshape(labels.shape)
            counted = labels != self.ignored
            values = set(labels[counted].unique().tolist())
            if not (values <= {-1, 1} or (len(values) <= 2 and all(0 <= value <= 1 for value in values))):
                return math.nan, 0
            correct = ((scores > self.threshold) == (labels > 0.5)) & ~scores.isnan()
        else:
            if labels.shape == scores.shape:  # one-hot, or probabilities
                labels = labels.argmax(dim=self.axis)
            counted = labels != self.ignored
            correct = (scores.argmax(dim=self.axis) == labels) & ~scores.isnan().any(dim=self.axis)
        return (correct & counted).sum().item(), int(counted.sum())


class _Call(NamedTuple):
    """One call of a classification loss."""

    rule: _Rule
    scores: Tensor
    labels: Tensor
    losses: Tensor | None = None
    """One for each label, if the call did not reduce them."""
    probe: Tensor | None = None
    """Zeros that were added to those, so that a gradient shows which of them count."""


class Accuracy:
    """Measures batches, having worked out from one of them how to read the model's output.

    Args:
        objective: The loss.
        model: The model, in evaluation mode.
        batch: A few rows' inputs.
        y: Their targets.
        classes: How many classes the data has, or `None` if its targets are floats.

    Attributes:
        reason: Why there is no accuracy, should there be none.
    """

    def __init__(
        self, objective: Objective, model: nn.Module, batch: Batch, y: Tensor, classes: int | None
    ) -> None:
        self._objective = objective
        self._rule = None if objective.is_own or classes is None else _Rule(axis=-1)
        self._watches = False
        self._adds_offsets = False
        self.reason = "the task is a regression."
        if not objective.is_own:
            return
        _, output, _, calls = self._watched(model, batch, y)
        advice = "Give evaluation.metric, a function of (output, y)."
        if len(calls) == 1:
            self._watches = True
            self._adds_offsets = _differ_by_offsets(calls[0].scores, logits_of(output))
            self.reason = (
                f"the loss's targets are not classes, or it leaves out some positions of a class. {advice}"
            )
        elif classes is not None:
            if isinstance(output := logits_of(output), Tensor):
                self._rule = _infer_rule(objective.criterion, output.detach(), y, classes)
            self.reason = f"the loss does not show which class an output stands for. {advice}"
            if output is None:
                self.reason = "the loss keeps the model's output to itself. Let it return (mean, logits)."
        elif calls:
            self.reason = f"the loss classifies {len(calls)} outputs. {advice}"

    def measure(self, model: nn.Module, batch: Batch, y: Tensor) -> tuple[Tensor, Any, float, int]:
        """The loss, the output, the number of right answers (NaN if unknown) and the number of labels."""
        if self._watches:
            loss, output, watched_loss, calls = self._watched(model, batch, y)
            # No call is made by a loss that skips a batch with no label.
            counts = [self._count(call, watched_loss, logits_of(output), y) for call in calls] or [(0, 0)]
            return loss, output, *(counts[0] if len(counts) == 1 else (math.nan, 0))
        loss, output = self._objective(model, batch, y)
        return loss, output, *(self._rule.count(logits_of(output), y) if self._rule else (math.nan, 0))

    def _count(self, call: _Call, loss: Tensor, output: Any, y: Tensor) -> tuple[float, int]:
        rule, scores, labels, *_ = call
        if rule.axis is None and not y.is_floating_point() and scores.numel() > y.numel():
            return _count_one_against_all(scores, labels, y)
        if (padding := _padding(call, loss)) is None:
            return math.nan, 0
        # Logit adjustment adds an offset to each class in training. The model predicts without it.
        if rule.axis is not None and self._adds_offsets and _differ_by_offsets(scores, output):
            scores = output
        return rule.count(scores, labels.where(~padding, rule.ignored) if padding.any() else labels)

    def _watched(self, model: nn.Module, batch: Batch, y: Tensor) -> tuple[Tensor, Any, Tensor, list[_Call]]:
        """The loss and the output; then the loss that was watched, and its calls."""
        watcher = _LossWatcher(y)
        if self._objective.criterion is None:
            with watcher:
                loss, output = self._objective(model, batch, y)
            watched = loss
        else:
            loss, output = self._objective(model, batch, y)
            with watcher:  # on the final output alone, which for several models is their mean
                watched = self._objective.criterion(output, y)
        calls = []
        for call in watcher.calls:
            # A margin, as in ArcFace, uses the label to change the scores. The prediction is made without it.
            has_margin = (
                watcher.from_labels(call.scores) and getattr(output, "shape", None) == call.scores.shape
            )
            calls.append(call._replace(scores=output) if has_margin else call)
        return loss, output, watched, calls


def _differ_by_offsets(scores: Tensor, output: Any) -> bool:
    """Whether every row's scores are its output plus the same numbers."""
    if not isinstance(output, Tensor) or output.shape != scores.shape:
        return False
    offsets = scores - output
    return torch.allclose(offsets, offsets[:1], atol=1e-3)


def _count_one_against_all(scores: Tensor, labels: Tensor, y: Tensor) -> tuple[float, int]:
    """For a binary loss on each class. Another code for the classes, such as an ordinal one, gives NaN."""
    for axis in (-1, 1) if labels.ndim > 1 else ():
        classes = labels.argmax(dim=axis)
        if scores.shape == labels.shape and torch.equal(classes.flatten(), y.flatten().long()):
            return _Rule(axis).count(scores, classes)
    return math.nan, 0


def _padding(call: _Call, loss: Tensor) -> Tensor | None:
    """A mask of the labels that the loss leaves out, as it does padding.

    `None` if it leaves out only some of a class, since those may be padding or merely easy.
    """
    if call.losses is None or call.probe is None or not loss.requires_grad:
        return torch.zeros_like(call.labels, dtype=torch.bool)
    (weights,) = torch.autograd.grad(loss.sum(), call.probe, materialize_grads=True)
    left_out = call.labels[(weights == 0) & (call.losses.abs() > _NEGLIGIBLE_LOSS)]
    padding = torch.isin(call.labels, left_out)
    return None if (padding & (weights != 0)).any() else padding


class _LossWatcher(TorchFunctionMode):
    """Records the calls of torch's classification losses whose target derives from the batch's labels."""

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._derived = {id(labels): labels}  # holding them keeps their ids from being used again

    def from_labels(self, value: object) -> bool:
        return id(value) in self._derived

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if any(map(self.from_labels, tree_leaves((args, kwargs)))):
            changed = args[0] if func is Tensor.__setitem__ else result
            self._derived |= {id(each): each for each in tree_leaves(changed) if isinstance(each, Tensor)}
        if (func in _MULTICLASS or func in _THRESHOLDS) and self.from_labels(args[1]):
            if func in _MULTICLASS:
                rule = _Rule(axis=min(1, args[0].ndim - 1), ignored=kwargs.get("ignore_index", IGNORED))
            else:
                rule = _Rule(threshold=_THRESHOLDS[func])
            scores, labels = args[:2]
            weight = kwargs.get("weight")
            if rule.axis is None and weight is not None:
                labels = labels.where(weight != 0, IGNORED)
            if kwargs.get("reduction") != "none" or result.shape != labels.shape:
                self.calls.append(_Call(rule, scores, labels))
                return result
            probe = torch.zeros_like(result, requires_grad=True)
            self.calls.append(_Call(rule, scores, labels, result, probe))
            result = result + probe
            self._derived[id(result)] = result
        return result


def _infer_rule(
    criterion: Callable[[Tensor, Tensor], Tensor] | None, output: Tensor, y: Tensor, classes: int
) -> _Rule | None:
    """The rule that a loss written by hand rewards. A loss that takes the model declares logits."""
    if y.shape in (output.shape, output.shape[:-1]) and output.numel() == y.numel():
        rules = [_Rule(threshold=0.0), _Rule(threshold=0.5)] if classes == 2 else []
    else:
        axes = [
            axis for axis in (output.ndim - 1, 1) if 0 < axis < output.ndim and output.shape[axis] >= classes
        ]
        rules = [_Rule(axis) for axis in axes if output.shape[:axis] + output.shape[axis + 1 :] == y.shape]
    for rule in rules:
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):  # it refuses such outputs
            if criterion is None or _rewards(criterion, rule, output, y):
                return rule
    return None


def _rewards(criterion: Callable[[Tensor, Tensor], Tensor], rule: _Rule, output: Tensor, y: Tensor) -> bool:
    """Whether, for outputs that predict one class under this rule, that class is the label of least loss."""

    def prefers(scores: Tensor, label: int, other: int) -> bool:
        own, rival = (criterion(scores, torch.full_like(y, each)).item() for each in (label, other))
        return own < rival and not math.isclose(own, rival, rel_tol=1e-5)

    if rule.axis is None:
        above, below = (torch.full_like(output, rule.threshold + step) for step in (0.01, -0.01))
        return prefers(above, 1, 0) and prefers(below, 0, 1)
    classes = output.shape[rule.axis]
    for label in range(min(classes, _CLASSES_PROBED)):
        scores = torch.full_like(output, 0.1 / (classes - 1))
        scores.select(rule.axis, label).fill_(0.9)
        if not prefers(scores, label, (label + 1) % classes):
            return False
    return True
