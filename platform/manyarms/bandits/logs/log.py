"""`Log`, the interface of every log of decisions, and `Batch`, the rows that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from manyarms_models.bandits.arms import Arm

PROPENSITY_RULE = "it must be above 0 and at most 1."
SMALLEST_PROPENSITY = 1e-50  # the smallest whose importance weight can be squared without overflow


@dataclass(frozen=True)
class Fields:
    """What to read of a log, besides each row's arm, reward and propensity.

    Attributes:
        names: The fields of the context. `None` leaves the choice to a log that `has_own_fields`.
        texts: Fields to read as text.
        numbers: Fields to read as numbers. Any other field is what its first values look like.
        vectors: Pairs of a table's field that holds vectors, and their length.
        categories: Pairs of a field and a text that is a name there, even if it looks like a gap, as NA does.
        nested: Give `Batch.offers`, if the log's contexts are more than a row of cells.
        by_place: An arm is its place among the decision's candidates, if the log lists those.
        unit: The field that names each row's user. A store knows that itself.
        target_probabilities: A table's columns that hold some policy's probability of the logged arm.
        raw: A table's columns to give as they are.
    """

    names: Sequence[str] | None = ()
    texts: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    vectors: frozenset[tuple[str, int]] = frozenset()
    categories: frozenset[tuple[str, str]] = frozenset()
    nested: bool = False
    by_place: bool = False
    unit: str | None = None
    target_probabilities: tuple[str, ...] = ()
    raw: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batch:
    """A batch of consecutive, validated decisions. Every attribute but `names` has an entry for each row.

    Attributes:
        names: The arms that occur in the batch.
        arms: Indices into `names`.
        propensities: NaN if the log has none.
        context: Floats with NaN for missing, text, or vectors with `None` for missing. The index is the row's
            number, as errors give it.
        offered: Booleans (rows, names). A row without any `True` was free to choose among all arms.
        slots: Where rows are slots of rankings, what `slot_frame` gives.
        offers: The nested `context`, and the candidate `items` in the order of their places, or `None`.
        baseline: Whether the row was set aside for the baseline. The verdict is against the other rows.
        units: An int64 that stands for the row's user.
        costs: What the decision cost, or NaN if that was not reported.
        counts: How many decisions the row stands for, where the log is a sample of them.
        target_probabilities: The columns `Fields.target_probabilities`.
        raw: The columns `Fields.raw`.
    """

    names: Sequence[Arm]
    arms: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    context: pd.DataFrame
    offered: np.ndarray | None = None
    slots: pd.DataFrame | None = None
    offers: pd.DataFrame | None = None
    baseline: np.ndarray | None = None
    units: np.ndarray | None = None
    costs: np.ndarray | None = None
    counts: np.ndarray | None = None
    target_probabilities: pd.DataFrame | None = None
    raw: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.arms)

    def __getitem__(self, rows: slice) -> "Batch":
        columns = {name: value for name, value in vars(self).items() if name != "names" and value is not None}
        return replace(self, **{name: getattr(value, "iloc", value)[rows] for name, value in columns.items()})

    @property
    def follows(self) -> np.ndarray | None:
        """Whether each row belongs to the same ranking as the previous row, or `None` without rankings."""
        return None if self.slots is None else self.slots["follows"].to_numpy()

    def nested_contexts(self) -> list[dict[str, Any]]:
        if self.offers is not None:
            return self.offers["context"].tolist()
        names = self.context.columns.tolist()
        rows = self.context.to_numpy(object).tolist()
        return [
            {name: x for name, x in zip(names, row, strict=True) if not isinstance(x, str) or x}
            for row in rows
        ]


def slot_frame(slots: ArrayLike, follows: ArrayLike, conditional: ArrayLike) -> pd.DataFrame:
    """Describe rows as slots of rankings.

    Args:
        slots: Each row's slot.
        follows: Whether it is in one ranking with the row before.
        conditional: Whether its propensity is conditional on the earlier slots, rather than marginal.
    """
    return pd.DataFrame({"slot": slots, "follows": follows, "conditional": conditional})


def unit_hashes(users: pd.Series) -> np.ndarray:
    """Hash user ids, numbers or text, for `Batch.units`. A row without an id counts as a separate user."""
    if pd.api.types.is_numeric_dtype(users):
        numbers = users.to_numpy(np.float64, na_value=np.nan)
        hashes = numbers.view(np.int64)
        if pd.api.types.is_integer_dtype(users):  # floats cannot tell long ids apart
            hashes = np.where(np.abs(numbers) < 2**53, hashes, users.fillna(0).to_numpy().astype(np.int64))
        missing = users.isna().to_numpy()
    else:
        codes, texts = users.factorize(use_na_sentinel=False)
        texts = pd.Series(texts).astype("string[pyarrow]").fillna("").str.strip()
        hashes = pd.util.hash_array(texts.to_numpy(object), categorize=False).view(np.int64)[codes]
        missing = (texts == "").to_numpy(bool)[codes]
    return np.where(missing, users.index, hashes) if missing.any() else hashes


class Log(ABC):
    """Decisions in the order they were made, read a batch at a time so that their number does not matter.

    Attributes:
        path: What messages call the log.
        unit: What error messages call a row, such as "row", "line" or "decision".
        has_own_fields: Whether it knows which of its values are the context.
        has_items: Whether decisions list candidates that have features of their own.
        sparse: Whether a field that is left out is 0, and values are to be used as they are.
        vectors: Whether the contexts were plain vectors, whose entries are the fields.
        from_file: Whether the contexts are a table's cells.
        first_arm: The lowest number that an arm can have.
        current_arms: The arms that are still on offer, where the log knows that some have gone.
        waiting: How many decisions were left out because they have no reward yet.
        first_waiting: The id of the first of those.
        rows_before_waiting: How many rows come before that one.
        notes: For each oddity that the latest pass met, how often it occurred and the first line with it.
    """

    unit = "row"
    has_own_fields = False
    has_items = False
    sparse = False
    vectors = False
    from_file = False
    first_arm = 0
    current_arms: Sequence[Arm] | None = None
    waiting = 0
    first_waiting = 0
    rows_before_waiting = 0
    notes: Mapping[str, tuple[int, int]] = {}

    def __init__(self, path: Any) -> None:
        self.path = path

    def fingerprint(self) -> str:
        """Return a digest that changes with the rows. A log in memory has none."""
        return ""

    def has_changed(self, *, thorough: bool) -> bool:
        """Return whether the rows that `fingerprint` covered have changed. Appended rows do not count.

        Unless the check is `thorough`, a log that keeps growing may be assumed to be unchanged.
        """
        return False

    @abstractmethod
    def batches(self, fields: Fields) -> Iterator[Batch]:
        """Yield every decision in order. Raises `InputError`, naming the row, at the first faulty one."""

    def split(self, size: int) -> list["Log"]:
        """Cut the log into consecutive logs of about `size` bytes, which other processes can read."""
        return [self]

    @cached_property
    def field_names(self) -> list[str]:
        """The fields that the first rows have, if the log lets a user choose among them."""
        return []

    def with_types(self, fields: Fields, later: Sequence[Any] = ()) -> Fields:
        """Decide which fields are text, so that all pieces agree. `later` are the log's other files."""
        return fields

    def remarks(self) -> list[str]:
        """Return warnings for the user about how the log is being interpreted."""
        return []

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"
