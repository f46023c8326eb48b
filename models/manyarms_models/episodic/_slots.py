"""Choosing a new key's slot: a free slot, the least recently used slot, or the slot of a nearby key."""

from typing import NamedTuple

import numpy as np

from manyarms_models.compiling import compiled, inlined

_OLDER = 0
_NEWER = 1


class Placed(NamedTuple):
    """Where each row of a batch is stored, and with what value."""

    slots: np.ndarray
    values: np.ndarray
    """The value of the row's entry after the row is added."""
    new: np.ndarray
    """True if the row makes a new entry, and False if it merges into an existing entry."""


class Slots:
    """Least-recently-used eviction in O(1). Slots fill from 0, and form a linked ring in order of use."""

    def __init__(self, capacity: int) -> None:
        self.taken = 0
        self._links = np.zeros((capacity + 1, 2), np.int32)
        self._links[capacity] = capacity  # the ring's head, between the newest and the oldest

    def use(self, slots: np.ndarray) -> None:
        """Mark each slot as the most recently used, in order."""
        _use_all(self._links, slots.ravel())

    def claim(self, count: int) -> np.ndarray:
        """Take `count` slots: free slots first, then the least recently used.

        The slots are distinct as long as `count` is at most the capacity.
        """
        slots = np.empty(count, np.int64)
        self.taken = _claim_all(self._links, self.taken, slots)
        return slots

    def claim_or_merge(
        self,
        keys: np.ndarray,
        values: np.ndarray,
        placed: Placed,
        squared: np.ndarray,
        threshold: float,
        rate: float,
    ) -> Placed:
        """Assign each row a slot, merging it into a near entry if there is one, as if the rows came singly.

        On entry, `placed` holds each row's nearest entry from before the batch, and `squared` the squared
        distance to it. The result ends before a row whose neighbour an earlier row has evicted, since that
        row needs a new search.
        """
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
