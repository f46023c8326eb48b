"""Random sequences of calls, played on a dictionary and on a model that is too plain to be wrong."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import manyarms
from manyarms import NeuralDictionary
from manyarms_models.episodic._search import nearest, nearest_on_device
from tests.support import needs_cuda

THRESHOLD = 1.5
RATE = 0.25


class Model:
    def __init__(self, capacity, merge):
        self.capacity = capacity
        self.merge = merge
        self.entries = {}  # slot → [key, value, extra], the least recently used first

    def nearest(self, key, k):
        return sorted((np.linalg.norm(entry[0] - key), slot) for slot, entry in self.entries.items())[:k]

    def use(self, slot):
        self.entries[slot] = self.entries.pop(slot)

    def add(self, key, value, extra):
        for distance, slot in self.nearest(key, 1 if self.merge else 0):
            if distance <= THRESHOLD:
                entry = self.entries[slot]
                entry[1:] = entry[1] + RATE * (value - entry[1]), extra or entry[2]
                self.use(slot)
                return slot
        slot = len(self.entries) if len(self.entries) < self.capacity else next(iter(self.entries))
        self.entries[slot] = [key, value, extra]
        self.use(slot)
        return slot


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(("capacity", "width"), [(1, 2), (3, 1), (7, 2), (20, 3), (40, 9)])
def test_random_calls(capacity, width, merge):
    rng = np.random.default_rng([capacity, merge])
    memory = NeuralDictionary(capacity, width, merge=merge, merge_threshold=THRESHOLD, merge_rate=RATE)
    model = Model(capacity, merge)
    calls = {"add": 0.4, "query": 0.3, "update": 0.15, "save": 0.12, "clear": 0.03}
    for turn, call in enumerate(rng.choice(list(calls), 150, p=list(calls.values()))):
        # Whole numbers make ties and merges common, and every distance exact.
        keys = rng.integers(-4, 5, (rng.integers(12), width)).astype(float)
        values = rng.normal(size=len(keys))
        if call == "add":
            extras = [{"turn": turn, "row": row} if row % 3 else None for row in range(len(keys))]
            extras = extras if turn % 2 else None
            expected = list(map(model.add, keys, values, extras or [None] * len(keys)))
            assert memory.add(keys, values, extras).tolist() == expected
        elif call == "query" and model.entries:
            k = rng.integers(1, len(model.entries) + 1)
            touch = rng.random() < 0.7
            found = memory.query(keys, k, touch=touch)
            for row, key in enumerate(keys):
                distances, slots = zip(*model.nearest(key, k), strict=True)
                near_keys, near_values, extras = zip(*map(model.entries.get, slots), strict=True)
                assert (found.indices[row].tolist(), found.extras[row]) == (list(slots), list(extras))
                assert_array_equal(found.keys[row], near_keys)
                assert_allclose(
                    [found.distances[row], found.values[row]], [distances, near_values], atol=1e-5
                )
                for slot in reversed(slots if touch else ()):
                    model.use(slot)
        elif call == "update":
            slots = rng.permutation(len(model.entries))[: len(keys)]
            memory.update(slots, keys[: len(slots)], values[: len(slots)])
            for slot, key, value in zip(slots, keys, values, strict=False):
                model.entries[slot][:2] = key, value
        elif call == "save":
            manyarms.save(memory, "memory.safetensors")
            memory = manyarms.load("memory.safetensors")
        elif call == "clear":
            memory.clear()
            model.entries.clear()
        assert memory.get_state()["order"].tolist() == list(model.entries)


def on_device(device):
    def search(keys, queries, k):
        return nearest_on_device(torch.tensor(keys, device=device), torch.tensor(queries, device=device), k)

    return search


@pytest.mark.parametrize(
    "search",
    [nearest, on_device("cpu"), pytest.param(on_device("cuda"), marks=needs_cuda)],
    ids=["numba", "torch", "cuda"],
)
@pytest.mark.parametrize(("queries", "offset"), [(1, 0), (70, 0), (5, 3000)])
def test_search_is_exact_across_blocks_and_far_from_the_origin(search, queries, offset):
    points = (offset + np.random.default_rng(0).normal(size=(17_000 + queries, 8))).astype(np.float32)
    keys = points[queries:]
    asked = points[:queries]
    slots, squared = search(keys, asked, 20)
    for query, found, told in zip(asked, slots, squared, strict=True):
        truth = np.square(keys.astype(float) - query).sum(axis=1)
        assert_allclose([truth[found], told], [np.sort(truth)[:20]] * 2, rtol=1e-5)
        assert len(set(found)) == 20
