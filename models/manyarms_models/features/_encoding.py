"""Contexts with named fields, as vectors."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from manyarms_models.checks import LARGEST

Recipe: TypeAlias = list[dict[str, Any]]

_MAX_CATEGORIES = 1000


class Encoding:
    """A fixed rule from fields to features. Each entry of `recipe` gives the next features:

    - `{column, categories}`: one-hot. Missing text is the category "", and an unseen one is all zeros.
    - `{column, mean, scale, missing}`: (value - mean) / scale, where a missing value stands at `missing`.
      With `sparse`, contexts are expected to leave the field out.
    - `{constant}`: that number.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.fields: list[str] = [entry["column"] for entry in recipe if "column" in entry]
        self.texts: dict[str, dict[str, int]] = {}
        self._numbers: dict[str, tuple[int, float, float]] = {}
        blank: list[float] = []
        for entry in recipe:
            if "categories" in entry:
                name = entry["column"]
                texts = entry["categories"]
                self.texts[name] = {as_text(name, text): len(blank) + at for at, text in enumerate(texts)}
                blank += [0.0] * len(texts)
            elif "column" in entry:
                self._numbers[entry["column"]] = (len(blank), entry["mean"], entry["scale"])
                blank.append((entry["missing"] - entry["mean"]) / entry["scale"])
            else:
                blank.append(entry["constant"])
        self._blank = np.array(blank, dtype=np.float64)
        self._expected = {entry["column"] for entry in recipe if "column" in entry and "sparse" not in entry}
        self.width = len(blank)

    @classmethod
    def of(cls, examples: Any) -> "Encoding":
        """From a DataFrame, a list of dicts, or a dict with a list of values for each field."""
        if isinstance(examples, list | tuple) and examples and all(isinstance(e, Mapping) for e in examples):
            names = dict.fromkeys(name for example in examples for name in example)
            examples = {name: [example.get(name) for example in examples] for name in names}
        if not isinstance(examples, Mapping | pd.DataFrame):
            raise ValueError(
                "features must be their number, or example contexts: a DataFrame, a list of dicts, "
                "or a dict with a list of values for each field."
            )
        survey = FieldSurvey()
        for name, values in examples.items():
            if not isinstance(name, str):
                raise ValueError(f"The field {name!r} needs a name that is text.")
            survey.add(name, _typed(name, values))
        return survey.encoding()

    def encode(self, x: Any) -> Any:
        """The vector of a dict, or a row each for a DataFrame or a list of dicts. Arrays are left alone."""
        if isinstance(x, Mapping):
            return self._vector(x)
        if isinstance(x, pd.DataFrame):
            return self._matrix(x)
        if isinstance(x, pd.Series):
            return self._vector(x.to_dict())
        if isinstance(x, list | tuple) and all(isinstance(context, Mapping) for context in x):
            return np.array([self._vector(context) for context in x]).reshape(len(x), self.width)
        return x

    def _vector(self, context: Mapping[str, Any]) -> np.ndarray:
        self._check_names(context.keys())
        vector = self._blank.copy()
        for name, (place, mean, scale) in self._numbers.items():
            if not math.isnan(value := _number(name, context.get(name))):
                vector[place] = (value - mean) / scale
        for name, places in self.texts.items():
            if (hot := places.get(as_text(name, context.get(name)))) is not None:
                vector[hot] = 1.0
        return vector

    def _matrix(self, frame: pd.DataFrame) -> np.ndarray:
        if not frame.columns.is_unique:
            raise ValueError(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}.")
        self._check_names(set(frame.columns))
        frame = frame.reindex(columns=self.fields)
        matrix = np.tile(self._blank, (len(frame), 1))
        for name, (place, mean, scale) in self._numbers.items():
            values = _numbers(name, frame[name])
            np.copyto(matrix[:, place], (values - mean) / scale, where=~np.isnan(values))
        for name, places in self.texts.items():
            codes, texts = _texts(name, frame[name])
            hot = np.array([places.get(text, -1) for text in texts], dtype=np.int64)[codes]
            matrix[hot >= 0, hot[hot >= 0]] = 1.0
        return matrix

    def _check_names(self, names: Any) -> None:
        """A field may be left out, and others may come along. Both at once looks like a misspelling."""
        if not self._expected <= names and (unknown := [name for name in names if name not in self.fields]):
            absent = min(self._expected - names)
            raise ValueError(
                f"The context has the unknown field {unknown[0]!r} and lacks {absent!r}. "
                "Correct the name, or give None for a value that is missing."
            )


