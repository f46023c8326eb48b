"""The inputs and results of one client's local training, and the `Trainer` protocol."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from manyarms.federated.data.federation import Rows
from manyarms.federated.hyperparameters import Hyperparameters

PADDING = -1
EVAL_BATCH_SIZE = 512

ClientState = dict[str, Any]
"""What a client keeps between rounds, as arrays: `personal` weights, and a custom client's `own` state."""


class Score(NamedTuple):
    """The loss and the accuracy counts, summed over some rows."""

    rows: int = 0
    loss: float = 0.0
    correct: float = 0.0
    """The number of correct predictions, or NaN if accuracy does not apply."""
    labels: int = 0
    """The number of labels, which is the denominator of accuracy. A row may have many labels, or none."""
    log_loss: float = 0.0
    """The cross-entropy summed over the labels, where each row is a sequence of them. Otherwise 0."""
    outputs: tuple[tuple[np.ndarray, np.ndarray, np.ndarray], ...] = ()
    """For the user's metric: some row numbers, the model's outputs for them, and their targets."""

    def plus(self, other: "Score") -> "Score":
        """Return the sum of this score and the score of other rows."""
        return Score(*(own + others for own, others in zip(self, other, strict=True)))  # type: ignore[operator]

    def mean_loss(self, unit: float) -> float:
        """Return the mean loss times `unit`, or NaN without rows."""
        return self.loss / self.rows * unit if self.rows else math.nan


@dataclass(frozen=True)
class Task:
    """What one client is to do in one round."""

    batches: np.ndarray  # (steps, batch size): row numbers; an epoch's last batch ends in PADDING
    eval_rows: tuple[np.ndarray, ...]
    """The validation rows, measured before and after training; in fine-tuning, the test rows too."""
    hyperparameters: Hyperparameters
    seed: int
    """Seeds dropout."""
    state: ClientState = field(default_factory=dict)

    @classmethod
    def draw(
        cls,
        rows: np.ndarray,
        eval_rows: tuple[np.ndarray, ...],
        chosen: Hyperparameters,
        rng: np.random.Generator,
        state: ClientState | None = None,
    ) -> Self:
        """Draw the batches. Each epoch goes through the rows in a new order."""
        seed = int(rng.integers(2**63))
        size = min(chosen.batch_size, len(rows))
        steps = chosen.local_steps(len(rows))
        steps_per_epoch = -(-len(rows) // size)
        epochs = np.full((-(-steps // steps_per_epoch), steps_per_epoch * size), PADDING)
        for epoch in epochs:
            epoch[: len(rows)] = rng.permutation(rows)
        return cls(epochs.reshape(-1, size)[:steps], eval_rows, chosen, seed, state or {})

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the test rows are measured too, with accuracy as well as loss."""
        return len(self.eval_rows) > 1


class TaskResult(NamedTuple):
    """The result of a `Task`."""

    before: Score
    after: tuple[Score, ...]
    update: Tensor
    """The change in the flat weights."""
    norm: float
    """The norm of the update's trainable part. It is not finite if any part of the update is not finite."""
    state: ClientState | None = None


class LocalBatch(NamedTuple):
    """A batch for a user's client: `x` is a tensor, a tuple or a dict, as the dataset's rows are."""

    x: Any
    y: Tensor
    fields: dict[str, Tensor]


@dataclass(frozen=True)
class LocalRound:
    """What a user's client gets for one round, besides the model.

    Attributes:
        batches: The round's batches, over all its epochs.
        loss: Returns the run's loss of the model on a batch.
        step: Applies the parameters' `.grad` with the run's optimiser, and clears them.
        config: This client's hyperparameters, such as `lr`.
        state: The tensors that this client kept from earlier rounds. Changes are kept for its next round.
        shared: The server's tensors. What the clients add to them is averaged, as the weights' changes are.
        participation: The share of all clients that a round samples.
    """

    batches: Iterator[LocalBatch]
    loss: Callable[[LocalBatch], Tensor]
    step: Callable[[], None]
    config: Hyperparameters
    state: dict[str, Tensor]
    shared: dict[str, Tensor]
    participation: float


class Trainer(Protocol):
    """Trains and measures the model on this machine."""

    def use(self, rows: Rows) -> None:
        """Make row numbers refer to these rows from now on."""

    def receive(self, weights: np.ndarray) -> None:
        """Load the weights that `score` measures and that every task starts from."""

    def train(self, tasks: Sequence[Task]) -> list[TaskResult]:
        """Run each task on its own copy of the model."""

    def score(
        self, rows: Sequence[np.ndarray], states: Sequence[ClientState] = (), *, detailed: bool = False
    ) -> list[Score]:
        """Measure the model on each set of rows, with the personal weights of its client's state if given.

        Unless `detailed`, only the loss need be measured.
        """
