"""A lazy federation from a dataset for each client: a factory's, or an archive's."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.core.imports import Reference
from manyarms.errors import SettingError
from manyarms.federated.data.clients import RowCollector
from manyarms.federated.data.columns import Ragged, values_of
from manyarms.federated.data.datasets import Examples
from manyarms.federated.data.federation import Roster, Shard, Split, client_names
from manyarms.federated.data.lazy import MAX_CLIENTS, LazyFederation, Rows
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms_models.seeding import CPU, seed_globals, seeded_globals


def from_client_factory(data: FederationData, seed: int, folder: Path) -> LazyFederation:
    """The user's function makes one client at a time."""
    assert data.factory is not None
    assert data.clients is not None
    key = "data.factory"
    if data.clients > MAX_CLIENTS:
        raise SettingError("data.clients", f"a federation may have at most {MAX_CLIENTS:,} clients.")
    make = _ClientFactory(Reference(key, data.factory, folder), data.options, seed)
    return DatasetLoader(make, client_names(data.clients), data, seed, key).survey(data.factory)


@dataclass(frozen=True)
class DatasetLoader:
    """A `ClientLoader` for datasets of any form that `read_examples` takes.

    Attributes:
        dataset: Gives the dataset of a client's number.
        names: The clients'.
        data: The settings.
        seed: With a client's number, it seeds the global generators and splits that client's rows.
        key: The setting to blame in errors.
    """

    dataset: Callable[[int], Any]
    names: list[str]
    data: FederationData
    seed: int
    key: str

    def load(self, clients: list[int]) -> Rows:
        rows, shards = self.collect(clients)
        return Rows(*rows.columns(), shards)

    def collect(self, clients: list[int]) -> tuple[RowCollector, list[Shard]]:
        """Read these clients."""
        rows = RowCollector(self.key, self.data)
        with seeded_globals(self.seed):
            return rows, [self._add(rows, client) for client in clients]

    def survey(self, source: str) -> LazyFederation:
        """Read, check and count every client, and keep only the few that are extreme in some way."""
        first = self.collect([0])[0].parts
        if _digest(first) != _digest(self.collect([0])[0].parts):
            raise SettingError(
                self.key,
                f"it gave different rows for {self.names[0]} when called again. Seed it by client and seed.",
            )
        counts = np.empty((len(self.names), 3), np.int64)
        hashed = hashlib.sha256()
        extremes: dict[tuple[str, str], tuple[float, int]] = {}
        with seeded_globals(self.seed):
            for client in range(len(self.names)):
                rows = RowCollector(self.key, self.data, like=first[0])
                counts[client] = list(map(len, self._add(rows, client)))
                hashed.update(_digest(rows.parts))
                for trait, value in _traits(rows.parts):
                    if trait not in extremes or value > extremes[trait][0]:
                        extremes[trait] = (value, client)
        roster = Roster.of_counts(counts, self.data, self.seed)
        hashed.update(roster.bounds.tobytes())

        validating = int(counts[:, 1].astype(bool).argmax())
        rows, shards = self.collect(sorted({validating, *(client for _, client in extremes.values())}))
        split = Split.of(shards, self.data.model_copy(update={"unseen_clients": 0}), self.seed)
        sample = rows.federation(split, self.names, source, int(counts.sum()))
        return LazyFederation(**vars(sample), everyone=roster, loader=self, digest=hashed.hexdigest())

    def _add(self, rows: RowCollector, client: int) -> Shard:
        rng = Stream.SPLIT.rng(self.seed, client)
        seed_globals(int(rng.integers(2**63)), CPU)
        return rows.add_client(self.names[client], self.dataset(client), rng)


class _ClientFactory:
    """The user's function, which each process finds for itself, once."""

    def __init__(self, reference: Reference, options: dict[str, Any], seed: int) -> None:
        self._arguments = (reference, options, seed)

    def __call__(self, client: int) -> Any:
        return self._function(client=client)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ClientFactory, self._arguments

    @cached_property
    def _function(self) -> Callable[..., Any]:
        reference, options, seed = self._arguments
        function = reference.load()
        signature = inspect.signature(function)
        given = ({"seed": seed} if "seed" in signature.parameters else {}) | options
        try:
            signature.bind(client=0, **given)
        except TypeError as error:
            raise SettingError(
                reference.key,
                f"it takes {signature}. Beside data.clients it makes one client, and is called with that "
                f"one's number as client, and with data.options, so: {error}.",
            ) from None
        return partial(function, **given)


def _digest(parts: list[Examples]) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        for column in (*part.inputs.values(), part.targets):
            hashed.update(values_of(column).tobytes())
            if isinstance(column, Ragged):
                hashed.update(column.lengths.tobytes())
    return hashed.digest()


def _traits(parts: list[Examples]) -> Iterator[tuple[tuple[str, str], float]]:
    """How far a client goes in each way that the model, or the form of the columns, must allow for."""
    for part in parts:
        for name, column in (part.inputs | {"": part.targets}).items():
            values = values_of(column)
            is_float = values.dtype.kind == "f"
            yield (name, values.dtype.str), 0
            if column.ndim > 1:
                yield (name, "longest"), column.shape[1]
                yield (
                    (name, "shortest"),
                    -(column.lengths.min() if isinstance(column, Ragged) else column.shape[1]),
                )
            if values.size and not (name and is_float):  # tokens or targets
                yield (name, "highest"), float(values.max())
                yield (name, "lowest"), -float(values.min())
                yield (name, "fractional"), float(is_float and (values % 1).any())
