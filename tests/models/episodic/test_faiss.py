import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import manyarms
from manyarms import NeuralDictionary
from manyarms_models.episodic._search import nearest

pytest.importorskip("faiss")

CAPACITY = 5000
WIDTH = 16


class Drifting:
    """Clusters whose centres wander with every draw."""

    def __init__(self, spread=0.3, offset=0):
        self.rng = np.random.default_rng(0)
        self.spread = spread
        self.centres = offset + self.rng.normal(size=(30, WIDTH))

    def draw(self, count):
        self.centres += 0.1 * self.rng.normal(size=self.centres.shape)
        noise = self.spread * self.rng.normal(size=(count, WIDTH))
        return (self.rng.choice(self.centres, count) + noise).astype(np.float32)


def filled(source):
    memory = NeuralDictionary(CAPACITY, WIDTH, index="faiss")
    memory.add(source.draw(CAPACITY), np.arange(CAPACITY))
    return memory


@pytest.mark.parametrize(
    ("spread", "offset", "most_lists"),
    [(0.3, 0, 20), (0.3, 5000, 20), (30, 0, 70)],
    ids=["clusters", "far", "none"],
)
def test_recall_holds_through_heavy_eviction_and_drift(spread, offset, most_lists):
    source = Drifting(spread, offset)
    memory = filled(source)
    for _ in range(28):
        memory.add(source.draw(500), np.zeros(500))
        queries = source.draw(40)
        found = memory.query(queries).indices
        truth = nearest(memory.keys.numpy(force=True), queries, 50)[0]
        assert (found[:, :, None] == truth[:, None]).any(axis=2).mean() >= 0.95
    assert memory.get_state()["lists"]["probes"] <= most_lists


def test_a_key_that_was_added_or_moved_is_found_by_the_next_query():
    source = Drifting()
    memory = filled(source)
    elsewhere = -3 * source.draw(16).reshape(2, 8, WIDTH)

    def found(slots):
        return memory.query(memory.keys[slots], k=1).indices.ravel().tolist() == list(slots)

    assert found(memory.add(elsewhere[0], np.zeros(8)))
    memory.update(range(100, 108), elsewhere[1])
    assert found(range(100, 108))


@pytest.mark.parametrize(
    "step",
    [
        lambda memory: memory.step(10),
        lambda memory: torch.optim.SGD(memory.parameters(), lr=10).step(),
        lambda memory: torch.optim.Adam(memory.parameters(), lr=10, fused=True).step(),
        lambda memory: memory.keys.data.sub_(10 * memory.keys.grad),
    ],
    ids=["step", "optimiser", "fused", "data"],
)
def test_a_key_that_a_gradient_moved_is_found_by_the_next_query(step):
    source = Drifting()
    memory = filled(source)
    before = memory.keys.detach().clone()
    memory.read(source.draw(8)).sum().backward()
    step(memory)
    memory.add(source.draw(3), np.zeros(3))  # its own writes hide nothing
    assert len(moved := ((memory.keys - before).norm(dim=1) > 10).nonzero().ravel()) > 50
    assert torch.equal(memory.query(memory.keys[moved], k=1).indices.ravel(), moved)


def test_its_own_writes_build_no_new_index():
    source = Drifting()
    memory = filled(source)
    before = memory.get_state()["lists"]["centroids"]
    memory.read(source.draw(4), sparse=True).sum().backward()
    memory.step(1)
    memory.add(source.draw(3), np.zeros(3))
    assert_array_equal(memory.get_state()["lists"]["centroids"], before)


def test_a_few_huge_keys_leave_the_others_their_precision():
    source = Drifting()
    memory = NeuralDictionary(CAPACITY, WIDTH, index="faiss")
    keys = source.draw(CAPACITY)
    queries = source.draw(20)
    keys[::500] = 1e10
    memory.add(keys, np.zeros(CAPACITY))
    found = memory.query(queries)
    assert_allclose(found.distances, np.linalg.norm(found.keys - queries[:, None], axis=2), rtol=1e-4)
    assert (found.indices[:, :, None] == nearest(keys, queries, 50)[0][:, None]).any(axis=2).mean() >= 0.95


def test_more_neighbours_than_the_scanned_lists_hold():
    source = Drifting()
    assert sorted(filled(source).query(source.draw(1)[0], k=CAPACITY).indices) == list(range(CAPACITY))


def test_a_growing_store_with_tied_keys_goes_on_identically_after_loading():
    source = Drifting()
    memory = NeuralDictionary(CAPACITY, WIDTH, index="faiss")
    batches = [source.draw(700).round() for _ in range(14)]
    for keys in batches[:8]:
        memory.add(keys, np.zeros(700))
    manyarms.save(memory, "memory.safetensors")
    loaded = manyarms.load("memory.safetensors")
    for keys in batches[8:]:
        assert_array_equal(loaded.query(keys[:30]).indices, memory.query(keys[:30]).indices)
        assert_array_equal(loaded.add(keys, np.ones(700)), memory.add(keys, np.ones(700)))
    assert_equal(loaded.get_state(), memory.get_state())
    memory.clear()
    memory.add(batches[0][0], 7)
    assert memory.query(batches[-1][0], k=1).values == 7


def test_without_faiss_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(ValueError, match=r"pip install 'manyarms\[faiss\]'"):
        NeuralDictionary(10, 2, index="faiss")
