"""How a table's cells become the model's inputs and targets. `encoding.json` stores that rule."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from manyarms.errors import InputError, SettingError
from manyarms.federated.data.federation import (
    Rows,
    Shard,
)
from manyarms.federated.data.folders import KEY
from manyarms.tables.labelled import Labelled
from manyarms.tables.tables import Table, lookalikes, warn_of_lookalikes
from manyarms_models.bandits.features import MAX_CATEGORIES, Encoding, FieldSurvey, as_text

_MAX_CLASSES = 1000
_DATE_FORMATS = [  # the last is a spreadsheet's count of days
    *(re.compile(rf"\d{{4}}{mark}\d\d?{mark}\d\d?") for mark in ("-", "/")),
    *(re.compile(rf"\d\d?{mark}\d\d?{mark}\d{{4}}") for mark in ("-", "/", r"\.")),
    re.compile(r"\d\d?[- ][A-Z][a-z]{2}[- ]\d{2,4}"),
    re.compile(r"[34]\d{4}"),
]

ReadRows = Callable[[list[int], int], pd.DataFrame]
"""A function (clients, most) that reads up to `most` training rows of each client.

The result is indexed by client. Its columns are numbered in the order of the encoding's features, and a
regression target comes last.
"""
Refit = Callable[[dict[str, Any], ReadRows], dict[str, Any]]
"""A function that returns a replacement for the exact encoding, such as a differentially private one."""


def fit_encoding(labelled: Labelled, training: np.ndarray) -> tuple[dict[str, Any], int]:
    """Fit an encoding to a table that holds all clients' rows, and count its missing values."""
    y, classes = targets_of(labelled)
    fitted = labelled.encode(fitted_on=training)
    if classes is not None:
        return {"features": fitted.recipe, "classes": classes}, fitted.missing
    target = {"mean": float(y[training].mean()), "scale": float(y[training].std()) or 1.0}
    return {"features": fitted.recipe, "target": target}, fitted.missing


def encoded_rows(labelled: Labelled, encoding: dict[str, Any]) -> Rows:
    """Apply an encoding, as `encoding.json` holds it, to a table."""
    table = labelled.table
    recipe = [step | {"from_file": True} for step in encoding["features"]]
    typed = {step["column"]: _typed(table, step["column"], "categories" in step) for step in recipe}
    limits = np.array([column.limit for column in input_columns(recipe).values()])
    features = Encoding(recipe).encode(pd.DataFrame(typed, copy=False))
    inputs: dict[str, Any] = {"0": features.clip(-limits, limits, out=features).astype(np.float32)}
    if target := encoding.get("target"):
        return Rows(inputs, ((targets_of(labelled)[0] - target["mean"]) / target["scale"]).astype(np.float32))
    numbers = table.indices_in(labelled.roles["label"], encoding["classes"])
    table.refuse(labelled.roles["label"], numbers < 0, "no file had it when the run began.")
    return Rows(inputs, numbers)


class InputColumn(NamedTuple):
    """How a raw value becomes one of the model's inputs."""

    missing: float = 0.0
    """What stands for a missing value."""
    mean: float = 0.0
    scale: float = 1.0
    limit: float = math.inf
    """The standardised value is clipped to ± this limit."""


def input_columns(recipe: list[dict[str, Any]]) -> dict[tuple[str, ...], InputColumn]:
    """List the model's inputs: by column for a number, and by column and category for text."""
    columns: dict[tuple[str, ...], InputColumn] = {}
    for step in recipe:
        if "categories" in step:
            columns |= {(step["column"], name): InputColumn() for name in step["categories"]}
        else:
            limit = step.get("limit", math.inf)
            columns[(step["column"],)] = InputColumn(step["missing"], step["mean"], step["scale"], limit)
    return columns


def first_rows(
    labelled: Labelled, shards: list[Shard], encoding: dict[str, Any], clients: list[int], most: int
) -> pd.DataFrame:
    """Return up to `most` training rows of each client, in the form that `ReadRows` describes."""
    kept = [shard.training[:most] for shard in shards]
    rows = np.concatenate(kept)
    columns = []
    for step in encoding["features"]:
        column = _typed(labelled.table, step["column"], "categories" in step).iloc[rows]
        as_category = partial(as_text, step["column"])
        columns.append(np.asarray(column.map(as_category) if "categories" in step else column))
    columns += [targets_of(labelled)[0][rows]] if "target" in encoding else []
    return pd.DataFrame(dict(enumerate(columns)), np.repeat(clients, list(map(len, kept))))


def targets_of(labelled: Labelled) -> tuple[np.ndarray, list[int | str] | None]:
    """Return each row's class number and the class names, or for regression its target and `None`."""
    if "target" not in labelled.roles:
        return labelled.labels()
    column = labelled.roles["target"]
    if (values := labelled.table.numbers(column)) is None:
        raise SettingError("data.target", f"{column} holds text; to predict a class, name it as label.")
    labelled.table.refuse(column, np.isnan(values), "every row needs a target. Fill it in or remove the row.")
    return values, None


