"""A table's cells, and how they are understood as numbers, classes and categories."""

import functools
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms_models.bandits.features import MISSING

LARGEST = 1e30
"""The largest number in any data file. It fits float32, which the neural models use."""
WHOLE_NUMBER = r"0|-?[1-9][0-9]{0,17}"
"""A name that is taken for an integer: it fits int64, and is written back as it was."""
NEEDLESS_DECIMALS = r"^(-?\d+)[.,]0+$"

NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
_DECIMAL_COMMA = r"[-+]?[0-9]*,[0-9]+(?:e[-+]?[0-9]+)?"
_GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_DRESSED_NUMBER = "[-+(−]?[$€£¥]? ?-?\\d[\\d.,' \u00a0\u202f]*[$€£¥%)]?"
_DATE_OR_VERSION = r"\d+\.\d{1,2}\.\d+"
_WITH_UNIT = r"[-+]?\d[\d.,]* ?[a-zµ°][a-z/²³]{0,3}"
_PLACEHOLDER = r"none|nil|missing|unknown|--?|[–—.]|<na>|\\n|#[a-z/0]+[!?]"
_TRUTHS = {"true": "1", "false": "0"}
_MIN_MEASUREMENTS = 20  # fewer different values, such as 2wd and 4wd, may well be names
_MAX_COMPARED = 1000
_NESTED = (bytes, dict, list, np.ndarray)

_R = TypeVar("_R")


def _per_column(method: Callable[["Table", str], _R]) -> Callable[["Table", str], _R]:
    """Parse each column once, however many trials of a grid ask for it."""

    @functools.wraps(method)
    def cached(table: "Table", column: str) -> _R:
        if (key := (method.__name__, column)) not in table.parsed:
            table.parsed[key] = method(table, column)
        return table.parsed[key]

    return cached


