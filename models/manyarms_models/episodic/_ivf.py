"""Approximate search with faiss's inverted lists, kept accurate while the keys turn over and drift."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from manyarms_models.episodic._exact import Nearest, nearest
from manyarms_models.extras import optional
from manyarms_models.state import State

_MIN_KEYS = 4096  # below this, exact search is as quick
_TRAINING_KEYS_A_LIST = 40
_CHECKS_A_TRAINING = 8
_CHECKED_QUERIES = 64
_CHECKED_NEIGHBOURS = 50
_WANTED_RECALL = 0.985
_KEYS_A_CALL = 8192


class InvertedLists:
    """N keys lie in √N lists, each under a centroid, and a query scans the lists of the nearest centroids.

    The centroids are trained again whenever as many keys were written as there were at the last training.
    In between, the number of lists to scan is set by measuring the recall against exact search. So keys
    without clusters make it slow, not wrong. Methods take `keys`, all that the dictionary holds, by slot.
    """

    def __init__(self) -> None:
        _faiss()
        self._index: Any = None
        self._origin = np.zeros(0, np.float32)
        """The keys' median. It is subtracted, since faiss ranks centroids by a formula that cancels.
        A mean would follow a few huge keys, and all others would lose their digits to it."""
        self._until_training = self._until_check = 0

    def nearest(self, keys: np.ndarray, queries: np.ndarray, k: int) -> Nearest:
        if self._index is None or not len(queries):
            return nearest(keys, queries, k)
        squared, slots = self._index.search(queries - self._origin, k)
        if (short := slots[:, -1] < 0).any():  # the scanned lists held fewer than k
            slots[short], squared[short] = nearest(keys, queries[short], k)
        return slots, squared

    def written(self, keys: np.ndarray, slots: np.ndarray) -> None:
        """Take in the keys that are new or have moved in these slots, which all differ."""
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
        """With each list's slots in their order, which decides between keys at the same distance."""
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
        """Scan enough lists both for queries like any key, and for queries like the latest."""
        rng = np.random.default_rng(self._until_training)
        samples = rng.choice(len(keys), _CHECKED_QUERIES), rng.choice(latest, _CHECKED_QUERIES)
        self._index.nprobe = max(2, *(self._lists_needed(keys, keys[np.unique(slots)]) for slots in samples))
        self._until_check = len(keys) // _CHECKS_A_TRAINING

    def _lists_needed(self, keys: np.ndarray, queries: np.ndarray) -> int:
        quantizer = self._index.quantizer
        # The first neighbour is the query itself.
        neighbours = nearest(keys, queries, _CHECKED_NEIGHBOURS + 1)[0][:, 1:]
        homes = quantizer.assign(keys[neighbours.ravel()] - self._origin, 1).reshape(neighbours.shape)
        # (queries, lists): when each list would be scanned.
        turns = quantizer.assign(queries - self._origin, self._index.nlist).argsort(axis=1)
        return 1 + math.ceil(np.quantile(np.take_along_axis(turns, homes, axis=1), _WANTED_RECALL))


def _empty_index(width: int, lists: int) -> Any:
    faiss = _faiss()
    return faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, lists)


def _faiss() -> ModuleType:
    return optional("faiss", "index: faiss")
