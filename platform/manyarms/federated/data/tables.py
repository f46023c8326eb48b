"""A federation from tables: one whose rows are dealt to clients, or a folder with files for each client."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms.core.migrations.v2.federated import split_table_as_released
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.federated.data.federation import (
    Federation,
    Roster,
    Rows,
    Shard,
    Split,
    Splitter,
    client_names,
    row_counts,
    sample_split,
    split_client,
)
from manyarms.federated.data.folders import KEY, ClientFiles, columns_named
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms.tables.files import digest
from manyarms.tables.labelled import Labelled, encoding_remarks
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table, find_name, lookalikes
from manyarms_models.bandits.features import MAX_CATEGORIES, Encoding, FieldSurvey

_DEFAULT_CLIENTS = 30
_TARGET_BINS = 10
_FILES_AT_ONCE = 256
_BYTES_AT_ONCE = 2**22
_MAX_CLASSES = 1000
_TRUTHS = {"true": "1", "false": "0"}


def from_table(data: FederationData, seed: int) -> Federation:
    """Make a client of each value of the `client` column. Without one, deal the rows at random."""
    labelled = Labelled.load(data, {"label": data.label, "target": data.target, "client": data.client})
    rng = Stream.SPLIT.rng(seed)
    if data.client is None:
        owners = _partition(_targets(labelled)[0], data, rng)
        names = client_names(owners.max() + 1)
    else:
        owners, values = labelled.table.classes(labelled.roles["client"])
        names = list(map(str, values))
    if len(names) == len(owners):
        raise SettingError("data.client", "every client has a single row, which leaves none to test on.")
    return _in_memory(labelled, _shards(owners, data, seed, rng), names, data, seed)


def from_tables(files: ClientFiles, data: FederationData, seed: int, *, lazy: bool) -> Federation:
    """Read a folder's tables under one encoding, which is fitted to their training rows."""
    if data.label is None and data.target is None:
        raise SettingError("data", "name the column to predict, as label or as target.")
    first = read_table(next(files.paths(0))[1], data.sheet)
    columns = list(first.cells.columns.difference(list(columns_named(first, data.drop).values()), sort=False))
    source = TableSource(files, files.names, data, seed, columns)
    if lazy:
        federation = source.survey()
    else:
        labelled, shards = source.read(range(len(files.names)))
        if data.version == 1:
            owners = np.repeat(range(len(shards)), np.sum(row_counts(shards), axis=1))
            shards = _shards(owners, data, seed, Stream.SPLIT.rng(seed))
        federation = _in_memory(labelled, shards, files.names, data, seed)
    for name in set(data.drop) - source.dropped:
        raise SettingError("data.drop", f"no file has a column {name}. {did_you_mean(name, columns)}")
    _require_one_spelling(federation.encoding.get("classes") or [], data)
    return federation


