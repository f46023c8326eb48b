"""Steering the clients' learning rate by comparing the live model with its running average."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from manyarms_models.federated.losses import mean_loss
from manyarms_models.federated.lr_range import RangeTest

Action = Literal["average", "step", "roll_back", "restart"]

_VOTE_STEP = 0.2  # in ln lr, as are the next two
_ROLL_BACK_STEP = 0.35
_RESTART_STEP = 1.2
_MAX_GROWTH = 100
_VOTE_TOLERANCE = 0.08
_LOCAL_TOLERANCE = 0.5
_DIVERGENCE_RATIO = 4
_FLOOR_MARGIN = 0.05
_CONVERGED = 1e-5
_CEILING_RECOVERY = 0.02
_DEAD_SHARE = 0.1
_COLLAPSE_SHARE = 0.2
_COLLAPSE_DEVIATIONS = 4
_DENSITY_SMOOTHING = 0.2
_ROLL_BACKS_BEFORE_RESTART = 2


class Decision(NamedTuple):
    """What one round's losses led to.

    Attributes:
        vote: 1 if the rate was raised, -1 if it was lowered, and 0 if there was nothing to compare.
        action: `average` folds the live model into the average and then applies the update; `step` only
            applies it. `roll_back` discards it and returns to the average, and `restart` to the start.
    """

    vote: int
    action: Action


class Losses(NamedTuple):
    """A cohort's validation losses, with an entry for each client."""

    live: np.ndarray
    averaged: np.ndarray
    trained: np.ndarray
    """With the client's own model after training. NaN if it is not known."""
    counts: np.ndarray


@dataclass
class RateTuner:
    """The part of `AutoFedPolicy` that holds no weights, and so is cheap to keep in an actor.

    While the live model beats its running average, training is limited by progress, and the rate goes up.
    Once the average is better, it is limited by noise, and the rate goes down.
    """

    total_rounds: int
    initial_lr: float
    initial_loss: float
    initial_density: float
    lr: float
    ceiling: float
    lowest_loss: float
    density: float
    """A running mean of the share of the trainable weights that accepted updates change."""
    density_deviation: float | None = None
    """Its running mean deviation. With sparse gradients, such as an embedding's, that is large."""
    rounds: int = 0
    roll_backs_in_a_row: int = 0

    @classmethod
    def after(cls, test: RangeTest, total_rounds: int) -> Self:
        """The tuner that takes over from a range test."""
        initial = (test.lr, test.initial_loss, test.density)
        return cls(total_rounds, *initial, test.lr, _MAX_GROWTH * test.lr, test.initial_loss, test.density)

    def decide(self, losses: Losses, density: float | None) -> Decision:
        """Learn from one round.

        Args:
            losses: What the clients reported.
            density: The share of the trainable weights that the round's update changes. NaN if training
                diverged, and `None` if no client trained.
        """
        counted = (losses.counts > 0) & np.isfinite(losses.averaged)
        reported = np.concatenate([losses.averaged[counted], losses.trained[counted]])
        self.lowest_loss = float(reported.min(initial=self.lowest_loss, where=np.isfinite(reported)))
        live = mean_loss(losses.live, losses.counts, counted)
        averaged = mean_loss(losses.averaged, losses.counts, counted)
        trained = mean_loss(losses.trained, losses.counts, counted & np.isfinite(losses.trained))
        vote = 0
        action: Action = "step"
        if self.rounds and counted.any():
            scale = averaged - self._floor()
            tolerance = _VOTE_TOLERANCE * max(0, 1 - self.rounds / self.total_rounds)
            # The average lags, so the live model can lead it even when local training has become unstable.
            unstable = trained - averaged > _LOCAL_TOLERANCE * scale
            vote = 1 if live - averaged < tolerance * scale and not unstable else -1
            action = "average" if live - averaged <= (_DIVERGENCE_RATIO - 1) * scale else "roll_back"
        if density is not None:
            action = self._check_health(density, live, averaged) or action
        self._apply(vote, action, density)
        return Decision(vote, action)

    def _floor(self) -> float:
        """What losses are measured from. That is 0, unless they can be negative or stay far above it."""
        progress = self.initial_loss - self.lowest_loss
        if self.lowest_loss < 0:
            return self.lowest_loss - _FLOOR_MARGIN * progress
        return max(0.0, self.lowest_loss - progress) if progress > 0 else 0.0

    def _check_health(self, density: float, live: float, averaged: float) -> Action | None:
        """Dead units pass no gradient, so an update that changes few weights shows a dying model."""
        if math.isnan(density):
            return "roll_back"
        fitted = averaged - self.lowest_loss <= _CONVERGED * (self.initial_loss - self.lowest_loss)
        if fitted or density == 0:  # there is no gradient to pass
            return None
        if density < _DEAD_SHARE * self.initial_density:
            # If the average is dead too, only a new start helps, and only while there is time for one.
            hopeless = self.roll_backs_in_a_row >= _ROLL_BACKS_BEFORE_RESTART
            return "restart" if hopeless and 3 * self.rounds <= 2 * self.total_rounds else "roll_back"
        usual_drop = max(_COLLAPSE_SHARE * self.density, _COLLAPSE_DEVIATIONS * (self.density_deviation or 0))
        return "roll_back" if self.density - density > usual_drop and live > averaged else None

    def _apply(self, vote: int, action: Action, density: float | None) -> None:
        self.ceiling = min(self.ceiling * math.exp(_CEILING_RECOVERY), _MAX_GROWTH * self.initial_lr)
        self.lr = min(self.ceiling, self.lr * math.exp(_VOTE_STEP * vote))
        if action in ("roll_back", "restart"):
            self.lr *= math.exp(-_RESTART_STEP if action == "restart" else -_ROLL_BACK_STEP)
            self.ceiling = self.lr  # so that it does not climb straight back to the same cliff
        elif density:
            self._track(density)
        self.roll_backs_in_a_row = self.roll_backs_in_a_row + 1 if action == "roll_back" else 0
        self.rounds += 1

    def _track(self, density: float) -> None:
        deviation = abs(density - self.density)
        if self.density_deviation is None:  # the range test trained fewer clients, so begin afresh
            self.density = density
            self.density_deviation = deviation / 2
        else:
            self.density += _DENSITY_SMOOTHING * (density - self.density)
            self.density_deviation += _DENSITY_SMOOTHING * (deviation - self.density_deviation)
