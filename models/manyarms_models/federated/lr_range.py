"""The learning-rate range test with which an auto-tuned run begins."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MAX_PROBES = 11
PROBE_CLIENTS = 3
"""How many clients are enough to train at each rate."""
_FALLBACK_LR = 0.01
_LOSS_TOLERANCE = 0.05
_MAX_NORM_GROWTH = 4  # the rates grow by √10, and a stable update grows no faster than its rate
_SAFETY_FACTOR = 3
_ROUNDING = 1e-6  # of the weights' length. An update under it is mostly float32's rounding
_MIN_PROGRESS = 1e-3


@dataclass(frozen=True)
class RangeTest:
    """What a range test found.

    Attributes:
        lr: The rate to begin with.
        initial_loss: The validation loss of the initial model.
        density: The share of the trainable weights that a healthy update changes.
        probes: Each rate tried, with the validation loss after twice its update.
    """

    lr: float
    initial_loss: float
    density: float
    probes: list[tuple[float, float]]


def range_test(
    weights: np.ndarray,
    trainable: np.ndarray,
    train: Callable[[np.ndarray, float], np.ndarray],
    evaluate: Callable[[np.ndarray], float],
    max_probes: int,
) -> RangeTest:
    """Train from `weights` at rising rates until one is unstable, and take a third of the last stable one.

    A rate is stable if twice its update leaves the loss within 5% of the best so far, and the update is no
    more than 4 times as long as the previous rate's. Twice, because the server's momentum will lengthen it.
    If even the lowest rate is unstable, as on unscaled data, the test goes down until one is stable.
    """
    initial_loss = float(evaluate(weights))
    if not math.isfinite(initial_loss):
        raise ValueError(f"The initial model's validation loss is {initial_loss}; it must be finite.")
    rates = _rates(max_probes)
    best_loss = initial_loss
    stable = None
    last_norm = math.inf
    density = 0.0
    probes: list[tuple[float, float]] = []
    while rates and len(probes) < max_probes:
        lr = rates.pop(0)
        update = train(weights, lr)
        with np.errstate(all="ignore"):
            norm = float(np.linalg.norm(update[trainable]))
            stretched = weights + np.where(trainable, 2 * update, update)
        loss = float(evaluate(stretched)) if math.isfinite(norm) else math.nan
        probes.append((lr, loss))
        if norm == 0 and stable is None:
            continue  # lost in rounding
        # A loss that can be negative has no zero to take a ratio against. Its unit is taken to be 1.
        scale = best_loss if best_loss > 0 else 1 + initial_loss - best_loss
        if loss < best_loss + _LOSS_TOLERANCE * scale and 0 < norm <= _MAX_NORM_GROWTH * last_norm:
            stable = lr
            best_loss = min(best_loss, loss)
            last_norm = norm if norm > _ROUNDING * np.linalg.norm(weights[trainable]) else math.inf
            density = max(density, float(np.mean(update[trainable] != 0)))
        else:
            rates = [lr / 10] if stable is None else []
    lr = (stable or probes[-1][0]) / _SAFETY_FACTOR if probes else _FALLBACK_LR
    if len(probes) >= MAX_PROBES and stable is None:
        lr = _FALLBACK_LR
        warnings.warn(f"The range test found no rate at which clients train, so it takes {lr}.", stacklevel=1)
    elif (
        len(probes) >= MAX_PROBES
        and stable == _rates(MAX_PROBES)[-1]
        and math.isclose(best_loss, initial_loss, rel_tol=_MIN_PROGRESS)
    ):
        warnings.warn(
            f"Even the rate {stable:g} hardly changed the loss. Unless the model is trained already, "
            "multiply the loss by a constant, so that its gradients are larger.",
            stacklevel=1,
        )
    return RangeTest(lr, initial_loss, density, probes)


def _rates(count: int) -> list[float]:
    """Half a decade apart: 10⁻⁴ to 10, or the part of that around 0.05 which `count` probes can cover."""
    first = min(count // 2, 5)
    return [10 ** (-1.5 + (index - first) / 2) for index in range(min(count, MAX_PROBES))]