@dataclass
class TableSource:
    """A `ClientSource` for a folder of tables.

    Attributes:
        files: Each client's files.
        names: The clients' names.
        data: The settings.
        seed: Decides the split.
        columns: The columns that every file must have.
        encoding: As in `encoding.json`. It is empty until `survey` has fitted it.
        dropped: The names in `data.drop` that some file has had so far.
    """

    files: ClientFiles
    names: list[str]
    data: FederationData
    seed: int
    columns: list[str]
    encoding: dict[str, Any] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    key: str = KEY

    def load(self, clients: list[int]) -> tuple[Rows, list[Shard]]:
        labelled, shards = self.read(clients)
        encoding = Encoding(self.encoding["features"])
        typed = {name: _typed(labelled.table, name, name in encoding.texts) for name in encoding.fields}
        inputs: dict[str, Any] = {"0": encoding.encode(pd.DataFrame(typed, copy=False)).astype(np.float32)}
        if target := self.encoding.get("target"):
            y = (_targets(labelled)[0] - target["mean"]) / target["scale"]
            return Rows(inputs, y.astype(np.float32)), shards
        numbers = labelled.table.indices_in(labelled.roles["label"], self.encoding["classes"])
        labelled.table.refuse(labelled.roles["label"], numbers < 0, "no file had it when the run began.")
        return Rows(inputs, numbers), shards

    def read(self, clients: Sequence[int]) -> tuple[Labelled, list[Shard]]:
        """Read these clients' cells as one table, and split each one's rows in it."""
        data = self.data
        table, numbers, dropped = self.files.read_tables(clients, data.sheet, self.columns, data.drop)
        self.dropped |= dropped
        if data.version > 1:
            table = _with_truths_as_digits(table, find_name(data.label or "", list(table.cells)))
        splitter = Splitter.of(data, self.seed, of_tables=True)
        shards = [split_client(splitter, *pair) for pair in zip(clients, numbers, strict=True)]
        undropped = data.model_copy(update={"drop": []})
        return Labelled.load(undropped, {"label": data.label, "target": data.target}, table), shards

    def survey(self) -> Federation:
        """Read, check and count every table, some at a time, and fit the encoding."""
        counts = np.zeros((len(self.names), 3), np.int64)
        unseen = Roster.of(counts, self.data, self.seed).unseen
        survey = _Survey()
        hashed = hashlib.sha256()
        for clients in self._groups():
            labelled, shards = self.read(clients)
            counts[clients] = row_counts(shards)
            training = np.zeros(len(labelled.table.cells), bool)
            for client, shard in zip(clients, shards, strict=True):
                training[shard.training] = client not in unseen
                hashed.update("".join(digest(path) for _, path in self.files.paths(client)).encode())
            survey.add(labelled, training)
        self.encoding = survey.encoding(standardize=labelled.standardize)
        roster = Roster.of(counts, self.data, self.seed)
        rows, shards = self.load([int(counts[:, 1].astype(bool).argmax())])
        remarks = encoding_remarks(self.encoding["features"], survey.missing)
        sample = _federation(
            self.files.folder.name, roster, self.names, rows, sample_split(shards), self.encoding
        )
        description = sample.description + remarks
        files = hashed.hexdigest()
        return replace(sample, description=description, source=self, source_digest=files, identity=files)

    def _groups(self) -> Iterator[list[int]]:
        """Yield all clients, as many at a time as are small enough to read together."""
        group: list[int] = []
        size = 0
        for client in range(len(self.names)):
            group.append(client)
            size += sum(path.stat().st_size for _, path in self.files.paths(client))
            if len(group) == _FILES_AT_ONCE or size >= _BYTES_AT_ONCE or client + 1 == len(self.names):
                yield group
                group = []
                size = 0


def _in_memory(
    labelled: Labelled, shards: list[Shard], names: list[str], data: FederationData, seed: int
) -> Federation:
    """Encode a table that holds all clients' rows."""
    y, classes = _targets(labelled)
    roster = Roster.of(row_counts(shards), data, seed)
    split = Split.of(shards, roster)
    training = split.pooled.training
    encoded = labelled.encode(fitted_on=training)
    encoding: dict[str, Any] = {"features": encoded.recipe}
    if classes is None:
        target = encoding["target"] = {
            "mean": float(y[training].mean()),
            "scale": float(y[training].std()) or 1.0,
        }
        y = ((y - target["mean"]) / target["scale"]).astype(np.float32)
    else:
        encoding["classes"] = classes
    rows = Rows({"0": encoded.features.astype(np.float32)}, y)
    federation = _federation(Path(labelled.table.name).name, roster, names, rows, split, encoding)
    identity = hashlib.sha256(
        pd.util.hash_pandas_object(labelled.table.cells, index=False).to_numpy()
    ).hexdigest()
    return replace(federation, description=federation.description + encoded.remarks, identity=identity)


def _federation(
    title: str, roster: Roster, names: list[str], rows: Rows, split: Split, encoding: dict[str, Any]
) -> Federation:
    outputs = len(encoding["classes"]) if "classes" in encoding else 1
    task = f"{outputs:,} classes" if "classes" in encoding else "regression"
    description = (
        f"{title}: {roster.counts.sum():,} rows ({roster.held_out_rows['test']:,} held out), "
        f"{rows.x.shape[1]:,} features, {task}, {roster.clients:,} clients"
    )
    return Federation(roster, names, rows, split, outputs, description, encoding)


def _targets(labelled: Labelled) -> tuple[np.ndarray, list[int | str] | None]:
    """Return each row's class and the classes' names, or else its number to regress and `None`."""
    if "target" not in labelled.roles:
        return labelled.labels()
    column = labelled.roles["target"]
    if (values := labelled.table.numbers(column)) is None:
        raise SettingError("data.target", f"{column} holds text; to predict a class, name it as label.")
    labelled.table.refuse(column, np.isnan(values), "every row needs a target. Fill it in or remove the row.")
    return values, None


