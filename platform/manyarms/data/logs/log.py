"""What every kind of log gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from manyarms_models.linear import Arm

PROPENSITY_RULE = "it must be above 0 and at most 1."
SMALLEST_PROPENSITY = 1e-50  # whose weight can still be squared


@dataclass(frozen=True)
class Fields:
    """Which of the context to read. A field in neither `texts` nor `numbers` is what its values look like."""

    names: Sequence[str] | None = ()
    """`None` is the log's own choice, `Log.has_own_fields`."""
    texts: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    categories: frozenset[tuple[str, str]] = frozenset()
    """Pairs of a field and a text that is a name there, even if it looks like a gap, as NA does."""


@dataclass(frozen=True)
class Batch:
    """Consecutive decisions, checked."""

    names: Sequence[Arm]
    arms: np.ndarray  # indices into `names`
    rewards: np.ndarray
    propensities: np.ndarray
    context: pd.DataFrame
    """Floats with NaN for missing, or text. The index is each row's number, as errors give it."""
    offered: np.ndarray | None = None
    """Booleans (rows, names). A row without any `True` was free to choose among all arms."""


class Log(ABC):
    unit = "row"
    """What the index of a batch's context counts."""
    has_own_fields = False
    """Whether it knows which of its values are the context."""
    sparse = False
    """Whether a field that is left out is 0, and values are to be used as they are."""
    vectors = False
    """Whether the contexts were plain vectors, whose entries are the fields."""
    first_arm = 0
    current_arms: Sequence[Arm] | None = None
    """The arms that are still on offer, where the log knows that some have gone."""
    waiting = 0
    """Decisions that were left out because they have no reward yet."""
    rows_before_waiting = 0
    """The rows that come before the first of those."""
    ignores_action_features = False

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes with the rows."""

    @abstractmethod
    def batches(self, fields: Fields) -> Iterator[Batch]:
        """Every decision in order. Raises `InputError`, naming the row, at the first that is faulty."""

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"
