"""A table's cells, and how they are understood as numbers, classes and categories."""

import functools
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms_models.bandits.features import MISSING

LARGEST = 1e30
"""The largest number in any data file. It fits float32, which the neural models use."""
WHOLE_NUMBER = r"0|-?[1-9][0-9]{0,17}"
"""Matches a name that is read as an integer: it fits int64, and converts back to the same text."""
GAPS = [*MISSING, *(text.upper() for text in MISSING), "NaN"]
"""The usual spellings of a missing value, for Arrow, which matches letter case."""

NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
DECIMAL_COMMA = r"[-+]?[0-9]*,[0-9]+(?:e[-+]?[0-9]+)?"
GROUPED = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
"""A number whose point or comma may be a thousands mark."""
_FORMATTED_NUMBER = "[-+(]?[$€£¥]? ?-?\\d[\\d.,' \u00a0\u202f]*[$€£¥%)]?"
_DATE_OR_VERSION = r"\d+\.\d{1,2}\.\d+"
_WITH_UNIT = r"[-+]?\d[\d.,]* ?[a-zµ°][a-z/²³]{0,3}"
_PLACEHOLDER = r"none|nil|missing|unknown|--?|[–—.]|<na>|\\n|#[a-z/0]+[!?]"
_NUMBER_WORDS = {"true": "1", "false": "0", "": "nan"}
_MIN_MEASUREMENTS = 20  # fewer different values, such as 2wd and 4wd, may well be names
_MAX_COMPARED = 1000
_NESTED = (bytes, dict, list, np.ndarray)

_R = TypeVar("_R")


