"""Batch-constrained Q-learning."""

import math
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from manyarms_models import checks
from manyarms_models.offline._networks import NetworkFactory
from manyarms_models.offline._neural import QLearner, discrete
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions

_LOGIT_PENALTY = 0.01


class DiscreteBCQ(QLearner):
    """Q-learning among the actions that the logging policy might have taken (Fujimoto et al. 2019).

    A second network G clones the log. In acting and in the target alike, an action is open only where
    G(a | s) / max G(· | s) ≥ `threshold`.

    Args:
        actions: How many there are. They are counted from 0.
        features: The length of an observation, which is then used as given. Or example observations, one a
            row, such as the log's: every observation is then standardised as those are.
        threshold: At 0 this is double DQN, and at 1 it is cloning.
        gamma: The discount.
        target_sync: The updates between two copies of the network into its target.
        reward_scale: Rewards are multiplied by this. Values learn fastest from rewards near 1.
        hidden: The widths of the network's hidden layers.
        network: A class or function that makes a torch module from (inputs, outputs), in place of the
            perceptron. It is given standardised observations.
        lr: Adam's learning rate.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or `network` gives the wrong shape.

    Example:
        >>> learner = DiscreteBCQ(actions=2, features=4, seed=0)
        >>> learner.policy()
        <OfflinePolicy: 4 features, 2 actions>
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
        network: NetworkFactory | None = None,
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.threshold = checks.number("threshold", threshold, at_least=0, at_most=1)
        super().__init__(["q", "behaviour"], discrete(actions), features, hidden, lr, seed, device, network)
        self._start_q_learning(gamma, target_sync, reward_scale)

    def policy(self) -> OfflinePolicy:
        return self._policy_of("q", self._snapshot("behaviour"), self.threshold)

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        inputs = self._inputs(batch.observations)
        td = self._td_loss(self._networks["q"](inputs), batch)
        logits = self._networks["behaviour"](inputs)
        imitation = functional.cross_entropy(logits, self._tensor(batch.actions))
        loss = td + imitation + _LOGIT_PENALTY * logits.square().mean()
        return {"loss": loss, "td": td, "imitation": imitation}

    def _greedy(self, inputs: Tensor) -> Tensor:
        q = self._masked(self._networks["q"](inputs))
        logits = self._masked(self._networks["behaviour"](inputs))
        cutoff = math.log(self.threshold) if self.threshold else -math.inf
        return q.masked_fill(logits - logits.amax(dim=1, keepdim=True) < cutoff, -math.inf).argmax(dim=1)
