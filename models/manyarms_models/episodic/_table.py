"""A dictionary's entries: their storage, their gradients and their search index."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from manyarms_models import checks
from manyarms_models.episodic._inputs import Texts, as_numbers
from manyarms_models.episodic._search import InvertedLists, Nearest, nearest, nearest_on_device
from manyarms_models.episodic._slots import Placed, Slots

_WATCHED_OF_A_READ = 64
_MAX_WATCHED = 256
_MERGING_BLOCK = 256  # rows merged at a time; they are all compared with each other

Rows = tuple[np.ndarray, np.ndarray]
"""Slots, and a key or a value for each."""


class Column:
    """A torch parameter that is read and written by slot, and that detects changes made from outside.

    Most changes in place advance torch's version counter. A fused optimiser's do not, nor does a write
    through `data`. So this class also keeps a copy of a few rows that gradients have recently reached.
    """

    @torch.inference_mode(False)  # a tensor made in inference mode would have no version counter
    def __init__(self, name: str, shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> None:
        self.name = name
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
        """Keep a copy of a few of these slots, to detect an optimiser that applies their gradient."""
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

    def descended(self, rate: float) -> Rows:
        """Return the slots that have a gradient, and their rows after a step of gradient descent."""
        if (gradient := self.parameter.grad) is None:
            slots = np.empty(0, np.int64)
            return slots, self.read(slots)
        gradient = gradient.detach().coalesce() if gradient.is_sparse else gradient.detach().to_sparse(1)
        slots = gradient.indices()[0].numpy(force=True)
        rows = self.read(slots)
        with np.errstate(over="ignore", invalid="ignore"):
            stepped = rows - rate * gradient.values().numpy(force=True)
        try:
            return slots, as_numbers(self.name, stepped, rows.dtype)
        except ValueError:
            raise ValueError(
                f"The step would make some {self.name} NaN or huge. Check the loss, and call zero_grad()."
            ) from None

    def clear_gradient(self, slots: np.ndarray) -> None:
        if (gradient := self.parameter.grad) is not None:
            index = torch.as_tensor(slots, device=gradient.device)
            if gradient.is_sparse:
                gradient._values()[torch.isin(gradient._indices()[0], index)] = 0
            else:
                gradient.data[index] = 0

    def _watched_bytes(self) -> bytes:
        return self.read(self._watched).tobytes() if len(self._watched) else b""


class Table:
    """The base of `NeuralDictionary`. It keeps the entries, their gradients and the index in agreement."""

    merge: bool
    merge_threshold: float
    merge_rate: float

    def __init__(
        self, capacity: int, key_width: int, dtype: np.dtype, device: torch.device, index: str
    ) -> None:
        self.capacity = capacity
        self.key_width = key_width
        self.device = device
        self._dtype = dtype
        self._lists = InvertedLists() if index == "faiss" else None
        self._slots = Slots(capacity)
        self._keys = Column("keys", (capacity, key_width), dtype, device)
        self._values = Column("values", (capacity,), dtype, device)
        self._extras: np.ndarray | None = None
        """Each slot's extra data as JSON text or `None`. Allocated when an entry first has extra data."""
        self._generations = np.zeros(capacity, np.uint32)
        """How often each slot was vacated, so that a gradient for an evicted entry can be dropped."""

    def __len__(self) -> int:
        return self._slots.taken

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
        if self.merge and len(self):
            slots, squared = (column[:, 0] for column in self._nearest(keys, 1))
            merged = Placed(slots.copy(), self._values.read(slots), np.zeros(len(keys), bool))
            return self._slots.claim_or_merge(
                keys, values, merged, squared, self.merge_threshold, self.merge_rate
            )
        count = 1 if self.merge else len(keys)  # the very first key has nothing to merge with
        return Placed(self._slots.claim(count), values[:count], np.ones(count, bool))

    def _store(self, placed: Placed, keys: np.ndarray, extras: Texts | None) -> None:
        slots, values, new = placed
        self._vacate(slots[new])
        self._set_keys(slots[new], keys if new.all() else keys[new])
        if extras:
            self._set_extras(slots, extras)
        if not new.all():  # of the rows that share a slot, the last one wins
            last = len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1]
            slots = slots[last]
            values = values[last]
        self._values.write(slots, values)

    def _vacate(self, slots: np.ndarray) -> None:
        """Drop the extra data and the gradients of these slots, so that new entries do not inherit them."""
        self._generations[slots] += 1
        if self._extras is not None:
            self._extras[slots] = None
        self._keys.clear_gradient(slots)
        self._values.clear_gradient(slots)

    def _set_keys(self, slots: np.ndarray, keys: np.ndarray) -> None:
        self._keys.write(slots, keys)
        # After an outside change to the keys, `_sync_external_writes` rebuilds the index anyway.
        if self._lists and len(slots) and not self._keys.changed_externally():
            self._lists.written(self._held(self._keys), slots)

    def _set_extras(self, slots: np.ndarray, texts: Sequence[str | None]) -> None:
        for slot, text in zip(slots, texts, strict=True):
            if text:
                if self._extras is None:
                    self._extras = np.full(self.capacity, None)
                self._extras[slot] = text

    def _gather(self, slots: np.ndarray, *, sparse: bool) -> tuple[Tensor, Tensor]:
        """Return the keys and the values in these slots, as tensors that carry gradients."""
        index = torch.as_tensor(slots, device=self.device)
        keys = nn.functional.embedding(index, self._keys.parameter, sparse=sparse)
        values = self._values.parameter.gather(0, index.reshape(-1), sparse_grad=sparse).view(index.shape)
        for column, gathered in ((self._keys, keys), (self._values, values)):
            if gathered.requires_grad:
                gathered.register_hook(partial(self._on_gradient, column, slots, self._generations[slots]))
        return keys, values

    def _on_gradient(
        self, column: Column, slots: np.ndarray, generations: np.ndarray, gradient: Tensor | None
    ) -> Tensor | None:
        """Zero the gradient of the entries that were evicted since they were read."""
        column.watch(slots)
        evicted = self._generations[slots] != generations
        if gradient is None or not evicted.any():
            return None
        gradient = gradient.clone()
        gradient[torch.as_tensor(evicted)] = 0
        return gradient

    def _planned_step(self, rate: float) -> tuple[Rows, Rows]:
        rate = checks.number("rate", rate, at_least=0)
        return self._keys.descended(rate), self._values.descended(rate)

    def _take(self, keys: Rows, values: Rows) -> None:
        self._set_keys(*keys)
        self._values.write(*values)
        self._keys.parameter.grad = self._values.parameter.grad = None

    def _nearest(self, keys: np.ndarray, k: int) -> Nearest:
        self._sync_external_writes()
        if self._lists:
            return self._lists.nearest(self._held(self._keys), keys, k)
        stored = self._keys.parameter.data
        if stored.is_cpu:
            return nearest(self._held(self._keys), keys, k)
        return nearest_on_device(stored[: len(self)], torch.tensor(keys, device=self.device), k)

    def _held(self, column: Column) -> np.ndarray:
        return column.read(slice(len(self)))

    def _sync_external_writes(self) -> None:
        """Check what an optimiser has written, and bring the index up to date with it."""
        for column in (self._keys, self._values):
            if column.changed_externally():
                try:
                    held = as_numbers(column.name, self._held(column), self._dtype)
                except ValueError as error:
                    raise ValueError(
                        f"The dictionary's {error} Check the loss, and update() or clear() the entries."
                    ) from None
                if self._lists and column is self._keys:
                    self._lists.train(held)
                column.accept_changes()
