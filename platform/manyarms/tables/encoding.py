"""Turning a table's columns into features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from manyarms.errors import InputError
from manyarms.tables.tables import Table, warn_of_lookalikes
from manyarms_models.bandits.features import MAX_CATEGORIES, FieldSurvey

_MAX_CELLS = 2**29


@dataclass(frozen=True)
class Encoded:
    features: np.ndarray  # (rows, width), float64
    recipe: list[dict[str, Any]]
    """For each column in order, its `mean` and `scale`, or its `categories`."""
    missing: int

    @property
    def remarks(self) -> str:
        """What a user should know of the encoding, to follow a description."""
        texts = [step["column"] for step in self.recipe if "categories" in step]
        named = ", ".join(texts[:5]) + (f" and {len(texts) - 5:,} more" if len(texts) > 5 else "")
        return (f", {self.missing:,} missing values" if self.missing else "") + (
            f"; one-hot: {named}" if texts else ""
        )


def encode(
    table: Table,
    columns: Sequence[str],
    *,
    categorical: Collection[str] = (),
    standardize: bool = True,
    fitted_on: np.ndarray | slice = slice(None),
    version: int = 2,
) -> Encoded:
    """Numbers are standardised and text is one-hot. A missing number is the mean; missing text is a category.

    Means and scales come from the rows `fitted_on` alone, so that held-out rows leak nothing.
    `version` 1 gives the features and the recipe of runs that began with it: see `FieldSurvey.verbatim`.
    """
    survey = FieldSurvey(from_file=True, verbatim=version == 1, max_categories=None)
    typed = {}
    missing = 0
    for name in columns:
        if (numbers := None if name in categorical else table.numbers(name)) is None:
            typed[name] = _categories(table, name, name in categorical)
            missing += int((typed[name] == "").sum())
            survey.add(name, typed[name])
        else:
            typed[name] = pd.Series(numbers, table.cells.index)
            missing += int(np.isnan(numbers).sum())
            survey.add(name, pd.Series(numbers[fitted_on]))
    encoding = survey.encoding(standardize=standardize, constant=False)
    if (cells := len(table.cells) * encoding.width) > _MAX_CELLS:
        raise InputError(
            f"{table.name}: {len(table.cells):,} rows of {encoding.width:,} features need "
            f"{cells / 2**27:,.1f} GiB, and the limit is {_MAX_CELLS // 2**27} GiB. "
            "Use fewer rows, or name columns in data.drop."
        )
    features = encoding.encode(pd.DataFrame(typed, copy=False))
    if version == 1:
        for entry in encoding.recipe:
            del entry["from_file"]
    return Encoded(features, encoding.recipe, missing)


def _categories(table: Table, column: str, declared: bool) -> pd.Series:
    values = table.categories(column)
    names = values.cat.categories
    warn_of_lookalikes(table.name, column, names)
    if not declared and len(names) > min(MAX_CATEGORIES, max(50, len(values) // 2)):
        raise InputError(
            f"{table.name}: {column} has {len(names):,} different texts in {len(values):,} rows, like an id "
            "or a date. Name it in data.drop, or in data.categorical to get a feature for each text."
        )
    return values
