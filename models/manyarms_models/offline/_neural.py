"""What the neural learners share: scaling, networks, the optimiser, and the export of their policies."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from manyarms_models import checks
from manyarms_models.devices import resolve_device
from manyarms_models.exporting import Traceable
from manyarms_models.offline._policy import (
    CustomNetwork,
    Network,
    NetworkFactory,
    OfflinePolicy,
    checked_network,
    checked_widths,
)
from manyarms_models.offline._transitions import Transitions, moments
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import ActionSpace, Bounds


class NeuralLearner(ABC):
    """The base of the neural learners: networks by name, which one Adam optimiser trains together.

    A subclass's constructor declares the settings, which include `hidden`, `network` and `lr`.

    Args:
        names: The networks' names. The first one is the policy's.
        actions: The number of discrete actions, or the range of continuous ones.
        features: The length of an observation, or example observations to standardise by.
        seed: Seeds the first weights.
        device: `cpu`, `cuda` or `auto`.

    Attributes:
        actions: The number of discrete actions, or the length of a continuous one.
        features: The length of an observation.
        bounds: The range of continuous actions, or `None`.

    Raises:
        ValueError: If an argument is out of range, or `network` gives the wrong shape.
    """

    hidden: list[int]
    network: NetworkFactory | None
    lr: float

    def __init__(
        self,
        names: Sequence[str],
        actions: ActionSpace,
        features: int | ArrayLike,
        seed: int | None,
        device: str | torch.device,
    ) -> None:
        self.bounds = actions if isinstance(actions, Bounds) else None
        self.actions = len(actions.low) if isinstance(actions, Bounds) else actions
        self._allowed: np.ndarray | None = None
        examples = None if isinstance(features, Number) else np.asarray(features)
        if examples is not None and not _are_finite_rows(examples):
            raise ValueError("features must be an observation's length, or finite observations, one a row.")
        width = features if examples is None else examples.shape[1]
        self.features = checks.whole_number("features", width, at_least=1)
        self.device = resolve_device(device)
        with seeded_globals(checks.seed_or_entropy(seed)):
            self._networks = nn.ModuleDict({name: self._build(name) for name in names}).to(self.device)
        unscaled = np.zeros(self.features), np.ones(self.features)
        self._set_scaling(*(unscaled if examples is None else moments(examples)))
        self._adam = torch.optim.Adam(self._networks.parameters(), lr=self.lr, fused=True)

    @property
    def action_space(self) -> ActionSpace:
        """The number of discrete actions, or the range of continuous ones."""
        return self.bounds or self.actions

    def prepare(self, log: Transitions) -> None:
        """Inspect the training rows. The trainer calls this before the first update.

        From then on, a discrete action that is absent from these rows is never taken, since its value is
        unknown.

        Args:
            log: The training rows.
        """
        if not self.bounds:
            logged = np.bincount(log.actions, minlength=self.actions) > 0
            self._allowed = None if logged.all() else logged

    def update(self, batch: Transitions) -> dict[str, float]:
        """Take one gradient step.

        Args:
            batch: The rows to learn from.

        Returns:
            The losses before the step: `loss`, and its parts by name.
        """
        losses = self._losses(batch)
        self._adam.zero_grad()
        losses["loss"].backward()
        self._adam.step()
        return {name: loss.item() for name, loss in losses.items()}

    def act(self, observations: ArrayLike) -> Any:
        """Choose actions with the current policy. For many calls, keep `policy()` instead.

        Args:
            observations: One observation, or a batch.

        Returns:
            An action, or an array of them.

        Raises:
            ValueError: If an observation has the wrong length or is not finite.
        """
        return self.policy().act(observations)

    def policy(self) -> OfflinePolicy:
        """Copy the greedy policy as it stands.

        Returns:
            A policy, which `manyarms.save` takes.
        """
        scores = self._snapshot(next(iter(self._networks)))
        return OfflinePolicy(scores, self._centre, self._scale, allowed=self._allowed, bounds=self.bounds)

    def state_dict(self) -> dict[str, Any]:
        """Return everything that training changes.

        Returns:
            The scaling, the weights and the optimiser's state. As in torch, they are not copies.
        """
        return {
            "scaling": [self._centre, self._scale],
            "networks": self._networks.state_dict(),
            "adam": self._adam.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from another learner's state.

        Args:
            state: The `state_dict` of a learner that was built in the same way.
        """
        self._networks.load_state_dict(state["networks"])
        self._adam.load_state_dict(state["adam"])
        self._set_scaling(*state["scaling"])

    @abstractmethod
    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        """Return `loss`, which is minimised, and any of its parts that are worth logging."""

    def _shape(self, name: str) -> tuple[int, int]:
        """Return a network's numbers of inputs and outputs."""
        return self.features, self.actions

    def _build(self, name: str) -> nn.Module:
        inputs, outputs = self._shape(name)
        if self.network is not None:
            return checked_network(self.network, inputs, outputs)
        shapes = pairwise(checked_widths(inputs, self.hidden, outputs))
        return nn.Sequential(*[layer for shape in shapes for layer in (nn.Linear(*shape), nn.ReLU())][:-1])

    def _set_scaling(self, centre: np.ndarray, scale: np.ndarray) -> None:
        self._centre = centre.astype(np.float32)
        self._scale = scale.astype(np.float32)

    def _inputs(self, observations: np.ndarray) -> Tensor:
        return self._tensor((observations - self._centre) / self._scale)

    def _unit_actions(self, actions: np.ndarray) -> Tensor:
        """Scale continuous actions so that their range is -1 to 1."""
        assert self.bounds
        low, high = self.bounds
        shares = (actions.reshape(len(actions), -1).clip(low, high) - low) / np.where(
            high > low, high - low, 1
        )
        return self._tensor((2 * shares - 1).astype(np.float32))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _masked(self, scores: Tensor) -> Tensor:
        return (
            scores if self._allowed is None else scores.masked_fill(self._tensor(~self._allowed), -math.inf)
        )

    def _snapshot(self, name: str) -> Network:
        if self.network is not None:
            return CustomNetwork.copy_of(self._networks[name], *self._shape(name))
        arrays = [parameter.numpy(force=True).copy() for parameter in self._networks[name].parameters()]
        return [arrays[index : index + 2] for index in range(0, len(arrays), 2)]


