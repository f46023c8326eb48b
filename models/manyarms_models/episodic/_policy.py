"""The part of Neural Episodic Control that acts."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models.devices import resolve_device
from manyarms_models.episodic._inputs import as_rows
from manyarms_models.episodic._neighbours import kernel_mean
from manyarms_models.episodic._set import NeuralDictionarySet
from manyarms_models.state import State

TIE_TOLERANCE = 1e-6
_MAX_WEIGHTS = 2**26


class Encoder(nn.Module):
    """A perceptron from observations to keys, after a fixed shift and scale.

    It starts as a rotation, so that the first keys lie as far apart as their observations. For that, hidden
    units come in opposite pairs, since relu(x) - relu(-x) = x, and the hidden widths must be even.

    Args:
        sizes: The widths of the observation, of each hidden layer and of the key.
        seed: Seeds the rotation.

    Raises:
        ValueError: If it would have over 2²⁶ weights.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, sizes: Sequence[int], seed: int = 0) -> None:
        super().__init__()
        if (count := sum(inputs * outputs for inputs, outputs in pairwise(sizes))) > _MAX_WEIGHTS:
            raise ValueError(f"The encoder would have {count:,} weights; it may have {_MAX_WEIGHTS:,}.")
        self.sizes = list(sizes)
        self.register_buffer("centre", torch.zeros(sizes[0]))
        self.register_buffer("scale", torch.ones(sizes[0]))
        generator = torch.Generator().manual_seed(seed)
        self._layers = []
        for number, (inputs, outputs) in enumerate(pairwise(sizes)):
            signs = torch.outer(_signs(hidden=number + 2 < len(sizes)), _signs(hidden=number > 0))
            block = torch.empty(outputs // signs.shape[0], inputs // signs.shape[1])
            weight = nn.Parameter(torch.kron(signs, nn.init.orthogonal_(block, generator=generator)))
            bias = nn.Parameter(torch.zeros(outputs))
            self.register_parameter(f"weight{number}", weight)
            self.register_parameter(f"bias{number}", bias)
            self._layers.append((weight, bias))

    def forward(self, observations: np.ndarray) -> Tensor:
        """Encode observations.

        Args:
            observations: float32, one a row.

        Returns:
            A key for each.
        """
        return self.encode(torch.tensor(observations, device=self.centre.device))

    def encode(self, observations: Tensor) -> Tensor:
        """As `forward`, for a tensor on the encoder's device."""
        hidden = (observations - self.centre) / self.scale
        for weight, bias in self._layers[:-1]:
            hidden = nn.functional.linear(hidden, weight, bias).relu()
        return nn.functional.linear(hidden, *self._layers[-1])


class EpisodicPolicy:
    """The policy that `job: episodic` saves: an encoder, and for each action a memory of returns.

    Args:
        encoder: From observations to keys.
        memories: The returns that followed each action.
        neighbours: How many entries make up a value.
        delta: Keeps the weight of an exact match finite.
    """

    def __init__(
        self, encoder: Encoder, memories: NeuralDictionarySet, neighbours: int, delta: float
    ) -> None:
        self.encoder = encoder
        self.memories = memories
        self.neighbours = neighbours
        self.delta = delta

    def act(self, observations: Any) -> Any:
        """Choose the action with the highest value. It changes nothing.

        Args:
            observations: One observation, or a batch of them.

        Returns:
            An action, or an array of them for a batch.

        Raises:
            ValueError: If an observation has the wrong length, or is not finite.
        """
        values = self.q_values(observations)
        # Equal values round differently in batches of different sizes, which must not decide a tie.
        best = np.isclose(values, values.max(axis=-1, keepdims=True), rtol=TIE_TOLERANCE, atol=0).argmax(
            axis=-1
        )
        return best if best.ndim else int(best)

    def q_values(self, observations: Any) -> np.ndarray:
        """Estimate each action's return.

        Args:
            observations: One observation, or a batch of them.

        Returns:
            The estimates, on the last axis. An action that was never taken has -inf.

        Raises:
            ValueError: If an observation has the wrong length, or is not finite.
        """
        rows, batch = as_rows("observations", observations, self.encoder.sizes[0], np.dtype(np.float32))
        values = self.values_of(self.keys_of(rows), touch=False)
        return values if batch else values[0]

    @torch.no_grad()
    def keys_of(self, observations: np.ndarray) -> np.ndarray:
        """Encode observations, without gradients.

        Args:
            observations: float32, one a row.

        Returns:
            A key for each.
        """
        return self.encoder(observations).numpy(force=True)

    def values_of(self, keys: np.ndarray, *, touch: bool) -> np.ndarray:
        """Estimate each action's return at some keys.

        Args:
            keys: One a row.
            touch: Whether this counts as use of the entries found, which delays their eviction.

        Returns:
            The estimates, shaped (keys, actions).
        """
        values = np.full((len(keys), self.memories.actions), -np.inf)
        for action, memory in enumerate(self.memories):
            if len(memory):
                found = memory.query(keys, min(self.neighbours, len(memory)), touch=touch)
                values[:, action] = kernel_mean(np.square(found.distances), found.values, self.delta)
        return values

    def read(self, observations: np.ndarray, actions: np.ndarray) -> Tensor:
        """Estimate the returns of the actions taken, with gradients.

        Args:
            observations: float32, one a row.
            actions: One for each observation.

        Returns:
            An estimate for each observation.
        """
        keys = self.encoder(observations)
        values = keys.new_zeros(len(keys))
        for action in np.unique(actions).tolist():
            memory = self.memories[action]
            own = np.flatnonzero(actions == action)
            k = min(self.neighbours, len(memory))
            values[own] = memory.read(keys[own], k, delta=self.delta, touch=False, sparse=True)
        return values

    def get_state(self) -> State:
        """Take a snapshot, without gradients.

        Returns:
            All that `from_state` needs to go on identically, as JSON values and arrays.
        """
        return {
            "sizes": self.encoder.sizes,
            "encoder": {name: as_array(tensor) for name, tensor in self.encoder.state_dict().items()},
            "memories": self.memories.get_state(),
            "neighbours": self.neighbours,
            "delta": self.delta,
        }

    @classmethod
    def from_state(cls, state: State, *, device: str | torch.device = "cpu") -> Self:
        """Rebuild one from a snapshot.

        Args:
            state: What `get_state` gave.
            device: `cpu`, `cuda` or `auto`.

        Returns:
            An object that goes on as the original would.
        """
        encoder = Encoder(state["sizes"]).to(resolve_device(device))
        encoder.load_state_dict({name: torch.tensor(array) for name, array in state["encoder"].items()})
        memories = NeuralDictionarySet.from_state(state["memories"], device=device)
        return cls(encoder, memories, state["neighbours"], state["delta"])

    def __repr__(self) -> str:
        return f"<EpisodicPolicy with the encoder {self.encoder.sizes} and {self.memories!r}>"


def as_array(tensor: Tensor) -> np.ndarray:
    """A copy on the host."""
    return tensor.numpy(force=True).copy()


def _signs(*, hidden: bool) -> Tensor:
    return torch.tensor([1.0, -1.0] if hidden else [1.0])
