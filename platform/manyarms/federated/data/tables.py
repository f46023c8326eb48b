"""Building a federation from tables: one table split among clients, or a folder of clients' files."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms.core.migrations.v2.federated import split_table_as_released
from manyarms.errors import SettingError, did_you_mean
from manyarms.federated.data.encoding import (
    Refit,
    Survey,
    encoded_rows,
    first_rows,
    fit_encoding,
    require_one_spelling,
    targets_of,
)
from manyarms.federated.data.federation import (
    Federation,
    Roster,
    Rows,
    Shard,
    Split,
    Splitter,
    client_names,
    row_counts,
    split_client,
)
from manyarms.federated.data.folders import KEY, ClientFiles, columns_named
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms.tables.files import digest
from manyarms.tables.labelled import Labelled, encoding_remarks
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table, find_name

_DEFAULT_CLIENTS = 30
_TARGET_BINS = 10
_FILES_AT_ONCE = 256
_BYTES_AT_ONCE = 2**22
_TRUTHS = {"true": "1", "false": "0"}


def from_table(data: FederationData, seed: int, refit: Refit | None) -> Federation:
    """Build a federation with a client for each value of the `client` column, or else split at random."""
    labelled = Labelled.load(data, {"label": data.label, "target": data.target, "client": data.client})
    rng = Stream.SPLIT.rng(seed)
    if data.client is None:
        owners = _partition(targets_of(labelled)[0], data, rng)
        names = client_names(owners.max() + 1)
    else:
        owners, values = labelled.table.classes(labelled.roles["client"])
        names = list(map(str, values))
    if len(names) == len(owners):
        raise SettingError("data.client", "every client has a single row, which leaves none to test on.")
    return _in_memory(labelled, _shards(owners, data, seed, rng), names, data, seed, refit)


def from_tables(
    files: ClientFiles, data: FederationData, seed: int, refit: Refit | None, *, lazy: bool
) -> Federation:
    """Read a folder's tables under one encoding, which is fitted to their training rows."""
    if data.label is None and data.target is None:
        raise SettingError("data", "name the column to predict, as label or as target.")
    first = read_table(next(files.paths(0))[1], data.sheet)
    columns = list(first.cells.columns.difference(list(columns_named(first, data.drop).values()), sort=False))
    source = TableSource(files, data, seed, columns)
    if lazy:
        federation = source.survey(refit)
    else:
        labelled, shards = source.read(range(len(files.names)))
        if data.version == 1:
            owners = np.repeat(range(len(shards)), np.sum(row_counts(shards), axis=1))
            shards = _shards(owners, data, seed, Stream.SPLIT.rng(seed))
        federation = _in_memory(labelled, shards, files.names, data, seed, refit)
    for name in set(data.drop) - source.dropped:
        raise SettingError("data.drop", f"no file has a column {name}. {did_you_mean(name, columns)}")
    if data.version > 1:
        require_one_spelling(federation.encoding, data.label)
    return federation


