"""Refusing a round that cannot fit. The norm guard needs every update of a round in memory at once."""

import resource
import socket
from collections.abc import Sequence
from typing import NamedTuple, Self

import psutil

from manyarms.errors import SettingError

_BYTES_PER_WEIGHT = 4
_WORKING_COPIES = 4  # as received in float64 and in float32, and in training


class Capacity(NamedTuple):
    """The memory that one worker can count on, in bytes."""

    host: str
    shared: int
    """The machine's, which its other workers use too."""
    own: float
    """What the process's own limit leaves."""

    @classmethod
    def here(cls, _worker: object = None) -> Self:
        """That of this process."""
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        own = float("inf") if limit == resource.RLIM_INFINITY else limit - psutil.Process().memory_info().vms
        return cls(socket.gethostname(), psutil.virtual_memory().total, own)


def require_room(workers: Sequence[Capacity], clients_per_round: int, weights: int, row_numbers: int) -> None:
    """Raise `SettingError` unless each worker can hold its share of a round.

    Args:
        workers: Each one's memory.
        clients_per_round: How many clients they share out.
        weights: The model's size.
        row_numbers: How many rows all of a round's batches hold together.
    """
    copies = -(-clients_per_round // len(workers)) + _WORKING_COPIES
    updates = _BYTES_PER_WEIGHT * weights * copies
    batches = 8 * row_numbers // len(workers)
    for worker in workers:
        room = min(worker.own, worker.shared / sum(other.host == worker.host for other in workers))
        if updates + batches <= room:
            continue
        need = f"{(updates + batches) / 2**30:,.1f} GiB in a worker that has {room / 2**30:,.1f} GiB"
        if batches > updates:
            raise SettingError("train", f"a round's batches would take {need}. Use fewer epochs or steps.")
        raise SettingError(
            "clients_per_round",
            f"{clients_per_round:,} updates of {weights:,} weights would take {need}. "
            "Use fewer clients a round, a smaller model, or workers on more machines.",
        )