@dataclass(frozen=True)
class Table:
    """The cells of a table, indexed by the row numbers that a spreadsheet would show.

    Attributes:
        name: What messages call it.
        cells: Text, or the types that the format stores.
        decimal_comma: Whether a comma in a number is its decimal mark.
        has_nulls: Whether the format has types and missing values of its own, as Parquet does.
    """

    name: str
    cells: pd.DataFrame
    decimal_comma: bool = False
    has_nulls: bool = False
    parsed: dict[tuple[str, str], Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def with_cells(self, cells: pd.DataFrame) -> "Table":
        return replace(self, cells=cells)

    def column(self, key: str, wanted: str) -> str:
        """Return the column that the setting `key` names, whatever its letter case and spacing."""
        if (found := find_name(wanted, self.cells.columns)) is None:
            advice = did_you_mean(wanted, self.cells.columns)
            raise SettingError(key, f"{self.name} has no column {wanted}. {advice}")
        return found

    def texts(self, column: str) -> pd.Series:
        """Return a column as text, with "" wherever a value is missing."""
        text = self._as_text(column)
        return text.mask(text.str.lower().isin(MISSING), "")

    @_per_column
    def categories(self, column: str) -> pd.Series:
        """Return a column's `texts` as a categorical."""
        return self.texts(column).astype("category")

    @_per_column
    def numbers(self, column: str) -> np.ndarray | None:
        """Return a column as floats, with NaN wherever a value is missing, or `None` if it holds text.

        A column of true and false is one of 1 and 0, as it is in Parquet.
        A column that is mostly numbers is never taken for text: the first other cell is an error.
        """
        values = self._parse(column)
        return None if values is None else self._bounded(column, values)

    def only_numbers(self, column: str, advice: str = "it must be a plain number.") -> np.ndarray:
        """Return a column as floats. True is 1 and false is 0. Any other text is refused with `advice`."""
        if (plain := self._plain_numbers(column)) is not None:
            return self._bounded(column, plain)
        text = self._with_points(column).replace(_TRUTHS)
        self.refuse(column, (text != "") & ~text.str.fullmatch(NUMBER), advice)
        return self._bounded(column, as_float_array(text.mask(text == "", "nan")))

    def vector_length(self, column: str) -> int:
        """Return the length of a column's first value if that is a list of numbers, and otherwise 0."""
        first = next((cell for cell in self.cells[column].dropna() if not _is_gap(cell)), None)
        return 0 if (vector := _as_vector(first)) is None else len(vector)

    def vectors(self, column: str, length: int) -> pd.Series:
        """Return a column of lists, or of their JSON text, as arrays. A missing one is `None`."""
        cells = self.cells[column].astype(object)
        vectors = np.full(len(cells), None)
        for position, (cell, is_null) in enumerate(zip(cells, cells.isna(), strict=True)):
            if not is_null and not _is_gap(cell):
                vectors[position] = vector = _as_vector(cell)
                if vector is None or len(vector) != length or not np.abs(vector).max() <= LARGEST:
                    raise InputError(
                        f"{self.name}, row {cells.index[position]}: {column} must be a list of {length:,} "
                        "finite numbers, as in the first rows."
                    )
        return pd.Series(vectors, cells.index)

    @_per_column
    def classes(self, column: str) -> tuple[np.ndarray, list[int | str]]:
        """Return each row's index into the column's sorted distinct values, and those values."""
        text = self._as_text(column)
        values = self.texts(column).str.replace(NEEDLESS_DECIMALS, r"\1", regex=True)
        if (values.str.fullmatch(WHOLE_NUMBER) | (values == "")).all():
            self.refuse(column, values == "", "every row needs one. Fill it in or remove the row.")
            values = values.astype(np.int64)
        else:
            absent = (values == "") & (text != "NA")  # among words, NA may well be a name
            self.refuse(column, absent, "every row needs one. Fill it in or remove the row.")
            values = text
        indices, names = pd.factorize(values, sort=True)
        warn_of_lookalikes(self.name, column, names)
        return indices, names.tolist()

    def distinct(self, column: str) -> "Table":
        """Keep one column, and only the first row of each of its values."""
        is_first = ~self._as_text(column).duplicated().to_numpy()
        return self.with_cells(self.cells.loc[is_first, [column]])

    def indices_in(self, column: str, classes: Iterable[int | str]) -> np.ndarray:
        """Return each row's index into `classes`, or -1 if its value is none of them.

        A class that is spelt as the cell is comes first. Failing that, 2 and 2.0 are the same.
        """
        exact = {str(name): index for index, name in enumerate(classes)}
        short = {re.sub(NEEDLESS_DECIMALS, r"\1", name): index for name, index in exact.items()}
        rows, texts = pd.factorize(self._as_text(column))
        found = [exact.get(text, short.get(re.sub(NEEDLESS_DECIMALS, r"\1", text), -1)) for text in texts]
        return np.array(found, np.int64)[rows]

    def refuse(self, column: str, faulty: np.ndarray | pd.Series, advice: str) -> None:
        """Raise an error that names the first faulty row, if there is one."""
        for position in np.flatnonzero(faulty)[:1]:
            cell = self._as_text(column).iloc[position]
            if pd.api.types.is_float_dtype(self.cells[column]):
                cell = cell.removesuffix(".0")
            row = self.cells.index[position]
            raise InputError(
                f"{self.name}, row {row}: {column} is {repr(cell) if cell else 'empty'}; {advice}"
            )

    def _as_text(self, column: str) -> pd.Series:
        cells = self.cells[column]
        if cells.dtype == object and cells.map(lambda c: isinstance(c, _NESTED)).any():
            raise InputError(
                f"{self.name}: {column} holds lists, records or bytes. Give each value a column of its own, "
                "or leave it out."
            )
        return cells.astype("string[pyarrow]").fillna("").str.strip()

    def _bounded(self, column: str, values: np.ndarray) -> np.ndarray:
        if not -LARGEST <= values.min(initial=0) <= values.max(initial=0) <= LARGEST:
            self.refuse(column, np.abs(values) > LARGEST, f"it must be finite and within ±{LARGEST:g}.")
        return values

    def _with_points(self, column: str) -> pd.Series:
        """Return a column's text in lower case, with a point for each decimal comma."""
        text = self.texts(column).str.lower()
        if not self.decimal_comma:
            return text
        unclear = text.str.fullmatch(_GROUPED) & text.str.contains(".", regex=False)
        self.refuse(column, unclear, "beside decimal commas its point is unclear. Remove thousands marks.")
        return text.mask(text.str.fullmatch(_DECIMAL_COMMA), text.str.replace(",", "."))

    def _plain_numbers(self, column: str) -> np.ndarray | None:
        """Return the floats of a column whose every cell is a plain number, as is nearly always so."""
        cells = self.cells[column]
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(dtype=np.float64, na_value=np.nan)
        if not self.decimal_comma and isinstance(cells.dtype, pd.StringDtype):
            with suppress(pa.ArrowInvalid):
                return as_float_array(cells)
        return None

    def _parse(self, column: str) -> np.ndarray | None:
        if (numbers := self._plain_numbers(column)) is not None:
            return numbers
        text = self._with_points(column)
        present = text != ""
        if (text.isin(_TRUTHS) | ~present).all():
            text = text.replace(_TRUTHS)
        plain = text.str.fullmatch(NUMBER)
        if (plain | ~present).all():
            return as_float_array(text.mask(~present, "nan"))
        numeric = plain | (text.str.fullmatch(_DRESSED_NUMBER) & ~text.str.fullmatch(_DATE_OR_VERSION))
        if text[with_unit := text.str.fullmatch(_WITH_UNIT)].nunique() >= _MIN_MEASUREMENTS:
            numeric |= with_unit
        words = present & ~numeric & ~text.str.fullmatch(_PLACEHOLDER)
        # A word such as "not asked" may well outnumber the measurements that it stands among.
        varied = text[numeric].nunique() >= max(_MIN_MEASUREMENTS, 4 * text[words].nunique())
        if varied or numeric.sum() > words.sum():
            advice = (
                "the column is mostly numbers, but this is not a plain one. "
                "Correct it, name the column in data.categorical, or leave it out."
            )
            self.refuse(column, present & ~plain, advice)
        return None


def has_decimal_commas(cells: pd.DataFrame, delimiter: str) -> bool | None:
    """Tell whether commas are decimal marks, or return `None` if no number has a comma or a point.

    Between semicolons a comma is decimal. Elsewhere 1,234 proves nothing, but 1,5 does.
    """
    for _, column in cells.items():
        with_comma = column[column.str.contains(",", regex=False)]
        with_comma = with_comma[with_comma.str.fullmatch(_DECIMAL_COMMA, case=False)]
        if len(with_comma) and (delimiter == ";" or not with_comma.str.fullmatch(_GROUPED).all()):
            numeric = len(with_comma) + column.str.lower().str.fullmatch(NUMBER).sum()
            if 2 * numeric > (~column.str.lower().isin(MISSING)).sum():
                return True
    return (
        False if any(column.str.match(r"[-+]?[0-9]*\.[0-9]").any() for _, column in cells.items()) else None
    )


def find_name(wanted: str, names: Collection[str]) -> str | None:
    """Return the one name that matches, whatever its letter case and spacing, or `None`."""
    matches = [wanted] if wanted in names else [name for name in names if _loose(name) == _loose(wanted)]
    return matches[0] if len(matches) == 1 else None


def listed(names: Sequence[str]) -> str:
    """Join the first five names, and count the rest."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def lookalikes(values: Iterable[Any]) -> tuple[str, str] | None:
    """Find two values that differ only in letter case, spacing or a final dot."""
    firsts: dict[str, str] = {}
    for value in map(str, islice(values, _MAX_COMPARED)):
        if len(value) > 1 and (twin := firsts.setdefault(_loose(value).rstrip("."), value)) != value:
            return twin, value
    return None


def warn_of_lookalikes(file: str, column: str, values: Iterable[Any]) -> None:
    if twins := lookalikes(values):
        message = f"{file}: {column} has both {twins[0]!r} and {twins[1]!r}, which count as different."
        warnings.warn(message, stacklevel=1)


def as_float_array(text: pd.Series) -> np.ndarray:
    return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _is_gap(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() in MISSING


def _as_vector(cell: Any) -> np.ndarray | None:
    with suppress(ValueError, RecursionError):
        vector = np.asarray(json.loads(cell) if isinstance(cell, str) else cell)
        if vector.ndim == 1 and vector.size and vector.dtype.kind in "biuf":
            return vector
    return None


def _loose(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()
