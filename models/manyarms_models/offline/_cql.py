"""Conservative Q-learning."""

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


class DiscreteCQL(QLearner):
    """Q-learning that holds down the values of actions that the log does not show (Kumar et al. 2020).

    The loss is Huber(Q(s, a) − target) + α (log Σ exp Q(s, ·) − Q(s, a)).

    Args:
        actions: How many there are. They are counted from 0.
        features: The length of an observation, which is then used as given. Or example observations, one a
            row, such as the log's: every observation is then standardised as those are.
        alpha: The weight of the second term. At 0 this is double DQN; a large one clones the log.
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
        >>> learner = DiscreteCQL(actions=2, features=4, seed=0)
        >>> learner.policy()
        <OfflinePolicy: 4 features, 2 actions>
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
        network: NetworkFactory | None = None,
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self.alpha = checks.number("alpha", alpha, at_least=0)
        super().__init__(["q"], discrete(actions), features, hidden, lr, seed, device, network)
        self._start_q_learning(gamma, target_sync, reward_scale)

    def policy(self) -> OfflinePolicy:
        return self._policy_of("q")

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        q = self._networks["q"](self._inputs(batch.observations))
        td = self._td_loss(q, batch)
        conservative = functional.cross_entropy(q, self._tensor(batch.actions))  # the formula's second term
        return {"loss": td + self.alpha * conservative, "td": td, "conservative": conservative}
