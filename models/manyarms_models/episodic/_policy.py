"""The part of Neural Episodic Control that acts, and its export as a torch module."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models.devices import resolve_device
from manyarms_models.episodic._inputs import as_rows
from manyarms_models.episodic._search import kernel_mean
from manyarms_models.episodic._set import NeuralDictionarySet
from manyarms_models.exporting import Traceable
from manyarms_models.spaces import OneHot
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

    def forward(self, observations: np.ndarray | Tensor) -> Tensor:
        """Encode observations.

        Args:
            observations: float32, one a row. A tensor must be on the encoder's device.

        Returns:
            A key for each.
        """
        if not isinstance(observations, Tensor):
            observations = torch.tensor(observations, device=self.centre.device)
        hidden = (observations - self.centre) / self.scale
        for weight, bias in self._layers[:-1]:
            hidden = nn.functional.linear(hidden, weight, bias).relu()
        return nn.functional.linear(hidden, *self._layers[-1])


class Neighbourhood(NamedTuple):
    """For each action, the slots and kernel weights of the keys' nearest entries, shaped (keys, k)."""

    slots: list[np.ndarray]
    weights: list[np.ndarray]

    def by_action(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Return each action's kernel-weighted mean value, as (keys, actions). An empty memory gives -inf."""
        means = np.full((len(self.slots[0]), len(values)), -np.inf)
        for action, (slots, weights) in enumerate(zip(*self, strict=True)):
            if slots.size:
                means[:, action] = np.average(values[action][slots], axis=1, weights=weights)
        return means

    def overall(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest entries of any action, numbered from `starts[action]`, and their weights."""
        entries = np.hstack([start + slots for start, slots in zip(starts, self.slots, strict=True)])
        weights = np.hstack(self.weights)
        count = 1 + max(each.shape[1] for each in self.slots)
        nearest = np.argsort(-weights, axis=1, kind="stable")[:, :count]
        return np.take_along_axis(entries, nearest, 1), np.take_along_axis(weights, nearest, 1)


class EpisodicPolicy:
    """The policy that `job: episodic` saves: an encoder, and for each action a memory of advantages.

    Args:
        encoder: From observations to keys.
        memories: For each action, its advantages: a step's return minus the mean return of nearby steps.
        neighbours: How many entries make up a value.
        delta: Keeps the weight of an exact match finite.
        categories: How to expand observations that hold categories, such as a state's number.
    """

    def __init__(
        self,
        encoder: Encoder,
        memories: NeuralDictionarySet,
        neighbours: int,
        delta: float,
        categories: OneHot | None = None,
    ) -> None:
        self.encoder = encoder
        self.memories = memories
        self.neighbours = neighbours
        self.delta = delta
        self._categories = categories
        self._baselines = [np.zeros(len(memory)) for memory in memories]

    def act(self, observations: Any) -> Any:
        """Choose the action with the highest value. It changes nothing.

        Args:
            observations: One observation, or a batch of them. Categories may be numbers or one-hot.

        Returns:
            An action, or an array of them for a batch.

        Raises:
            ValueError: If an observation has the wrong length, or is not finite.
        """
        rows, batch = self._rows(observations)
        values = self.neighbourhood(self.keys_of(rows)).by_action(self.advantages())
        # Equal values round differently in batches of different sizes, which must not decide a tie.
        is_best = np.isclose(values, values.max(axis=-1, keepdims=True), rtol=TIE_TOLERANCE, atol=0)
        best = is_best.argmax(axis=-1)
        return best if batch else int(best[0])

    def q_values(self, observations: Any) -> np.ndarray:
        """Estimate each action's return.

        Args:
            observations: One observation, or a batch of them. Categories may be numbers or one-hot.

        Returns:
            The estimates, on the last axis. An action that was never taken has -inf.

        Raises:
            ValueError: If an observation has the wrong length, or is not finite.
        """
        rows, batch = self._rows(observations)
        near = self.neighbourhood(self.keys_of(rows))
        values = near.by_action(self.advantages())
        entries, weights = near.overall(np.cumsum([0, *map(len, self._baselines)])[:-1])
        if entries.size:
            values += np.average(
                np.concatenate(self._baselines)[entries], axis=1, weights=weights, keepdims=True
            )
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

    def neighbourhood(self, keys: np.ndarray) -> Neighbourhood:
        """Find each action's nearest entries.

        Args:
            keys: The query keys, one in each row.

        Returns:
            Their slots and weights.
        """
        near = Neighbourhood([], [])
        nothing = np.zeros((len(keys), 0), int)
        for memory in self.memories:
            k = min(self.neighbours, len(memory))
            slots, squared = memory._find(memory._rows(keys)[0], k, touch=False) if k else (nothing, nothing)
            near.slots.append(slots)
            near.weights.append(1 / (squared + self.delta))
        return near

    def advantages(self) -> list[np.ndarray]:
        """Return each action's stored values, by slot."""
        return [memory.values.data[: len(memory)].numpy(force=True) for memory in self.memories]

    def write(self, advantages: list[np.ndarray], baselines: list[np.ndarray]) -> None:
        """Replace the values of all entries.

        Args:
            advantages: For each action, an array by slot. These decide the action.
            baselines: In the same form, each return minus its advantage. `q_values` adds their local mean.
        """
        for memory, values in zip(self.memories, advantages, strict=True):
            memory.update(np.arange(len(memory)), values=values)
        self._baselines = baselines

    def get_state(self) -> State:
        """Take a snapshot, without gradients.

        Returns:
            All that `from_state` needs to go on identically, as JSON values and arrays.
        """
        return {
            "sizes": self.encoder.sizes,
            "encoder": {
                name: tensor.numpy(force=True).copy() for name, tensor in self.encoder.state_dict().items()
            },
            "memories": self.memories.get_state(),
            "baselines": [each.copy() for each in self._baselines],
            "neighbours": self.neighbours,
            "delta": self.delta,
        } | ({"categories": list(self._categories)} if self._categories else {})

    @classmethod
    def from_state(cls, state: State, *, device: str | torch.device = "cpu") -> Self:
        """Rebuild a policy from a snapshot.

        Args:
            state: What `get_state` gave.
            device: `cpu`, `cuda` or `auto`.

        Returns:
            A policy that behaves exactly like the original.
        """
        encoder = Encoder(state["sizes"]).to(resolve_device(device))
        encoder.load_state_dict({name: torch.tensor(array) for name, array in state["encoder"].items()})
        memories = NeuralDictionarySet.from_state(state["memories"], device=device)
        categories = OneHot(*state["categories"]) if "categories" in state else None
        policy = cls(encoder, memories, state["neighbours"], state["delta"], categories)
        policy._baselines = list(state["baselines"])
        return policy

    def __repr__(self) -> str:
        return f"<EpisodicPolicy with the encoder {self.encoder.sizes} and {self.memories!r}>"

    def _rows(self, observations: Any) -> tuple[np.ndarray, bool]:
        if self._categories:
            observations = self._categories.expand(observations)
        return as_rows("observations", observations, self.encoder.sizes[0], np.dtype(np.float32))


def _signs(*, hidden: bool) -> Tensor:
    return torch.tensor([1.0, -1.0] if hidden else [1.0])


def traceable_policy(policy: EpisodicPolicy) -> Traceable:
    """Express a policy in torch, for export. Its memories become constants, which are searched exactly.

    Args:
        policy: The policy, on the CPU.

    Returns:
        A module from float32 observations, one a row, to their actions.
    """
    return Traceable(
        _Actor(policy).eval(), {"observations": torch.zeros(2, policy.encoder.sizes[0])}, "actions"
    )


class _Actor(nn.Module):
    """`EpisodicPolicy.act` as a torch module that can be traced."""

    def __init__(self, policy: EpisodicPolicy) -> None:
        super().__init__()
        self.encoder = policy.encoder
        self.neighbours = policy.neighbours
        self.delta = policy.delta
        self.memories = [
            (memory.keys.data[: len(memory)].double(), memory.values.data[: len(memory)].double())
            for memory in policy.memories
        ]

    def forward(self, observations: Tensor) -> Tensor:
        keys = self.encoder(observations).double()  # float64 avoids cancellation in |q|² - 2q·k + |k|²
        values = torch.stack([self._value(keys, *memory) for memory in self.memories], dim=1)
        best = values.amax(dim=1, keepdim=True)
        return (values >= best - TIE_TOLERANCE * best.abs()).float().argmax(dim=1)

    def _value(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not len(keys):
            return torch.full_like(queries[:, 0], -math.inf)
        squared = queries.square().sum(1, keepdim=True) - 2 * queries @ keys.T + keys.square().sum(1)
        squared, slots = squared.topk(min(self.neighbours, len(keys)), largest=False)
        return kernel_mean(squared, values[slots], self.delta)
