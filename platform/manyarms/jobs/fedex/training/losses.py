"""What clients minimise: the task's usual loss, or the user's own."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from manyarms.errors import SettingError
from manyarms.experiment.imports import Reference
from manyarms.jobs.fedex.data.federation import IGNORED

Loss = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor | None]]
"""(model, x, y) → the batch's mean loss, and the predictions if they are known."""


def build_loss(name: str | None, folder: Path, device: torch.device) -> Loss:
    if name is None:
        return _of_outputs(_usual_loss)
    own = Reference("model.loss", name, folder).load()
    if inspect.isclass(own) or not _required_arguments(own):
        own = own()
    if isinstance(own, nn.Module):
        own = own.to(device)
        if any(parameter.requires_grad for parameter in own.parameters()):
            raise SettingError(
                "model.loss", "its parameters would never be trained. Move them into the model."
            )
    match _required_arguments(own):
        case 2:
            return _of_outputs(own)
        case 3:
            return lambda model, x, y: _with_predictions(own(model, x, y))
    raise SettingError("model.loss", "it must take (output, y) or (model, x, y), or give such a function.")


def accuracy(output: Any, y: Tensor) -> float:
    """Of logits with the classes last, or of a single logit. NaN for anything else."""
    if (
        y.is_floating_point()
        or not isinstance(output, Tensor)
        or y.shape not in (output.shape, output.shape[:-1])
    ):
        return math.nan
    predicted = output.reshape(y.shape) > 0 if output.numel() == y.numel() else output.argmax(dim=-1)
    return (predicted == y).sum().item() / max(1, (y != IGNORED).sum().item())


def _usual_loss(output: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return functional.mse_loss(output.reshape(y.shape), y)
    return (
        functional.cross_entropy(output, y)
        if y.ndim == 1
        else _usual_loss(output.flatten(0, -2), y.flatten())
    )


def _of_outputs(criterion: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    def loss(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if type(model) is nn.ModuleDict:  # each member learns as it would alone, and they predict together
            losses, outputs = zip(*(loss(member, x, y) for member in model.values()), strict=True)
            return torch.stack(losses).sum(), torch.stack(outputs).mean(dim=0)
        output = model(x)
        if y.is_floating_point() and isinstance(output, Tensor) and output.shape == (*y.shape, 1):
            output = output.squeeze(-1)  # or the user's loss would broadcast it against y
        return criterion(output, y), output

    return loss


def _with_predictions(answer: Any) -> tuple[Tensor, Tensor | None]:
    return answer if isinstance(answer, tuple) else (answer, None)


def _required_arguments(function: Any) -> int | None:
    if not callable(function):
        return None
    parameters = inspect.signature(
        function.forward if isinstance(function, nn.Module) else function
    ).parameters
    if any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):  # a wrapper is taken for (output, y)
        return 2
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
