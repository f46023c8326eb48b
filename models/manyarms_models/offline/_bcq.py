"""Batch-constrained Q-learning."""

import math
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from manyarms_models import checks
from manyarms_models.offline._neural import QLearner
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions

_LOGIT_PENALTY = 0.01


class DiscreteBCQ(QLearner):
    """Q-learning among the actions that the logging policy might have taken (Fujimoto et al. 2019).

    A second network G clones the log. In acting and in the target alike, an action is open only where
    G(a | s) / max G(· | s) ≥ `threshold`. At 0 this is double DQN, and at 1 it is cloning.

    The other arguments are those of `DiscreteCQL`.
    """

    def __init__(
        self,
        actions: int,
        features: int | ArrayLike,
        *,
        threshold: float = 0.3,
        gamma: float = 0.99,
        target_sync: int = 100,
        reward_scale: float = 1.0,
        hidden: Sequence[int] = (64, 64),
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.threshold = checks.number("threshold", threshold, at_least=0, at_most=1)
        super().__init__(["q", "behaviour"], actions, features, hidden, lr, seed, device)
        self._start_q_learning(gamma, target_sync, reward_scale)

    def policy(self) -> OfflinePolicy:
        behaviour = self._layers("behaviour")
        return OfflinePolicy(self._layers("q"), self._centre, self._scale, behaviour, self.threshold)

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        inputs = self._inputs(batch.observations)
        td = self._td_loss(self._networks["q"](inputs), batch)
        logits = self._networks["behaviour"](inputs)
        imitation = functional.cross_entropy(logits, self._tensor(batch.actions))
        loss = td + imitation + _LOGIT_PENALTY * logits.square().mean()
        return {"loss": loss, "td": td, "imitation": imitation}

    def _greedy(self, inputs: Tensor) -> Tensor:
        q = self._networks["q"](inputs)
        logits = self._networks["behaviour"](inputs)
        least = math.log(self.threshold) if self.threshold else -math.inf
        return q.masked_fill(logits - logits.amax(dim=1, keepdim=True) < least, -math.inf).argmax(dim=1)
