"""One client's local training: what goes in, what comes out, and who can do it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from manyarms.federated.data.federation import Federation
from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.messages import Score

PADDING = -1
EVAL_BATCH_SIZE = 512


@dataclass(frozen=True)
class Task:
    """What one client is to do in one round."""

    batches: np.ndarray  # (steps, batch size): row numbers; an epoch's last batch ends in PADDING
    eval_rows: tuple[np.ndarray, ...]
    """The validation rows, measured before and after training; in fine-tuning, the test rows too."""
    hyperparameters: Hyperparameters
    seed: int
    """For dropout."""

    @classmethod
    def draw(
        cls,
        rows: np.ndarray,
        eval_rows: tuple[np.ndarray, ...],
        chosen: Hyperparameters,
        rng: np.random.Generator,
    ) -> Self:
        """Each epoch goes through the rows in a new order."""
        seed = int(rng.integers(2**63))
        size = min(chosen.batch_size, len(rows))
        steps = chosen.local_steps(len(rows))
        steps_per_epoch = -(-len(rows) // size)
        epochs = np.full((-(-steps // steps_per_epoch), steps_per_epoch * size), PADDING)
        for epoch in epochs:
            epoch[: len(rows)] = rng.permutation(rows)
        return cls(epochs.reshape(-1, size)[:steps], eval_rows, chosen, seed)

    @property
    def is_fine_tuning(self) -> bool:
        """Only then does anyone read more of a score than its loss."""
        return len(self.eval_rows) > 1


class TaskResult(NamedTuple):
    """What came of a `Task`."""

    before: Score
    after: tuple[Score, ...]
    update: Tensor
    """The change in the flat weights."""
    norm: float
    """The length of its trainable part. Not finite if any of the update is not."""


class Trainer(Protocol):
    """Trains and measures the model on this machine."""

    def use(self, federation: Federation) -> None:
        """Take row numbers to mean this federation's from now on. Its rows are like the first one's."""

    def receive(self, weights: np.ndarray) -> None:
        """Take the model that is measured, and that every task starts from."""

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        """Run each task on its own copy of the model."""

    def validate(self, rows: Sequence[np.ndarray]) -> list[Score]:
        """The model's loss on each set of rows."""


class Scorer(Trainer, Protocol):
    """A trainer whose scores, in fine-tuning and from `score`, hold more than the loss."""

    def score(self, rows: np.ndarray) -> Score:
        """The model's loss and accuracy on these rows, with its outputs if a metric needs them."""
