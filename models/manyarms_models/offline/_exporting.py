"""An `OfflinePolicy` as a torch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models.exporting import Traceable
from manyarms_models.offline._policy import CustomNetwork, OfflinePolicy


def traceable_policy(policy: OfflinePolicy) -> Traceable:
    """Express a policy in torch, for export.

    Args:
        policy: The policy.

    Returns:
        A module from float32 observations, one a row and with any categories one-hot, to their actions.

    Raises:
        ValueError: If it has a network of the user's own, and was loaded without its code.
    """
    example = {"observations": torch.zeros(2, policy.features)}
    return Traceable(_Actor(policy).eval(), example, "actions", labels=policy.action_names)


class _Actor(nn.Module):
    """A copy of the policy with tensors in place of its arrays."""

    def __init__(self, policy: OfflinePolicy) -> None:
        super().__init__()
        policy.act(np.zeros((1, policy.features)))  # raises if a network's code is missing
        parts = policy._arguments() | {"categories": None}
        self.networks = nn.ModuleList(
            part.module
            for part in parts.values()
            if isinstance(part, CustomNetwork) and part.module is not None
        )
        self.policy: Any = OfflinePolicy(**{name: _as_tensors(part) for name, part in parts.items()})

    def forward(self, observations: Tensor) -> Tensor:
        return self.policy._choose(observations.to(self.policy._centre.dtype), torch)


def _as_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_tensors, value))
    return torch.tensor(value) if isinstance(value, np.ndarray) else value
