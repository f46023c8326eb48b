"""A federation: which clients there are, how their rows are split, and where the rows come from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from manyarms.core.migrations.v2.federated import ReleasedSplitter
from manyarms.errors import SettingError
from manyarms.federated.data.columns import Column, Ragged, as_classes, side_by_side, values_of
from manyarms.federated.data.settings import FederationData
from manyarms.federated.streams import Stream
from manyarms.tables.labelled import digest

_CLIENTS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**24
_IRRATIONALS = ((math.sqrt(5) - 1) / 2, math.sqrt(2) - 1)


class Shard(NamedTuple):
    """One client's row numbers."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Splitter:
    """Splits a client's rows. The result depends only on the seed, the client's number and its row count.

    A share such as 0.4 rows is rounded up for 40% of the clients, so small clients are tested too.
    """

    def __init__(self, data: FederationData, seed: int) -> None:
        self._data = data
        self._seed = seed
        self._offsets = Stream.SPLIT.rng(seed).random(2).tolist()

    @classmethod
    def of(cls, data: FederationData, seed: int, *, of_tables: bool = False) -> "Splitter | ReleasedSplitter":
        """Return the splitter of the run's `data.version`."""
        return cls(data, seed) if data.version > 1 else ReleasedSplitter(data, seed, of_tables)

    def shuffled(self, client: int, rows: np.ndarray) -> np.ndarray:
        """Return the rows in the client's random order."""
        return Stream.SPLIT.rng(self._seed, client).permutation(rows)

    def held_out(self, client: int, rows: int, *, needs_test: bool) -> tuple[int, int]:
        """Return a client's numbers of validation and test rows. At least one row is left for training."""
        # The multiples of an irrational number cover [0, 1) evenly, so the totals are nearly exact.
        first, second = ((a + client * b) % 1 for a, b in zip(self._offsets, _IRRATIONALS, strict=True))
        test = min(rows - 1, int(self._data.test_fraction * rows + first)) if needs_test else 0
        share = self._data.validation_fraction * (rows - test)
        return min(rows - test - 1, int(share + 1e-9) or int(share + second)), test


def split_client(
    splitter: Splitter | ReleasedSplitter, client: int, parts: dict[str, np.ndarray], *, shuffle: bool = True
) -> Shard:
    """Split a client's row numbers. Whichever of `validation` and `test` is missing comes out of `train`."""
    rows = splitter.shuffled(client, parts["train"]) if shuffle else parts["train"]
    validation, test = splitter.held_out(client, len(rows), needs_test="test" not in parts)
    kept = len(rows) - test
    training = kept if "validation" in parts else kept - validation
    return Shard(
        rows[:training], parts.get("validation", rows[training:kept]), parts.get("test", rows[kept:])
    )


def client_names(clients: int) -> list[str]:
    """Name clients that come without names."""
    return [f"client_{number}" for number in range(1, clients + 1)]


@dataclass(frozen=True)
class Roster:
    """The clients and their row counts, which is all that the server needs to know about them."""

    counts: np.ndarray  # (clients, 3): the training, validation and test rows
    seen: np.ndarray
    unseen: np.ndarray
    """Clients that never train the global model. All their held-out rows are test rows."""

    @classmethod
    def of(cls, counts: Any, data: FederationData, seed: int, known_unseen: Sequence[int] = ()) -> Self:
        """Build a roster from the clients' row counts, and draw `data.unseen_clients` more unseen ones."""
        counts = np.array(counts, np.int64).reshape(-1, 3)
        clients = np.arange(len(counts))
        others = np.setdiff1d(clients, known_unseen)
        if data.unseen_clients >= len(others):
            problem = f"it is {data.unseen_clients:,}, but there are {len(others):,} clients."
            raise SettingError("data.unseen_clients", problem)
        drawn = Stream.UNSEEN.rng(seed).choice(others, data.unseen_clients, replace=False)
        unseen = np.union1d(drawn, known_unseen).astype(np.int64)
        counts[unseen, 2] += counts[unseen, 1]
        counts[unseen, 1] = 0
        return cls(counts, np.setdiff1d(clients, unseen), unseen)

    @property
    def clients(self) -> int:
        return len(self.counts)

    @property
    def training_rows(self) -> np.ndarray:
        return self.counts[:, 0]

    @property
    def validation_rows(self) -> np.ndarray:
        return self.counts[:, 1]

    @property
    def held_out_rows(self) -> dict[str, int]:
        """The number of held-out rows in each set: `validation`, `test` and, if there is one, `unseen`."""
        _, validation, test = self.counts[self.seen].sum(axis=0).tolist()
        unseen = {"unseen": int(self.counts[self.unseen, 2].sum())} if len(self.unseen) else {}
        return {"validation": validation, "test": test} | unseen

    @property
    def with_validation(self) -> np.ndarray:
        """The clients that train and have a row to validate on."""
        return self.seen[self.validation_rows[self.seen] > 0]