def _partition(y: np.ndarray, data: FederationData, rng: np.random.Generator) -> np.ndarray:
    """Choose each row's client: at random, or with each class shared out in Dirichlet proportions."""
    clients = data.clients or _DEFAULT_CLIENTS
    if clients >= len(y):
        raise SettingError("data.clients", f"{clients:,} clients need more than {len(y):,} rows; use fewer.")
    order = rng.permutation(len(y))
    owners = np.empty(len(y), np.int64)
    owners[order] = np.arange(len(y)) % clients
    if data.dirichlet is not None:
        groups = y if data.target is None else y.argsort(kind="stable").argsort() * _TARGET_BINS // len(y)
        rest = order[clients:]  # every client keeps its first row, so that none is empty
        for group in np.unique(groups):
            rows = rest[groups[rest] == group]
            owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet(np.full(clients, data.dirichlet)))
    return owners


def _shards(owners: np.ndarray, data: FederationData, seed: int, rng: np.random.Generator) -> list[Shard]:
    if data.version == 1:
        return [Shard(*parts) for parts in split_table_as_released(owners, data, rng)]
    splitter = Splitter(data, seed)
    by_client = np.split(owners.argsort(kind="stable"), np.bincount(owners).cumsum()[:-1])
    return [split_client(splitter, client, {"train": rows}) for client, rows in enumerate(by_client)]


def _with_truths_as_digits(table: Table, label: str | None) -> Table:
    """Write true and false as 1 and 0, as other clients' files may: in labels, and where no other word is."""
    cells = table.cells.copy(deep=False)
    for name in cells:
        if pd.api.types.is_numeric_dtype(cells[name]) and cells[name].dtype != bool:
            continue
        text = table.texts(name).str.lower()
        is_truth = text.isin(_TRUTHS)
        if is_truth.any() and (name == label or text[~is_truth].str.fullmatch(r"([01](\.0*)?)?").all()):
            cells[name] = cells[name].astype("string[pyarrow]").mask(is_truth, text.replace(_TRUTHS))
    return replace(table, cells=cells)


def _require_one_spelling(classes: list[int | str], data: FederationData) -> None:
    """Refuse labels that different files seem to spell in different ways, such as yes, Yes and 1."""
    names = {str(name).lower(): name for name in classes}
    twins: Any = lookalikes(classes)
    for words in ({"yes", "no"}, {"y", "n"}, {"t", "f"}):
        if names.keys() >= words | {"0", "1"}:
            twins = (names[max(words)], "1")
    if twins and data.version > 1:
        problem = (
            f"{data.label} has both {twins[0]!r} and {twins[1]!r}. Spell each class alike in every file."
        )
        raise SettingError("data.label", problem)


class _Survey:
    """Fits the encoding to tables that come one after another. A column's first values decide its type."""

    def __init__(self) -> None:
        self.missing = 0
        self._features = FieldSurvey(from_file=True, max_categories=None)
        self._target = FieldSurvey()
        self._inputs: list[str] = []
        self._texts: dict[str, set[str]] = {}
        self._numbers: set[str] = set()
        self._with_gaps: set[str] = set()
        self._labels: Table | None = None  # a row for each label, since all decide whether they are numbers

    def add(self, labelled: Labelled, training: np.ndarray) -> None:
        """Take in a table. Means and scales come from the rows in the mask `training` alone."""
        table = labelled.table
        self._inputs = self._inputs or labelled.features()
        for name in self._inputs:
            self._add_feature(table, name, name in labelled.categorical, training)
        if "target" in labelled.roles:
            self._target.add("target", pd.Series(_targets(labelled)[0][training]))
            return
        column = labelled.roles["label"]
        labels = table.distinct(column)
        if self._labels is not None:
            labels = replace(labels, cells=pd.concat([self._labels.cells, labels.cells])).distinct(column)
        self._labels = labels
        if len(labels.cells) > _MAX_CLASSES:
            self._classes()

    def encoding(self, *, standardize: bool) -> dict[str, Any]:
        """Return the content of `encoding.json`."""
        for name in self._with_gaps - self._numbers:
            self._features.add(name, pd.Series([""]) if name in self._texts else pd.Series([np.nan]))
        recipe = self._features.encoding(standardize=standardize, constant=False).recipe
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