def require_one_spelling(encoding: dict[str, Any], label: str | None) -> None:
    """Refuse labels or dates that a folder's files seem to write in different ways, such as yes and 1."""
    names = {str(name).lower(): name for name in encoding.get("classes", ())}
    twins: Any = lookalikes(encoding.get("classes", ()))
    for words in ({"yes", "no"}, {"y", "n"}, {"t", "f"}):
        if names.keys() >= words | {"0", "1"}:
            twins = (names[max(words)], "1")
    if twins:
        problem = f"{label} has both {twins[0]!r} and {twins[1]!r}."
        raise SettingError("data.label", f"{problem} Spell each class alike in every file.")
    for step in encoding["features"]:
        texts = step.get("categories", ())
        dates = [text for form in _DATE_FORMATS for text in islice(filter(form.fullmatch, texts), 1)]
        if len(dates) > 1:
            problem = f"{step['column']} has both {dates[0]!r} and {dates[1]!r}."
            raise SettingError(KEY, f"{problem} Write dates alike in every file, or name it in data.drop.")


class Survey:
    """Fits one encoding to many tables, read one at a time.

    The first non-missing values of a column decide whether the column is numeric or text.
    """

    def __init__(self) -> None:
        self.missing = 0
        self._features = FieldSurvey(from_file=True, max_categories=None)
        self._target = FieldSurvey()
        self._inputs: list[str] = []
        self._texts: dict[str, set[str]] = {}
        self._numbers: set[str] = set()
        self._with_gaps: set[str] = set()
        # One row per distinct label, since all labels together decide whether they are numbers.
        self._labels: Table | None = None

    def add(self, labelled: Labelled, training: np.ndarray) -> None:
        """Add a table. Means and scales are fitted only to the rows in the mask `training`."""
        table = labelled.table
        self._inputs = self._inputs or labelled.features()
        for name in self._inputs:
            self._add_feature(table, name, name in labelled.categorical, training)
        if "target" in labelled.roles:
            self._target.add("target", pd.Series(targets_of(labelled)[0][training]))
            return
        column = labelled.roles["label"]
        labels = table.distinct(column)
        if self._labels is not None:
            labels = replace(labels, cells=pd.concat([self._labels.cells, labels.cells])).distinct(column)
        self._labels = labels
        if len(labels.cells) > _MAX_CLASSES:
            self._classes()

    def encoding(self, last: Labelled) -> dict[str, Any]:
        """Return the content of `encoding.json`, once the last table has been added."""
        for name, texts in self._texts.items():
            warn_of_lookalikes(last.table.name, name, sorted(texts))
        for name in self._with_gaps - self._numbers:
            self._features.add(name, pd.Series([""]) if name in self._texts else pd.Series([np.nan]))
        recipe = self._features.encoding(standardize=last.standardize, constant=False).recipe
        features = {"features": sorted(recipe, key=lambda step: self._inputs.index(step["column"]))}
        for step in self._target.encoding(constant=False).recipe:
            return features | {"target": {"mean": step["mean"], "scale": step["scale"]}}
        return features | {"classes": self._classes()}

    def _classes(self) -> list[int | str]:
        assert self._labels is not None
        classes = self._labels.classes(self._labels.cells.columns[0])[1]
        if not 2 <= len(classes) <= _MAX_CLASSES:
            problem = f"it has {len(classes):,} value(s). A label names one of 2 to {_MAX_CLASSES:,} classes."
            raise SettingError("data.label", problem)
        return classes

    def _add_feature(self, table: Table, name: str, is_declared: bool, training: np.ndarray) -> None:
        if name not in self._numbers and (is_declared or name in self._texts or table.numbers(name) is None):
            self._texts.setdefault(name, set())
        column = _typed(table, name, name in self._texts)
        gaps = column == "" if name in self._texts else column.isna()
        self.missing += int(gaps.sum())
        if gaps.all():
            self._with_gaps.add(name)
        elif name not in self._texts:
            self._numbers.add(name)
            self._features.add(name, column[training])
        else:
            self._features.add(name, column)
            if not is_declared:
                self._texts[name].update(column.cat.categories)
            if len(self._texts[name]) > MAX_CATEGORIES:
                raise InputError(
                    f"{table.name}: {name} has over {MAX_CATEGORIES:,} different texts, like an id or a "
                    "date. Name it in data.drop, or in data.categorical to get a feature for each text."
                )


def _typed(table: Table, name: str, is_text: bool) -> pd.Series:
    if is_text:
        return table.categories(name)
    advice = "earlier files have numbers there. Correct it, or name the column in data.categorical."
    return pd.Series(table.only_numbers(name, advice), table.cells.index)