@dataclass(frozen=True)
class Split:
    """Several clients' shards, in a few arrays that Ray can share among workers."""

    order: np.ndarray
    """All the shards' row numbers, end to end."""
    bounds: np.ndarray
    """In `order`, client c's parts begin at `bounds[3c]`, `[3c + 1]` and `[3c + 2]`."""
    is_unseen: np.ndarray

    @classmethod
    def of(cls, shards: Sequence[Shard], unseen: Any = ()) -> Self:
        """Join shards. The clients at the indices `unseen` use their validation rows as test rows too."""
        bounds = np.cumsum([0, *(len(part) for shard in shards for part in shard)])
        is_unseen = np.isin(range(len(shards)), unseen)
        bounds[2::3][is_unseen] = bounds[1::3][is_unseen]
        return cls(np.concatenate([part for shard in shards for part in shard]), bounds, is_unseen)

    def shard(self, client: int) -> Shard:
        """Return a client's row numbers."""
        first, second, third, end = self.bounds[3 * client : 3 * client + 4].tolist()
        return Shard(self.order[first:second], self.order[second:third], self.order[third:end])

    @cached_property
    def pooled(self) -> Shard:
        """The rows of all clients but the unseen ones."""
        return self._pool(~self.is_unseen)

    @cached_property
    def held_out(self) -> dict[str, np.ndarray]:
        """The row numbers of each held-out set: `validation`, `test` and, if there is one, `unseen`."""
        unseen = {"unseen": self._pool(self.is_unseen).test} if self.is_unseen.any() else {}
        return {"validation": self.pooled.validation, "test": self.pooled.test} | unseen

    def _pool(self, chosen: np.ndarray) -> Shard:
        parts = np.where(chosen[:, None], range(3), -1).astype(np.int8)
        part_of_row = parts.ravel().repeat(np.diff(self.bounds))
        return Shard(*(self.order[part_of_row == part] for part in range(3)))


def row_counts(shards: Sequence[Shard]) -> list[list[int]]:
    """Count each shard's training, validation and test rows."""
    return [list(map(len, shard)) for shard in shards]


@dataclass(frozen=True)
class Rows:
    """Some clients' rows, by column."""

    inputs: dict[str, Column]
    """The input columns by name. Unnamed inputs are called `0`, `1` and so on."""
    y: Column  # (rows, ...): classes as int64, or else float32 targets
    originals: list[Any] = field(default_factory=list)
    """If a collator makes the batches: an `Original` for each row."""

    @property
    def x(self) -> Column:
        """The first input, and usually the only one."""
        return next(iter(self.inputs.values()))

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.inputs.values(), self.y)

    @property
    def classifies(self) -> bool:
        return self.y.dtype.kind == "i"

    @property
    def has_named_inputs(self) -> bool:
        return not next(iter(self.inputs)).isdigit()

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(column, Ragged) for column in self.columns)

    def like(self, sample: "Rows", key: str) -> "Rows":
        """Convert these rows to the same column types as `sample`.

        A few clients' rows may differ from the whole data's, by all having one length or a narrower dtype.
        """
        inputs = self.inputs
        if len(inputs) > len(sample.inputs):
            inputs = {"0": side_by_side(inputs.values())}
        y = as_classes(self.y, key)[0] if sample.classifies else self.y
        converted = {name: _like(inputs[name], column) for name, column in sample.inputs.items()}
        return replace(self, inputs=converted, y=_like(y, sample.y))


def _like(column: Column, sample: Column) -> Column:
    if isinstance(sample, Ragged):
        ragged = Ragged.of(column)
        return replace(ragged, values=ragged.values.astype(sample.dtype, copy=False), fill=sample.fill)
    return np.asarray(column, sample.dtype)


class ClientSource(Protocol):
    """Loads clients on demand, and gives the same rows in every process.

    Attributes:
        key: The setting to name in errors.
    """

    key: str

    def load(self, clients: list[int]) -> tuple[Rows, list[Shard]]:
        """Read these clients, and return their rows with a shard for each."""


