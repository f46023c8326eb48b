"""`Encoding`, which turns contexts with named fields into vectors, and the survey that fits it."""

import math
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from manyarms_models.bandits.features._nested import flat_features, plain_tree, sparse_features, stable_hash
from manyarms_models.bandits.features._text import is_free_text, text_vector
from manyarms_models.bandits.features._values import (
    as_cell,
    as_number,
    as_text,
    as_vector,
    distinct_values,
    number_column,
    plain_value,
)
from manyarms_models.bandits.outliers import without_sentinel

Recipe: TypeAlias = list[dict[str, Any]]

MAX_CATEGORIES = 1000
TEXT_WIDTH = 256
"""The number of features for a free-text field. It is small, as a linear model's size is quadratic in it."""

_LONG_VECTOR = 16  # a longer vector is scaled to the norm of this many standardised numbers


class Encoding:
    """A fixed rule from fields to features. Each entry of `recipe` gives the next features:

    - `{column, categories}`: one-hot. Missing text is the category "", and an unseen one is all zeros.
    - `{column, mean, scale, missing}`: (value - mean) / scale, where a missing value stands at `missing`.
      With `sparse` or `optional`, contexts are expected to leave the field out.
    - `{column, text}`: that many features of free text, its hashed character n-grams.
    - `{column, vector, scale}`: that many numbers, divided by `scale`. A missing vector is all zeros.
    - `{hashed}`, which comes first: that many sums of the context's values, by a signed hash of their names.
    - `{constant}`: that number.

    A field with `from_file` was fitted on a file, and reads values as its cells were read: `?` and `NA` are
    missing, and spaces around a text do not count. 7 and 7.0 are one category in every field.

    Attributes:
        recipe: The rule, as JSON values.
        fields: The names of the fields, in order.
        texts: For each field of categories, the feature index of each category.
        free_texts: The features of each field of free text.
        vectors: The features of each field that holds a vector.
        hashed: The number of hashed features.
        width: The number of features.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.fields: list[str] = [entry["column"] for entry in recipe if "column" in entry]
        self.texts: dict[str, dict[str, int]] = {}
        self.free_texts: dict[str, slice] = {}
        self.vectors: dict[str, slice] = {}
        self.hashed = 0
        self._scales = {entry["column"]: entry["scale"] for entry in recipe if "vector" in entry}
        self._numbers: dict[str, tuple[int, float, float]] = {}
        self._from_file = {entry["column"] for entry in recipe if entry.get("from_file")}
        blank: list[float] = []
        for entry in recipe:
            if "categories" in entry:
                name = entry["column"]
                texts = entry["categories"]
                keys = texts if name in self._from_file else [as_text(name, text) for text in texts]
                self.texts[name] = {key: len(blank) + at for at, key in enumerate(keys)}
                blank += [0.0] * len(texts)
            elif width := entry.get("text") or entry.get("vector"):
                places = self.free_texts if "text" in entry else self.vectors
                places[entry["column"]] = slice(len(blank), len(blank) + width)
                blank += [0.0] * width
            elif "column" in entry:
                self._numbers[entry["column"]] = (len(blank), entry["mean"], entry["scale"])
                blank.append((entry["missing"] - entry["mean"]) / entry["scale"])
            elif "hashed" in entry:
                self.hashed = entry["hashed"]
                blank += [0.0] * self.hashed
            else:
                blank.append(entry["constant"])
        self._blank = np.array(blank, dtype=np.float64)
        self._optional = {entry["column"] for entry in recipe if _is_optional(entry)}
        self._sparse = any("sparse" in entry for entry in recipe)
        self.width = len(blank)

    def same_as(self, other: "Encoding") -> bool:
        """Return whether both encodings give the same features, up to rounding."""
        return len(self.recipe) == len(other.recipe) and all(map(_same_entry, self.recipe, other.recipe))

    def with_text_width(self, width: int) -> "Encoding":
        """Return an encoding that gives each field of free text this many features."""
        if not self.free_texts:
            return self
        return Encoding([entry | {"text": width} if "text" in entry else entry for entry in self.recipe])

    def without_category(self, field: str, value: str) -> "Encoding":
        """Return a copy in which that category's feature has a random name, which no context will match."""
        recipe = [dict(entry) for entry in self.recipe]
        for entry in recipe:
            if entry.get("column") == field and "categories" in entry:
                entry["categories"] = [
                    f"erased-{secrets.token_hex(8)}" if as_text(field, name) == value else name
                    for name in entry["categories"]
                ]
        return Encoding(recipe)

    @classmethod
    def of(cls, examples: Any) -> "Encoding":
        """Fit an encoding to a DataFrame, a list of dicts, or a dict with a list for each field."""
        if isinstance(examples, list | tuple) and examples and all(isinstance(e, Mapping) for e in examples):
            names = dict.fromkeys(name for example in examples for name in example)
            examples = {name: [example.get(name) for example in examples] for name in names}
        if not isinstance(examples, Mapping | pd.DataFrame):
            raise ValueError(
                "features must be the number of features, or example contexts: a DataFrame, a list of dicts, "
                "or a dict with a list of values for each field."
            )
        survey = FieldSurvey()
        for name, values in examples.items():
            if not isinstance(name, str):
                raise ValueError(f"The field {name!r} needs a name that is text.")
            column = _typed(name, values)
            survey.add(name, column, may_be_text=not isinstance(column.dtype, pd.CategoricalDtype))
        return survey.encoding()

    def encode(self, x: Any) -> Any:
        """Encode a dict as a vector, and a DataFrame or a list of dicts as rows. Leave an array as it is."""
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
        if self._sparse:  # its fields are flat names, such as "user.device=phone"
            context = flat_features(context) | dict(context)
        vector = self._blank.copy()
        for name, (place, mean, scale) in self._numbers.items():
            if not math.isnan(value := as_number(name, context.get(name), name in self._from_file)):
                vector[place] = (value - mean) / scale
        for name in self.texts:
            if (hot := self._feature_of(name, context.get(name))) >= 0:
                vector[hot] = 1.0
        for name, block in (self.free_texts | self.vectors).items():
            vector[block] = self._block(name, context.get(name))
        if self.hashed:
            for name, value in sparse_features(plain_tree("context", context)):
                key = stable_hash(name)
                vector[key % self.hashed] += value if key >> 31 else -value
        return vector

    def _matrix(self, frame: pd.DataFrame) -> np.ndarray:
        if not frame.columns.is_unique:
            raise ValueError(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}.")
        if self.hashed or (self._sparse and any(dtype.kind not in "biuf" for dtype in frame.dtypes)):
            return self.encode(frame.to_dict("records"))
        self._check_names(set(frame.columns))
        if not set(self.fields) <= set(frame.columns):
            frame = frame.reindex(columns=self.fields)
        matrix = np.tile(self._blank, (len(frame), 1))
        for name, (place, mean, scale) in self._numbers.items():
            values = number_column(name, frame[name], name in self._from_file)
            np.copyto(matrix[:, place], (values - mean) / scale, where=~np.isnan(values))
        for name in self.texts:
            codes, distinct = distinct_values(name, frame[name])
            hot = np.array([self._feature_of(name, value) for value in distinct], dtype=np.int64)[codes]
            matrix.put((np.arange(len(hot)) * self.width + hot)[hot >= 0], 1.0)
        for name, block in (self.free_texts | self.vectors).items():
            for row, value in enumerate(frame[name]):
                matrix[row, block] = self._block(name, value)
        return matrix

    def _block(self, name: str, value: Any) -> np.ndarray | float:
        """Return the features of a free text or of a vector."""
        if place := self.free_texts.get(name):
            return text_vector(as_text(name, value), place.stop - place.start)
        if not _is_vector(value) and plain_value(name, value) is None:
            return 0.0
        vector = as_vector(name, value)
        if vector.shape != (size := self.vectors[name].stop - self.vectors[name].start,):
            raise ValueError(
                f"{name} has shape {vector.shape}; it must be {size} numbers, as in the examples."
            )
        return vector / self._scales[name]

    def _feature_of(self, name: str, value: Any) -> int:
        """Return the feature index of a category, or -1 for an unseen category."""
        places = self.texts[name]
        if name not in self._from_file:
            return places.get(as_text(name, value), -1)
        if isinstance(value, str) and value in places:
            return places[value]
        return places.get(as_cell(name, value), -1)

    def _check_names(self, names: Any) -> None:
        """Refuse a context that both lacks a field and has an unknown one, which is likely a misspelling.

        If the missing field is optional, the unknown name must also have the same letters.
        """
        if self._sparse or not (lacking := [name for name in self.fields if name not in names]):
            return
        known = set(self.fields)
        unknown = {_letters(name): name for name in names if name not in known}
        for absent in sorted(lacking) if unknown else ():
            if absent not in self._optional or _letters(absent) in unknown:
                found = unknown.get(_letters(absent), next(iter(unknown.values())))
                raise ValueError(
                    f"The context has the unknown field {found!r} and lacks {absent!r}. "
                    "Correct the name, or give None for a value that is missing."
                )


