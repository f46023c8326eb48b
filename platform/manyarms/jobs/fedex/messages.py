"""The records that pass between the server, the policy and the clients."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from manyarms.jobs.fedex.hyperparameters import Hyperparameters

Arms = tuple[int, ...]


class Assignment(NamedTuple):
    client: int
    arms: Arms
    hyperparameters: Hyperparameters


class Report(NamedTuple):
    client: int
    arms: Arms
    before: float
    """The validation loss of the model that the client received. NaN without validation rows."""
    after: float
    """The same for the model that it trained. NaN if any of that model is not finite."""
    validation_rows: int
    training_rows: int
    norm: float
    """The length of the change in the trainable weights. NaN if any of the model is not finite."""

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.norm + (self.after if self.validation_rows else 0.0))


@dataclass(frozen=True)
class Score:
    """Sums over some rows."""

    rows: int = 0
    loss: float = 0.0
    correct: float = 0.0
    """NaN where there are no classes to get right."""

    def __add__(self, other: "Score") -> "Score":
        return Score(self.rows + other.rows, self.loss + other.loss, self.correct + other.correct)

    def mean_loss(self, unit: float) -> float:
        return self.loss / self.rows * unit if self.rows else math.nan


@dataclass(frozen=True)
class Exploration:
    """The policy after a round."""

    global_loss: float
    refine_loss: float
    entropy: float
    mle: float
    probabilities: dict[str, dict[str, float]]
    """By factor, then by choice. A personalised policy's are means over the clients."""
