"""Implicit Q-learning."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from manyarms_models import checks
from manyarms_models.offline._networks import NetworkFactory
from manyarms_models.offline._neural import NeuralLearner, continuous, positive
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._transitions import Transitions

_CRITICS = ("q1", "q2")
_MAX_WEIGHT = 100.0


class IQL(NeuralLearner):
    """Implicit Q-learning for continuous actions, which values only logged actions (Kostrikov et al. 2022).

    V(s) is an upper expectile of Q(s, a) over the log, and two critics regress Q(s, a) on r + γ V(s′). The
    actor regresses on the logged actions, each weighted by exp(temperature × (Q(s, a) − V(s))).

    Args:
        actions: Their range: a Gymnasium `Box`, or example actions, one a row, such as the log's.
        features: The length of an observation, or example observations to standardise by.
        expectile: At 0.5, V is the value of the logging policy. Towards 1, that of its best actions.
        temperature: How strongly the actor prefers the better actions. At 0 it clones the log.
        gamma: The discount.
        tau: The share by which the target critics move towards the critics at each update.
        reward_scale: Rewards are multiplied by this. By default they are divided by their deviation.
        hidden: The widths of each network's hidden layers.
        network: Makes each network from (inputs, outputs), in place of a perceptron. A critic's inputs
            are the observation and then the action.
        lr: Adam's learning rate.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or `network` gives the wrong shape.

    Example:
        >>> learner = IQL(actions=[[-2.0], [2.0]], features=3, seed=0)
        >>> learner.act([1.0, 0.0, 0.5]).shape
        (1,)
    """

    def __init__(
        self,
        actions: Any,
        features: int | ArrayLike,
        *,
        expectile: float = 0.7,
        temperature: float = 3.0,
        gamma: float = 0.99,
        tau: float = 0.005,
        reward_scale: float | None = None,
        hidden: Sequence[int] = (64, 64),
        network: NetworkFactory | None = None,
        lr: float = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        if not 0 < checks.number("expectile", expectile) < 1:
            raise ValueError(f"expectile is {expectile!r}; it must be above 0 and below 1.")
        self.expectile = float(expectile)
        self.temperature = checks.number("temperature", temperature, at_least=0)
        self.gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
        self.tau = checks.number("tau", positive("tau", tau), at_most=1)
        self.reward_scale = None if reward_scale is None else positive("reward_scale", reward_scale)
        names = ["actor", "value", *_CRITICS]
        super().__init__(names, continuous(actions), features, hidden, lr, seed, device, network)
        critics = nn.ModuleList(self._networks[name] for name in _CRITICS)
        self._targets = copy.deepcopy(critics).eval().requires_grad_(False)
        self._critic_weights = _weights(critics)
        self._target_weights = _weights(self._targets)

    def prepare(self, log: Transitions) -> None:
        if self.reward_scale is None:
            rewards = log.rewards
            spread = rewards.std(dtype=np.float64) if np.ptp(rewards) else abs(rewards[0])
            self.reward_scale = 1 / float(spread or 1)

    def update(self, batch: Transitions) -> dict[str, float]:
        self.prepare(batch)  # in a loop of the user's own, the first batch stands for the log
        losses = super().update(batch)
        get_ema_multi_avg_fn(1 - self.tau)(self._target_weights, self._critic_weights, None)
        return losses

    def policy(self) -> OfflinePolicy:
        return self._policy_of("actor")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "targets": self._targets.state_dict(),
            "reward_scale": self.reward_scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._targets.load_state_dict(state["targets"])
        self.reward_scale = state["reward_scale"]

    def _shape(self, name: str) -> tuple[int, int]:
        if name in _CRITICS:
            return self.features + self.actions, 1
        return self.features, self.actions if name == "actor" else 1

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        networks = self._networks
        observations = self._inputs(batch.observations)
        actions = self._unit_actions(batch.actions)
        pairs = torch.cat([observations, actions], dim=1)
        with torch.no_grad():
            target_q = torch.minimum(*(critic(pairs)[:, 0] for critic in self._targets))
            next_value = networks["value"](self._inputs(batch.next_observations))[:, 0]
            discounts = self._tensor(np.float32(self.gamma) * ~batch.terminals)
            td_target = self._tensor(batch.rewards * self.reward_scale) + discounts * next_value

        advantage = target_q - networks["value"](observations)[:, 0]
        value = (torch.where(advantage > 0, self.expectile, 1 - self.expectile) * advantage.square()).mean()
        td = (
            (torch.cat([networks[name](pairs) for name in _CRITICS], dim=1) - td_target[:, None])
            .square()
            .mean()
        )
        weights = (self.temperature * advantage.detach()).clamp(max=math.log(_MAX_WEIGHT)).exp()
        actor = (weights[:, None] * (networks["actor"](observations) - actions).square()).mean()
        return {"loss": td + value + actor, "td": td, "value": value, "actor": actor}


def _weights(module: nn.Module) -> list[Tensor]:
    """With the running statistics of any normalisation, which a target network must follow too."""
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
