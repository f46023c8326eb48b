"""Behaviour cloning."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from manyarms_models.offline._networks import NetworkFactory
from manyarms_models.offline._neural import NeuralLearner, continuous, discrete
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions


class BehaviourCloning(NeuralLearner):
    """Predicts the logged action, and never looks at a reward.

    The loss is the cross-entropy of discrete actions, or the squared error of continuous ones.

    Args:
        actions: How many discrete ones there are. Or the range of continuous ones: a Gymnasium `Box`, or
            example actions, one a row, such as the log's.
        features: The length of an observation, which is then used as given. Or example observations, one a
            row, such as the log's: every observation is then standardised as those are.
        hidden: The widths of the network's hidden layers.
        network: A class or function that makes a torch module from (inputs, outputs), in place of the
            perceptron. It is given standardised observations.
        lr: Adam's learning rate.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or `network` gives the wrong shape.

    Example:
        >>> learner = BehaviourCloning(actions=2, features=4, seed=0)
        >>> learner.policy()
        <OfflinePolicy: 4 features, 2 actions>
    """

    def __init__(
        self,
        actions: Any,
        features: int | ArrayLike,
        *,
        hidden: Sequence[int] = (64, 64),
        network: NetworkFactory | None = None,
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        space = discrete(actions) if isinstance(actions, Number) else continuous(actions)
        super().__init__(["behaviour"], space, features, hidden, lr, seed, device, network)

    def policy(self) -> OfflinePolicy:
        return self._policy_of("behaviour")

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        predicted = self._networks["behaviour"](self._inputs(batch.observations))
        if self.bounds:
            return {"loss": functional.mse_loss(predicted, self._unit_actions(batch.actions))}
        return {"loss": functional.cross_entropy(predicted, self._tensor(batch.actions))}
