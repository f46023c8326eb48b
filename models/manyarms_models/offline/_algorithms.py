"""The neural learners: CQL, BCQ, IQL and behaviour cloning."""

import copy
import math
from numbers import Number
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from manyarms_models.offline._neural import NeuralLearner, QLearner, continuous, discrete
from manyarms_models.offline._policy import NetworkFactory, OfflinePolicy
from manyarms_models.offline._transitions import Transitions
from manyarms_models.settings import Count, NonNegative, Positive, Probability, checked_settings

_HIDDEN = [64, 64]
_LOGIT_PENALTY = 0.01
_CRITICS = ("q1", "q2")
_MAX_WEIGHT = 100.0


class DiscreteCQL(QLearner):
    """Q-learning that holds down the values of actions that the log does not show (Kumar et al. 2020).

    The loss is Huber(Q(s, a) − target) + α (log Σ exp Q(s, ·) − Q(s, a)).

    Args:
        actions: The number of actions, which are numbered from 0.
        features: The length of an observation, which is then used as given. Or example observations, one a
            row, such as the log's: every observation is then standardised as those are.
        alpha: The weight of the second term. At 0 this is double DQN; a large value gives behaviour cloning.
        gamma: The discount.
        target_sync: The number of updates between copies of the Q-network to the target network.
        reward_scale: Rewards are multiplied by this. Values learn fastest from rewards near 1.
        hidden: The widths of the network's hidden layers.
        network: A class or function that makes a torch module from (inputs, outputs), in place of the
            perceptron. It is given standardised observations.
        lr: Adam's learning rate.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or `network` gives the wrong shape.

    Examples:
        >>> learner = DiscreteCQL(actions=2, features=4, seed=0)
        >>> learner.policy()
        <OfflinePolicy: 4 features, 2 actions>
    """

    alpha: float

    @checked_settings
    def __init__(
        self,
        actions: int,
        features: int | ArrayLike,
        *,
        alpha: NonNegative = 1.0,
        gamma: Probability = 0.99,
        target_sync: Count = 100,
        reward_scale: Positive = 1.0,
        hidden: list[Count] = _HIDDEN,
        network: NetworkFactory | None = None,
        lr: Positive = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(["q"], actions, features, seed, device)

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        q = self._networks["q"](self._inputs(batch.observations))
        td = self._td_loss(q, batch)
        conservative = functional.cross_entropy(q, self._tensor(batch.actions))  # the formula's second term
        return {"loss": td + self.alpha * conservative, "td": td, "conservative": conservative}


class DiscreteBCQ(QLearner):
    """Q-learning among the actions that the logging policy might have taken (Fujimoto et al. 2019).

    A second network G models the logging policy. Both in acting and in the TD target, an action is allowed
    only where G(a | s) / max G(· | s) ≥ `threshold`.

    Args:
        actions: The number of actions, which are numbered from 0.
        features: The length of an observation, which is then used as given. Or example observations, one a
            row, such as the log's: every observation is then standardised as those are.
        threshold: At 0 this is double DQN, and at 1 it is cloning.
        gamma: The discount.
        target_sync: The number of updates between copies of the Q-network to the target network.
        reward_scale: Rewards are multiplied by this. Values learn fastest from rewards near 1.
        hidden: The widths of the network's hidden layers.
        network: A class or function that makes a torch module from (inputs, outputs), in place of the
            perceptron. It is given standardised observations.
        lr: Adam's learning rate.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or `network` gives the wrong shape.

    Examples:
        >>> learner = DiscreteBCQ(actions=2, features=4, seed=0)
        >>> learner.policy()
        <OfflinePolicy: 4 features, 2 actions>
    """

    threshold: float

    @checked_settings
    def __init__(
        self,
        actions: int,
        features: int | ArrayLike,
        *,
        threshold: Probability = 0.3,
        gamma: Probability = 0.99,
        target_sync: Count = 100,
        reward_scale: Positive = 1.0,
        hidden: list[Count] = _HIDDEN,
        network: NetworkFactory | None = None,
        lr: Positive = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(["q", "behaviour"], actions, features, seed, device)

    def policy(self) -> OfflinePolicy:
        return super().policy()._replace(behaviour=self._snapshot("behaviour"), threshold=self.threshold)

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


class IQL(NeuralLearner):
    """Implicit Q-learning for continuous actions, which values only logged actions (Kostrikov et al. 2022).

    V(s) is an upper expectile of Q(s, a) over the log, and two critics regress Q(s, a) on r + γ V(s′). The
    actor regresses on the logged actions, each weighted by exp(temperature × (Q(s, a) − V(s))).

    Args:
        actions: The range of the actions: a Gymnasium `Box`, or example actions, one a row, such as the
            log's.
        features: The length of an observation, or example observations to standardise by.
        expectile: At 0.5, V is the value of the logging policy. Towards 1, it is the value of the best logged
            actions.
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

    Examples:
        >>> learner = IQL(actions=[[-2.0], [2.0]], features=3, seed=0)
        >>> learner.act([1.0, 0.0, 0.5]).shape
        (1,)
    """

    expectile: float
    temperature: float
    gamma: float
    tau: float
    reward_scale: float | None

    @checked_settings
    def __init__(
        self,
        actions: Any,
        features: int | ArrayLike,
        *,
        expectile: Annotated[float, Field(gt=0, lt=1)] = 0.7,
        temperature: NonNegative = 3.0,
        gamma: Probability = 0.99,
        tau: Annotated[float, Field(gt=0, le=1)] = 0.005,
        reward_scale: Positive | None = None,
        hidden: list[Count] = _HIDDEN,
        network: NetworkFactory | None = None,
        lr: Positive = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        names = ["actor", "value", *_CRITICS]
        super().__init__(names, continuous(actions), features, seed, device)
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
        self.prepare(batch)  # in a user's own training loop, the first batch sets the reward scale
        losses = super().update(batch)
        get_ema_multi_avg_fn(1 - self.tau)(self._target_weights, self._critic_weights, None)
        return losses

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
        q = torch.cat([networks[name](pairs) for name in _CRITICS], dim=1)
        td = (q - td_target[:, None]).square().mean()
        weights = (self.temperature * advantage.detach()).clamp(max=math.log(_MAX_WEIGHT)).exp()
        actor = (weights[:, None] * (networks["actor"](observations) - actions).square()).mean()
        return {"loss": td + value + actor, "td": td, "value": value, "actor": actor}


def _weights(module: nn.Module) -> list[Tensor]:
    """Return the parameters and the running statistics, all of which a target network must follow."""
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]


class BehaviourCloning(NeuralLearner):
    """Predicts the logged action, and never looks at a reward.

    The loss is the cross-entropy of discrete actions, or the squared error of continuous ones.

    Args:
        actions: The number of discrete actions. Or the range of continuous actions: a Gymnasium `Box`, or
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

    Examples:
        >>> learner = BehaviourCloning(actions=2, features=4, seed=0)
        >>> learner.policy()
        <OfflinePolicy: 4 features, 2 actions>
    """

    @checked_settings
    def __init__(
        self,
        actions: Any,
        features: int | ArrayLike,
        *,
        hidden: list[Count] = _HIDDEN,
        network: NetworkFactory | None = None,
        lr: Positive = 1e-3,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        space = discrete(actions) if isinstance(actions, Number) else continuous(actions)
        super().__init__(["behaviour"], space, features, seed, device)

    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        predicted = self._networks["behaviour"](self._inputs(batch.observations))
        if self.bounds:
            return {"loss": functional.mse_loss(predicted, self._unit_actions(batch.actions))}
        return {"loss": functional.cross_entropy(predicted, self._tensor(batch.actions))}
