"""A dictionary's entries: their storage, their order of eviction, their gradients and their search index."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models import checks
from manyarms_models.compiling import compiled, inlined
from manyarms_models.episodic._inputs import Texts, as_numbers
from manyarms_models.episodic._search import InvertedLists, Nearest, nearest, nearest_on_device
from manyarms_models.state import State

_OLDER = 0
_NEWER = 1

_WATCHED_OF_A_READ = 64
_MAX_WATCHED = 256
Step = tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""(slots, their new keys), (slots, their new values)"""

_MERGING_BLOCK = 256  # a block's rows are all compared with each other


class Placed(NamedTuple):
    """What becomes of each row of a batch."""

    slots: np.ndarray
    values: np.ndarray
    """Its entry's value after it."""
    new: np.ndarray
    """False where it merges into an entry."""


class Slots:
    """Least-recently-used eviction in O(1). Slots fill from 0, and form a linked ring in order of use."""

    def __init__(self, capacity: int) -> None:
        self.taken = 0
        self._links = np.zeros((capacity + 1, 2), np.int32)
        self._links[capacity] = capacity  # the ring's head, between the newest and the oldest

    def use(self, slots: np.ndarray) -> None:
        """Make each the most recently used, in turn."""
        _use_all(self._links, slots.ravel())

    def claim(self, count: int) -> np.ndarray:
        """Take free slots, and then the least recently used. Up to the capacity, all are different."""
        slots = np.empty(count, np.int64)
        self.taken = _claim_all(self._links, self.taken, slots)
        return slots

    def claim_or_merge(
        self,
        keys: np.ndarray,
        values: np.ndarray,
        neighbours: np.ndarray,
        squared: np.ndarray,
        neighbour_values: np.ndarray,
        threshold: float,
        rate: float,
    ) -> Placed:
        """Place rows as if they came one by one, given each one's nearest entry before any of them.

        It stops short at a row whose neighbour an earlier row has evicted: that one needs a new search.
        """
        placed = Placed(neighbours.copy(), neighbour_values.copy(), np.zeros(len(keys), bool))
        self.taken, rows = _claim_or_merge(
            self._links, self.taken, keys, values, squared, threshold**2, rate, *placed
        )
        return Placed(*(column[:rows] for column in placed))

    def order(self) -> np.ndarray:
        """Return the taken slots, the least recently used first."""
        order = np.empty(self.taken, np.int64)
        _walk(self._links, order)
        return order

    def restore(self, order: np.ndarray, taken: int) -> None:
        if order.dtype != np.int64 or not np.array_equal(np.sort(order), np.arange(taken)):
            raise ValueError("The stored order of use does not fit the stored keys.")
        self.claim(taken)
        self.use(order)


@compiled
def _use_all(links: np.ndarray, slots: np.ndarray) -> None:
    for slot in slots:
        _unlink(links, slot)
        _link_as_newest(links, slot)


@compiled
def _claim_all(links: np.ndarray, taken: int, slots: np.ndarray) -> int:
    for row in range(len(slots)):
        slots[row], taken = _claim(links, taken)
    return taken


@compiled
def _claim_or_merge(
    links: np.ndarray,
    taken: int,
    keys: np.ndarray,
    values: np.ndarray,
    squared: np.ndarray,
    limit: float,
    rate: float,
    slots: np.ndarray,
    results: np.ndarray,
    new: np.ndarray,
) -> tuple[int, int]:
    for row in range(len(keys)):
        slot = slots[row]
        least = squared[row]
        for earlier in range(row):
            if new[earlier]:
                if slots[earlier] == slots[row] and squared[row] <= limit:
                    return taken, row
                distance = 0.0
                for axis in range(keys.shape[1]):
                    distance += (keys[row, axis] - keys[earlier, axis]) ** 2
                if distance < least or (distance == least and slots[earlier] < slot):
                    slot = slots[earlier]
                    least = distance
        if least <= limit:
            for earlier in range(row):
                if slots[earlier] == slot:
                    results[row] = results[earlier]
            results[row] += rate * (values[row] - results[row])
            slots[row] = slot
            _unlink(links, slot)
            _link_as_newest(links, slot)
        else:
            slots[row], taken = _claim(links, taken)
            results[row] = values[row]
            new[row] = True
    return taken, len(keys)


@compiled
def _walk(links: np.ndarray, order: np.ndarray) -> None:
    slot = len(links) - 1
    for place in range(len(order)):
        order[place] = slot = links[slot, _NEWER]


@inlined
def _claim(links: np.ndarray, taken: int) -> tuple[int, int]:
    head = len(links) - 1
    if taken < head:
        slot = taken
        taken = taken + 1
    else:
        slot = links[head, _NEWER]
        _unlink(links, slot)
    _link_as_newest(links, slot)
    return slot, taken


@inlined
def _unlink(links: np.ndarray, slot: int) -> None:
    older = links[slot, _OLDER]
    newer = links[slot, _NEWER]
    links[older, _NEWER] = newer
    links[newer, _OLDER] = older


