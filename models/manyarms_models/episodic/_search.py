"""Nearest-neighbour search, exact or with faiss's inverted lists, and the result of a query."""

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from manyarms_models.compiling import compiled, inlined
from manyarms_models.extras import optional
from manyarms_models.state import State

DELTA = 1e-3

_A = TypeVar("_A", np.ndarray, Tensor)
Nearest = tuple[np.ndarray, np.ndarray]

_MIN_QUERIES_FOR_MATMUL = 3
_QUERY_BLOCK = 64
_KEY_BLOCK = 1024  # small enough that a block's dot products stay in the CPU cache
_DEVICE_QUERY_BLOCK = 512
_DEVICE_KEY_BLOCK = 16_384
_MIN_KEYS = 4096  # below this, exact search is as quick
_TRAINING_KEYS_A_LIST = 40
_CHECKS_A_TRAINING = 8
_CHECKED_QUERIES = 64
_CHECKED_NEIGHBOURS = 50
_WANTED_RECALL = 0.985
_KEYS_A_CALL = 8192


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Copies of each query's nearest entries, nearest first: tensors for a tensor, and otherwise arrays.

    The shapes are those of a batch. A single query has no first axis.
    """

    values: Any
    """The entries' values, shaped (queries, k)."""
    distances: Any
    """The Euclidean distances, shaped (queries, k)."""
    indices: Any
    """The entries' slots, shaped (queries, k)."""
    keys: Any
    """The entries' keys, shaped (queries, k, key_width)."""
    _texts: np.ndarray | None = field(repr=False)

    @cached_property
    def extras(self) -> list[Any]:
        """The entries' extra data, as a list for each query. An entry without any has `None`."""
        texts = np.full(self.indices.shape, None) if self._texts is None else self._texts
        return list(_decoded(texts.tolist()))


def kernel_mean(squared_distances: _A, values: _A, delta: float = DELTA) -> _A:
    """Average over the last axis with weights 1 / (d² + δ) (Pritzel et al. 2017, equations 2 and 5)."""
    weights = 1 / (squared_distances + delta)
    return (weights / weights.sum(-1)[..., None] * values).sum(-1)


def _decoded(texts: list[Any] | str | None) -> Any:
    if isinstance(texts, list):
        return [_decoded(text) for text in texts]
    return None if texts is None else json.loads(texts)


def nearest(keys: np.ndarray, queries: np.ndarray, k: int) -> Nearest:
    """Return each query's `k` nearest slots, and their squared distances. Lower slots win ties."""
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
    """Search with torch on any device, in float64, which tells apart close keys far from the origin."""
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
    """Rule out keys by |q|² + |k|² - 2q·k, with a margin for its rounding, and measure the rest exactly."""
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
    """Replace the top of a row's max-heap, which is its first `size` entries."""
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


