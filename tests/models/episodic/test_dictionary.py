import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import manyarms
from manyarms import InputError, NeuralDictionary, NeuralDictionarySet
from tests.support import lacks_cuda, needs_cuda


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def filled(entries=12, width=3, **options):
    memory = NeuralDictionary(entries, width, seed=0, **options)
    memory.add(normal(entries, width), normal(entries))
    return memory


def filled_set(sizes=(8, 5, 6), **options):
    memories = NeuralDictionarySet(len(sizes), 8, 3, seed=0, **options)
    actions = np.repeat(np.arange(len(sizes)), sizes)
    memories.add(normal(len(actions), 3), actions, actions)
    return memories


def test_a_read_is_the_kernel_weighted_mean():
    memory = NeuralDictionary(5, 1)
    memory.add([[0], [2], [9]], [10, 20, 30])
    near = 1 / (0.5**2 + 0.001)
    far = 1 / (1.5**2 + 0.001)
    assert memory.read([0.5], k=2).item() == pytest.approx((10 * near + 20 * far) / (near + far))
    assert memory.read([[0.5]], k=3, delta=1e9).tolist() == pytest.approx([20])


def test_results_take_the_form_of_the_query():
    memory = filled()
    slot = memory.add(np.ones(3), 7, {"seen": np.arange(2)})
    one = memory.query([1, 1, 1], 2)
    batch = memory.query(torch.ones(4, 3, requires_grad=True), 2)
    assert (one.indices[0], one.values[0], one.extras) == (slot, 7, [{"seen": [0, 1]}, None])
    assert (type(one.keys), one.keys.shape) == (np.ndarray, (2, 3))
    assert (type(batch.keys), batch.keys.shape, batch.extras) == (torch.Tensor, (4, 2, 3), [one.extras] * 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_gradcheck_of_the_query_the_keys_and_the_values(device):
    memory = filled(dtype=torch.float64, device=device)
    queries = torch.tensor(normal(3, 3, seed=1), requires_grad=True, device=device)
    inputs = (queries, memory.keys, memory.values)
    assert torch.autograd.gradcheck(lambda q, *_: memory.read(q, k=4), inputs, nondet_tol=1e-12)
    assert all(gradient.any() for gradient in torch.autograd.grad(memory.read(queries, k=4).sum(), inputs))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_step_is_sgd_and_moved_keys_are_found_at_once(sparse, device):
    ours = filled(device=device)
    torchs = filled(device=device)
    for queries in normal(2, 2, 3, seed=1):
        ours.read(queries, k=3, sparse=sparse).sum().backward()
        torchs.read(queries, k=3).sum().backward()
    ours.step(5.0)
    torch.optim.SGD(torchs.parameters(), lr=5.0).step()
    torch.testing.assert_close(ours.parameters(), torchs.parameters(), rtol=1e-4, atol=1e-5)
    assert ours.keys.grad is None
    assert np.abs(ours.keys.numpy(force=True) - normal(12, 3)).max() > 1
    for memory in (ours, torchs):
        found = memory.query(memory.keys, k=1)
        assert (found.indices.ravel().tolist(), found.distances.max()) == (list(range(12)), 0)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("evicted_before_backward", [False, True])
def test_an_evicted_entrys_gradient_never_moves_its_successor(sparse, evicted_before_backward):
    memory = filled(3)
    mean = memory.read(np.zeros(3), k=3, sparse=sparse)
    if not evicted_before_backward:
        mean.backward()
    slot = memory.add([5, 5, 5], 1)
    if evicted_before_backward:
        mean.backward()
    before = [parameter.detach().clone() for parameter in memory.parameters()]
    memory.step(1.0)
    for old, new in zip(before, memory.parameters(), strict=True):
        assert (old != new).reshape(3, -1).any(1).tolist() == [other != slot for other in range(3)]


def test_a_new_key_is_found_at_once_so_repeats_merge():
    memory = NeuralDictionary(10, 2, merge=True)
    memory.add([[1, 1], [1, 1.005], [1, 1.02]], [0, 10, 5])
    memory.add([1, 1], 11)
    assert len(memory) == 2
    assert_allclose(memory.query([1, 1], k=2).values, [2, 5])


def test_a_batch_evicts_a_different_entry_for_each_key():
    memory = filled()
    memory.query(np.zeros(3), k=12)  # all were last used by one call
    assert len(set(memory.add(normal(9, 3, seed=1), np.zeros(9)))) == 9


def test_a_lookup_without_touch_leaves_the_order_of_eviction():
    memory = filled()
    oldest = normal(12, 3)[:2]
    memory.query(oldest[0], k=1, touch=False)
    memory.read(oldest[0], k=1, touch=False)
    memory.read(oldest[1], k=1)
    assert memory.add(np.ones((2, 3)), [0, 0]).tolist() == [0, 2]


def test_neither_evicting_nor_searching_allocates_by_the_size_of_the_store():
    memory = filled(100_000, 2)
    keys = normal(32, 2)
    memory.query(keys, k=5)
    tracemalloc.start()
    memory.add(keys, np.zeros(32))
    adding = tracemalloc.get_traced_memory()[1]
    memory.query(keys, k=5)
    searching = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert adding < 100_000 / 8
    assert searching < 100_000 * 4


def test_clearing_keeps_the_options_and_the_parameters():
    memory = filled(merge=True, merge_threshold=0.2, merge_rate=0.5)
    keys = memory.keys
    memory.clear()
    assert (len(memory), memory.ready(1), keys.any()) == (0, False, False)
    memory.add([[0, 0, 0], [0, 0, 0.15]], [0, 4])
    assert (len(memory), memory.values[0], memory.keys is keys) == (1, 2, True)


@pytest.mark.parametrize(("width", "dtype"), [(1, "float64"), (7, "float32"), (513, "float32")])
def test_it_loads_at_any_width_and_samples_on_identically(width, dtype):
    memory = filled(width=width, dtype=dtype)
    memory.sample(3)
    manyarms.save(memory, "memory.safetensors")
    loaded = manyarms.load("memory.safetensors")
    assert_equal(loaded.get_state(), memory.get_state())
    assert_array_equal(loaded.sample(5), memory.sample(5))


def test_it_serves_in_inference_mode():
    with torch.inference_mode():
        assert filled().read(torch.tensor(normal(12, 3)), k=1).tolist() == pytest.approx(normal(12))


def test_a_copy_is_independent():
    memory = filled()
    before = memory.get_state()
    other = copy.deepcopy(memory)
    other.add(np.ones(3), 9)
    assert other.read(np.ones(3), k=1) == 9
    assert_equal(memory.get_state(), before)


def test_a_folder_gives_its_latest_checkpoint_and_a_pickle_is_refused():
    with pytest.raises(InputError, match="no numbered file"):
        manyarms.load(".")
    for entries in (2, 10, 9):
        manyarms.save(filled(entries), f"memory-{entries}.safetensors")
    assert len(manyarms.load(".")) == 10
    Path("memory-11.safetensors").write_bytes(pickle.dumps(filled()))
    with pytest.raises(InputError, match="memory-11.safetensors: the file is damaged"):
        manyarms.load(".")


def test_a_state_whose_order_points_outside_the_store_is_refused():
    state = filled().get_state()
    state["order"][0] = 10**6
    with pytest.raises(ValueError, match="order of use"):
        NeuralDictionary.from_state(state)


GOOD = np.ones((2, 3))
NAN = np.array([[1, 1, 1], [1, np.nan, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.add(NAN, [0, 1], [1, 1]), r"keys\[1, 1\] is nan"),
        (lambda m: m.add(GOOD * 1e60, [0, 1], [1, 1]), r"keys\[0, 0\] is 1e\+60"),
        (lambda m: m.add(GOOD, [0, 1], [1, np.inf]), r"values\[1\] is inf"),
        (lambda m: m.add(np.ones((2, 4)), 0, [1, 1]), r"shape \(2, 4\); it must be 1-D or 2-D with 3"),
        (lambda m: m.add(GOOD, [0, 3], [1, 1]), "Unknown action 3: they go from 0 to 2"),
        (lambda m: m.add(GOOD, -1, [1, 1]), "Unknown action -1"),
        (lambda m: m.add(GOOD, [0, 0.5], [1, 1]), "whole numbers"),
        (lambda m: m.add(GOOD, [0], [1, 1]), "one for each of the 2"),
        (lambda m: m.add(GOOD, [0, 1], [1, 1], ["a", {1}]), r"extras\[1\] cannot be stored: it holds a set"),
        (lambda m: m[0].add(GOOD, [1, 1], "ab"), "extras must be a list"),
        (lambda m: m[0].add(GOOD, [1, 1], pd.DataFrame({"a": [1, 2], "b": [3, 4]})), "extras must be a list"),
        (lambda m: m[0].add(GOOD, [1, 1], {"a", "b"}), "extras must be a list"),
        (lambda m: m[0].add(GOOD, [1]), "one for each of the 2"),
        (lambda m: m[0].add([[1, 2, 3], [1]], [1, 1]), "rows of equal length"),
        (lambda m: m.query(NAN, 0, k=2), "is nan"),
        (lambda m: m.query(GOOD, 1, k=6), "k is 6, but the dictionary holds only 5"),
        (lambda m: m.query(GOOD, 1, k=0), "k is 0"),
        (lambda m: m.query(GOOD, True, k=1), "whole numbers"),
        (lambda m: m.read(GOOD, k=6), "Action 1 holds only 5"),
        (lambda m: m.read(GOOD, [0, 1], k=6), "Action 1 holds only 5"),
        (lambda m: m.read(GOOD, k=2, delta=0), "delta is 0"),
        (lambda m: m[1].update([0, 5], GOOD), "Unknown slot 5"),
        (lambda m: m[1].update([2, 2], GOOD), "twice"),
        (lambda m: m[1].update([0, 1], NAN, [1, 1]), "is nan"),
        (lambda m: m[1].update([0, 1], GOOD, [1, np.nan]), "is nan"),
        (lambda m: m[1].update([0], GOOD, [1]), "one for each of the 1 slot"),
        (lambda m: m[1].sample(6), "holds only 5"),
        (lambda m: m.sample(18), "Action 1 holds only 5"),
        (lambda m: m.step(-1), "rate is -1"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(call, message):
    memories = filled_set()
    before = memories.get_state()
    with pytest.raises(ValueError, match=message):
        call(memories)
    assert_equal(memories.get_state(), before)


def test_a_gradient_that_is_not_finite_moves_nothing():
    memories = filled_set()
    (memories.read(GOOD, k=2) * torch.tensor([1, 1, torch.nan])).sum().backward()
    before = memories.get_state()
    with pytest.raises(ValueError, match="NaN or huge"):
        memories.step(0.1)
    assert_equal(memories.get_state(), before)
    torch.optim.SGD(memories.parameters(), lr=0.1).step()
    with pytest.raises(ValueError, match=r"dictionary's keys\[.*is nan"):
        memories.query(GOOD, 2, k=1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["keys", "values"])
def test_what_an_optimiser_made_nan_is_neither_served_nor_saved_until_it_is_mended(name, fused):
    memory = filled()
    (memory.read(GOOD, k=2) * torch.nan).sum().backward()
    torch.optim.SGD([getattr(memory, name)], lr=0.1, fused=fused).step()
    for call in (lambda: memory.query(GOOD, k=1), lambda: manyarms.save(memory, "memory.safetensors")):
        with pytest.raises(ValueError, match=rf"dictionary's {name}\[.*is nan"):
            call()
    memory.update(range(12), normal(12, 3), np.ones(12))
    assert memory.read(GOOD[0], k=1) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity is 0"),
        ({"capacity": 10**400}, "the limit is 16"),
        ({"capacity": 10**6, "actions": 5000}, "the limit is 16"),
        ({"key_width": 10**6}, "at most 65,536"),
        ({"merge": 0.01}, "boolean"),
        ({"index": "annoy"}, "exact. or .faiss"),
        ({"index": "faiss", "dtype": np.float64}, "float32 on the CPU"),
        ({"dtype": torch.int64}, "dtype is 'int64'"),
        pytest.param({"device": "cuda"}, "no such GPU", marks=lacks_cuda),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        NeuralDictionarySet(**{"actions": 2, "capacity": 4, "key_width": 3} | options)


def test_a_set_keeps_each_actions_entries_apart():
    memories = filled_set()
    slots = memories.add(GOOD, [2, 1], [2, 1], ["for two", "for one"])
    assert (slots.tolist(), memories.query(GOOD[0], 1, k=1).extras) == ([6, 5], ["for one"])
    assert (memories.ready(6), memories.ready(7)) == (True, False)
    assert_allclose(memories.read(GOOD, k=4).detach(), [[0, 1, 2]] * 2, rtol=1e-6)
    assert_allclose(memories.read(GOOD, [2, 1], k=4).detach(), [2, 1], rtol=1e-6)
    manyarms.save(memories, "set.safetensors")
    assert_equal(manyarms.load("set.safetensors").get_state(), memories.get_state())


def test_a_sets_read_passes_gradcheck():
    memories = NeuralDictionarySet(2, 4, 3, dtype="float64")
    memories.add(normal(8, 3), [0, 1] * 4, normal(8))
    queries = torch.tensor(normal(3, 3, seed=1), requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda q, *_: memories.read(q, [1, 0, 1], 3), (queries, *memories.parameters())
    )


def test_a_set_samples_its_actions_evenly():
    memories = filled_set((8, 5, 5))
    keys, actions = memories.sample(16)
    assert np.bincount(actions).tolist() == [6, 5, 5]
    assert len(np.unique(keys, axis=0)) == 16
    assert all(
        memories.query(key, action, k=1).distances == 0 for key, action in zip(keys, actions, strict=True)
    )
    assert {memories.sample(1)[1].item() for _ in range(30)} == {0, 1, 2}
    with pytest.raises(ValueError, match="an even sample has at most 16"):
        memories.sample(17)
