"""The linear bandit as an `RLModule`, for RLlib's new API stack."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule

from manyarms_models import checks
from manyarms_models.linear import BanditShape
from manyarms_models.rllib._scoring import LinearScoring

KINDS = ("ucb", "thompson", "greedy")


class LinearBanditModule(LinearScoring, TorchRLModule):
    """A linear bandit as an `RLModule`. It has no parameters: `partial_fit` does the learning.

    It takes `RLModule`'s arguments, and is discrete or parametric as the observation space is. `model_config`
    may hold `kind`, which is `ucb` (the default), `thompson` or `greedy`, and the `alpha`, `lambda_` and
    `seed` of `OnlineLinearRegression`.

    Every forward method gives the chosen `actions`, and all arms' `scores`. The scores hold the exploration,
    so `forward_inference` explores too. Its state is the posterior in float64, without the random stream.

    Examples:
        >>> from gymnasium.spaces import Box, Discrete
        >>> module = LinearBanditModule(observation_space=Box(0, 1, (2,)), action_space=Discrete(3))
        >>> module.partial_fit([1.0, 0.0], 5.0, 2)
        >>> module.forward_inference({"obs": [[1.0, 0.0]]})["actions"].tolist()
        [2]
    """

    def setup(self) -> None:
        options = dict(self.model_config or {})
        self.kind = checks.one_of("kind", options.pop("kind", "ucb"), KINDS)
        self.shape = BanditShape.of(self.observation_space, self.action_space)
        self._build_regression(options)

    def _forward(self, batch: dict[str, Any], **_: Any) -> dict[str, Any]:
        scores = self._exploring_scores(batch[Columns.OBS])
        return {Columns.ACTIONS: torch.from_numpy(self.best_actions(scores)), "scores": scores}

    # RLlib's own `get_state` and `set_state` would round the posterior to float32.

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return self.regression.get_arrays()

    def set_state(self, state: dict[str, Any]) -> None:
        self.regression.set_arrays(state)
