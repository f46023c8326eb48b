import os
import stat
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import manyarms
from manyarms import DiscreteBandit, FedExPolicy, InputError, ParametricBandit
from manyarms.core import state_file as store

FILE = Path("state")
STATE = {
    "a": [np.arange(6.0).reshape(2, 3).T, {"b": np.array(3), "empty": np.zeros((0, 2))}],
    "a.0": np.array([True]),
    "plain": [2**100, float("nan"), None, "é"],
}


def test_state_comes_back_whole():
    store.write_state(FILE, "thing", STATE)
    assert_equal(store.read_state(FILE), ("thing", STATE))


def test_no_flipped_bit_or_cut_gives_a_wrong_state():
    store.write_state(FILE, "thing", STATE)
    content = FILE.read_bytes()
    refused = 0
    for position in range(len(content)):
        flipped = content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        for damaged in (flipped, content[:position]):
            FILE.write_bytes(damaged)
            try:
                assert_equal(store.read_state(FILE), ("thing", STATE))
            except InputError:
                refused += 1
    assert refused > 1.9 * len(content)


def test_a_later_format_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", 99)
        store.write_state(FILE, "thing", {})
    with pytest.raises(InputError, match="format 99.*Upgrade"):
        store.read_state(FILE)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    store.write_state(FILE, "thing", {"version": 1})
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        store.write_state(FILE, "thing", {"version": 2})
    assert store.read_state(FILE)[1] == {"version": 1}
    assert list(Path().iterdir()) == [FILE]


def test_objects_are_never_pickled():
    with pytest.raises(ValueError, match="only JSON values"):
        store.write_state(FILE, "thing", {"x": object()})


def test_saved_learners_go_on_identically():
    x = np.random.default_rng(0).normal(size=(50, 3))
    discrete = DiscreteBandit(["a", 7], 3, kind="thompson", ridge=2)
    discrete.learn(x, discrete.choose(x), x[:, 0])
    parametric = ParametricBandit(3, kind="thompson")
    parametric.learn(x, x[:, 0])
    for learner, act in (
        (discrete, lambda bandit: bandit.choose(x).tolist()),
        (parametric, lambda bandit: [bandit.choose(x) for _ in range(30)]),
        (FedExPolicy({"lr": [1, 2, 3]}, seed=None), lambda policy: [policy.sample() for _ in range(30)]),
    ):
        manyarms.save(learner, FILE)
        loaded = manyarms.load(FILE)
        assert act(loaded) == act(learner)
        assert_equal(loaded.get_state(), learner.get_state())


def test_a_replace_flushes_the_file_before_and_the_folder_after(monkeypatch):
    flushed = []

    def fsync(descriptor):
        flushed.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), FILE.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    store.write_state(FILE, "kind", {})
    assert flushed == [(False, False), (True, True)]
