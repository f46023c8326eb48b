"""The log in chunks of a set length, with its arms numbered alike throughout."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from manyarms.bandits.logs.log import Batch, slot_frame
from manyarms.errors import RunError
from manyarms_models.bandits.features import Encoding


class LogChanged(RunError):
    def __init__(
        self, message: str = "The log changed while it was being read. Evaluate a copy of it."
    ) -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Chunk:
    """Its fields are a `Batch`'s."""

    start: int
    """How many rows came before."""
    arms: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    context: pd.DataFrame
    offered: np.ndarray | None
    """Booleans (rows, arms), or `None` if every row could choose any arm."""
    slots: pd.DataFrame | None
    offers: pd.DataFrame | None

    def __len__(self) -> int:
        return len(self.arms)

    def random(self, seed: int, purpose: int) -> np.random.Generator:
        return np.random.default_rng([seed, purpose, self.start])

    def nested_contexts(self) -> list[dict[str, Any]]:
        if self.offers is not None:
            return self.offers["context"].tolist()
        rows = self.context.to_numpy(object).tolist()
        return [{name: x for name, x in zip(self.context, row, strict=True) if x != ""} for row in rows]

    def encoded(self, encoding: Encoding) -> np.ndarray:
        return encoding.encode(self.nested_contexts() if encoding.hashed else self.context)

    def slots_or_first(self) -> pd.DataFrame:
        return slot_frame(np.zeros(len(self), np.int64), False, False) if self.slots is None else self.slots


def chunks(batches: Iterable[Batch], arms: Sequence[str], ends: Sequence[int]) -> Iterator[Chunk]:
    """A chunk up to each of `ends`. So no result depends on how a format happens to batch its rows."""
    places = {arm: place for place, arm in enumerate(arms)}
    batches = iter(batches)
    batch = None
    used = 0
    start = 0
    for end in ends:
        parts = []
        lacking = end - start
        while lacking:
            if batch is None or used == len(batch.arms):
                batch = next(batches, None)
                used = 0
                if batch is None or any(str(name) not in places for name in batch.names):
                    raise LogChanged
            parts.append(_part(batch, slice(used, used + lacking), places))
            used += len(parts[-1])
            lacking -= len(parts[-1])
        yield _joined(start, parts, len(arms))
        start = end


def _part(batch: Batch, rows: slice, places: dict[str, int]) -> Chunk:
    indices = np.array([places[str(name)] for name in batch.names])
    offered = None
    if batch.offered is not None:
        offered = np.zeros((len(batch.arms[rows]), len(places)), bool)
        offered[:, indices] = batch.offered[rows]
        offered[~offered.any(axis=1)] = True
    return Chunk(
        0,
        indices[batch.arms[rows]],
        batch.rewards[rows],
        batch.propensities[rows],
        batch.context.iloc[rows],
        offered,
        None if batch.slots is None else batch.slots.iloc[rows],
        None if batch.offers is None else batch.offers.iloc[rows],
    )


def _joined(start: int, parts: list[Chunk], arms: int) -> Chunk:
    offered = None
    if any(part.offered is not None and not part.offered.all() for part in parts):
        masks = [np.ones((len(p), arms), bool) if p.offered is None else p.offered for p in parts]
        offered = np.concatenate(masks)
    has_slots = any(part.slots is not None for part in parts)
    return Chunk(
        start,
        np.concatenate([part.arms for part in parts]),
        np.concatenate([part.rewards for part in parts]),
        np.concatenate([part.propensities for part in parts]),
        pd.concat([part.context for part in parts]),
        offered,
        pd.concat([part.slots_or_first() for part in parts]) if has_slots else None,
        None if parts[0].offers is None else pd.concat([part.offers for part in parts]),
    )