@dataclass
class _Moments:
    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    has_gaps: bool = False

    def add(self, values: np.ndarray) -> None:
        mean, variance, low, high = map(float, (values.mean(), values.var(), values.min(), values.max()))
        self.update(_Moments(len(values), mean, variance, low, high))

    def update(self, other: "_Moments") -> None:
        self.count += other.count
        share = other.count / max(1, self.count)
        shift = other.mean - self.mean
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * other.variance
        self.mean += share * shift
        self.low = min(self.low, other.low)
        self.high = max(self.high, other.high)
        self.has_gaps |= other.has_gaps


@dataclass
class FieldSurvey:
    """Fits an `Encoding` to values that come a column at a time, in any number of pieces.

    Attributes:
        from_file: The values are a file's cells, so the encoding will also read later values as cells (see
            `as_cell`).
        verbatim: Treat 7 and 7.0 as different categories, and standardise a field even if it varies only by
            rounding error.
        max_categories: The most categories that a field may have.
    """

    from_file: bool = False
    verbatim: bool = False
    max_categories: int | None = MAX_CATEGORIES
    _seen: dict[str, _Moments | set[str] | dict[str, Any]] = field(default_factory=dict)

    def add(self, name: str, column: pd.Series, *, may_be_text: bool = False) -> None:
        """Add some of a field's values to the survey. The first call decides what kind of field it is.

        Args:
            name: The field.
            column: Numbers if its type is numeric. Otherwise vectors, or categories.
            may_be_text: Whether values that look like sentences are free text, and not categories.
        """
        if name not in self._seen:
            self._seen[name] = _survey_of(name, column, may_be_text)
        seen = self._seen[name]
        if isinstance(seen, dict):
            return
        if isinstance(seen, set):
            distinct = distinct_values(name, column)[1]
            seen.update(distinct if self.verbatim else (as_text(name, value) for value in distinct))
            self._limit_categories(name)
            return
        if len(values := number_column(name, column.dropna())):
            seen.add(values)
        seen.has_gaps |= len(values) < len(column)

    def merge(self, other: "FieldSurvey") -> None:
        """Merge in a survey of later rows, whose fields have the same types."""
        for name, seen in other._seen.items():
            own: Any = self._seen.setdefault(name, type(seen)())
            if isinstance(own, dict) == isinstance(seen, dict):
                own.update(seen)
            elif isinstance(seen, dict):  # a field is free text if it is so in any piece
                self._seen[name] = seen
            self._limit_categories(name)

    def _limit_categories(self, name: str) -> None:
        if isinstance(seen := self._seen[name], set) and len(seen) > (self.max_categories or math.inf):
            raise ValueError(
                f"{name} has over {self.max_categories:,} texts, like an id or a date. Leave it out."
            )

    def encoding(self, *, standardize: bool = True, constant: bool = True) -> Encoding:
        """Build the encoding. Categories are one-hot, a missing number is the mean, and a 1 comes last."""
        recipe: Recipe = []
        for name, seen in self._seen.items():
            entry: dict[str, Any] = {"column": name}
            if isinstance(seen, dict):
                entry |= seen
            elif isinstance(seen, set):
                entry["categories"] = sorted(seen)
            else:
                entry["missing"] = seen.mean
                entry["mean"] = seen.mean if standardize else 0.0
                entry["scale"] = self._scale(seen) if standardize else 1.0
                if seen.has_gaps and not self.verbatim:
                    entry["optional"] = True
            recipe.append(entry | {"from_file": True} if self.from_file else entry)
        return Encoding([*recipe, {"constant": 1}] if constant else recipe)

    def _scale(self, seen: _Moments) -> float:
        deviation = math.sqrt(seen.variance)
        rounding = 0.0 if self.verbatim else 1e-12 * abs(seen.mean)
        return deviation if seen.low < seen.high and deviation > rounding else 1.0