def _per_column(method: Callable[["Table", str], _R]) -> Callable[["Table", str], _R]:
    """Cache a method's result for each column, so that a grid's trials parse the column only once."""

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

    def column(self, key: str, wanted: str) -> str:
        """Return the column that the setting `key` names, whatever its letter case and spacing."""
        return find_column(key, wanted, self.cells.columns, self.name)

    def texts(self, column: str) -> pd.Series:
        """Return a column as text, with "" wherever a value is missing."""
        text = self._as_text(column)
        return text.mask(text.str.lower().isin(MISSING), "")

    @_per_column
    def factorize(self, column: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's index into the column's distinct texts, and those texts, trimmed."""
        codes, texts = pd.factorize(self._as_text(column).array)
        return codes, texts.to_numpy(object).tolist()

    @_per_column
    def categories(self, column: str) -> pd.Series:
        """Return a column's `texts` as a categorical."""
        codes, texts = self.factorize(column)
        places, names = _sorted_codes(["" if text.lower() in MISSING else text for text in texts])
        return pd.Series(pd.Categorical.from_codes(places[codes], names, validate=False), self.cells.index)

    @_per_column
    def plain_numbers(self, column: str) -> np.ndarray | None:
        """Return a column as floats if Arrow can parse every cell, which is quick and nearly always so."""
        cells = self.cells[column]
        if pd.api.types.is_numeric_dtype(cells):
            return cells.to_numpy(dtype=np.float64, na_value=np.nan)
        if not isinstance(cells.dtype, pd.StringDtype):
            return None
        text = pa.array(cells)
        if self.decimal_comma:
            if pc.any(pc.match_substring(text, ".")).as_py():
                return None
            text = pc.replace_substring(text, ",", ".")
        with suppress(pa.ArrowInvalid):
            _parse_floats(text[:16])  # failing on a whole column of words is slow
            return _parse_floats(text)
        return None

    @_per_column
    def numbers(self, column: str) -> np.ndarray | None:
        """Return a column as floats, with NaN wherever a value is missing, or `None` if it holds text.

        A column of true and false is one of 1 and 0, as it is in Parquet.
        A column that is mostly numbers is never taken for text: the first other cell is an error.
        """
        if self.plain_numbers(column) is not None:
            return self.only_numbers(column)
        codes, texts = self._number_texts(column)
        odd = ~_matches(f"|{NUMBER}", texts)
        if not odd.any() or _matches("|true|false", texts).all():
            return self.only_numbers(column)
        if _is_mostly_numbers(texts, np.bincount(codes)):
            advice = (
                "the column is mostly numbers, but this is not a plain one. "
                "Correct it, name the column in data.categorical, or leave it out."
            )
            self.refuse(column, odd[codes], advice)
        return None

    def only_numbers(self, column: str, advice: str = "it must be a plain number.") -> np.ndarray:
        """Return a column as floats. True is 1 and false is 0. Any other text is refused with `advice`."""
        if (values := self.plain_numbers(column)) is None:
            codes, texts = self._number_texts(column)
            self.refuse(column, ~_matches(f"|true|false|{NUMBER}", texts)[codes], advice)
            values = np.array([float(_NUMBER_WORDS.get(text) or text) for text in texts])[codes]
        if not -LARGEST <= values.min(initial=0) <= values.max(initial=0) <= LARGEST:
            self.refuse(column, np.abs(values) > LARGEST, f"it must be finite and within ±{LARGEST:g}.")
        return values

    def vector_length(self, column: str) -> int:
        """Return the length of a column's first value if that is a list of numbers, and otherwise 0."""
        first = next(filterfalse(_is_gap, self.cells[column].array), None)
        return 0 if (vector := _as_vector(first)) is None else len(vector)

    def vectors(self, column: str, length: int) -> pd.Series:
        """Return a column of lists, or of their JSON text, as arrays. A missing one is `None`."""
        cells = self.cells[column].astype(object)
        vectors = np.full(len(cells), None)
        for position, cell in enumerate(cells):
            if not _is_gap(cell):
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
        codes, texts = self.factorize(column)
        known = [without_needless_decimals(text) for text in texts if text.lower() not in MISSING]
        numbered = _matches(WHOLE_NUMBER, known).all()
        self.require_names(column, codes, texts, among_words=not numbered)
        places, names = _sorted_codes(list(map(int, known)) if numbered else texts)
        warn_of_lookalikes(self.name, column, names)
        return places[codes], names

    def require_names(self, column: str, codes: np.ndarray, texts: list[str], *, among_words: bool) -> None:
        """Raise an error if a row's label or arm is missing. With `among_words`, "NA" counts as a name."""
        absent = np.array([text.lower() in MISSING and not (text == "NA" and among_words) for text in texts])
        if absent.any():
            self.refuse(column, absent[codes], "every row needs one. Fill it in or remove the row.")

    def distinct(self, column: str) -> "Table":
        """Return a table with only this column, and only the first row for each distinct value."""
        is_first = ~self._as_text(column).duplicated().to_numpy()
        return replace(self, cells=self.cells.loc[is_first, [column]])

    def indices_in(self, column: str, classes: Iterable[int | str]) -> np.ndarray:
        """Return each row's index into `classes`, or -1 if its value is not a class.

        An exact match of the text is preferred. Otherwise 2 and 2.0 count as the same class.
        """
        exact = {str(name): index for index, name in enumerate(classes)}
        short = {without_needless_decimals(name): index for name, index in exact.items()}
        codes, texts = self.factorize(column)
        found = [exact.get(text, short.get(without_needless_decimals(text), -1)) for text in texts]
        return np.array(found, np.int64)[codes]

    def refuse(self, column: str, faulty: np.ndarray | pd.Series, advice: str) -> None:
        """Raise an `InputError` that names the first row where `faulty` is true, if there is such a row."""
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

    def _number_texts(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Factorize a column in lower case, with "" for a gap and a point for each decimal comma."""
        codes, texts = self.factorize(column)
        lowered = np.array([text.lower().replace("−", "-") for text in texts], object)
        lowered[pd.Index(lowered, object).isin(MISSING)] = ""
        if self.decimal_comma:
            commas = _matches(DECIMAL_COMMA, lowered)
            advice = "the table has decimal commas, so this point is ambiguous. Remove thousands marks."
            self.refuse(column, (_matches(GROUPED, lowered) & ~commas)[codes], advice)
            lowered[commas] = [text.replace(",", ".") for text in lowered[commas]]
        return codes, lowered


def without_needless_decimals(text: str) -> str:
    """Write 7.0 as 7."""
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", text)


def find_name(wanted: str, names: Collection[str]) -> str | None:
    """Return the one name that matches, whatever its letter case and spacing, or `None`."""
    matches = [wanted] if wanted in names else [name for name in names if _loose(name) == _loose(wanted)]
    return matches[0] if len(matches) == 1 else None


def find_column(key: str, wanted: str, names: Collection[str], table: object) -> str:
    """Return the column that `find_name` matches, or raise a `SettingError` for the setting `key`."""
    if (found := find_name(wanted, names)) is None:
        raise SettingError(key, f"{table} has no column {wanted}. {did_you_mean(wanted, names)}")
    return found


def natural_order(name: object) -> list[Any]:
    """Return a sort key that puts part-2 before part-10."""
    parts = re.split(r"([0-9]{1,99})", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def listed(names: Sequence[str]) -> str:
    """Join the first five names, and count the rest."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def spelling_of(value: str) -> str:
    """Normalise a value's letter case and spacing, and drop a final dot."""
    return _loose(value).rstrip(".")


def lookalikes(values: Iterable[Any]) -> tuple[str, str] | None:
    """Return two values that differ only in case, spacing or a final dot, or `None`.

    Single letters are skipped, because they are often codes whose case matters.
    """
    firsts: dict[str, str] = {}
    for value in map(str, islice(values, _MAX_COMPARED)):
        if len(value) > 1 and (twin := firsts.setdefault(spelling_of(value), value)) != value:
            return twin, value
    return None


def warn_of_lookalikes(file: str, column: str, values: Iterable[Any]) -> None:
    if twins := lookalikes(values):
        message = f"{file}: {column} has both {twins[0]!r} and {twins[1]!r}, which count as different."
        warnings.warn(message, stacklevel=1)


def _is_mostly_numbers(texts: np.ndarray, counts: np.ndarray) -> bool:
    """Tell whether a column holds numbers, perhaps with units or currency signs, from its distinct texts."""
    numeric = _matches(rf"{NUMBER}|(?!{_DATE_OR_VERSION}$){_FORMATTED_NUMBER}", texts)
    if len(set(texts[with_unit := _matches(_WITH_UNIT, texts)])) >= _MIN_MEASUREMENTS:
        numeric |= with_unit
    words = ~numeric & ~_matches(f"|{_PLACEHOLDER}", texts)
    # A word such as "not asked" may well outnumber the measurements that it stands among.
    varied = len(set(texts[numeric])) >= max(_MIN_MEASUREMENTS, 4 * len(set(texts[words])))
    return varied or counts[numeric].sum() > counts[words].sum()


def _matches(pattern: str, texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(bool, map(re.compile(pattern).fullmatch, texts)), bool)


def _sorted_codes(values: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Return each value's index into the sorted distinct values, and the list of those distinct values."""
    names, places = np.unique(np.array(values, object), return_inverse=True)
    return places, names.tolist()


def _parse_floats(text: pa.Array) -> np.ndarray:
    if pc.any(gaps := pc.is_in(text, pa.array(GAPS))).as_py():
        text = pc.if_else(gaps, None, text)
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _is_gap(cell: Any) -> bool:
    return cell.strip().lower() in MISSING if isinstance(cell, str) else pd.isna(cell) is True


def _as_vector(cell: Any) -> np.ndarray | None:
    with suppress(ValueError, RecursionError):
        vector = np.asarray(json.loads(cell) if isinstance(cell, str) else cell)
        if vector.ndim == 1 and vector.size and vector.dtype.kind in "biuf":
            return vector
    return None


def _loose(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()
