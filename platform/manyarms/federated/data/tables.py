"""A federation from a table: its rows dealt to clients, or split by a column."""

from pathlib import Path
from typing import Any

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data.federation import Federation, Shard, Split, client_names, validation_rows
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms.tables.labelled import Labelled

_DEFAULT_CLIENTS = 30
_TARGET_BINS = 10


def from_table(data: FederationData, seed: int) -> Federation:
    """The clients are those of the `client` column. Without one, the rows are partitioned at random."""
    labelled = Labelled.load(data, {"label": data.label, "target": data.target, "client": data.client})
    if data.client is None:
        return from_labelled(labelled, data, seed, None)
    owners, values = labelled.table.classes(labelled.roles["client"])
    return from_labelled(labelled, data, seed, (owners, list(map(str, values))))


def from_labelled(
    labelled: Labelled, data: FederationData, seed: int, clients: tuple[np.ndarray, list[str]] | None
) -> Federation:
    """`clients` is each row's client and the clients' names, where those are known."""
    y, classes = labelled.labels() if data.target is None else (targets_of(labelled), None)
    rng = Stream.SPLIT.rng(seed)
    if clients is None:
        owners = _partition(y, classes is not None, data, rng)
        names = client_names(owners.max() + 1)
    else:
        owners, names = clients
    split = Split.of(_shards(owners, data, rng), data, seed)
    training = split.pooled.training

    encoded = labelled.encode(fitted_on=training)
    encoding: dict[str, Any] = {"features": encoded.recipe, "classes": classes}
    scale = 1.0
    if classes is None:
        mean = float(y[training].mean())
        scale = float(y[training].std()) or 1.0
        y = ((y - mean) / scale).astype(np.float32)
        encoding = {"features": encoded.recipe, "target": {"mean": mean, "scale": scale}}
    task = "regression" if classes is None else f"{len(classes):,} classes"
    description = (
        f"{Path(labelled.table.name).name}: {len(y):,} rows ({len(split.pooled.test):,} held out), "
        f"{encoded.features.shape[1]:,} features, {task}, {split.clients:,} clients{encoded.remarks}"
    )
    x = encoded.features.astype(np.float32)
    outputs = 1 if classes is None else len(classes)
    return Federation({"0": x}, y, outputs, split, names, encoding, description, scale)


def targets_of(labelled: Labelled) -> np.ndarray:
    """Each row's number to regress."""
    column = labelled.roles["target"]
    values = labelled.table.numbers(column)
    if values is None:
        raise SettingError("data.target", f"{column} holds text; to predict a class, name it as label.")
    labelled.table.refuse(column, np.isnan(values), "every row needs a target. Fill it in or remove the row.")
    return values


def _partition(
    y: np.ndarray, are_classes: bool, data: FederationData, rng: np.random.Generator
) -> np.ndarray:
    """Each row's client: at random, or with each class shared out in Dirichlet proportions."""
    clients = data.clients or _DEFAULT_CLIENTS
    if clients >= len(y):
        raise SettingError("data.clients", f"{clients:,} clients need more than {len(y):,} rows; use fewer.")
    order = rng.permutation(len(y))
    owners = np.empty(len(y), np.int64)
    owners[order] = np.arange(len(y)) % clients
    if data.dirichlet is not None:
        groups = y if are_classes else y.argsort(kind="stable").argsort() * _TARGET_BINS // len(y)
        rest = order[clients:]  # every client keeps its first row, so that none is empty
        for group in np.unique(groups):
            rows = rest[groups[rest] == group]
            owners[rows] = rng.choice(clients, len(rows), p=rng.dirichlet(np.full(clients, data.dirichlet)))
    return owners


def _shards(owners: np.ndarray, data: FederationData, rng: np.random.Generator) -> list[Shard]:
    """Test rows are drawn from the whole table, so that even clients with a row or two have their share."""
    order = rng.permutation(len(owners))
    firsts = np.unique(owners[order], return_index=True)[1]
    spare = np.delete(order, firsts)  # every client keeps a row to train on
    if not len(spare):
        raise SettingError("data.client", "every client has a single row, which leaves none to test on.")
    is_test = np.zeros(len(owners), bool)
    is_test[rng.permutation(spare)[: max(1, round(data.test_fraction * len(owners)))]] = True
    shards = []
    for rows in np.split(order[owners[order].argsort(kind="stable")], np.cumsum(np.bincount(owners))[:-1]):
        kept = rows[~is_test[rows]]
        validation = validation_rows(len(kept), data)
        shards.append(Shard(kept[validation:], kept[:validation], rows[is_test[rows]]))
    return shards
