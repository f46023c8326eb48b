"""What the neural learners share: scaling, perceptrons, the optimiser, and the target network."""

import copy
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
from manyarms_models.offline._policy import Layers, OfflinePolicy
from manyarms_models.offline._transitions import Transitions
from manyarms_models.seeding import seeded_globals

_MAX_WEIGHTS = 10**8
_ROWS_AT_ONCE = 2**16


class NeuralLearner(ABC):
    """Perceptrons of one shape, by name, that Adam trains together."""

    def __init__(
        self,
        names: Sequence[str],
        actions: int,
        features: int | ArrayLike,
        hidden: Sequence[int],
        lr: float,
        seed: int | None,
        device: str | torch.device,
    ) -> None:
        self.actions = checks.whole_number("actions", actions, at_least=1)
        examples = None if isinstance(features, Number) else _checked_examples(features)
        width = features if examples is None else examples.shape[1]
        self.features = checks.whole_number("features", width, at_least=1)
        widths = checked_widths(self.features, hidden, self.actions)
        self.device = resolve_device(device)
        self._set_scaling(
            *((np.zeros(widths[0]), np.ones(widths[0])) if examples is None else moments(examples))
        )
        with seeded_globals(checks.seed_or_entropy(seed)):
            self._networks = nn.ModuleDict({name: _perceptron(widths) for name in names}).to(self.device)
        self._adam = torch.optim.Adam(self._networks.parameters(), lr=_positive("lr", lr), fused=True)

    def update(self, batch: Transitions) -> dict[str, float]:
        """Take one gradient step, and give the losses before it."""
        losses = self._losses(batch)
        self._adam.zero_grad()
        losses["loss"].backward()
        self._adam.step()
        return {name: loss.item() for name, loss in losses.items()}

    def act(self, observations: ArrayLike) -> Any:
        """As `policy().act`. For many calls, keep the policy."""
        return self.policy().act(observations)

    @abstractmethod
    def policy(self) -> OfflinePolicy:
        """The greedy policy as it stands, which `manyarms.save` takes."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "scaling": [self._centre, self._scale],
            "networks": self._networks.state_dict(),
            "adam": self._adam.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._networks.load_state_dict(state["networks"])
        self._adam.load_state_dict(state["adam"])
        self._set_scaling(*state["scaling"])

    @abstractmethod
    def _losses(self, batch: Transitions) -> dict[str, Tensor]:
        """`loss`, which is minimised, and any parts of it that are worth watching."""

    def _set_scaling(self, centre: np.ndarray, scale: np.ndarray) -> None:
        self._centre = centre.astype(np.float32)
        self._scale = scale.astype(np.float32)

    def _inputs(self, observations: np.ndarray) -> Tensor:
        return self._tensor((observations - self._centre) / self._scale)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _layers(self, name: str) -> Layers:
        arrays = [parameter.numpy(force=True).copy() for parameter in self._networks[name].parameters()]
        return [arrays[index : index + 2] for index in range(0, len(arrays), 2)]


class QLearner(NeuralLearner):
    """Adds double Q-learning's temporal-difference loss (van Hasselt et al. 2016) for the network `q`."""

    def _start_q_learning(self, gamma: float, target_sync: int, reward_scale: float) -> None:
        self.gamma = checks.number("gamma", gamma, at_least=0, at_most=1)
        self.target_sync = checks.whole_number("target_sync", target_sync, at_least=1)
        self.reward_scale = _positive("reward_scale", reward_scale)
        self._target = copy.deepcopy(self._networks["q"]).requires_grad_(False)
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
        """`q` is the value of every action at the batch's observations."""
        with torch.no_grad():
            following = self._inputs(batch.next_observations)
            future = self._target(following).gather(1, self._greedy(following)[:, None])[:, 0]
            discounts = self._tensor(np.float32(self.gamma) * ~batch.terminals)
            td_target = self._tensor(batch.rewards * self.reward_scale) + discounts * future
        taken = q.gather(1, self._tensor(batch.actions[:, None]))[:, 0]
        return functional.huber_loss(taken, td_target)

    def _greedy(self, inputs: Tensor) -> Tensor:
        return self._networks["q"](inputs).argmax(dim=1)


def checked_widths(features: int, hidden: Sequence[int], actions: int) -> list[int]:
    if not isinstance(hidden, list | tuple):
        raise ValueError(f"hidden is {hidden!r}; it must be a list of widths, such as [64, 64].")
    widths = [features, *(checks.whole_number("a hidden width", w, at_least=1) for w in hidden), actions]
    if (weights := sum(inputs * outputs for inputs, outputs in pairwise(widths))) > _MAX_WEIGHTS:
        raise ValueError(f"the network would have {weights:,} weights, over {_MAX_WEIGHTS:,}. Narrow it.")
    return widths


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and deviation, which is 1 for a constant one. It makes no copy of `x`."""
    mean = x.mean(axis=0, dtype=np.float64)
    starts = range(0, len(x), _ROWS_AT_ONCE)
    squares = sum(np.square(x[start : start + _ROWS_AT_ONCE] - mean).sum(axis=0) for start in starts)
    return mean, np.where(x.max(axis=0) > x.min(axis=0), np.sqrt(squares / len(x)), 1.0)


def _checked_examples(features: Any) -> np.ndarray:
    examples = np.asarray(features)
    numbers = examples.dtype.kind in "biuf" and examples.ndim == 2 and examples.size
    if not numbers or not np.isfinite([examples.min(), examples.max()]).all():
        raise ValueError("features must be an observation's length, or finite observations, one a row.")
    return examples


def _positive(name: str, value: float) -> float:
    if checks.number(name, value) <= 0:
        raise ValueError(f"{name} is {value!r}; it must be above 0.")
    return float(value)


def _perceptron(widths: list[int]) -> nn.Module:
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
