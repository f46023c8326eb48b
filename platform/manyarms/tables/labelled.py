"""Tables with a column to predict: the `data` keys that jobs share, and the encoding of the other columns."""

import functools
import hashlib
import importlib.metadata
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from manyarms.core.settings import Block, FilePath, OneOrMany
from manyarms.errors import InputError, SettingError
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table, listed, warn_of_lookalikes
from manyarms_models.bandits.features import MAX_CATEGORIES, Encoding, FieldSurvey, is_free_text

_MAX_CLASSES = 1000
_MAX_CELLS = 2**29
_MANY_VALUES = 50
_ID_NAME = re.compile(r"(?i:(^|[._ -])(u?id|idx|rowid|rownum|row_?number)$|^(id_.*|index|row)$)|[a-z]I[dD]$")


class LabelledSettings(Block):
    builtin: Literal["digits"] | None = None
    """`digits` in place of a file: scikit-learn's 1,797 images of 8 × 8 pixels, divided by 16."""
    table: FilePath | None = None
    """The file: CSV or its relatives, JSON lines, Parquet or xlsx."""
    sheet: str | None = None
    """A workbook's sheet, if several hold a table."""
    label: str | None = None
    """The column of classes."""
    drop: OneOrMany[str] = Field(default_factory=list)
    """Columns that are not features."""
    categorical: OneOrMany[str] = Field(default_factory=list)
    """Columns to one-hot encode, whatever they hold."""
    numeric: OneOrMany[str] = Field(default_factory=list)
    """Columns to use as quantities, though they look like ids."""
    standardize: bool | None = None
    """Scale numbers to mean 0 and deviation 1. By default a `table` is scaled, and a `builtin` is not."""
    encoding_version: Literal[1, 2, 3] = 3
    """2 keeps numeric ids as features, and 1 also keeps `7` and `7.0` apart. A resumed run keeps its own."""

    @model_validator(mode="after")
    def _a_sheet_is_of_a_table(self) -> Self:
        if self.table is None:
            self.forbid("sheet", because="only a table takes it")
        return self


@dataclass(frozen=True)
class Encoded:
    """An encoding that was fitted to a table. Its width is known before any row is encoded.

    Attributes:
        encoding: The fitted mapping from columns to features.
        columns: The table's columns, as numbers or as categories.
        recipe: For each column in order, its `mean` and `scale`, or its `categories`.
        missing: How many cells have no value.
    """

    encoding: Encoding
    columns: pd.DataFrame
    recipe: list[dict[str, Any]]
    missing: int

    @functools.cached_property
    def features(self) -> np.ndarray:
        """The encoded rows, as float64."""
        return self.encoding.encode(self.columns)

    @property
    def remarks(self) -> str:
        return encoding_remarks(self.recipe, self.missing)


