"""A trained policy and its networks: perceptrons that run in numpy, or modules of the user's own."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.offline._transitions import ActionName, named
from manyarms_models.spaces import Bounds, OneHot, describe_actions
from manyarms_models.state import State

if TYPE_CHECKING:
    from torch import nn

Layers: TypeAlias = list[list[np.ndarray]]
"""A perceptron: weights (outputs, inputs) and biases for each layer, with ReLU between layers."""

NetworkFactory: TypeAlias = Callable[[int, int], "nn.Module"]
"""(inputs, outputs) → a new module that maps (rows, inputs) to (rows, outputs)."""

_MAX_WEIGHTS = 10**8
_CHUNK_ROWS = 8192
_CHUNK_SCORES = 2**24


@dataclass(frozen=True)
class CustomNetwork:
    """A user's own network. A saved file holds its weights but no code, so `module` is `None` on loading."""

    inputs: int
    outputs: int
    weights: dict[str, np.ndarray]
    module: "nn.Module | None" = None

    @classmethod
    def copy_of(cls, module: "nn.Module", inputs: int, outputs: int) -> Self:
        frozen = copy.deepcopy(module).cpu().eval().requires_grad_(False)
        return cls(
            inputs, outputs, {key: value.numpy() for key, value in frozen.state_dict().items()}, frozen
        )

    def rebuilt(self, factory: NetworkFactory) -> Self:
        import torch

        with torch.random.fork_rng(devices=[]):
            module = checked_network(factory, self.inputs, self.outputs)
        try:
            module.load_state_dict({key: torch.tensor(value) for key, value in self.weights.items()})
        except RuntimeError as error:
            raise ValueError(f"this is not the network that was trained. {error}") from None
        return replace(self, module=module.eval().requires_grad_(False))

    def get_state(self) -> State:
        return {"inputs": self.inputs, "outputs": self.outputs, "weights": self.weights}


Network: TypeAlias = Layers | CustomNetwork


def forward(network: Network, x: Any) -> Any:
    """Apply a network to a batch of rows, given as an array or, during export, as a tensor."""
    if not isinstance(network, CustomNetwork):
        for depth, (weights, biases) in enumerate(network):
            x = (x.clip(min=0) if depth else x) @ weights.T + biases
        return x
    import torch

    if network.module is None:
        raise ValueError(
            "This policy has a network of your own, and a file holds no code. "
            "Use manyarms.load(path).with_network(YourNetwork)."
        )
    return network.module(x) if torch.is_tensor(x) else network.module(torch.from_numpy(x)).numpy(force=True)


def checked_network(factory: NetworkFactory, inputs: int, outputs: int) -> "nn.Module":
    """Build a network and try it on two rows, which also initialises its lazy layers."""
    import torch

    module = (
        factory(inputs, outputs) if callable(factory) and not isinstance(factory, torch.nn.Module) else None
    )
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "network must be a class or function that makes a torch module of (inputs, outputs)."
        )
    rule = f"the network must map (rows, {inputs}) to (rows, {outputs})"
    try:
        with torch.no_grad():
            shape = getattr(module.cpu().eval()(torch.zeros(2, inputs)), "shape", "no tensor")
    except RuntimeError as error:
        raise ValueError(f"{rule}, but: {error}") from error
    if shape != (2, outputs):
        raise ValueError(f"{rule}, but for 2 rows it gave {shape}.")
    return module.train()


def checked_widths(features: int, hidden: Sequence[int], actions: int) -> list[int]:
    """Check a perceptron's size before it is built.

    Args:
        features: The width of its input.
        hidden: The widths of its hidden layers.
        actions: The width of its output.

    Returns:
        All the widths, in order.

    Raises:
        ValueError: If there would be over 10⁸ weights.
    """
    widths = [features, *hidden, actions]
    if (weights := sum(inputs * outputs for inputs, outputs in pairwise(widths))) > _MAX_WEIGHTS:
        raise ValueError(
            f"the network would have {weights:,} weights, over {_MAX_WEIGHTS:,}. Use narrower hidden layers."
        )
    return widths