class Dimensions(NamedTuple):
    """The sizes of the data that are needed to build a model."""

    features: int
    """The number of values in a row's first input, or in one position of it if its length varies."""
    outputs: int
    tokens: int = 0
    """The size of the vocabulary, if the first input is a sequence of integers."""
    step_features: int = 1
    """The number of values in one position of the first input."""
    per_position: bool = False
    """Whether each position has a target of its own."""


@dataclass(frozen=True)
class Federation:
    """All clients, and either a cache of all their rows or the source from which to load them."""

    roster: Roster
    names: list[str]
    rows: Rows
    split: Split
    """With a `source`, `rows` and `split` hold only a sample of clients, to build and check the model."""
    outputs: int
    description: str
    encoding: dict[str, Any] = field(default_factory=dict)
    source: ClientSource | None = None
    source_digest: str = ""
    identity: str = ""
    """Text that changes with the rows, but not with the seed that splits them."""

    def load(self, clients: np.ndarray) -> Iterator[tuple[Rows, Split, np.ndarray]]:
        """Load these clients in order, in groups.

        Yield each group's rows, the split of those rows, and the clients' indices in that split.
        """
        if self.source is None:
            yield self.rows, self.split, clients
            return
        row_bytes = sum(values_of(column).nbytes for column in self.rows.columns) / len(self.rows.y)
        sizes = self.roster.counts[clients].sum(axis=1) * row_bytes
        start = 0
        while start < len(clients):
            fitting = sizes[start : start + _CLIENTS_AT_ONCE].cumsum().searchsorted(_BYTES_AT_ONCE)
            some = clients[start : start + max(1, fitting)]
            rows, shards = self.source.load(some.tolist())
            self._require_unchanged(some, shards, self.source.key)
            split = Split.of(shards, np.flatnonzero(np.isin(some, self.roster.unseen)))
            yield rows.like(self.rows, self.source.key), split, np.arange(len(some))
            start += len(some)

    def load_held_out(self, share: slice) -> Iterator[tuple[Rows, dict[str, np.ndarray]]]:
        """Yield one worker's share of the held-out sets in groups, as rows and each set's row numbers."""
        if self.source is None:
            yield self.rows, {name: rows[share] for name, rows in self.split.held_out.items()}
            return
        for rows, split, _ in self.load(np.arange(self.roster.clients)[share]):
            yield rows, split.held_out

    @property
    def target_scale(self) -> float:
        """The factor that converts the standardised `y` back to the units of the user's target."""
        return self.encoding.get("target", {}).get("scale", 1.0)

    @cached_property
    def dimensions(self) -> Dimensions:
        x = self.rows.x
        features = math.prod(x.shape[2 if isinstance(x, Ragged) else 1 :])
        tokens = len(self.encoding.get("alphabet", ""))
        if not tokens and x.ndim == 2 and x.dtype.kind in "biu":
            tokens = int(values_of(x).max()) + 1
        per_position = self.rows.classifies and self.rows.y.ndim == 2
        return Dimensions(features, self.outputs, tokens, math.prod(x.shape[2:]), per_position)

    @property
    def fingerprint(self) -> str:
        """A digest of all rows and their split."""
        columns = self.rows.columns
        lengths = (column.lengths for column in columns if isinstance(column, Ragged))
        described = np.frombuffer(repr((self.encoding, self.names)).encode(), np.uint8)
        held = digest(*map(values_of, columns), *lengths, self.split.order, self.split.bounds, described)
        return f"{held} {self.source_digest}".strip()

    def client_mean_rmse(self) -> float:
        """Compute the test error if each client predicted the mean of its own training targets."""
        total = 0.0
        for rows, split, clients in self.load(self.roster.seen):
            for shard in map(split.shard, clients.tolist()):
                errors = rows.y[shard.test] - rows.y[shard.training].mean(axis=0)
                total += float(np.square(np.abs(errors), dtype=np.float64).sum())
        count = self.roster.held_out_rows["test"] * math.prod(self.rows.y.shape[1:])
        return math.sqrt(total / count) * self.target_scale

    def _require_unchanged(self, clients: np.ndarray, shards: list[Shard], key: str) -> None:
        for client, shard in zip(clients, shards, strict=True):
            expected = self.roster.counts[client].tolist()
            if (len(shard.training), sum(map(len, shard))) != (expected[0], sum(expected)):
                raise SettingError(
                    key,
                    f"{self.names[client]} has {sum(map(len, shard)):,} rows, but had {sum(expected):,} when "
                    "the run began. A client must be the same whenever it is loaded.",
                )
