"""The learning-rate range test, which chooses the optimiser and the first rate of an auto-tuned run."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MAX_PROBES = 11
PROBE_CLIENTS = 3
"""How many clients are enough to train at each rate."""

_FIRST_SGD_RATE = 0.01
_FIRST_ADAPTIVE_RATE = 3e-4
_HALF_DECADE = math.sqrt(10)
_MAX_CURVATURE = 0.9
_NEARLY_LINEAR = 0.05
_NEGLIGIBLE_CHANGE = 1e-3
_ROUNDING = 1e-5
_MAX_GROWTH = 1.6  # a stable update grows no faster than its rate
_CLEAR_LEAD = 1.5


class Probe(NamedTuple):
    """The result of training with one optimiser at one learning rate."""

    optimizer: str
    lr: float
    losses: tuple[float, ...]
    """The validation loss after 0, 1 and 2 times the update. Buffers always get the update once."""
    norm: float
    density: float
    """The share of the trainable weights that the update changes."""

    @property
    def gain(self) -> float:
        """How much the update lowers the loss."""
        return self.losses[0] - self.losses[1]

    @property
    def curvature(self) -> float:
        """The loss's nonlinearity: 0 if a second update gains as much as the first, 1 if it gains none."""
        second_gain = self.losses[1] - self.losses[2]
        if second_gain >= self.gain > 0 or second_gain == self.gain:
            return 0.0
        return abs(second_gain / self.gain - 1) if self.gain else math.inf


@dataclass(frozen=True)
class RangeTest:
    """What a range test found.

    Attributes:
        optimizer: The optimiser to use.
        lr: Its highest stable rate.
        initial_loss: The validation loss of the initial model.
        density: The share of the trainable weights that a healthy update changes.
        probes: Everything that was tried.
    """

    optimizer: str
    lr: float
    initial_loss: float
    density: float
    probes: list[Probe]


def usual_rate(optimizer: str) -> float:
    """Return a default learning rate that suits most models, for when nothing is known of the model."""
    return 10 * (_FIRST_SGD_RATE if optimizer == "sgd" else _FIRST_ADAPTIVE_RATE)


def range_test(
    weights: np.ndarray,
    trainable: np.ndarray,
    train: Callable[[str, float], np.ndarray],
    evaluate: Callable[[np.ndarray], float],
    optimizers: Sequence[str],
    max_probes: int,
) -> RangeTest:
    """Find each optimiser's highest stable rate. Take the first optimiser, unless another is clearly better.

    A rate is stable if the loss is still roughly linear along twice its update: see `_is_stable`. That
    depends on neither the unit nor the sign of the loss.

    Args:
        weights: The initial model.
        trainable: A mask of the weights that are not buffers.
        train: `train(optimizer, lr)` returns a few clients' mean update from `weights`.
        evaluate: Returns a model's validation loss on a fixed cohort.
        optimizers: The candidates, in order of preference.
        max_probes: The most calls of `train`.

    Raises:
        ValueError: If the initial loss is not finite.
    """
    initial_loss = float(evaluate(weights))
    if not math.isfinite(initial_loss):
        raise ValueError(f"The initial model's validation loss is {initial_loss}; it must be finite.")
    probes: list[Probe] = []

    def probe(optimizer: str, lr: float) -> Probe:
        update = train(optimizer, lr)
        with np.errstate(all="ignore"):
            norm = float(np.linalg.norm(update[trainable]))
            models = [weights + np.where(trainable, times * update, update) for times in range(3)]
        losses = (math.nan,) * 3
        if math.isfinite(norm):
            start = float(evaluate(models[0])) if update[~trainable].any() else initial_loss
            losses = (start, float(evaluate(models[1])), float(evaluate(models[2])))
        probes.append(Probe(optimizer, lr, losses, norm, float(np.mean(update[trainable] != 0))))
        return probes[-1]

    best: Probe | None = None
    adaptive_rate = _FIRST_ADAPTIVE_RATE
    for optimizer in optimizers:
        first = _FIRST_SGD_RATE if optimizer == "sgd" else adaptive_rate
        found = _highest_stable(probe, optimizer, first, max_probes - len(probes))
        if found is None:
            continue
        adaptive_rate = adaptive_rate if optimizer == "sgd" else found.lr
        if best is None or initial_loss - min(found.losses) > _CLEAR_LEAD * abs(
            initial_loss - min(best.losses)
        ):
            best = found
    if best is not None:
        density = max(
            each.density for each in probes if each.optimizer == best.optimizer and each.lr <= best.lr
        )
        return RangeTest(best.optimizer, best.lr, initial_loss, density, probes)
    lr = usual_rate(optimizers[0])
    if probes and math.isfinite(probes[-1].norm) and probes[-1].norm > 0:
        lr = min(each.lr for each in probes) / 10  # the probes ran out before a stable rate was reached
    elif len(probes) >= MAX_PROBES:
        warnings.warn(f"The range test found no rate at which clients train, so it uses {lr}.", stacklevel=1)
    return RangeTest(optimizers[0], lr, initial_loss, 0.0, probes)


def _highest_stable(
    probe: Callable[[str, float], Probe], optimizer: str, lr: float, max_probes: int
) -> Probe | None:
    """Find the highest stable rate to within half a decade, searching up or down from `lr`."""
    stable: Probe | None = None
    unstable_rate = math.inf
    for _ in range(max_probes):
        tried = probe(optimizer, lr)
        # The update was lost to rounding.
        if tried.norm == 0 and stable is None and unstable_rate == math.inf:
            lr *= 100
        elif _is_stable(tried, stable):
            stable = tried
            is_far = tried.curvature < _NEARLY_LINEAR and unstable_rate == math.inf
            lr *= 10 if is_far else _HALF_DECADE
        else:
            unstable_rate = lr
            lr = lr / 10 if stable is None else stable.lr * _HALF_DECADE
        if lr > 0.99 * unstable_rate:
            break
    return stable


def _is_stable(tried: Probe, lower: Probe | None) -> bool:
    """Tell whether the loss is roughly linear along the update, and not much worse than at a lower rate."""
    if not (math.isfinite(sum(tried.losses)) and tried.norm > 0):
        return False
    scale = abs(tried.losses[0])
    if lower is not None and abs(lower.gain) > _ROUNDING * scale:
        has_exploded = tried.norm / lower.norm > _MAX_GROWTH * tried.lr / lower.lr
        if has_exploded or (lower.gain > 0 and tried.gain < lower.gain / 2):
            return False
    return tried.curvature < _MAX_CURVATURE or np.ptp(tried.losses) < _NEGLIGIBLE_CHANGE * scale