class OfflinePolicy:
    """A deterministic policy that was learnt from a log. It runs on the CPU, and never changes.

    A learner's `policy()` and `manyarms.load` return such a policy. It takes the discrete action with the
    highest score. With continuous actions, the scores from -1 to 1 span the action's range.

    Args:
        scores: The network from standardised observations to scores.
        centre: What standardising subtracts from an observation.
        scale: What standardising then divides by.
        behaviour: A network that gives the logits of the logging policy.
        threshold: With `behaviour`, how likely an action must be, as a share of the likeliest.
        allowed: For each discrete action, whether it may be taken.
        action_names: What `act` gives in place of each action's number.
        bounds: The lowest and the highest continuous action.
        categories: How to expand observations that hold categories, such as a state's number.

    Examples:
        >>> layer = [np.array([[1.0], [-1.0]]), np.zeros(2)]
        >>> policy = OfflinePolicy([layer], np.zeros(1), np.ones(1), action_names=["call", "wait"])
        >>> policy.act([-3.0])
        'wait'
    """

    def __init__(
        self,
        scores: Network,
        centre: np.ndarray,
        scale: np.ndarray,
        behaviour: Network | None = None,
        threshold: float = 0.0,
        *,
        allowed: np.ndarray | None = None,
        action_names: Sequence[ActionName] | None = None,
        bounds: Sequence[np.ndarray] | None = None,
        categories: Sequence[np.ndarray] | None = None,
    ) -> None:
        self._scores = scores
        self._centre = centre
        self._scale = scale
        self._behaviour = behaviour
        self._threshold = threshold
        self._allowed = allowed
        self._action_names = None if action_names is None else list(action_names)
        self._bounds = None if bounds is None else Bounds(*bounds)
        self._categories = None if categories is None else OneHot(*categories)

    @property
    def features(self) -> int:
        """The length of an observation, with any categories one-hot."""
        return len(self._centre)

    @property
    def actions(self) -> int:
        """The number of discrete actions, or the length of a continuous one."""
        scores = self._scores
        return scores.outputs if isinstance(scores, CustomNetwork) else len(scores[-1][1])

    @property
    def action_names(self) -> list[ActionName] | None:
        """The log's name for each action, or `None` if the log numbers its actions from 0."""
        return self._action_names

    def act(self, observations: ArrayLike) -> Any:
        """Choose an action.

        Args:
            observations: One observation, or a batch with one on each row. Categories, such as a state's
                number, may be given as they are or one-hot.

        Returns:
            An action's number, its name, or a continuous action's vector. For a batch, an array of them.

        Raises:
            ValueError: If an observation has the wrong length or is not finite.
        """
        if self._categories:
            observations = self._categories.expand(observations)
        dtype = self._centre.dtype
        limit = min(checks.LARGEST, float(np.finfo(dtype).max))
        x = checks.as_features("observations", observations, self.features, dtype=dtype, limit=limit)
        rows = np.atleast_2d(x)
        size = max(1, min(_CHUNK_ROWS, _CHUNK_SCORES // self.actions))
        starts = range(0, max(1, len(rows)), size)
        chosen = np.concatenate([self._choose(rows[start : start + size]) for start in starts])
        if self._action_names is not None:
            chosen = named(chosen, self._action_names)
        if x.ndim == 2:
            return chosen
        return chosen[0] if self._bounds else chosen.item(0)

    def with_network(self, network: NetworkFactory) -> Self:
        """Attach the code of a custom network to a loaded policy, since a saved file holds only weights.

        Args:
            network: What its learner was given as `network`.

        Returns:
            A policy that can act. A policy that has only perceptrons is unchanged.

        Raises:
            ValueError: If the stored weights do not fit that network.
        """
        own = {name: part for name, part in self._arguments().items() if isinstance(part, CustomNetwork)}
        return self._replace(**{name: part.rebuilt(network) for name, part in own.items()})

    def get_state(self) -> State:
        """Take a snapshot.

        Returns:
            All that `from_state` needs, as JSON values and arrays.
        """
        return {
            name: value.get_state() if isinstance(value, CustomNetwork) else value
            for name, value in self._arguments().items()
            if value is not None or name == "behaviour"
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a policy.

        Args:
            state: What `get_state` gave.

        Returns:
            A policy that acts as the original does.
        """
        own: State = {
            name: CustomNetwork(**value) for name, value in state.items() if isinstance(value, dict)
        }
        return cls(**state | own)

    def __repr__(self) -> str:
        return (
            f"<OfflinePolicy: {self.features:,} features, {describe_actions(self._bounds or self.actions)}>"
        )

    def _arguments(self) -> dict[str, Any]:
        return {name.removeprefix("_"): value for name, value in vars(self).items()}

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._arguments() | changes)

    def _choose(self, observations: Any, xp: ModuleType = np) -> Any:
        """Choose for a batch. `xp` is numpy, or torch for a copy that holds tensors and is being exported."""
        x = (observations - self._centre) / self._scale
        scores = forward(self._scores, x)
        if self._bounds:
            low, high = self._bounds
            return (low + (scores + 1) / 2 * (high - low)).clip(low, high)

        def masked(values: Any) -> Any:
            return values if self._allowed is None else xp.where(self._allowed, values, -math.inf)

        if self._behaviour is not None and self._threshold:
            logits = masked(forward(self._behaviour, x))
            is_likely = logits - xp.amax(logits, axis=1, keepdims=True) >= math.log(self._threshold)
            scores = xp.where(is_likely, scores, -math.inf)
        return masked(scores).argmax(1)


def scores_are_finite(policy: OfflinePolicy, observations: np.ndarray) -> bool:
    x = (observations - policy._centre) / policy._scale
    networks = filter(None, (policy._scores, policy._behaviour))
    with np.errstate(all="ignore"):
        return all(np.isfinite(forward(network, x)).all() for network in networks)