@dataclass(frozen=True)
class Labelled:
    """A table whose columns are sorted into features and those with a role, such as the label.

    Attributes:
        roles: The column of each setting, such as `label`.
        inputs: The columns that have no role and were not dropped.
    """

    table: Table
    roles: dict[str, str]
    inputs: list[str]
    categorical: list[str]
    numeric: list[str]
    standardize: bool
    encoding_version: int

    @classmethod
    def load(
        cls, settings: LabelledSettings, roles: Mapping[str, str | None], table: Table | None = None
    ) -> "Labelled":
        """Read the settings' table, unless `table` is given. `roles` names a column for each setting."""
        builtin = table is None and settings.table is None
        if table is None and settings.table is not None:
            table = read_table(settings.table, settings.sheet)
        elif table is None:
            table = _digits()
            roles = {"label": "target"}
        columns = {key: table.column(f"data.{key}", name) for key, name in roles.items() if name is not None}
        if len(set(columns.values())) < len(columns):
            raise SettingError("data", f"{' and '.join(columns)} must be different columns.")
        left_out = {*columns.values(), *(table.column("data.drop", name) for name in settings.drop)}
        inputs = [name for name in table.cells.columns if name not in left_out]
        if not inputs:
            raise InputError(f"{table.name}: no column is left to use as a feature.")
        categorical = [table.column("data.categorical", name) for name in settings.categorical]
        numeric = [table.column("data.numeric", name) for name in settings.numeric]
        standardize = not builtin if settings.standardize is None else settings.standardize
        return cls(table, columns, inputs, categorical, numeric, standardize, settings.encoding_version)

    def labels(self) -> tuple[np.ndarray, list[int | str]]:
        """Return each row's class, and the names of the classes."""
        column = self.roles["label"]
        indices, names = self.table.classes(column)
        if not 2 <= len(names) <= min(_MAX_CLASSES, max(_MANY_VALUES, len(indices) // 2)):
            raise SettingError(
                "data.label",
                f"{column} has {len(names):,} different value(s) in {len(indices):,} rows. "
                f"A label names one of 2 to {_MAX_CLASSES:,} classes that recur.",
            )
        return indices, names

    def features(self) -> list[str]:
        """Return the feature columns: `inputs` without numeric ids, which leak a sorted table's label."""
        declared = {*self.categorical, *self.numeric}
        undeclared = [
            name for name in self.inputs if name not in declared and not self.table.vector_length(name)
        ]
        ids = [name for name in undeclared if is_numeric_id(name, self.table.numbers(name))]
        if self.encoding_version < 3 or len(ids) in (0, len(self.inputs)):
            return self.inputs
        warnings.warn(
            f"{self.table.name}: left out {listed(ids)}, which holds ids or row numbers. "
            "To use it as a quantity, name it in data.numeric.",
            stacklevel=1,
        )
        return [name for name in self.inputs if name not in ids]

    def encode(self, fitted_on: np.ndarray | slice = slice(None), *, free_text: bool = False) -> Encoded:
        """Fit an encoding of the `features`: numbers are standardised, and text is one-hot.

        A missing number becomes the mean, and missing text is a category of its own.

        Args:
            fitted_on: The rows that give the means and scales, so that held-out rows leak nothing.
            free_text: Whether a column of sentences is hashed as text, and one of lists is read as vectors.
        """
        table = self.table
        survey = FieldSurvey(from_file=True, verbatim=self.encoding_version == 1, max_categories=None)
        typed = {}
        missing = 0
        for name in self.features():
            declared = name in self.categorical
            is_free = free_text and self.encoding_version >= 3 and not declared
            if is_free and (length := table.vector_length(name)):
                typed[name] = table.vectors(name, length)
                survey.add(name, typed[name])
            elif not declared and (numbers := table.numbers(name)) is not None:
                typed[name] = pd.Series(numbers, table.cells.index)
                missing += int(np.isnan(numbers).sum())
                survey.add(name, pd.Series(numbers[fitted_on]))
            else:
                typed[name] = texts = table.categories(name)
                if not (is_text := is_free and is_free_text(texts.to_numpy())):
                    _check_categories(table, name, declared)
                missing += int(np.count_nonzero(texts.array == ""))
                survey.add(name, texts, may_be_text=is_text)
        encoding = survey.encoding(standardize=self.standardize, constant=False)
        if (cells := len(table.cells) * encoding.width) > _MAX_CELLS:
            raise InputError(
                f"{table.name}: {len(table.cells):,} rows of {encoding.width:,} features need "
                f"{cells / 2**27:,.1f} GiB, and the limit is {_MAX_CELLS // 2**27} GiB. "
                "Use fewer rows, or name columns in data.drop."
            )
        if self.encoding_version == 1:
            for entry in encoding.recipe:
                del entry["from_file"]
        return Encoded(encoding, pd.DataFrame(typed, copy=False), encoding.recipe, missing)


def encoding_remarks(recipe: list[dict[str, Any]], missing: int) -> str:
    """Describe an encoding in a few words, to follow the description of its table."""
    remarks = f", {missing:,} missing values" if missing else ""
    for key, kind in (("categories", "one-hot"), ("text", "free text"), ("vector", "vectors")):
        if names := [step["column"] for step in recipe if key in step]:
            remarks += f"; {kind}: {listed(names)}"
    return remarks


def is_numeric_id(name: str, values: np.ndarray | None) -> bool:
    """Tell whether a column of numbers identifies rows or people, and measures nothing.

    It has many different whole numbers, and either a name such as `user_id` or the look of a counter: no
    value occurs twice, and the values are in order or nearly consecutive.
    """
    if values is None or (np.floor(values) < values).any():
        return False
    values = values[~np.isnan(values)]
    distinct = len(pd.unique(values))
    if _ID_NAME.search(name):
        return distinct > _MANY_VALUES
    if not distinct == len(values) > 2 * _MANY_VALUES:
        return False
    return len(set(np.sign(np.diff(values)))) == 1 or np.ptp(values) < 2 * distinct


def _check_categories(table: Table, column: str, declared: bool) -> None:
    values = table.categories(column)
    names = values.cat.categories
    warn_of_lookalikes(table.name, column, names)
    if not declared and len(names) > min(MAX_CATEGORIES, max(_MANY_VALUES, len(values) // 2)):
        raise InputError(
            f"{table.name}: {column} has {len(names):,} different texts in {len(values):,} rows, like an id "
            "or a date. Name it in data.drop, or in data.categorical to get a feature for each text."
        )


def digest(*arrays: np.ndarray) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(f"{array.dtype}{array.shape}".encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()


@functools.cache
def _digits() -> Table:
    """Read the file behind `sklearn.datasets.load_digits`, whose import would cost every worker a second."""
    file = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",")
    names = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
    return Table(
        "digits", pd.DataFrame(rows[:, :-1] / 16, columns=names).assign(target=rows[:, -1].astype(int))
    )
