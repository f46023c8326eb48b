"""A lazy federation from a table for each client, under one encoding."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from manyarms.errors import InputError, SettingError
from manyarms.federated.data.client_files import KEY, ClientFiles
from manyarms.federated.data.federation import Roster, Shard, Split
from manyarms.federated.data.lazy import LazyFederation, Rows
from manyarms.federated.data.settings import FederationData
from manyarms.federated.data.tables import targets_of
from manyarms.federated.streams import Stream
from manyarms.tables.files import digest
from manyarms.tables.labelled import Labelled, encoding_remarks
from manyarms.tables.tables import Table
from manyarms_models.bandits.features import MAX_CATEGORIES, Encoding, FieldSurvey

_FILES_AT_ONCE = 256
_BYTES_AT_ONCE = 2**22
_MAX_CLASSES = 1000


@dataclass(frozen=True)
class TableLoader:
    """A `ClientLoader` for a folder of tables.

    Attributes:
        files: The clients'.
        data: The settings.
        seed: With a client's number, it splits that client's rows.
        columns: The first file's, which every other must have too.
        encoding: As in `encoding.json`. It is empty until the survey has fitted it.
    """

    files: ClientFiles
    data: FederationData
    seed: int
    columns: list[str]
    encoding: dict[str, Any]
    key: str = KEY

    def load(self, clients: list[int]) -> Rows:
        labelled, shards = self.read(clients)
        encoding = Encoding(self.encoding["features"])
        typed = {name: _typed(labelled.table, name, name in encoding.texts) for name in encoding.fields}
        x = encoding.encode(pd.DataFrame(typed, copy=False)).astype(np.float32)
        if target := self.encoding.get("target"):
            y = (targets_of(labelled) - target["mean"]) / target["scale"]
            return Rows({"0": x}, y.astype(np.float32), shards)
        numbers = labelled.table.indices_in(labelled.roles["label"], self.encoding["classes"])
        labelled.table.refuse(labelled.roles["label"], numbers < 0, "no file had it when the run began.")
        return Rows({"0": x}, numbers, shards)

    def read(self, clients: list[int]) -> tuple[Labelled, list[Shard]]:
        """These clients' cells as one table, and each one's rows in it."""
        table, lengths = self.files.read_tables(clients, self.data.sheet, self.columns)
        shards = []
        for client, length, end in zip(clients, lengths, np.cumsum(lengths), strict=True):
            rows = end - length + Stream.SPLIT.rng(self.seed, client).permutation(length)
            shards.append(Shard.by_position(rows, self.data))
        return Labelled.load(self.data, {"label": self.data.label, "target": self.data.target}, table), shards


def from_tables(files: ClientFiles, data: FederationData, seed: int) -> LazyFederation:
    """Read, check and count every table, some at a time, and fit the encoding to their training rows."""
    columns = list(files.read_tables([0], data.sheet)[0].cells.columns)
    loader = TableLoader(files, data, seed, columns, {})
    counts = np.zeros((len(files.names), 3), np.int64)
    unseen = Roster.of_counts(counts, data, seed).unseen
    survey = _Survey()
    hashed = hashlib.sha256()
    for clients in _groups(files):
        labelled, shards = loader.read(clients)
        counts[clients] = [list(map(len, shard)) for shard in shards]
        training = np.zeros(len(labelled.table.cells), bool)
        for client, shard in zip(clients, shards, strict=True):
            training[shard.training] = client not in unseen
            hashed.update(digest(files.path(client)).encode())
        survey.add(labelled, training)

    encoding = survey.encoding(standardize=labelled.standardize)
    loader = replace(loader, encoding=encoding)
    roster = Roster.of_counts(counts, data, seed)
    inputs, y, shards = loader.load([int(counts[:, 1].astype(bool).argmax())])
    split = Split.of(shards, data.model_copy(update={"unseen_clients": 0}), seed)
    classes = encoding.get("classes")
    task = "regression" if classes is None else f"{len(classes):,} classes"
    remarks = encoding_remarks(encoding["features"], survey.missing)
    description = (
        f"{files.folder.name}: {counts.sum():,} rows ({roster.held_out_rows['test']:,} held out), "
        f"{inputs['0'].shape[1]:,} features, {task}, {roster.clients:,} clients{remarks}"
    )
    outputs, scale = (1, encoding["target"]["scale"]) if classes is None else (len(classes), 1.0)
    return LazyFederation(
        inputs,
        y,
        outputs,
        split,
        files.names,
        encoding,
        description,
        scale,
        everyone=roster,
        loader=loader,
        digest=hashed.hexdigest(),
    )


class _Survey:
    """What the tables hold. A column is of numbers or of text as it is in the first of them to fill it."""

    def __init__(self) -> None:
        self.missing = 0
        self._features = FieldSurvey(from_file=True, max_categories=None)
        self._target = FieldSurvey()
        self._inputs: list[str] = []
        self._texts: dict[str, set[str]] = {}
        self._numbers: set[str] = set()
        self._with_gaps: set[str] = set()
        self._labels: Table | None = None
        """A row for each label. Whether they are numbers or words depends on all of them."""

    def add(self, labelled: Labelled, training: np.ndarray) -> None:
        """Means and scales come from the rows in the mask `training` alone."""
        table = labelled.table
        self._inputs = labelled.inputs
        for name in labelled.inputs:
            self._add_feature(table, name, name in labelled.categorical, training)
        if "target" in labelled.roles:
            self._target.add("target", pd.Series(targets_of(labelled)[training]))
            return
        column = labelled.roles["label"]
        labels = table.distinct(column)
        if self._labels is not None:
            labels = replace(labels, cells=pd.concat([self._labels.cells, labels.cells])).distinct(column)
        self._labels = labels
        if len(labels.cells) > _MAX_CLASSES and len(self._classes()) > _MAX_CLASSES:
            raise self._wrong_classes(f"over {_MAX_CLASSES:,}")

    def encoding(self, *, standardize: bool) -> dict[str, Any]:
        """As `encoding.json` has it."""
        for name in self._with_gaps - self._numbers:
            self._features.add(name, pd.Series([""]) if name in self._texts else pd.Series([np.nan]))
        recipe = self._features.encoding(standardize=standardize, constant=False).recipe
        features = {"features": sorted(recipe, key=lambda step: self._inputs.index(step["column"]))}
        for step in self._target.encoding(constant=False).recipe:
            return features | {"target": {"mean": step["mean"], "scale": step["scale"]}}
        classes = self._classes()
        if len(classes) < 2:
            raise self._wrong_classes("only one")
        return features | {"classes": classes}

    def _classes(self) -> list[int | str]:
        return [] if self._labels is None else self._labels.classes(self._labels.cells.columns[0])[1]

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

    @staticmethod
    def _wrong_classes(count: str) -> SettingError:
        return SettingError(
            "data.label", f"it has {count} value(s). A label names one of 2 to {_MAX_CLASSES:,} classes."
        )


def _typed(table: Table, name: str, is_text: bool) -> pd.Series:
    if is_text:
        return table.categories(name)
    advice = "earlier files have numbers there. Correct it, or name the column in data.categorical."
    return pd.Series(table.only_numbers(name, advice), table.cells.index)


def _groups(files: ClientFiles) -> Iterator[list[int]]:
    """All clients, as many at a time as are small enough to read together."""
    group: list[int] = []
    size = 0
    for client in range(len(files.names)):
        group.append(client)
        size += files.path(client).stat().st_size
        if len(group) == _FILES_AT_ONCE or size >= _BYTES_AT_ONCE or client + 1 == len(files.names):
            yield group
            group = []
            size = 0
