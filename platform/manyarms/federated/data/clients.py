"""A federation from a dataset for each client, such as the user's own function gives."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.core.imports import Reference
from manyarms.errors import InputError, SettingError, did_you_mean
from manyarms.federated.data.columns import IGNORED, Column, Ragged, concatenate, first_non_finite, values_of
from manyarms.federated.data.datasets import TARGET_NAMES, Examples, read_examples
from manyarms.federated.data.federation import Federation, Shard, Split, client_names, validation_rows
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms_models.seeding import seeded_globals

PARTS = ("train", "validation", "test")
_MAX_CLASSES = 2**20


def from_factory(data: FederationData, seed: int, folder: Path) -> Federation:
    """Call the user's function, and read each dataset that it gives."""
    assert data.factory is not None
    key = "data.factory"
    with seeded_globals(seed):
        clients = Reference(key, data.factory, folder).call(data.options, "data.options", seed=seed)
        if isinstance(clients, str) or not isinstance(clients, Iterable):
            raise SettingError(key, f"it gave a {type(clients).__name__}, not a list or a dict of datasets.")
        if not isinstance(clients, Mapping):
            datasets = list(clients)
            clients = dict(zip(client_names(len(datasets)), datasets, strict=True))
        return from_clients(clients, data, seed, key=key, source=data.factory)


def from_clients(
    clients: Mapping[Any, Any],
    data: FederationData,
    seed: int,
    *,
    key: str,
    source: str,
    unseen: Collection[str] = (),
) -> Federation:
    """Read every dataset once, whole. Targets of an integer type are classes.

    Args:
        clients: By name, a dataset, or a dict of datasets under the names in `PARTS`.
        data: The settings.
        seed: Decides the split of what comes unsplit.
        key: The setting to blame in errors.
        source: What to call the data in its description.
        unseen: The clients that must never train the global model.
    """
    rng = Stream.SPLIT.rng(seed)
    rows = RowCollector(key, data)
    shards = [rows.add_client(str(name), dataset, rng) for name, dataset in clients.items()]
    if not shards:
        raise SettingError(key, "it gave no client.")
    names = list(map(str, clients))
    split = Split.of(shards, data, seed, [number for number, name in enumerate(names) if name in unseen])
    return rows.federation(split, names, source)


def as_classes(y: Column, key: str) -> tuple[Column, int]:
    """Targets as class numbers, and how many classes there are."""
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        y = y[:, 0]
    values = values_of(y)
    valid = ((values >= 0) | (values == IGNORED) & (y.ndim > 1)) & (values % 1 == 0)
    if not valid.all() or values.max() >= _MAX_CLASSES:
        raise SettingError(
            key,
            f"its targets run from {values.min()} to {values.max()}. "
            "Number classes from 0, or give floats to regress.",
        )
    whole = values.astype(np.int64)
    return Ragged(whole, y.lengths, IGNORED) if isinstance(y, Ragged) else whole, max(
        2, int(values.max()) + 1
    )


def _targets(y: Column, data: FederationData, key: str) -> tuple[Column, int]:
    if data.label is not None or (y.dtype.kind != "f" and data.target is None):
        return as_classes(y, key)
    if isinstance(y, Ragged):
        raise SettingError(key, "its float targets differ in length; only classes may. Pad them yourself.")
    return y.astype(np.float32, copy=False), y[0].size


