"""Turning a table's columns into features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyarms.data.tables import Table
from manyarms.errors import InputError

_MAX_CATEGORIES = 1000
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
) -> Encoded:
    """Numbers are standardised and text is one-hot. A missing number is the mean; missing text is a category.

    Means and scales come from the rows `fitted_on` alone, so that held-out rows leak nothing.
    """
    parsed = {name: None if name in categorical else table.numbers(name) for name in columns}
    texts = {name: _categories(table, name, name in categorical) for name in columns if parsed[name] is None}
    rows = len(table.cells)
    width = len(columns) + sum(len(names) - 1 for _, names in texts.values())
    if rows * width > _MAX_CELLS:
        raise InputError(
            f"{table.name}: {rows:,} rows of {width:,} features need {rows * width / 2**27:,.1f} GiB, and "
            f"the limit is {_MAX_CELLS // 2**27} GiB. Use fewer rows, or name columns in data.drop."
        )

    features = np.zeros((rows, width))
    start = 0
    missing = 0
    recipe: list[dict[str, Any]] = []
    for name, values in parsed.items():
        if values is None:
            indices, names = texts[name]
            features[np.arange(rows), start + indices] = 1
            missing += int((indices == 0).sum()) if names[0] == "" else 0
            recipe.append({"column": name, "categories": names})
            start += len(names)
        else:
            absent = np.isnan(values)
            known = values[fitted_on][~absent[fitted_on]]
            fill = float(known.mean()) if len(known) else 0.0
            varies = len(known) and known.min() < known.max()
            mean, scale = (fill, float(known.std()) if varies else 1.0) if standardize else (0.0, 1.0)
            features[:, start] = (np.where(absent, fill, values) - mean) / scale
            missing += int(absent.sum())
            recipe.append({"column": name, "missing": fill, "mean": mean, "scale": scale})
            start += 1
    return Encoded(features, recipe, missing)


def _categories(table: Table, column: str, declared: bool) -> tuple[np.ndarray, list[str]]:
    indices, names = table.distinct(column, table.texts(column))
    if not declared and len(names) > min(_MAX_CATEGORIES, max(50, len(indices) // 2)):
        raise InputError(
            f"{table.name}: {column} has {len(names):,} different texts in {len(indices):,} rows, like an id "
            "or a date. Name it in data.drop, or in data.categorical to get a feature for each text."
        )
    return indices, names
