"""Combining clients' updates: the update-norm filter, robust averages, and the server's optimisers."""

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from manyarms_models.settings import Count, Probability, checked_settings
from manyarms_models.state import Stateful

Aggregate = Literal["mean", "median", "trimmed_mean"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(ge=0, le=1e30)]

_TRIMMED_SHARE = 0.2
_TINY_LOSS = 1e-30


def mean_loss(losses: np.ndarray, counts: np.ndarray, where: np.ndarray | bool = True) -> float:
    """Average the clients' losses, weighted by their validation rows. It is NaN if no client counts.

    Args:
        losses: Each client's validation loss.
        counts: Each client's number of validation rows. A client with none is ignored, whatever its loss.
        where: Which clients may count.
    """
    counted = (counts > 0) & where
    with np.errstate(all="ignore"):  # a diverged model's losses may overflow
        return float(np.average(losses[counted], weights=counts[counted])) if counted.any() else math.nan


class Reports(NamedTuple):
    """What a round's clients tell the server. Each array has an entry for each client.

    Attributes:
        before: The validation loss of the model that the client received. NaN without validation rows.
        after: The same for the model that it trained. NaN if any of that model is not finite.
        validation_rows: How many rows those losses are the means of.
        training_rows: The client's number of training rows, which is its weight in the average.
        norm: The length of the change in the trainable weights. NaN if any of the model is not finite.
    """

    before: np.ndarray
    after: np.ndarray
    validation_rows: np.ndarray
    training_rows: np.ndarray
    norm: np.ndarray

    @property
    def diverged(self) -> np.ndarray:
        """A mask of the clients whose model or loss is not finite."""
        return ~np.isfinite(self.norm) | (self.validation_rows > 0) & ~np.isfinite(self.after)

    def guarded(self, factor: float) -> np.ndarray:
        """Filter updates by their norm. Return a factor for each update: 1 keeps it whole, and 0 drops it.

        An honest update has a large norm if the client has many rows or a high loss. So if a client's
        validation loss fell, its limit is multiplied by its rows over the median rows, and by its loss before
        training over the median loss, where those ratios exceed 1. A client without validation rows cannot
        show that its loss fell, so its update is clipped to the limit.

        Args:
            factor: The limit, as a multiple of the median update's length. 0 means no limit.
        """
        finite = ~self.diverged
        moved = finite & (self.norm > 0)  # diverged and zero updates say nothing about the usual norm
        if not factor or not moved.any():
            return finite.astype(float)
        limit = factor * np.median(self.norm[moved])
        allowance = np.maximum(1, self.training_rows / np.median(self.training_rows[moved]))
        measured = self.before[moved & np.isfinite(self.before)]
        if len(measured) and (usual_loss := np.median(measured)) >= 0:
            allowance *= np.fmax(1, self.before / max(usual_loss, _TINY_LOSS))
        within = self.norm <= limit * np.where(self.after < self.before, allowance, 1)
        shortened = np.divide(limit, self.norm, out=np.zeros(len(moved)), where=moved)
        return np.where(within & finite, 1, np.where(self.validation_rows == 0, shortened, 0))

    def shares(self, factors: np.ndarray) -> np.ndarray:
        """Return each update's coefficient in the row-weighted mean, given the factors from `guarded`."""
        return factors * self.training_rows / (self.training_rows[factors > 0].sum() or 1)


def robust_average(updates: np.ndarray, kind: Aggregate) -> np.ndarray:
    """Take the median of each weight's updates, or their mean without the top and bottom fifth.

    Args:
        updates: A row for each client. All count alike, so that none gains by claiming more rows.
        kind: `median` or `trimmed_mean` (Yin et al. 2018).
    """
    middle = (len(updates) - 1) // 2
    cut = middle if kind == "median" else min(middle, math.ceil(_TRIMMED_SHARE * len(updates) - 1e-9))
    return np.sort(updates, axis=0)[cut : len(updates) - cut].mean(axis=0, dtype=np.float64)


class ServerOptimizer(Stateful):
    """Moves the global weights x by the clients' mean change Δ, at the rate lr · decay^⌊t / decay_every⌋.

    `sgd` does v ← momentum · v − Δ and x ← x − rate · v. The others are Algorithm 2 of Reddi et al. 2021:
    m ← β₁ m + (1 − β₁) Δ and x ← x + rate · m / (√v + τ), where v follows Δ² and begins at τ².

    Args:
        weights: The initial model, as one vector.
        trainable: How many of the weights, from the first, are parameters. The rest are buffers, which take
            the plain Δ, because a longer step could make a variance negative.
        optimizer: The server's optimiser. `sgd` at its defaults is FedAvg.
        lr: The server's learning rate. In a job, the default is 0.01 for `adam` and `yogi`, and 0.1 for
            `adagrad`.
        momentum: The momentum of `sgd`.
        decay: What the rate is multiplied by after every `decay_every` rounds.
        decay_every: The rounds between those multiplications.
        beta1: The adaptive optimisers' β₁. In a job, the default for `adagrad` is 0.
        beta2: The adaptive optimisers' β₂.
        tau: The adaptive optimisers' τ, which is added to the root of the second moment.
    """

    stored = ("weights", "_velocity", "_second_moment")
    optimizer: str
    lr: float
    momentum: float
    decay: float
    decay_every: int
    beta1: float
    beta2: float
    tau: float

    @checked_settings
    def __init__(
        self,
        weights: np.ndarray,
        trainable: int,
        *,
        optimizer: Literal["sgd", "adam", "yogi", "adagrad"] = "sgd",
        lr: Rate = 1.0,
        momentum: Probability = 0.0,
        decay: Annotated[float, Field(gt=0, le=1)] = 1.0,
        decay_every: Count = 1,
        beta1: Beta = 0.9,
        beta2: Beta = 0.99,
        tau: Annotated[float, Field(ge=1e-30, le=1e30)] = 1e-3,
    ) -> None:
        self.weights = weights
        self._trainable = trainable
        self._velocity: np.ndarray | float = 0.0
        self._second_moment: np.ndarray | float = tau**2

    def step(self, update: np.ndarray, round_index: int) -> None:
        """Apply one round's update. `weights` is replaced, never changed in place."""
        delta = update[: self._trainable]
        direction = self._sgd(delta) if self.optimizer == "sgd" else self._adaptive(delta)
        rate = self.lr * self.decay ** (round_index // self.decay_every)
        self.weights = self.weights + np.concatenate([rate * direction, update[self._trainable :]])

    def _sgd(self, delta: np.ndarray) -> np.ndarray:
        velocity = self.momentum * self._velocity - delta
        self._velocity = velocity if self.momentum else 0.0
        return -velocity

    def _adaptive(self, delta: np.ndarray) -> np.ndarray:
        square = np.square(delta)
        previous = self._second_moment
        self._velocity = self.beta1 * self._velocity + (1 - self.beta1) * delta
        if self.optimizer == "adagrad":
            self._second_moment = previous + square
        elif self.optimizer == "yogi":
            self._second_moment = previous - (1 - self.beta2) * square * np.sign(previous - square)
        else:
            self._second_moment = self.beta2 * previous + (1 - self.beta2) * square
        return self._velocity / (np.sqrt(self._second_moment) + self.tau)