class QLearner(NeuralLearner):
    """Adds double Q-learning's temporal-difference loss (van Hasselt et al. 2016) for the network `q`."""

    gamma: float
    target_sync: int
    reward_scale: float

    def __init__(
        self,
        names: Sequence[str],
        actions: int,
        features: int | ArrayLike,
        seed: int | None,
        device: str | torch.device,
    ) -> None:
        super().__init__(names, discrete(actions), features, seed, device)
        self._target = copy.deepcopy(self._networks["q"]).eval().requires_grad_(False)
        self._updates = 0

    def update(self, batch: Transitions) -> dict[str, float]:
        losses = super().update(batch)
        self._updates += 1
        if self._updates % self.target_sync == 0:
            self._target.load_state_dict(self._networks["q"].state_dict())
        return losses

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"target": self._target.state_dict(), "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._target.load_state_dict(state["target"])
        self._updates = state["updates"]

    def _td_loss(self, q: Tensor, batch: Transitions) -> Tensor:
        """Return the Huber loss against the double-Q target. `q` has every action's value for the batch."""
        with torch.no_grad():
            following = self._inputs(batch.next_observations)
            future = self._target(following).gather(1, self._greedy(following)[:, None])[:, 0]
            discounts = self._tensor(np.float32(self.gamma) * ~batch.terminals)
            td_target = self._tensor(batch.rewards * self.reward_scale) + discounts * future
        taken = q.gather(1, self._tensor(batch.actions[:, None]))[:, 0]
        return functional.huber_loss(taken, td_target)

    def _greedy(self, inputs: Tensor) -> Tensor:
        return self._masked(self._networks["q"](inputs)).argmax(dim=1)


def discrete(actions: Any) -> int:
    if not isinstance(actions, Number):
        raise ValueError("actions must be a count. For continuous ones, use IQL or BehaviourCloning.")
    return checks.whole_number("actions", actions, at_least=1)


def continuous(actions: Any) -> Bounds:
    """Return the range of a Gymnasium `Box`, or of example actions, one a row."""
    rows = [np.ravel(actions.low), np.ravel(actions.high)] if hasattr(actions, "low") else actions
    examples = np.asarray(rows)
    if not _are_finite_rows(examples):
        raise ValueError(
            "actions must give a finite range: a Box, [lowest, highest] as two vectors, or a log's "
            "continuous actions, one a row."
        )
    return Bounds.of(examples.astype(np.float32))


def _are_finite_rows(examples: np.ndarray) -> bool:
    are_numbers = examples.dtype.kind in "biuf" and examples.ndim == 2 and examples.size > 0
    return are_numbers and bool(np.isfinite([examples.min(), examples.max()]).all())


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
    """A copy of the policy with tensors in place of its arrays."""

    def __init__(self, policy: OfflinePolicy) -> None:
        super().__init__()
        policy.act(np.zeros((1, policy.features)))  # raises if a network's code is missing
        parts = policy._arguments() | {"categories": None}
        self.networks = nn.ModuleList(
            part.module
            for part in parts.values()
            if isinstance(part, CustomNetwork) and part.module is not None
        )
        self.policy: Any = OfflinePolicy(**{name: _as_tensors(part) for name, part in parts.items()})

    def forward(self, observations: Tensor) -> Tensor:
        return self.policy._choose(observations.to(self.policy._centre.dtype), torch)


def _as_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_tensors, value))
    return torch.tensor(value) if isinstance(value, np.ndarray) else value
