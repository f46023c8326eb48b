"""The records that pass between the server, the policy and the clients."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Score:
    """Sums over some rows."""

    rows: int = 0
    loss: float = 0.0
    correct: float = 0.0
    """NaN where there are no classes to get right."""
    labels: int = 0
    """What `correct` is out of. A row may have many, or none."""
    outputs: tuple[tuple[np.ndarray, np.ndarray, np.ndarray], ...] = ()
    """For the user's metric: some row numbers, the model's outputs for them, and their targets."""

    def __add__(self, other: "Score") -> "Score":
        return Score(
            *(own + others for own, others in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def mean_loss(self, unit: float) -> float:
        """NaN without rows."""
        return self.loss / self.rows * unit if self.rows else math.nan


@dataclass(frozen=True)
class PolicyStats:
    """The policy after a round."""

    global_loss: float
    refine_loss: float
    entropy: float
    mle: float
    probabilities: dict[str, dict[str, float]]
    """By factor, then by choice. A personalised policy's are means over the clients."""
