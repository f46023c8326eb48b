"""What a caller sets of the training loop: its lengths and its hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyarms_models import checks

_MAX_BATCH_VALUES = 10**8


@dataclass(frozen=True)
class Schedule:
    """How long to train.

    Args:
        epochs: How many times to train and then evaluate.
        updates_per_epoch: Updates between two evaluations.
        batch_size: Rows in each update.
        log_every: Updates between two rows of metrics.
        seed: Seeds the batches and the global generators.

    Raises:
        ValueError: If one is not a whole number in range.
    """

    epochs: int
    updates_per_epoch: int
    batch_size: int
    log_every: int
    seed: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.whole_number(name, value, at_least=0 if name == "seed" else 1)

    @property
    def updates(self) -> int:
        """The updates of all epochs."""
        return self.epochs * self.updates_per_epoch

    def require_room(self, features: int) -> None:
        """Check the size of a batch before one is drawn.

        Args:
            features: The length of an observation.

        Raises:
            ValueError: If a batch would hold over 10⁸ values.
        """
        if self.batch_size > (limit := _MAX_BATCH_VALUES // features):
            raise ValueError(f"batch_size is {self.batch_size:,}; with these features the most is {limit:,}.")


@dataclass(frozen=True)
class Hooks:
    """Functions that the loop calls.

    Args:
        test_fn: With the epoch and the updates so far, before each evaluation.
        save_fn: With each new best policy.
        stop_fn: With the best reward, after each evaluation. True ends the training.
        reward_metric: Reduces returns, shaped (episodes, agents), to one for each episode.

    Raises:
        ValueError: If one cannot be called.
    """

    test_fn: Callable[[int, int], object] | None = None
    save_fn: Callable[[Any], object] | None = None
    stop_fn: Callable[[float], object] | None = None
    reward_metric: Callable[[np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        for name, hook in vars(self).items():
            if hook is not None and not callable(hook):
                raise ValueError(f"{name} is {hook!r}; it must be a function.")
