"""All clients' rows, and which of them each client trains, validates and is tested on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from manyarms.data.labelled import digest
from manyarms.errors import SettingError
from manyarms.jobs.fedex.data.settings import FederationData
from manyarms.jobs.fedex.streams import Stream

IGNORED = -100
"""The target of a padded position, as in torch."""


class Shard(NamedTuple):
    """Row numbers."""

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


def numbered(clients: int) -> list[str]:
    return [f"client_{number}" for number in range(1, clients + 1)]


@dataclass(frozen=True)
class Split:
    rows: np.ndarray
    bounds: np.ndarray
    """Client c's three parts of `rows` begin at `bounds[3c]`, `bounds[3c + 1]` and `bounds[3c + 2]`."""
    seen: np.ndarray
    unseen: np.ndarray
    """Clients that never train the global model. All their held-out rows are test rows."""

    @classmethod
    def of(cls, shards: Sequence[Shard], data: FederationData, seed: int) -> Self:
        if data.unseen_clients >= len(shards):
            raise SettingError(
                "data.unseen_clients",
                f"it is {data.unseen_clients:,}, but there are {len(shards):,} clients.",
            )
        unseen = np.sort(Stream.UNSEEN.rng(seed).choice(len(shards), data.unseen_clients, replace=False))
        parts = [part for shard in shards for part in shard]
        bounds = np.cumsum([0, *map(len, parts)])
        bounds[3 * unseen + 2] = bounds[3 * unseen + 1]
        return cls(np.concatenate(parts), bounds, np.setdiff1d(np.arange(len(shards)), unseen), unseen)

    @property
    def clients(self) -> int:
        return len(self.bounds) // 3

    @property
    def without_validation(self) -> int:
        return int((np.diff(self.bounds)[3 * self.seen + 1] == 0).sum())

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


@dataclass(frozen=True)
class Federation:
    x: np.ndarray  # (rows, ...)
    y: np.ndarray  # (rows, ...): classes as int64, or else float32 targets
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
    def features(self) -> int:
        return self.x[0].size

    @property
    def fingerprint(self) -> str:
        described = np.frombuffer(repr((self.encoding, self.names)).encode(), np.uint8)
        return digest(self.x, self.y, self.split.rows, self.split.bounds, described)

    def client_mean_rmse(self) -> float:
        """The test error if each client predicted the mean of its own training targets."""
        shards = map(self.split.shard, self.split.seen.tolist())
        errors = np.concatenate(
            [self.y[shard.test] - self.y[shard.training].mean(axis=0) for shard in shards]
        )
        return float(np.sqrt(np.square(errors, dtype=np.float64).mean())) * self.target_scale
