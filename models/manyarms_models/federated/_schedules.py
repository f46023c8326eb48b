"""Step sizes for the exponentiated-gradient update."""

import math
from typing import Literal, get_args

import numpy as np

Schedule = Literal["constant", "auto", "adaptive", "aggressive", "scale"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)


def step_size(
    schedule: Schedule, eta0: float | None, gradient: np.ndarray, accumulator: float
) -> tuple[float, float]:
    """One factor's step size for this round, and its accumulator afterwards."""
    natural = math.sqrt(2 * math.log(len(gradient)))
    base = natural if eta0 is None else eta0
    largest = float(np.abs(gradient).max())
    match schedule:
        case "constant":
            return base, accumulator
        case "scale":
            return base * natural, accumulator
        case "aggressive":
            return (base / largest if largest else 0.0), accumulator
        case "auto":
            accumulator += 1
        case "adaptive":
            accumulator += largest**2
    return (base / math.sqrt(accumulator) if accumulator else 0.0), accumulator