def _survey_of(name: str, column: pd.Series, may_be_text: bool) -> _Moments | set[str] | dict[str, Any]:
    """Start a field's survey: an empty tally for numbers or categories, or a text's or vector's recipe."""
    if pd.api.types.is_numeric_dtype(column):
        return _Moments()
    present = column.dropna()
    optional = {"optional": True} if len(present) < len(column) else {}
    if len(present) and _is_vector(present.iloc[0]):
        vectors = [as_vector(name, vector) for vector in present]
        if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 1 or not vectors[0].size:
            raise ValueError(f"The examples of {name} must be lists of numbers that are all equally long.")
        length = math.sqrt(np.mean([vector @ vector for vector in vectors])) or 1.0
        size = vectors[0].size
        return {"vector": size, "scale": length / math.sqrt(min(size, _LONG_VECTOR))} | optional
    return {"text": TEXT_WIDTH} | optional if may_be_text and is_free_text(present) else set()


def _is_vector(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _letters(name: Any) -> str:
    """Sort a name's letters, to detect swapped letters. Digits keep their order: x12 is no typo of x21."""
    text = str(name).lower()
    return "".join(sorted(text, key=lambda character: "" if character.isdigit() else character))


def _is_optional(entry: dict[str, Any]) -> bool:
    """Tell whether the field was missing from some of the examples."""
    return "optional" in entry or "" in entry.get("categories", ())


def _same_entry(one: dict[str, Any], other: dict[str, Any]) -> bool:
    one = one | {"optional": True}  # `optional` affects no feature, so ignore it
    other = other | {"optional": True}
    return one.keys() == other.keys() and all(
        math.isclose(value, other[key], rel_tol=1e-12) if isinstance(value, float) else value == other[key]
        for key, value in one.items()
    )


def _typed(name: str, values: Iterable[Any]) -> pd.Series:
    """Convert example values to a column, which has a numeric type if they are numbers."""
    if isinstance(values, Mapping):
        plain_value(name, values)  # raises an error that explains what to do with nested fields
    if isinstance(values, str) or not isinstance(values, Collection):
        raise ValueError(f"features[{name!r}] is {values!r}; give a list of values that the field takes.")
    if isinstance(values, pd.Series) and values.dtype != object and len(values):
        column = values
        is_numeric = pd.api.types.is_numeric_dtype(column)
    else:
        column = pd.Series(list(values), dtype=object)
        is_numeric = not any(map(_is_vector, column)) and _holds_numbers(name, column)
    # A sentinel such as -9999 would set the field's mean and scale.
    return pd.Series(without_sentinel(number_column(name, column))) if is_numeric else column


def _holds_numbers(name: str, column: pd.Series) -> bool:
    are_text = {isinstance(value, str) for value in column if plain_value(name, value) is not None}
    if len(are_text) != 1:
        found = "mix text with other values" if are_text else "hold no value"
        raise ValueError(f"The examples of {name} {found}. Give it numbers, or texts.")
    return True not in are_text
