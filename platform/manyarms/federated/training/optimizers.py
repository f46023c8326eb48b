"""The clients' optimisers, for one client or a stack of them.

`torch.optim` cannot give each slice of a tensor its own hyperparameters, and takes seconds to import.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyarms.federated.hyperparameters import Hyperparameters

_ADAM_EPSILON = 1e-8
_CLIP_EPSILON = 1e-6

Coefficient = float | Tensor
"""One number for all clients, or a vector with one for each."""


class ClientOptimizer:
    """Minimises the loss plus FedProx's (μ/2)‖y − x‖², from a fresh state.

    SGD, Adam and AdamW are as torch defines them. `layerwise` is AdamW without momentum and with one second
    moment for each tensor, so a step keeps the direction of that tensor's gradient.

    The gradient of that sum is clipped as by `clip_grad_norm_`, before any weight decay.

    Args:
        weights: The parameters, each with a leading axis of clients. They are changed in place.
        received: The parameters' values at the start of the round, which are FedProx's x.
        chosen: Each client's hyperparameters. All must name the same optimiser.
    """

    def __init__(
        self, weights: Sequence[Tensor], received: Sequence[Tensor], chosen: Sequence[Hyperparameters]
    ) -> None:
        def coefficient(values: list[float]) -> Coefficient:
            return values[0] if len(set(values)) == 1 else weights[0].new_tensor(values)

        self._weights = weights
        self._received = received
        self._kind = chosen[0].optimizer
        self._lr = coefficient([each.lr for each in chosen])
        self._momentum = coefficient([each.momentum for each in chosen])
        self._weight_decay = coefficient([each.weight_decay for each in chosen])
        self._mu = coefficient([each.mu for each in chosen])
        self._clip = coefficient([each.clip or torch.inf for each in chosen])
        self._beta1 = coefficient([each.beta1 for each in chosen])
        self._beta2 = coefficient([each.beta2 for each in chosen])
        self._means: dict[int, Tensor] = {}
        self._squares: dict[int, Tensor] = {}
        self._steps = [0] * len(weights)

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """Take one step for the first clients, as many as the gradients have rows for.

        A parameter whose gradient is `None` is not changed.
        """
        present = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        weights = {index: self._weights[index][: len(gradient)] for index, gradient in present.items()}
        if _differs(self._mu, 0):
            for index, gradient in present.items():
                present[index] = gradient + _times(weights[index] - self._received[index], self._mu)
        if _differs(self._clip, torch.inf):
            present = self._clipped(present)
        for index, gradient in present.items():
            weight = weights[index]
            if _differs(self._weight_decay, 0):
                if self._kind in ("adamw", "layerwise"):
                    weight.mul_(_aligned(1 - self._lr * self._weight_decay, weight))
                else:
                    gradient = _times(weight, self._weight_decay).add_(gradient)
            rate = _aligned(self._lr, weight)
            if self._kind == "layerwise":
                rate = rate / self._root_mean_square(index, gradient)
            elif self._kind == "sgd":
                gradient = self._sgd(index, gradient)
            else:
                gradient = self._adam(index, gradient)
            if isinstance(rate, Tensor):
                weight.addcmul_(gradient, rate, value=-1)
            else:
                weight.add_(gradient, alpha=-rate)

    def _clipped(self, gradients: dict[int, Tensor]) -> dict[int, Tensor]:
        norms = [gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients.values()]
        total = torch.stack(norms).norm(dim=0)
        scale = (_aligned(self._clip, total) / (total + _CLIP_EPSILON)).clamp_(max=1)
        return {index: _times(gradient, scale) for index, gradient in gradients.items()}

    def _sgd(self, index: int, gradient: Tensor) -> Tensor:
        if not _differs(self._momentum, 0):
            return gradient
        velocity = _moment(self._means, index, gradient)
        return velocity.mul_(_aligned(self._momentum, gradient)).add_(gradient)

    def _root_mean_square(self, index: int, gradient: Tensor) -> Tensor:
        self._steps[index] += 1
        square = gradient.reshape(len(gradient), -1).square().mean(dim=1).view(-1, *[1] * (gradient.ndim - 1))
        beta2 = _aligned(self._beta2, gradient)
        mean = _moment(self._squares, index, square).lerp_(square, 1 - beta2)
        return (mean / (1 - beta2 ** self._steps[index])).sqrt_().add_(_ADAM_EPSILON)

    def _adam(self, index: int, gradient: Tensor) -> Tensor:
        self._steps[index] += 1
        steps = self._steps[index]
        beta1 = _aligned(self._beta1, gradient)
        beta2 = _aligned(self._beta2, gradient)
        mean = _moment(self._means, index, gradient).lerp_(gradient, 1 - beta1)
        square = _moment(self._squares, index, gradient).lerp_(gradient.square(), 1 - beta2)
        return mean / (square / (1 - beta2**steps)).sqrt_().add_(_ADAM_EPSILON).mul_(1 - beta1**steps)


def _moment(moments: dict[int, Tensor], index: int, gradient: Tensor) -> Tensor:
    if index not in moments:
        moments[index] = torch.zeros_like(gradient)
    return moments[index][: len(gradient)]


def _differs(coefficient: Coefficient, neutral: float) -> bool:
    return isinstance(coefficient, Tensor) or coefficient != neutral


def _aligned(coefficient: Coefficient, tensor: Tensor) -> Coefficient:
    """Slice a coefficient to the clients in `tensor`, and reshape it to broadcast against `tensor`."""
    if isinstance(coefficient, Tensor):
        return coefficient[: len(tensor)].view(-1, *[1] * (tensor.ndim - 1))
    return coefficient


def _times(tensor: Tensor, coefficient: Coefficient) -> Tensor:
    return tensor * _aligned(coefficient, tensor)
