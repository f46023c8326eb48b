"""A federation that is never in memory as a whole: whoever plays a client loads it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data.clients import as_classes
from manyarms.federated.data.columns import Column, Ragged, side_by_side, values_of
from manyarms.federated.data.federation import Federation, Roster, Shard, Split

MAX_CLIENTS = 10**7
_CLIENTS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**24


class Rows(NamedTuple):
    """Some clients' rows, and a shard for each of them."""

    inputs: dict[str, Column]
    y: Column
    shards: list[Shard]


class ClientLoader(Protocol):
    """Reads any client, in any process, with the same result. It holds no rows, so it is cheap to send."""

    @property
    def key(self) -> str:
        """The setting to blame in errors."""

    def load(self, clients: list[int]) -> Rows:
        """Read these clients, in this order."""


@dataclass(frozen=True, kw_only=True)
class LazyFederation(Federation):
    """Its `inputs`, `y` and `split` are those of a few clients, from which the model is built and checked.

    Those few show all that the model must allow for, such as the highest class and rows of unequal length.
    """

    everyone: Roster
    loader: ClientLoader
    digest: str
    """Of every client's rows."""

    @property
    def roster(self) -> Roster:
        return self.everyone

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self.digest}"

    def load(self, clients: np.ndarray) -> Iterator[tuple[Federation, np.ndarray]]:
        row_bytes = sum(values_of(column).nbytes for column in (*self.inputs.values(), self.y)) / len(self.y)
        sizes = self.roster.counts[clients].sum(axis=1) * row_bytes
        start = 0
        while start < len(clients):
            fitting = sizes[start : start + _CLIENTS_AT_ONCE].cumsum().searchsorted(_BYTES_AT_ONCE)
            some = clients[start : start + max(1, fitting)]
            yield self._federation_of(some), np.arange(len(some))
            start += len(some)

    def load_held_out(self, share: slice) -> Iterator[tuple[Federation, dict[str, np.ndarray]]]:
        for part, _ in self.load(np.arange(self.roster.clients)[share]):
            yield part, part.split.held_out

    def _federation_of(self, clients: np.ndarray) -> Federation:
        key = self.loader.key
        inputs, y, shards = self.loader.load(clients.tolist())
        counts = self.roster.counts[clients]
        for client, shard, expected in zip(clients, shards, counts.tolist(), strict=True):
            if (len(shard.training), sum(map(len, shard))) != (expected[0], sum(expected)):
                raise SettingError(
                    key,
                    f"{self.names[client]} has {sum(map(len, shard)):,} rows, but had {sum(expected):,} when "
                    "the run began. A client must be the same whenever it is loaded.",
                )
        if len(inputs) > len(self.inputs):
            inputs = {"0": side_by_side(inputs.values())}
        inputs = {name: _like(column, inputs[name]) for name, column in self.inputs.items()}
        y = _like(self.y, as_classes(y, key)[0] if self.classifies else y)
        is_unseen = np.isin(clients, self.roster.unseen)
        split = Split(
            bounds=np.concatenate([[0], counts.cumsum()]),
            seen=np.flatnonzero(~is_unseen),
            unseen=np.flatnonzero(is_unseen),
            rows=np.concatenate([part for shard in shards for part in shard]),
        )
        names = [self.names[client] for client in clients]
        return Federation(inputs, y, self.outputs, split, names, self.encoding, self.description)


def _like(model: Column, column: Column) -> Column:
    """A few clients' rows may happen to be of one length, or of a narrower type than the others'."""
    if isinstance(model, Ragged):
        ragged = Ragged.of(column)
        return replace(ragged, values=ragged.values.astype(model.dtype, copy=False), fill=model.fill)
    return np.asarray(column, model.dtype)