class RowCollector:
    """The datasets read so far. They must all be like the first, or like `like` if that is given."""

    def __init__(self, key: str, data: FederationData, like: Examples | None = None) -> None:
        self.key = key
        self.parts: list[Examples] = []
        self._data = data
        self._first = like
        self._count = 0

    def add_client(self, name: str, dataset: Any, rng: np.random.Generator) -> Shard:
        """Read a client's dataset, or its dict of them, and split what comes unsplit."""
        data = self._data
        targets = (*TARGET_NAMES, str(data.label or data.target).lower())
        has_parts = isinstance(dataset, Mapping) and not any(str(key).lower() in targets for key in dataset)
        given = dataset if has_parts else {"train": dataset}
        for part in given.keys() - set(PARTS):
            advice = (
                f"{did_you_mean(str(part), PARTS)} If it is a column, name the one to predict as data.label."
            )
            raise SettingError(self.key, f"{name} has a part named {part}. {advice}")
        parts = {part: self._add(name, given[part]) for part in PARTS if part in given}
        if not len(training := rng.permutation(parts.get("train", 0))):
            raise SettingError(self.key, f"{name} has no rows to train on. Leave that client out.")
        if "test" not in parts:
            kept = len(training) - len(Shard.by_position(training, data).test)
            parts["test"] = training[kept:]
            training = training[:kept]
        if "validation" not in parts:
            kept = len(training) - validation_rows(len(training), data)
            parts["validation"] = training[kept:]
            training = training[:kept]
        return Shard(training, parts["validation"], parts["test"])

    def columns(self) -> tuple[dict[str, Column], Column]:
        """The inputs and the targets of all rows."""
        inputs = {
            name: concatenate([part.inputs[name] for part in self.parts]) for name in self.parts[0].inputs
        }
        return inputs, concatenate([part.targets for part in self.parts])

    def federation(self, split: Split, names: list[str], source: str, rows: int | None = None) -> Federation:
        """Its description calls it `source`, and counts `rows` if there are more than have been read."""
        inputs, targets = self.columns()
        y, outputs = _targets(targets, self._data, self.key)
        shapes = " and ".join(_shape(column) for column in inputs.values())
        task = "regression" if y.dtype.kind == "f" else f"{outputs:,} classes"
        description = f"{source}: {rows or len(y):,} rows of shape {shapes}, {task}, {len(names):,} clients"
        if texts := self.parts[0].text_fields:
            description += f"; text left out: {', '.join(texts)}"
        return Federation(inputs, y, outputs, split, names, {}, description)

    def _add(self, client: str, dataset: Any) -> np.ndarray:
        """Read a dataset, and give the numbers of its rows."""
        try:
            part = read_examples(dataset, self._data)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise SettingError(
                self.key,
                f"{client} must be a tuple or dict of arrays, or a dataset of such rows: {error}",
            ) from None
        if count := len(part.targets):
            if isinstance(y := part.targets, np.ndarray) and y.dtype.kind != "f" and y.shape[1:] == (1,):
                part = replace(part, targets=y[:, 0])
            self._check(client, part)
            self.parts.append(part)
            self._count += count
        return np.arange(self._count - count, self._count)

    def _check(self, client: str, part: Examples) -> None:
        for role, column in (*(("input", each) for each in part.inputs.values()), ("target", part.targets)):
            if (row := first_non_finite(column)) is not None:
                raise SettingError(self.key, f"{client}, example {row}: its {role} is not finite.")
        first = self._first = self._first or part
        if not (
            part.inputs.keys() == first.inputs.keys()
            and all(_alike(column, first.inputs[name]) for name, column in part.inputs.items())
            and _alike(part.targets, first.targets)
        ):
            raise SettingError(
                self.key, f"{client} has {_layout(part)}, but the first client has {_layout(first)}."
            )


def _alike(one: Column, other: Column) -> bool:
    """Sequences may differ in length. Vectors of floats, each client's of one width, are no sequences."""
    if (one.dtype.kind == "f") != (other.dtype.kind == "f") or one.ndim != other.ndim:
        return False
    ragged = isinstance(one, Ragged) or isinstance(other, Ragged)
    fixed_from = 2 if ragged or one.dtype.kind != "f" or one.ndim == 3 else 1
    return one.shape[fixed_from:] == other.shape[fixed_from:]


def _shape(column: Column) -> str:
    if isinstance(column, Ragged):
        lengths = f"{column.lengths.min()} to {column.lengths.max()}"
        return f"({', '.join([lengths, *map(str, column.shape[2:])])})"
    return str(column.shape[1:])


def _layout(part: Examples) -> str:
    inputs = (
        f"{column.dtype} {'inputs' if name.isdigit() else name} of shape {_shape(column)}"
        for name, column in part.inputs.items()
    )
    return f"{', '.join(inputs)} and {part.targets.dtype} targets of shape {_shape(part.targets)}"