class InvertedLists:
    """A faiss IVF index: N keys lie in √N lists, and a query scans the lists with the nearest centroids.

    The centroids are trained again whenever as many keys were written as there were at the last training. In
    between, the number of lists to scan is set by measuring the recall against exact search. So keys without
    clusters make the search slow, but not inaccurate. The methods' `keys` are all the dictionary's keys,
    indexed by slot.
    """

    def __init__(self) -> None:
        _faiss()
        self._index: Any = None
        self._origin = np.zeros(0, np.float32)
        """The keys' median, which is subtracted because faiss's distance formula suffers from cancellation.

        A mean would follow a few huge keys, and cost all the other keys their precision.
        """
        self._until_training = self._until_check = 0

    def nearest(self, keys: np.ndarray, queries: np.ndarray, k: int) -> Nearest:
        if self._index is None or not len(queries):
            return nearest(keys, queries, k)
        squared, slots = self._index.search(queries - self._origin, k)
        if (short := slots[:, -1] < 0).any():  # the scanned lists held fewer than k
            slots[short], squared[short] = nearest(keys, queries[short], k)
        return slots, squared

    def written(self, keys: np.ndarray, slots: np.ndarray) -> None:
        """Update the index for the keys that are new or changed in `slots`, which must be distinct."""
        self._until_training -= len(slots)
        self._until_check -= len(slots)
        if self._index is None or self._until_training <= 0:
            self.train(keys)
            return
        if (moved := slots[slots < self._index.ntotal]).size:
            self._index.update_vectors(moved, keys[moved] - self._origin)
        self._append(keys)
        if self._until_check <= 0:
            self._check(keys, slots)

    def train(self, keys: np.ndarray) -> None:
        """Build the index anew."""
        self._index = None
        if len(keys) < _MIN_KEYS:
            return
        lists = math.isqrt(len(keys))
        rng = np.random.default_rng(0)
        sample = keys[rng.choice(len(keys), lists * _TRAINING_KEYS_A_LIST, replace=False)]
        self._origin = np.median(sample, axis=0)
        self._index = _empty_index(keys.shape[1], lists)
        self._index.train(sample - self._origin)
        self._index.make_direct_map()
        self._append(keys)
        self._until_training = len(keys)
        self._check(keys, np.arange(len(keys)))

    def get_state(self) -> State | None:
        """Return the index's state. It keeps the order of each list's slots, since that order breaks ties."""
        if (index := self._index) is None:
            return None
        sizes = [index.invlists.list_size(number) for number in range(index.nlist)]
        members = [
            _faiss().rev_swig_ptr(index.invlists.get_ids(number), size)
            for number, size in enumerate(sizes)
            if size
        ]
        return {
            "origin": self._origin.copy(),
            "centroids": index.quantizer.reconstruct_n(0, index.nlist),
            "sizes": np.array(sizes),
            "members": np.concatenate(members),
            "probes": index.nprobe,
            "until_training": self._until_training,
            "until_check": self._until_check,
        }

    def restore(self, keys: np.ndarray, state: State | None) -> None:
        if state is None:
            return
        faiss = _faiss()
        centroids = state["centroids"]
        members = state["members"].astype(np.int64)
        fits = centroids.shape == (len(state["sizes"]), keys.shape[1]) and state["probes"] >= 1
        if not fits or not np.array_equal(np.sort(members), np.arange(len(keys))):
            raise ValueError("The stored index does not fit the stored keys.")
        index = _empty_index(keys.shape[1], len(centroids))
        self._origin = state["origin"].astype(np.float32)
        index.quantizer.add(centroids)
        for number, slots in enumerate(np.split(members, np.cumsum(state["sizes"].clip(0))[:-1])):
            codes = (keys[slots] - self._origin).view(np.uint8)
            index.invlists.add_entries(number, len(slots), faiss.swig_ptr(slots), faiss.swig_ptr(codes))
        index.is_trained = True
        index.ntotal = len(keys)
        index.nprobe = state["probes"]
        index.make_direct_map()
        self._index = index
        self._until_training = state["until_training"]
        self._until_check = state["until_check"]

    def _append(self, keys: np.ndarray) -> None:
        for first in range(self._index.ntotal, len(keys), _KEYS_A_CALL):
            self._index.add(keys[first : first + _KEYS_A_CALL] - self._origin)

    def _check(self, keys: np.ndarray, latest: np.ndarray) -> None:
        """Set how many lists a query scans, to reach the wanted recall for both typical and recent keys."""
        rng = np.random.default_rng(self._until_training)
        samples = rng.choice(len(keys), _CHECKED_QUERIES), rng.choice(latest, _CHECKED_QUERIES)
        self._index.nprobe = max(2, *(self._lists_needed(keys, keys[np.unique(slots)]) for slots in samples))
        self._until_check = len(keys) // _CHECKS_A_TRAINING

    def _lists_needed(self, keys: np.ndarray, queries: np.ndarray) -> int:
        quantizer = self._index.quantizer
        # The first neighbour is the query itself.
        neighbours = nearest(keys, queries, _CHECKED_NEIGHBOURS + 1)[0][:, 1:]
        homes = quantizer.assign(keys[neighbours.ravel()] - self._origin, 1).reshape(neighbours.shape)
        # Each list's position in a query's scan order, shaped (queries, lists).
        turns = quantizer.assign(queries - self._origin, self._index.nlist).argsort(axis=1)
        return 1 + math.ceil(np.quantile(np.take_along_axis(turns, homes, axis=1), _WANTED_RECALL))


def _empty_index(width: int, lists: int) -> Any:
    faiss = _faiss()
    return faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, lists)


def _faiss() -> ModuleType:
    return optional("faiss", "index: faiss")
