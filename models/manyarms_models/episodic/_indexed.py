"""Writing and searching a dictionary's entries, once the arguments have been checked."""

import numpy as np
import torch

from manyarms_models import checks
from manyarms_models.episodic._exact import Nearest, nearest, nearest_on_device
from manyarms_models.episodic._inputs import Texts, as_numbers
from manyarms_models.episodic._ivf import InvertedLists
from manyarms_models.episodic._slots import Placed, Slots
from manyarms_models.episodic._table import Table

Step = tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""(slots, their new keys), (slots, their new values)"""

_MERGING_BLOCK = 256  # a block's rows are all compared with each other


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
