"""Splitting labelled rows into a test set and clients, each with training and validation rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.data.labelled import Labelled, digest
from manyarms.experiment.errors import SettingError
from manyarms.jobs.fedex.settings import FederationData

_DEFAULT_CLIENTS = 30
_TARGET_BINS = 10


@dataclass(frozen=True)
class Federation:
    x: np.ndarray  # (rows, features), float32
    y: np.ndarray  # (rows,): a class, or the standardised target
    classes: list[int | str] | None
    target_scale: float
    rows: np.ndarray
    """Client c trains on `rows[bounds[2c] : bounds[2c + 1]]` and validates on the stretch after that."""
    bounds: np.ndarray
    test: np.ndarray
    encoding: dict[str, Any]
    description: str

    @property
    def clients(self) -> int:
        return len(self.bounds) // 2

    @property
    def outputs(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    @property
    def clients_without_validation(self) -> int:
        return int((np.diff(self.bounds)[1::2] == 0).sum())

    @property
    def fingerprint(self) -> str:
        return digest(
            self.x, self.y, self.rows, self.bounds, np.frombuffer(repr(self.encoding).encode(), np.uint8)
        )

    def rows_of(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        """A client's training rows and its validation rows."""
        start, middle, end = self.bounds[2 * client : 2 * client + 3]
        return self.rows[start:middle], self.rows[middle:end]

    @classmethod
    def load(cls, data: FederationData, seed: int) -> "Federation":
        labelled = Labelled.load(data, {"label": data.label, "target": data.target, "client": data.client})
        y, classes = labelled.labels() if data.target is None else (_targets(labelled), None)
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(0,)))
        if data.client is None:
            owners = _deal(y, classes is not None, data, rng)
        else:
            owners = labelled.table.classes(labelled.roles["client"])[0]
        parts, test = _split(owners, data, rng)
        training = np.concatenate(parts[::2])

        encoded = labelled.encode(fitted_on=training)
        encoding: dict[str, Any] = {"features": encoded.recipe, "classes": classes}
        scale = 1.0
        if classes is None:
            mean, scale = float(y[training].mean()), float(y[training].std()) or 1.0
            y = ((y - mean) / scale).astype(np.float32)
            encoding = {"features": encoded.recipe, "target": {"mean": mean, "scale": scale}}
        task = "regression" if classes is None else f"{len(classes):,} classes"
        description = (
            f"{Path(labelled.table.name).name}: {len(y):,} rows ({len(test):,} held out), "
            f"{encoded.features.shape[1]:,} features, {task}, {len(parts) // 2:,} clients"
        ) + (f", {encoded.missing:,} missing values" if encoded.missing else "")
        bounds = np.cumsum([0, *map(len, parts)])
        x = encoded.features.astype(np.float32)
        return cls(x, y, classes, scale, np.concatenate(parts), bounds, test, encoding, description)


def _targets(labelled: Labelled) -> np.ndarray:
    column = labelled.roles["target"]
    values = labelled.table.numbers(column)
    if values is None:
        raise SettingError("data.target", f"{column} holds text; to predict a class, name it as label.")
    labelled.table.refuse(column, np.isnan(values), "every row needs a target. Fill it in or remove the row.")
    return values


def _deal(y: np.ndarray, are_classes: bool, data: FederationData, rng: np.random.Generator) -> np.ndarray:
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


def _split(
    owners: np.ndarray, data: FederationData, rng: np.random.Generator
) -> tuple[list[np.ndarray], np.ndarray]:
    """Every client's training rows and validation rows in turn, and the test rows."""
    order = rng.permutation(len(owners))
    firsts = np.unique(owners[order], return_index=True)[1]
    spare = np.delete(order, firsts)  # every client keeps a row to train on
    if not len(spare):
        raise SettingError("data.client", "every client has a single row, which leaves none to test on.")
    test = rng.permutation(spare)[: max(1, round(data.test_fraction * len(owners)))]
    kept = order[~np.isin(order, test)]
    kept = kept[owners[kept].argsort(kind="stable")]
    parts = []
    for rows in np.split(kept, np.cumsum(np.bincount(owners[kept]))[:-1]):
        validation = min(len(rows) - 1, int(data.validation_fraction * len(rows) + 1e-9))
        parts += [rows[validation:], rows[:validation]]
    return parts, test
