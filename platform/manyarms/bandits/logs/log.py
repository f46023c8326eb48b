"""What every kind of log gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from manyarms.core.read_cache import file_stamp
from manyarms.errors import InputError
from manyarms.tables.files import digest
from manyarms_models.bandits.arms import Arm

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
    nested: bool = False
    """Give `Batch.offers`, if the log's contexts are more than a row of cells."""
    by_place: bool = False
    """An arm is its place among the decision's candidates, if the log lists those."""


class TooManyFeatures(InputError):
    """The log's contexts cannot have a column for each feature."""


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
    slots: pd.DataFrame | None = None
    """Where rows are slots of rankings: what `slot_frame` gives."""
    offers: pd.DataFrame | None = None
    """Each row's nested `context`, and its candidate `items` in the order of their places, or `None`."""
    baseline: np.ndarray | None = None
    """Booleans: whether the row was set aside for the baseline. The verdict is against the other rows."""
    units: np.ndarray | None = None
    """Each row's user, as a text or a number, or `None` for a row whose user is unknown."""
    costs: np.ndarray | None = None
    """What each decision cost, with NaN where no cost was reported."""


def slot_frame(slots: ArrayLike, follows: ArrayLike, conditional: ArrayLike) -> pd.DataFrame:
    """Describe rows as slots of rankings.

    Args:
        slots: Each row's slot.
        follows: Whether it is in one ranking with the row before.
        conditional: Whether its propensity is given the slots before it, and not over all their items.
    """
    return pd.DataFrame({"slot": slots, "follows": follows, "conditional": conditional})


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
    has_items = False
    """Whether decisions list candidates that have features of their own."""
    from_file = False
    """Whether the contexts are a table's cells."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes with the rows."""

    @abstractmethod
    def has_changed(self, *, thorough: bool) -> bool:
        """Whether the rows of `fingerprint` are no longer there. Rows that were appended are no change.

        Unless it is `thorough`, a log that keeps growing may be given the benefit of the doubt.
        """

    @abstractmethod
    def batches(self, fields: Fields) -> Iterator[Batch]:
        """Every decision in order. Raises `InputError`, naming the row, at the first that is faulty."""

    def remarks(self) -> list[str]:
        """What a user should know of the latest whole pass, such as the lines that were left out."""
        return []

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


class FileLog(Log):
    """A log that is a plain file, which another program may be appending to."""

    def fingerprint(self) -> str:
        self._stamp = file_stamp(self.path)
        self._size = self._stamp and self._stamp[1]
        self._digest = digest(self.path, self._size)
        return self._digest

    def has_changed(self, *, thorough: bool) -> bool:
        stamp = file_stamp(self.path)
        if stamp is None or self._stamp is None or stamp == self._stamp:
            return stamp != self._stamp
        inode, size, _ = self._stamp
        keeps_growing = size != self._size and stamp[0] == inode and stamp[1] > size
        if keeps_growing and not thorough:
            return False
        self._stamp = stamp
        return digest(self.path, self._size) != self._digest