@dataclass
class _Spread:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0


@dataclass
class FieldSurvey:
    """What an `Encoding` needs to know of example values, gathered a column at a time."""

    _seen: dict[str, _Spread | set[str]] = field(default_factory=dict)

    def add(self, name: str, column: pd.Series) -> None:
        """A field is a number if its first column is of a numeric type, and otherwise text."""
        seen = self._seen.setdefault(name, _Spread() if pd.api.types.is_numeric_dtype(column) else set())
        if isinstance(seen, set):
            seen.update(_texts(name, column)[1])
            if len(seen) > _MAX_CATEGORIES:
                raise ValueError(
                    f"{name} has over {_MAX_CATEGORIES:,} texts, like an id or a date. Leave it out."
                )
        elif len(values := _numbers(name, column.dropna())):
            shift = float(values.mean()) - seen.mean
            count = seen.count + len(values)
            seen.squares += len(values) * (float(values.var()) + shift**2 * seen.count / count)
            seen.mean += shift * len(values) / count
            seen.count = count

    def encoding(self) -> Encoding:
        """Numbers are standardised, text is one-hot, and a constant 1 comes last."""
        recipe: Recipe = []
        for name, seen in self._seen.items():
            if isinstance(seen, set):
                recipe.append({"column": name, "categories": sorted(seen)})
            else:
                deviation = math.sqrt(seen.squares / max(seen.count, 1))
                scale = deviation if deviation > 1e-12 * abs(seen.mean) else 1.0
                recipe.append({"column": name, "missing": seen.mean, "mean": seen.mean, "scale": scale})
        return Encoding([*recipe, {"constant": 1}])


def plain_value(name: str, value: Any) -> str | float | None:
    """A field's value as Python's own text, bool or number, or `None` if it is missing."""
    if type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, Real | Decimal):
        return plain_value(name, float(value))
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    raise ValueError(f"{name} is {value!r}; it must be text, a number or None.")


def as_text(name: str, value: Any) -> str:
    """A value as a category. 7 and 7.0 are one, as text too, since a gap turns whole numbers to floats."""
    if (value := plain_value(name, value)) is None:
        return ""
    text = str(value)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def _number(name: str, value: Any) -> float:
    if (value := plain_value(name, value)) is None:
        return math.nan
    if isinstance(value, str):
        raise ValueError(f"{name} is {value!r}; it must be a number or None, as in the examples.")
    if abs(value) > LARGEST:
        raise ValueError(f"{name} is {value!r}; it must be finite and within ±{LARGEST:g}.")
    return float(value)


def _numbers(name: str, column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
        if not (np.abs(values) > LARGEST).any():
            return values
    return np.array([_number(name, value) for value in column], dtype=np.float64)


def _texts(name: str, column: pd.Series) -> tuple[np.ndarray, list[str]]:
    if column.dtype == object:  # factorising would take True for 1
        column = column.map(lambda value: as_text(name, value))
    codes, values = column.factorize(use_na_sentinel=False)
    return codes, [as_text(name, value) for value in values]


def _typed(name: str, values: Iterable[Any]) -> pd.Series:
    """Example values as a column whose type says whether they are numbers."""
    if isinstance(values, str | Mapping) or not isinstance(values, Collection):
        raise ValueError(f"features[{name!r}] is {values!r}; give a list of values that the field takes.")
    if isinstance(values, pd.Series) and values.dtype != object and len(values):
        return values
    present = [value for value in values if plain_value(name, value) is not None]
    are_text = {isinstance(value, str) for value in present}
    if len(are_text) != 1:
        found = "mix text with other values" if present else "hold no value"
        raise ValueError(f"The examples of {name} {found}. Give it numbers, or texts.")
    if True in are_text:
        return pd.Series(list(values), dtype=object)
    return pd.Series([_number(name, value) for value in present])
