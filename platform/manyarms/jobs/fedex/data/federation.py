"""All clients' rows, and which of them each client trains, validates and is tested on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from manyarms.data.labelled import digest
from manyarms.errors import SettingError
from manyarms.jobs.fedex.data.columns import Column, Ragged, values_of
from manyarms.jobs.fedex.data.settings import FederationData
from manyarms.jobs.fedex.streams import Stream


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
class Split:
    """Every client's `Shard`, in two arrays that Ray can share among workers."""

    rows: np.ndarray
    bounds: np.ndarray
    """Client c's three parts of `rows` begin at `bounds[3c]`, `bounds[3c + 1]` and `bounds[3c + 2]`."""
    seen: np.ndarray
    unseen: np.ndarray
    """Clients that never train the global model. All their held-out rows are test rows."""

    @classmethod
    def of(
        cls, shards: Sequence[Shard], data: FederationData, seed: int, known_unseen: Sequence[int] = ()
    ) -> Self:
        """`data.unseen_clients` are drawn from those that are not `known_unseen` already."""
        others = np.setdiff1d(np.arange(len(shards)), known_unseen)
        if data.unseen_clients >= len(others):
            raise SettingError(
                "data.unseen_clients",
                f"it is {data.unseen_clients:,}, but there are {len(others):,} clients.",
            )
        drawn = Stream.UNSEEN.rng(seed).choice(others, data.unseen_clients, replace=False)
        unseen = np.union1d(drawn, known_unseen).astype(np.int64)
        parts = [part for shard in shards for part in shard]
        bounds = np.cumsum([0, *map(len, parts)])
        bounds[3 * unseen + 2] = bounds[3 * unseen + 1]
        return cls(np.concatenate(parts), bounds, np.setdiff1d(np.arange(len(shards)), unseen), unseen)

    @property
    def clients(self) -> int:
        return len(self.bounds) // 3

    @property
    def with_validation(self) -> np.ndarray:
        """The clients that train and have a row to validate on."""
        return self.seen[np.diff(self.bounds)[3 * self.seen + 1] > 0]

    @property
    def without_validation(self) -> int:
        """How many clients train without one."""
        return len(self.seen) - len(self.with_validation)

    @cached_property
    def pooled(self) -> Shard:
        """The rows of all clients but the unseen ones."""
        return self._pool(self.seen.tolist())

    @cached_property
    def held_out(self) -> dict[str, np.ndarray]:
        """The rows that the global model is measured on, by the name of that measurement."""
        unseen = {"unseen": self._pool(self.unseen.tolist()).test} if len(self.unseen) else {}
        return {"validation": self.pooled.validation, "test": self.pooled.test} | unseen

    def shard(self, client: int) -> Shard:
        first, second, third, end = self.bounds[3 * client : 3 * client + 4].tolist()
        return Shard(self.rows[first:second], self.rows[second:third], self.rows[third:end])

    def _pool(self, clients: Iterable[int]) -> Shard:
        return Shard(*map(np.concatenate, zip(*map(self.shard, clients), strict=True)))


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
        shards = map(self.split.shard, self.split.seen.tolist())
        errors = np.concatenate(
            [self.y[shard.test] - self.y[shard.training].mean(axis=0) for shard in shards]
        )
        return float(np.sqrt(np.square(errors, dtype=np.float64).mean())) * self.target_scale
