"""The server's side of an auto-tuned run: the live model, its momentum and its running average."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from manyarms_models.federated.rate_tuner import Action

_MOMENTUM = 0.8
_AVERAGING_RATE = 0.2
_AVERAGING_SPANS = 5  # a short run averages faster, or its result would be mostly the initial model


@dataclass
class AveragedModel:
    """Nesterov momentum on the clients' mean update, and an exponential moving average of the result.

    Its arrays are replaced, never changed, so a shallow copy is a snapshot.
    """

    initial: np.ndarray
    live: np.ndarray
    averaged: np.ndarray
    velocity: np.ndarray
    trainable: np.ndarray
    """A mask. The rest are buffers, which take the plain update: momentum could make a variance negative."""
    averaging_rate: float

    @classmethod
    def of(cls, weights: np.ndarray, trainable: np.ndarray, rounds: int) -> Self:
        """The state before the first of so many rounds."""
        rate = min(1.0, max(_AVERAGING_RATE, _AVERAGING_SPANS / rounds))
        return cls(weights, weights, weights, np.zeros_like(weights), trainable, rate)

    def density(self, update: np.ndarray | None) -> float | None:
        """The share of the trainable weights that an update changes. NaN if it is not finite."""
        if update is None:
            return None
        return float(np.mean(update[self.trainable] != 0)) if np.isfinite(update).all() else math.nan

    def apply(self, action: Action, update: np.ndarray | None) -> None:
        """Carry out a `Decision`'s action."""
        if action == "restart":
            self.averaged = self.initial
        if action in ("restart", "roll_back"):
            self.live = self.averaged
            self.velocity = np.zeros_like(self.live)
            return
        if action == "average":
            gap = np.zeros_like(self.live)
            np.subtract(self.live, self.averaged, out=gap, where=self.live != self.averaged)  # masks hold −∞
            self.averaged = self.averaged + self.averaging_rate * gap
        if update is not None:
            self.velocity = _MOMENTUM * self.velocity + update * self.trainable
            self.live = self.live + update + _MOMENTUM * self.velocity
