"""An `OfflinePolicy` as a torch module."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models.exporting import Traceable
from manyarms_models.offline._policy import OfflinePolicy, as_module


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
    """The steps of `OfflinePolicy.act`."""

    def __init__(self, policy: OfflinePolicy) -> None:
        super().__init__()
        self.scores = as_module(policy._scores)
        self.behaviour = as_module(policy._behaviour) if policy._behaviour and policy._threshold else None
        self.threshold = policy._threshold
        self.centre = torch.tensor(policy._centre)
        self.scale = torch.tensor(policy._scale)
        self.closed = None if policy._allowed is None else torch.tensor(~policy._allowed)
        self.bounds = None if policy._bounds is None else torch.tensor(np.array(policy._bounds))

    def forward(self, observations: Tensor) -> Tensor:
        x = (observations.to(self.centre.dtype) - self.centre) / self.scale
        scores = self.scores(x)
        if self.bounds is not None:
            low, high = self.bounds
            return (low + (scores + 1) / 2 * (high - low)).clamp(low, high)
        if self.behaviour is not None:
            logits = self._masked(self.behaviour(x))
            unlikely = logits - logits.amax(dim=1, keepdim=True) < math.log(self.threshold)
            scores = scores.masked_fill(unlikely, -math.inf)
        return self._masked(scores).argmax(dim=1)

    def _masked(self, scores: Tensor) -> Tensor:
        return scores if self.closed is None else scores.masked_fill(self.closed, -math.inf)
