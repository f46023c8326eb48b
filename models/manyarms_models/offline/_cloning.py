"""Behaviour cloning."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from manyarms_models.offline._neural import NeuralLearner
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions


class BehaviourCloning(NeuralLearner):
    """Predicts the logged action, by cross-entropy, and takes the likeliest. It never looks at a reward.

    Args:
        actions: How many there are. They are counted from 0.
        features: The length of an observation, which is then used as given. Or example observations, one a
            row, such as the log's: every observation is then standardised as those are.
        hidden: The widths of the network's hidden layers.
        lr: Adam's learning rate.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.
    """

    def __init__(
        self,
        actions: int,
        features: int | ArrayLike,
        *,
        hidden: Sequence[int] = (64, 64),
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(["behaviour"], actions, features, hidden, lr, seed, device)

    def policy(self) -> OfflinePolicy:
        return OfflinePolicy(self._layers("behaviour"), self._centre, self._scale)

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        logits = self._networks["behaviour"](self._inputs(batch.observations))
        return {"loss": functional.cross_entropy(logits, self._tensor(batch.actions))}
