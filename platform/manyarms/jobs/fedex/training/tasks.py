"""One client's local training: what goes in, what comes out, and who can do it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from manyarms.jobs.fedex.hyperparameters import Hyperparameters
from manyarms.jobs.fedex.messages import Score

PADDING = -1


@dataclass(frozen=True)
class Task:
    batches: np.ndarray  # (steps, batch size): row numbers; an epoch's last batch ends in PADDING
    probes: tuple[np.ndarray, ...]
    """Rows to measure the trained model on. The first set is also measured before training."""
    hyperparameters: Hyperparameters
    seed: int
    """For dropout."""

    @classmethod
    def draw(
        cls,
        rows: np.ndarray,
        probes: tuple[np.ndarray, ...],
        chosen: Hyperparameters,
        rng: np.random.Generator,
    ) -> Self:
        """Each epoch goes through the rows in a new order."""
        seed = int(rng.integers(2**63))
        size = min(chosen.batch_size, len(rows))
        steps = chosen.length(len(rows))
        steps_an_epoch = -(-len(rows) // size)
        epochs = np.full((-(-steps // steps_an_epoch), steps_an_epoch * size), PADDING)
        for epoch in epochs:
            epoch[: len(rows)] = rng.permutation(rows)
        return cls(epochs.reshape(-1, size)[:steps], probes, chosen, seed)


class Trained(NamedTuple):
    before: Score
    after: tuple[Score, ...]
    update: Tensor
    """The change in the flat weights."""
    norm: float
    """The length of its trainable part. Not finite if any of the update is not."""


class Trainer(Protocol):
    """Runs SGD as torch defines it, with momentum from zero, on the loss plus FedProx's (μ/2)‖y − x‖²."""

    def receive(self, weights: np.ndarray) -> None:
        """Take the model that is scored, and that every task starts from."""

    def score(self, rows: np.ndarray) -> Score: ...

    def train(self, tasks: Sequence[Task]) -> list[Trained]: ...
