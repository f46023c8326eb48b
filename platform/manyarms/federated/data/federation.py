"""All clients' rows, and which of them each client trains, validates and is tested on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data.columns import Column, Ragged, values_of
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms.tables.labelled import digest


class Shard(NamedTuple):
    """One client's row numbers."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @classmethod
    def by_position(cls, rows: np.ndarray, data: FederationData) -> Self:
        """The first rows train, the next validate and the last are the test. One at least trains."""
        kept = max(1, len(rows) - round(data.test_fraction * len(rows)))
        training = kept - validation_rows(kept, data)
        return cls(rows[:training], rows[training:kept], rows[kept:])


def validation_rows(rows: int, data: FederationData) -> int:
    """How many of a client's rows, less the test's, it validates on."""
    return min(rows - 1, int(data.validation_fraction * rows + 1e-9))


def client_names(clients: int) -> list[str]:
    """For clients that come without names."""
    return [f"client_{number}" for number in range(1, clients + 1)]


@dataclass(frozen=True)
class Roster:
    """Which clients there are, and how many rows each has. It is all that the server needs of them."""

    bounds: np.ndarray
    """With all rows end to end, client c's three parts begin at `bounds[3c]`, `[3c + 1]` and `[3c + 2]`."""
    seen: np.ndarray
    unseen: np.ndarray
    """Clients that never train the global model. All their held-out rows are test rows."""

    @staticmethod
    def of_counts(
        counts: np.ndarray, data: FederationData, seed: int, known_unseen: Sequence[int] = ()
    ) -> "Roster":
        """From each client's three counts. `data.unseen_clients` are drawn from those not `known_unseen`."""
        clients = np.arange(len(counts))
        others = np.setdiff1d(clients, known_unseen)
        if data.unseen_clients >= len(others):
            raise SettingError(
                "data.unseen_clients",
                f"it is {data.unseen_clients:,}, but there are {len(others):,} clients.",
            )
        drawn = Stream.UNSEEN.rng(seed).choice(others, data.unseen_clients, replace=False)
        unseen = np.union1d(drawn, known_unseen).astype(np.int64)
        bounds = np.concatenate([[0], counts.cumsum()])
        bounds[3 * unseen + 2] = bounds[3 * unseen + 1]
        return Roster(bounds, np.setdiff1d(clients, unseen), unseen)

    @property
    def clients(self) -> int:
        return len(self.bounds) // 3

    @cached_property
    def counts(self) -> np.ndarray:
        """Each client's training, validation and test rows, as (clients, 3)."""
        return np.diff(self.bounds).reshape(-1, 3)

    @property
    def training_rows(self) -> np.ndarray:
        return self.counts[:, 0]

    @property
    def validation_rows(self) -> np.ndarray:
        return self.counts[:, 1]

    @property
    def held_out_rows(self) -> dict[str, int]:
        """How many rows the global model is measured on, by the name of that measurement."""
        _, validation, test = self.counts[self.seen].sum(axis=0).tolist()
        unseen = {"unseen": int(self.counts[self.unseen, 2].sum())} if len(self.unseen) else {}
        return {"validation": validation, "test": test} | unseen

    @property
    def with_validation(self) -> np.ndarray:
        """The clients that train and have a row to validate on."""
        return self.seen[self.validation_rows[self.seen] > 0]

    @property
    def without_validation(self) -> int:
        """How many clients train without one."""
        return len(self.seen) - len(self.with_validation)


