"""The records that pass between the server, the policy and the clients."""

import math
from dataclasses import dataclass

from manyarms_models.fedex import Draw


@dataclass(frozen=True)
class Assignment:
    round: int
    client: int
    draw: Draw


@dataclass(frozen=True)
class Report:
    assignment: Assignment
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
class Exploration:
    """The policy after a round."""

    global_loss: float
    refine_loss: float
    entropy: float
    mle: float
    probabilities: dict[str, dict[str, float]]
    """By factor, then by choice."""
