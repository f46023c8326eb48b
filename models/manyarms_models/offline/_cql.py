"""Conservative Q-learning."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from manyarms_models import checks
from manyarms_models.offline._neural import QLearner
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions


class DiscreteCQL(QLearner):
    """Q-learning that holds down the values of actions that the log does not show (Kumar et al. 2020).

    The loss is Huber(Q(s, a) − target) + α (log Σ exp Q(s, ·) − Q(s, a)).

    Args:
        alpha: The weight of the second term. At 0 this is double DQN; a large one clones the log.
        gamma: The discount.
        target_sync: The updates between two copies of the network into its target.
        reward_scale: Rewards are multiplied by this. Values learn fastest from rewards near 1.

    The other arguments are those of `BehaviourCloning`.
    """

    def __init__(
        self,
        actions: int,
        features: int | ArrayLike,
        *,
        alpha: float = 1.0,
        gamma: float = 0.99,
        target_sync: int = 100,
        reward_scale: float = 1.0,
        hidden: Sequence[int] = (64, 64),
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.alpha = checks.number("alpha", alpha, at_least=0)
        super().__init__(["q"], actions, features, hidden, lr, seed, device)
        self._start_q_learning(gamma, target_sync, reward_scale)

    def policy(self) -> OfflinePolicy:
        return OfflinePolicy(self._layers("q"), self._centre, self._scale)

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        q = self._networks["q"](self._inputs(batch.observations))
        td = self._td_loss(q, batch)
        conservative = functional.cross_entropy(q, self._tensor(batch.actions))  # the formula's second term
        return {"loss": td + self.alpha * conservative, "td": td, "conservative": conservative}
