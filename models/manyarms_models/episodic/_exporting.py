"""An `EpisodicPolicy` as a torch module."""

import math

import torch
from torch import Tensor, nn

from manyarms_models.episodic._neighbours import kernel_mean
from manyarms_models.episodic._policy import TIE_TOLERANCE, EpisodicPolicy
from manyarms_models.exporting import Traceable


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
    """The steps of `EpisodicPolicy.act`."""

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
        keys = self.encoder.encode(observations).double()  # so that the expanded square does not cancel
        values = torch.stack([self._value(keys, *memory) for memory in self.memories], dim=1)
        best = values.amax(dim=1, keepdim=True)
        return (values >= best - TIE_TOLERANCE * best.abs()).float().argmax(dim=1)

    def _value(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not len(keys):
            return torch.full_like(queries[:, 0], -math.inf)
        squared = queries.square().sum(1, keepdim=True) - 2 * queries @ keys.T + keys.square().sum(1)
        squared, slots = squared.topk(min(self.neighbours, len(keys)), largest=False)
        return kernel_mean(squared, values[slots], self.delta)
