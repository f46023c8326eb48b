"""Exact nearest-neighbour search. It keeps no index, so there is nothing that could go stale.

Each function gives the slots of every query's `k` nearest keys, nearest first, and their squared distances.
"""

import numpy as np
import torch

from manyarms_models.compiling import compiled, inlined

Nearest = tuple[np.ndarray, np.ndarray]

_MIN_QUERIES_FOR_MATMUL = 3
_QUERY_BLOCK = 64
_KEY_BLOCK = 1024  # their products stay in the cache
_DEVICE_QUERY_BLOCK = 512
_DEVICE_KEY_BLOCK = 16_384


def nearest(keys: np.ndarray, queries: np.ndarray, k: int) -> Nearest:
    """On the CPU. Of keys at the same distance, the one in the lower slot is nearer."""
    slots = np.zeros((len(queries), k), np.int64)
    squared = np.full((len(queries), k), np.inf, keys.dtype)
    if len(queries) < _MIN_QUERIES_FOR_MATMUL:
        _scan(keys, queries, slots, squared)
    else:
        rounding = (2 * keys.shape[1] + 16) * np.finfo(keys.dtype).eps
        for first in range(0, len(keys), _KEY_BLOCK):
            block = keys[first : first + _KEY_BLOCK]
            for row in range(0, len(queries), _QUERY_BLOCK):
                rows = slice(row, row + _QUERY_BLOCK)
                products = queries[rows] @ block.T
                _screen(block, first, queries[rows], products, 1 - rounding, slots[rows], squared[rows])
    _sort_heaps(slots, squared)
    return slots, squared


def nearest_on_device(keys: torch.Tensor, queries: torch.Tensor, k: int) -> Nearest:
    """With torch, wherever the tensors are. float64 keeps close keys apart that lie far from the origin."""
    all_slots = []
    all_squared = []
    for rows in queries.double().split(_DEVICE_QUERY_BLOCK):
        distances = rows.new_empty((len(rows), 0))
        slots = distances.long()
        for first in range(0, len(keys), _DEVICE_KEY_BLOCK):
            block = torch.cdist(rows, keys[first : first + _DEVICE_KEY_BLOCK].double())
            block, places = block.topk(min(k, block.shape[1]), largest=False)
            distances, order = torch.cat([distances, block], 1).sort(stable=True)
            distances = distances[:, :k]
            slots = torch.cat([slots, places + first], 1).gather(1, order[:, :k])
        squared, order = (keys[slots] - rows[:, None]).square().sum(-1).sort(stable=True)
        all_slots.append(slots.gather(1, order))
        all_squared.append(squared.to(keys.dtype))
    return torch.cat(all_slots).numpy(force=True), torch.cat(all_squared).numpy(force=True)


@compiled
def _scan(keys: np.ndarray, queries: np.ndarray, slots: np.ndarray, squared: np.ndarray) -> None:
    for row in range(len(queries)):
        for slot in range(len(keys)):
            distance = _squared_distance(keys, slot, queries, row)
            if distance < squared[row, 0]:
                _replace_farthest(slots, squared, row, slots.shape[1], slot, distance)


@compiled
def _screen(
    keys: np.ndarray,
    first_slot: int,
    queries: np.ndarray,
    products: np.ndarray,
    margin: float,
    slots: np.ndarray,
    squared: np.ndarray,
) -> None:
    """|q|² + |k|² - 2q·k cancels badly, so it only rules keys out, with a margin for its rounding."""
    norms = np.empty(len(keys), keys.dtype)
    for key in range(len(keys)):
        norms[key] = margin * _squared_norm(keys, key)
    for row in range(len(queries)):
        own_norm = margin * _squared_norm(queries, row)
        limit = squared[row, 0] - own_norm
        for key in range(len(keys)):
            if norms[key] - (products[row, key] + products[row, key]) <= limit:
                distance = _squared_distance(keys, key, queries, row)
                if distance < squared[row, 0]:
                    _replace_farthest(slots, squared, row, slots.shape[1], first_slot + key, distance)
                    limit = squared[row, 0] - own_norm


@compiled
def _sort_heaps(slots: np.ndarray, squared: np.ndarray) -> None:
    for row in range(len(slots)):
        for last in range(slots.shape[1] - 1, 0, -1):
            slot = slots[row, last]
            distance = squared[row, last]
            slots[row, last] = slots[row, 0]
            squared[row, last] = squared[row, 0]
            _replace_farthest(slots, squared, row, last, slot, distance)


@inlined
def _replace_farthest(
    slots: np.ndarray, squared: np.ndarray, row: int, size: int, slot: int, distance: float
) -> None:
    """A row's first `size` entries are a heap with the farthest on top."""
    place = 0
    child = 1
    while child < size:
        if child + 1 < size:
            child += _farther(
                squared[row, child + 1], slots[row, child + 1], squared[row, child], slots[row, child]
            )
        if not _farther(squared[row, child], slots[row, child], distance, slot):
            break
        slots[row, place] = slots[row, child]
        squared[row, place] = squared[row, child]
        place = child
        child = 2 * child + 1
    slots[row, place] = slot
    squared[row, place] = distance


@inlined
def _farther(distance: float, slot: int, other_distance: float, other_slot: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (slot > other_slot))


@inlined
def _squared_distance(keys: np.ndarray, key: int, queries: np.ndarray, row: int) -> float:
    total = keys.dtype.type(0)
    for axis in range(keys.shape[1]):
        difference = keys[key, axis] - queries[row, axis]
        total += difference * difference
    return total


@inlined
def _squared_norm(vectors: np.ndarray, row: int) -> float:
    total = vectors.dtype.type(0)
    for axis in range(vectors.shape[1]):
        total += vectors[row, axis] * vectors[row, axis]
    return total
