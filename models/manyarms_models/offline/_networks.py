"""A policy's networks: perceptrons that run in numpy, and modules of the user's own."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from manyarms_models import checks
from manyarms_models.state import State

if TYPE_CHECKING:
    from torch import nn

Layers: TypeAlias = list[list[np.ndarray]]
"""A perceptron: weights (outputs, inputs) and biases for each layer, with ReLU between layers."""

NetworkFactory: TypeAlias = Callable[[int, int], "nn.Module"]
"""(inputs, outputs) → a new module that maps (rows, inputs) to (rows, outputs)."""

_MAX_WEIGHTS = 10**8


@dataclass(frozen=True)
class CustomNetwork:
    """A user's network. A file holds its weights and never its code, so a loaded one has no module."""

    inputs: int
    outputs: int
    weights: dict[str, np.ndarray]
    module: "nn.Module | None" = None

    @classmethod
    def copy_of(cls, module: "nn.Module", inputs: int, outputs: int) -> Self:
        frozen = copy.deepcopy(module).cpu().eval().requires_grad_(False)
        return cls(
            inputs, outputs, {key: value.numpy() for key, value in frozen.state_dict().items()}, frozen
        )

    def rebuilt(self, factory: NetworkFactory) -> Self:
        import torch

        with torch.random.fork_rng(devices=[]):
            module = checked_network(factory, self.inputs, self.outputs)
        try:
            module.load_state_dict({key: torch.tensor(value) for key, value in self.weights.items()})
        except RuntimeError as error:
            raise ValueError(f"this is not the network that was trained. {error}") from None
        return replace(self, module=module.eval().requires_grad_(False))

    def get_state(self) -> State:
        return {"inputs": self.inputs, "outputs": self.outputs, "weights": self.weights}


Network: TypeAlias = Layers | CustomNetwork


def forward(network: Network, x: np.ndarray) -> np.ndarray:
    if isinstance(network, CustomNetwork):
        import torch

        return as_module(network)(torch.from_numpy(x)).numpy(force=True)
    for depth, (weights, biases) in enumerate(network):
        x = (np.maximum(x, 0) if depth else x) @ weights.T + biases
    return x


def as_module(network: Network) -> "nn.Module":
    import torch

    if isinstance(network, CustomNetwork):
        if network.module is None:
            raise ValueError(
                "This policy has a network of your own, and a file holds no code. "
                "Use manyarms.load(path).with_network(YourNetwork)."
            )
        return network.module
    with torch.device("meta"):
        module = perceptron([network[0][0].shape[1], *(len(biases) for _, biases in network)])
    arrays = (torch.tensor(array) for layer in network for array in layer)
    module.load_state_dict(dict(zip(module.state_dict(), arrays, strict=True)), assign=True)
    return module


def perceptron(widths: Sequence[int]) -> "nn.Module":
    from torch import nn

    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def checked_network(factory: NetworkFactory, inputs: int, outputs: int) -> "nn.Module":
    """What the factory makes, after a trial on two rows. That also gives lazy layers their weights."""
    import torch

    module = (
        factory(inputs, outputs) if callable(factory) and not isinstance(factory, torch.nn.Module) else None
    )
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "network must be a class or function that makes a torch module of (inputs, outputs)."
        )
    rule = f"the network must map (rows, {inputs}) to (rows, {outputs})"
    try:
        with torch.no_grad():
            shape = getattr(module.cpu().eval()(torch.zeros(2, inputs)), "shape", "no tensor")
    except RuntimeError as error:
        raise ValueError(f"{rule}, but: {error}") from error
    if shape != (2, outputs):
        raise ValueError(f"{rule}, but for 2 rows it gave {shape}.")
    return module.train()


def checked_widths(features: int, hidden: Sequence[int], actions: int) -> list[int]:
    """Check a perceptron's size before it is built.

    Args:
        features: The width of its input.
        hidden: The widths of its hidden layers.
        actions: The width of its output.

    Returns:
        All the widths, in order.

    Raises:
        ValueError: If a width is not a positive whole number, or there would be over 10⁸ weights.
    """
    if not isinstance(hidden, list | tuple):
        raise ValueError(f"hidden is {hidden!r}; it must be a list of widths, such as [64, 64].")
    widths = [features, *(checks.whole_number("a hidden width", w, at_least=1) for w in hidden), actions]
    if (weights := sum(inputs * outputs for inputs, outputs in pairwise(widths))) > _MAX_WEIGHTS:
        raise ValueError(f"the network would have {weights:,} weights, over {_MAX_WEIGHTS:,}. Narrow it.")
    return widths