@dataclass(frozen=True)
class Split(Roster):
    """Every client's `Shard`, in arrays that Ray can share among workers."""

    rows: np.ndarray

    @classmethod
    def of(
        cls, shards: Sequence[Shard], data: FederationData, seed: int, known_unseen: Sequence[int] = ()
    ) -> Self:
        """See `Roster.of_counts`."""
        parts = [part for shard in shards for part in shard]
        roster = Roster.of_counts(np.reshape(list(map(len, parts)), (-1, 3)), data, seed, known_unseen)
        return cls(roster.bounds, roster.seen, roster.unseen, np.concatenate(parts))

    @cached_property
    def pooled(self) -> Shard:
        """The rows of all clients but the unseen ones."""
        return self._pool(self.seen)

    @cached_property
    def held_out(self) -> dict[str, np.ndarray]:
        """The rows that the global model is measured on, by the name of that measurement."""
        unseen = {"unseen": self._pool(self.unseen).test} if len(self.unseen) else {}
        return {"validation": self.pooled.validation, "test": self.pooled.test} | unseen

    def shard(self, client: int) -> Shard:
        first, second, third, end = self.bounds[3 * client : 3 * client + 4].tolist()
        return Shard(self.rows[first:second], self.rows[second:third], self.rows[third:end])

    def _pool(self, clients: np.ndarray) -> Shard:
        parts = np.full((self.clients, 3), -1, np.int8)
        parts[clients] = range(3)
        part_of_row = parts.ravel().repeat(self.counts.ravel())
        return Shard(*(self.rows[part_of_row == part] for part in range(3)))


class Dimensions(NamedTuple):
    """What building a model needs to know of the data."""

    features: int
    """The numbers in a row's first input; in one position of it, if its length varies."""
    outputs: int
    tokens: int = 0
    """The size of the vocabulary, if that input is a sequence of whole numbers."""
    step_features: int = 1
    """The numbers in one position of that input."""
    per_position: bool = False
    """Whether each position has a target of its own."""


@dataclass(frozen=True)
class Federation:
    """The rows of all clients, and whose each is."""

    inputs: dict[str, Column]
    """By name, or as `0`, `1` and so on."""
    y: Column  # (rows, ...): classes as int64, or else float32 targets
    outputs: int
    split: Split
    names: list[str]
    """The clients'."""
    encoding: dict[str, Any]
    description: str
    target_scale: float = 1.0
    """What a unit of `y` is in the user's target."""

    @property
    def roster(self) -> Roster:
        """All clients, whether or not their rows are in memory."""
        return self.split

    def load(self, clients: np.ndarray) -> Iterator[tuple["Federation", np.ndarray]]:
        """These clients in order, some at a time: a federation with their rows, and their numbers in it."""
        yield self, clients

    def load_held_out(self, share: slice) -> Iterator[tuple["Federation", dict[str, np.ndarray]]]:
        """One worker's share of `Split.held_out`, some at a time, with a federation that has those rows."""
        yield self, {name: rows[share] for name, rows in self.split.held_out.items()}

    @property
    def classifies(self) -> bool:
        return self.y.dtype.kind == "i"

    @property
    def x(self) -> Column:
        """The first input, and usually the only one."""
        return next(iter(self.inputs.values()))

    @property
    def has_named_inputs(self) -> bool:
        return not next(iter(self.inputs)).isdigit()

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(column, Ragged) for column in (*self.inputs.values(), self.y))

    @property
    def features(self) -> int:
        return math.prod(self.x.shape[2 if isinstance(self.x, Ragged) else 1 :])

    @cached_property
    def dimensions(self) -> Dimensions:
        x = self.x
        tokens = len(self.encoding.get("alphabet", ""))
        if not tokens and x.ndim == 2 and x.dtype.kind != "f":
            tokens = int(values_of(x).max()) + 1
        per_position = self.classifies and self.y.ndim == 2
        return Dimensions(self.features, self.outputs, tokens, math.prod(x.shape[2:]), per_position)

    @property
    def fingerprint(self) -> str:
        columns = (*self.inputs.values(), self.y)
        lengths = (column.lengths for column in columns if isinstance(column, Ragged))
        described = np.frombuffer(repr((self.encoding, self.names)).encode(), np.uint8)
        return digest(*map(values_of, columns), *lengths, self.split.rows, self.split.bounds, described)

    def client_mean_rmse(self) -> float:
        """The test error if each client predicted the mean of its own training targets."""
        total = 0.0
        for part, clients in self.load(self.roster.seen):
            for shard in map(part.split.shard, clients.tolist()):
                errors = part.y[shard.test] - part.y[shard.training].mean(axis=0)
                total += float(np.square(errors, dtype=np.float64).sum())
        count = self.roster.held_out_rows["test"] * math.prod(self.y.shape[1:])
        return math.sqrt(total / count) * self.target_scale