@inlined
def _link_as_newest(links: np.ndarray, slot: int) -> None:
    head = len(links) - 1
    newest = links[head, _OLDER]
    links[slot, _OLDER] = newest
    links[slot, _NEWER] = head
    links[newest, _NEWER] = links[head, _OLDER] = slot


class Column:
    """A torch parameter that is read and written by slot, and that notices when others change it.

    Most changes in place advance torch's version counter. A fused optimiser's do not, nor does a write
    through `data`. So it also keeps a copy of a few rows that gradients have recently reached.
    """

    @torch.inference_mode(False)  # a tensor made in inference mode would have no version counter
    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> None:
        # numpy's zeros take no memory until they are written.
        self.parameter = nn.Parameter(torch.from_numpy(np.zeros(shape, dtype)).to(device))
        self._watched = np.empty(0, np.int64)
        self._changed = False
        self._copy = b""
        self._version: int = self.parameter._version

    def read(self, slots: np.ndarray | slice) -> np.ndarray:
        data = self.parameter.data
        return data.numpy()[slots] if data.is_cpu else data[slots].numpy(force=True)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        self._changed = self.changed_externally()
        data = self.parameter.data
        if data.is_cpu:
            data.numpy()[slots] = rows
        else:
            data[slots] = torch.tensor(rows, device=data.device)
        self._copy = self._watched_bytes()

    def watch(self, slots: np.ndarray) -> None:
        """Keep a copy of some of these slots, which have a gradient that an optimiser may apply."""
        self._changed = self.changed_externally()
        spread = np.linspace(0, slots.size - 1, min(slots.size, _WATCHED_OF_A_READ), dtype=np.int64)
        self._watched = np.concatenate([self._watched, slots.ravel()[spread]])[-_MAX_WATCHED:]
        self._copy = self._watched_bytes()

    def changed_externally(self) -> bool:
        """Tell whether anything but `write` has changed the parameter since `accept_changes`."""
        return (
            self._changed or self.parameter._version != self._version or self._watched_bytes() != self._copy
        )

    def accept_changes(self) -> None:
        self._changed = False
        self._version = self.parameter._version
        self._copy = self._watched_bytes()

    def _watched_bytes(self) -> bytes:
        return self.read(self._watched).tobytes() if len(self._watched) else b""


