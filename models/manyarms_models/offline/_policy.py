"""A trained policy, apart from the learner that made it."""

import math
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models.state import State

Layers: TypeAlias = list[list[np.ndarray]]
"""A perceptron: weights (outputs, inputs) and biases for each layer, with ReLU between layers."""

_ROWS_AT_ONCE = 8192


class OfflinePolicy:
    """Takes the action with the highest score. It runs in numpy on the CPU, and never changes.

    With `behaviour`, a model of the logging policy, it takes only actions that this finds at least
    `threshold` times as likely as the likeliest.
    """

    def __init__(
        self,
        scores: Layers,
        centre: np.ndarray,
        scale: np.ndarray,
        behaviour: Layers | None = None,
        threshold: float = 0.0,
    ) -> None:
        self._scores = scores
        self._centre = centre
        self._scale = scale
        self._behaviour = behaviour
        self._threshold = threshold

    @property
    def features(self) -> int:
        return len(self._centre)

    @property
    def actions(self) -> int:
        return len(self._scores[-1][1])

    def act(self, observations: ArrayLike) -> Any:
        """The action for one observation, or an array of actions for a batch."""
        x = np.asarray(observations)
        if x.dtype.kind not in "biuf" or x.ndim not in (1, 2) or x.shape[-1] != self.features:
            raise ValueError(
                f"observations is {x.dtype} of the shape {x.shape}; give {self.features} numbers, "
                "or a row of them for each observation."
            )
        if not np.isfinite(x).all():
            raise ValueError("observations holds NaN or infinity.")
        if x.ndim == 1:
            return int(self._best(x[None])[0])
        starts = range(0, max(1, len(x)), _ROWS_AT_ONCE)
        return np.concatenate([self._best(x[start : start + _ROWS_AT_ONCE]) for start in starts])

    def get_state(self) -> State:
        return {name.removeprefix("_"): value for name, value in vars(self).items()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)

    def __repr__(self) -> str:
        return f"<OfflinePolicy: {self.features:,} features, {self.actions:,} actions>"

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        return (x.astype(self._centre.dtype) - self._centre) / self._scale

    def _best(self, x: np.ndarray) -> np.ndarray:
        x = self._scaled(x)
        scores = _forward(self._scores, x)
        if self._behaviour is not None and self._threshold:
            logits = _forward(self._behaviour, x)
            scores[logits - logits.max(axis=1, keepdims=True) < math.log(self._threshold)] = -np.inf
        return scores.argmax(axis=1)


def scores_are_finite(policy: OfflinePolicy, observations: np.ndarray) -> bool:
    x = policy._scaled(observations)
    networks = filter(None, (policy._scores, policy._behaviour))
    with np.errstate(all="ignore"):
        return all(np.isfinite(_forward(layers, x)).all() for layers in networks)


def _forward(layers: Layers, x: np.ndarray) -> np.ndarray:
    for depth, (weights, biases) in enumerate(layers):
        x = (np.maximum(x, 0) if depth else x) @ weights.T + biases
    return x