@dataclass
class TableSource:
    """A `ClientSource` for a folder of tables.

    Attributes:
        files: Each client's files.
        data: The settings.
        seed: Decides the split.
        columns: The columns that every file must have.
        encoding: As in `encoding.json`. It is empty until `survey` has fitted it.
        dropped: The names in `data.drop` that some file has had so far.
        with_words: The columns in which some file has had another value than true, false, 1 or 0.
    """

    files: ClientFiles
    data: FederationData
    seed: int
    columns: list[str]
    encoding: dict[str, Any] = field(default_factory=dict)
    dropped: set[str] = field(default_factory=set)
    with_words: set[str] = field(default_factory=set)
    key: str = KEY

    def load(self, clients: list[int]) -> tuple[Rows, list[Shard]]:
        labelled, shards = self.read(clients)
        return encoded_rows(labelled, self.encoding), shards

    def read(self, clients: Sequence[int]) -> tuple[Labelled, list[Shard]]:
        """Read these clients' files into one table, and return it with each client's split of its rows."""
        data = self.data
        table, numbers, dropped = self.files.read_tables(clients, data.sheet, self.columns, data.drop)
        self.dropped |= dropped
        if data.version > 1:
            table = self._with_truths_as_digits(table)
        splitter = Splitter.of(data, self.seed, of_tables=True)
        shards = [split_client(splitter, *pair) for pair in zip(clients, numbers, strict=True)]
        undropped = data.model_copy(update={"drop": []})
        return Labelled.load(undropped, {"label": data.label, "target": data.target}, table), shards

    def survey(self, refit: Refit | None) -> Federation:
        """Read, check and count every table, some at a time, and fit the encoding."""
        counts = np.zeros((len(self.files.names), 3), np.int64)
        unseen = Roster.of(counts, self.data, self.seed).unseen
        survey = Survey()
        hashed = hashlib.sha256()
        for clients in self._groups(range(len(self.files.names))):
            labelled, shards = self.read(clients)
            counts[clients] = row_counts(shards)
            training = np.zeros(len(labelled.table.cells), bool)
            for client, shard in zip(clients, shards, strict=True):
                training[shard.training] = client not in unseen
                hashed.update("".join(digest(path) for _, path in self.files.paths(client)).encode())
            survey.add(labelled, training)
        self.encoding = survey.encoding(labelled)
        if refit is not None:
            self.encoding = refit(self.encoding, self._training_rows)
        roster = Roster.of(counts, self.data, self.seed)
        rows, shards = self.load([int(counts[:, 1].astype(bool).argmax())])
        federation = _federation(
            self.files.folder.name,
            roster,
            self.files.names,
            rows,
            Split.of(shards),
            self.encoding,
            survey.missing,
        )
        return replace(federation, source=self, source_digest=hashed.hexdigest(), identity=hashed.hexdigest())

    def _with_truths_as_digits(self, table: Table) -> Table:
        """Replace true and false by 1 and 0, which other files may use for the same values.

        This applies to the label column, and to any column that holds no other words.
        """
        label = find_name(self.data.label or "", list(table.cells))
        cells = table.cells.copy(deep=False)
        for name in cells.columns.difference(list(self.with_words)):
            if pd.api.types.is_numeric_dtype(cells[name]) and cells[name].dtype != bool:
                continue
            text = table.texts(name).str.lower()
            is_truth = text.isin(_TRUTHS)
            if name != label and not text[~is_truth].str.fullmatch(r"([01](\.0*)?)?").all():
                self.with_words.add(name)
            elif is_truth.any():
                cells[name] = cells[name].astype("string[pyarrow]").mask(is_truth, text.replace(_TRUTHS))
        return replace(table, cells=cells)

    def _training_rows(self, clients: list[int], most: int) -> pd.DataFrame:
        parts = [first_rows(*self.read(some), self.encoding, some, most) for some in self._groups(clients)]
        return pd.concat(parts)

    def _groups(self, clients: Sequence[int]) -> Iterator[list[int]]:
        """Yield these clients in groups whose files are small enough to read together."""
        group: list[int] = []
        size = 0
        for client in clients:
            group.append(client)
            size += sum(path.stat().st_size for _, path in self.files.paths(client))
            if len(group) == _FILES_AT_ONCE or size >= _BYTES_AT_ONCE or client == clients[-1]:
                yield group
                group = []
                size = 0


def _in_memory(
    labelled: Labelled,
    shards: list[Shard],
    names: list[str],
    data: FederationData,
    seed: int,
    refit: Refit | None,
) -> Federation:
    """Encode a table that holds all clients' rows."""
    roster = Roster.of(row_counts(shards), data, seed)
    split = Split.of(shards, roster.unseen)
    exact, missing = fit_encoding(labelled, split.pooled.training)

    def training_rows(clients: list[int], most: int) -> pd.DataFrame:
        return first_rows(labelled, [shards[client] for client in clients], exact, clients, most)

    encoding = exact if refit is None else refit(exact, training_rows)
    rows = encoded_rows(labelled, encoding)
    federation = _federation(Path(labelled.table.name).name, roster, names, rows, split, encoding, missing)
    cells = pd.util.hash_pandas_object(labelled.table.cells, index=False)
    return replace(federation, identity=hashlib.sha256(cells.to_numpy()).hexdigest())


def _federation(
    title: str,
    roster: Roster,
    names: list[str],
    rows: Rows,
    split: Split,
    encoding: dict[str, Any],
    missing: int,
) -> Federation:
    outputs = len(encoding["classes"]) if "classes" in encoding else 1
    task = f"{outputs:,} classes" if "classes" in encoding else "regression"
    description = (
        f"{title}: {roster.counts.sum():,} rows ({roster.held_out_rows['test']:,} held out), "
        f"{rows.x.shape[1]:,} features, {task}, {roster.clients:,} clients"
    ) + encoding_remarks(encoding["features"], missing)
    return Federation(roster, names, rows, split, outputs, description, encoding)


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
