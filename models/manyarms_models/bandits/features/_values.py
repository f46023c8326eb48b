"""Converting a field's value to a number or a category, and recognising missing values."""

import math
import unicodedata
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from manyarms_models.checks import LARGEST, as_floats

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "null")
"""The cells of a file, in any letter case, that stand for no value."""

TIMES = (date, time, timedelta, np.datetime64, np.timedelta64)


def plain_value(name: str, value: Any) -> str | float | None:
    """Convert a field's value to Python's own text, bool or number, or to `None` if it is missing."""
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, Real | Decimal) and not isinstance(value, np.timedelta64):
        return int(value) if isinstance(value, np.integer) else plain_value(name, float(value))
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    raise ValueError(f"{name} is {value!r:.200}; it must be text, a number or None.{_advice(value)}")


def _advice(value: Any) -> str:
    """Return advice for an error message on how to turn a dict, a time or a list into flat fields."""
    if isinstance(value, Mapping):
        remedy = "Give each nested field a name of its own, as pandas.json_normalize does"
    elif isinstance(value, TIMES):
        remedy = "Give the parts that matter as fields, such as the hour, the weekday or an age in days"
    elif isinstance(value, list | tuple | set | frozenset | np.ndarray):
        remedy = "Give each tag a field of its own that is True or False"
    else:
        return ""
    return f" {remedy}. Or use an ItemBandit, which takes it as it is."


def as_vector(name: str, value: Any) -> np.ndarray:
    """Convert a field's list of numbers to an array. A list of tags is refused."""
    if np.iterable(value) and isinstance(next(iter(value), None), str | Mapping):
        raise ValueError(f"{name} is {value!r:.200}; a list must hold numbers only.{_advice([])}")
    return as_floats(name, value)


def as_text(name: str, value: Any) -> str:
    """Convert a value to a category. 7.0 becomes "7", since pandas turns a column with gaps to floats."""
    if (value := plain_value(name, value)) is None:
        return ""
    text = str(value)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def as_cell(name: str, value: Any) -> str:
    """Convert a value to a category by the rules for a file's cells: trim spaces, and map `MISSING` to ""."""
    if isinstance(value, str):
        value = unicodedata.normalize("NFC", value.strip())
        if value.lower() in MISSING:
            return ""
    return as_text(name, value)


def as_number(name: str, value: Any, from_file: bool = False) -> float:
    """Convert a value to a float, or to NaN if it is missing. With `from_file`, `NA` is missing too."""
    if (value := plain_value(name, value)) is None:
        return math.nan
    if isinstance(value, str):
        if from_file and not as_cell(name, value):
            return math.nan
        raise ValueError(f"{name} is {value!r}; it must be a number or None, as in the examples.")
    if abs(value) > LARGEST:
        raise ValueError(f"{name} is {value!r}; it must be finite and within ±{LARGEST:g}.")
    return float(value)


def number_column(name: str, column: pd.Series, from_file: bool = False) -> np.ndarray:
    """Apply `as_number` to each value."""
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
        if not (np.abs(values) > LARGEST).any():
            return values
    return np.array([as_number(name, value, from_file) for value in column], dtype=np.float64)


def distinct_values(name: str, column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index into the column's distinct values, and the list of those values."""
    if column.dtype == object:  # factorising would take True for 1
        column = column.map(lambda value: value if isinstance(value, str) else as_text(name, value))
    codes, values = column.factorize(use_na_sentinel=False)
    return codes, list(values)
