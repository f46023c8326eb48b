"""Rows with something to predict: the `data` keys that jobs share, and what they load."""

import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from manyarms.core.settings import Block, FilePath, OneOrMany
from manyarms.errors import InputError, SettingError
from manyarms.tables.encoding import Encoded, encode
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table

_MAX_CLASSES = 1000


class LabelledSettings(Block):
    builtin: Literal["digits"] | None = None
    table: FilePath | None = None
    sheet: str | None = None
    label: str | None = None
    drop: OneOrMany[str] = Field(default_factory=list)
    categorical: OneOrMany[str] = Field(default_factory=list)
    standardize: bool | None = None
    encoding_version: Literal[1, 2] = 2

    @model_validator(mode="after")
    def _a_sheet_is_of_a_table(self) -> Self:
        if self.table is None:
            self.forbid("sheet", because="only a table takes it")
        return self


@dataclass(frozen=True)
class Labelled:
    """A table, with the columns that a job gave a role to set apart from the features."""

    table: Table
    roles: dict[str, str]
    """The column of each setting, such as `label`."""
    inputs: list[str]
    categorical: list[str]
    standardize: bool
    encoding_version: int

    @classmethod
    def load(
        cls, settings: LabelledSettings, roles: Mapping[str, str | None], table: Table | None = None
    ) -> "Labelled":
        """`roles` names a column for each setting, such as `label`. `table` replaces the settings' own."""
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
        standardize = not builtin if settings.standardize is None else settings.standardize
        return cls(table, columns, inputs, categorical, standardize, settings.encoding_version)

    def labels(self) -> tuple[np.ndarray, list[int | str]]:
        """Each row's class, and the classes' names."""
        column = self.roles["label"]
        indices, names = self.table.classes(column)
        if not 2 <= len(names) <= min(_MAX_CLASSES, max(50, len(indices) // 2)):
            raise SettingError(
                "data.label",
                f"{column} has {len(names):,} different value(s) in {len(indices):,} rows. "
                f"A label names one of 2 to {_MAX_CLASSES:,} classes that recur.",
            )
        return indices, names

    def encode(self, fitted_on: np.ndarray | slice = slice(None)) -> Encoded:
        return encode(
            self.table,
            self.inputs,
            categorical=self.categorical,
            standardize=self.standardize,
            fitted_on=fitted_on,
            version=self.encoding_version,
        )


def digest(*arrays: np.ndarray) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(f"{array.dtype}{array.shape}".encode())
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()


@functools.cache
def _digits() -> Table:
    """The file behind `sklearn.datasets.load_digits`, whose import would cost every worker a second."""
    file = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), delimiter=",")
    names = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
    return Table(
        "digits", pd.DataFrame(rows[:, :-1] / 16, columns=names).assign(target=rows[:, -1].astype(int))
    )