class Table:
    """The entries of a dictionary by slot, and the gradients that reach them."""

    def __init__(self, capacity: int, key_width: int, dtype: np.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.keys = Column((capacity, key_width), dtype, device)
        self.values = Column((capacity,), dtype, device)
        self.extras: np.ndarray | None = None
        """JSON text or `None` for each slot, from the first entry that has any."""
        self._generations = np.zeros(capacity, np.uint32)
        """How many entries each slot has lost, by which a gradient knows that its own is gone."""

    def set_extras(self, slots: np.ndarray, texts: Sequence[str | None]) -> None:
        if self.extras is None:
            self.extras = np.full(len(self._generations), None)
        self.extras[slots] = np.array(texts, object)

    def vacate(self, slots: np.ndarray) -> None:
        """Drop all that belongs to the entries in these slots, so that the next inherit nothing."""
        self._generations[slots] += 1
        if self.extras is not None:
            self.extras[slots] = None
        for column in (self.keys, self.values):
            if (gradient := column.parameter.grad) is not None:
                index = torch.as_tensor(slots, device=gradient.device)
                if gradient.is_sparse:
                    gradient._values()[torch.isin(gradient._indices()[0], index)] = 0
                else:
                    gradient.data[index] = 0

    def gather(self, slots: np.ndarray, *, sparse: bool) -> tuple[Tensor, Tensor]:
        """Return the keys and the values in these slots, as tensors that carry gradients."""
        all_keys = self.keys.parameter
        all_values = self.values.parameter
        index = torch.as_tensor(slots, device=all_keys.device)
        keys = nn.functional.embedding(index, all_keys, sparse=sparse)
        values = all_values.gather(0, index.reshape(-1), sparse_grad=sparse).view(index.shape)
        for column, gathered in ((self.keys, keys), (self.values, values)):
            if gathered.requires_grad:
                gathered.register_hook(partial(self._on_gradient, column, slots, self._generations[slots]))
        return keys, values

    def descended(self, name: str, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots whose `keys` or `values` have a gradient, and their values after a step."""
        column: Column = getattr(self, name)
        if (gradient := column.parameter.grad) is None:
            slots = np.empty(0, np.int64)
            return slots, column.read(slots)
        gradient = gradient.detach().coalesce() if gradient.is_sparse else gradient.detach().to_sparse(1)
        slots = gradient.indices()[0].numpy(force=True)
        with np.errstate(over="ignore", invalid="ignore"):
            stepped = column.read(slots) - rate * gradient.values().numpy(force=True)
        try:
            return slots, as_numbers(name, stepped, self.dtype)
        except ValueError:
            raise ValueError(
                f"The step would make some {name} NaN or huge. Check the loss, and call zero_grad()."
            ) from None

    def get_state(self, taken: int) -> State:
        state: dict[str, Any] = {"extras": None}
        if self.extras is not None and taken:
            lines = "\n".join(text or "" for text in self.extras[:taken])
            state["extras"] = np.frombuffer(lines.encode(), np.uint8)
        return state | {
            "keys": self.keys.read(slice(taken)).copy(),
            "values": self.values.read(slice(taken)).copy(),
        }

    def _on_gradient(
        self, column: Column, slots: np.ndarray, generations: np.ndarray, gradient: Tensor | None
    ) -> Tensor | None:
        """Drop the share of the entries that were evicted since they were read."""
        column.watch(slots)
        evicted = self._generations[slots] != generations
        if gradient is None or not evicted.any():
            return None
        gradient = gradient.clone()
        gradient[torch.as_tensor(evicted)] = 0
        return gradient


def stored_extras(state: State) -> list[str | None] | None:
    """Unpack the extra data that `Table.get_state` packed."""
    if state["extras"] is None:
        return None
    texts = [line or None for line in state["extras"].tobytes().decode().split("\n")]
    if len(texts) != len(state["keys"]):
        raise ValueError("The stored extra data does not fit the stored keys.")
    return texts


class IndexedTable:
    """The base of `NeuralDictionary`. It keeps the table, its slots and its search index in agreement."""

    capacity: int
    merge: bool
    merge_threshold: float
    merge_rate: float
    _table: Table
    _slots: Slots
    _lists: InvertedLists | None

    def _add(self, keys: np.ndarray, values: np.ndarray, extras: Texts | None) -> np.ndarray:
        # Within a block no larger than the capacity, no row can evict an earlier one.
        block = min(self.capacity, _MERGING_BLOCK) if self.merge else self.capacity
        slots = np.empty(len(keys), np.int64)
        done = 0
        while done < len(keys):
            placed = self._place(keys[done : done + block], values[done : done + block])
            rows = slice(done, done + len(placed.slots))
            self._store(placed, keys[rows], extras and extras[rows])
            slots[rows] = placed.slots
            done = rows.stop
        return slots

    def _place(self, keys: np.ndarray, values: np.ndarray) -> Placed:
        if self.merge and self._slots.taken:
            slots, squared = (column[:, 0] for column in self._nearest(keys, 1))
            return self._slots.claim_or_merge(
                keys,
                values,
                slots,
                squared,
                self._table.values.read(slots),
                self.merge_threshold,
                self.merge_rate,
            )
        count = 1 if self.merge else len(keys)  # the very first key has nothing to merge with
        return Placed(self._slots.claim(count), values[:count], np.ones(count, bool))

    def _store(self, placed: Placed, keys: np.ndarray, extras: Texts | None) -> None:
        slots, values, new = placed
        self._table.vacate(slots[new])
        self._set_keys(slots[new], keys if new.all() else keys[new])
        if extras and (texts := {slot: text for slot, text in zip(slots, extras, strict=True) if text}):
            self._table.set_extras(np.array(list(texts)), list(texts.values()))
        if not new.all():  # of the rows that share a slot, the last one stands
            last = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
            slots = slots[last]
            values = values[last]
        self._table.values.write(slots, values)

    def _set_keys(self, slots: np.ndarray, keys: np.ndarray) -> None:
        self._table.keys.write(slots, keys)
        # After a change by others the index is built anew anyway, once the keys have been checked.
        if self._lists and len(slots) and not self._table.keys.changed_externally():
            self._lists.written(self._held_keys(), slots)

    def _planned_step(self, rate: float) -> Step:
        rate = checks.number("rate", rate, at_least=0)
        return self._table.descended("keys", rate), self._table.descended("values", rate)

    def _take(self, step: Step) -> None:
        keys, values = step
        self._set_keys(*keys)
        self._table.values.write(*values)
        self._table.keys.parameter.grad = None
        self._table.values.parameter.grad = None

    def _nearest(self, keys: np.ndarray, k: int) -> Nearest:
        self._sync_external_writes()
        if self._lists:
            return self._lists.nearest(self._held_keys(), keys, k)
        stored = self._table.keys.parameter.data
        if stored.is_cpu:
            return nearest(self._held_keys(), keys, k)
        return nearest_on_device(stored[: self._slots.taken], torch.tensor(keys, device=stored.device), k)

    def _held_keys(self) -> np.ndarray:
        return self._table.keys.read(slice(self._slots.taken))

    def _sync_external_writes(self) -> None:
        """Check what an optimiser has written, and bring the index up to date with it."""
        table = self._table
        for name, column in (("keys", table.keys), ("values", table.values)):
            if column.changed_externally():
                try:
                    held = as_numbers(name, column.read(slice(self._slots.taken)), table.dtype)
                except ValueError as error:
                    raise ValueError(
                        f"The dictionary's {error} Check the loss, and update() or clear() the entries."
                    ) from None
                if self._lists and column is table.keys:
                    self._lists.train(held)
                column.accept_changes()
