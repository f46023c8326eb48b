"""What any release stored opens, whole, in this one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import manyarms
from manyarms.core.checkpoint import Checkpoint
from manyarms.core.kinds import KINDS
from manyarms.core.saved import _LEARNERS
from manyarms.core.state_file import read_state
from manyarms_models.bandits.kinds import class_paths
from tests.promises.samples import ITEMS, RUNS, SAVED, STORED, VISITORS, current_samples
from tests.support import before_each_step


def samples(pattern):
    return pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob(pattern)))


def unpacked(name):
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def assert_holds(found, stored):
    """A later release may add keys, and the clock goes on."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"timing"}:
            assert_holds(found[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert_equal(found, stored)


def test_everything_that_can_be_stored_has_a_sample():
    assert (set(SAVED), set(RUNS)) == ({*_LEARNERS, *class_paths()}, set(KINDS))
    assert [name for name in current_samples() if not (STORED / name).is_dir()] == []


@samples("saved-*")
def test_a_saved_object_knows_what_it_knew(name):
    expected = unpacked(name)
    learner = manyarms.load("saved.safetensors")
    if not isinstance(learner, dict):  # as the state of a user's own learner is
        assert_holds(learner.get_state(), read_state(Path("saved.safetensors"))[1])
    assert_allclose(SAVED[name.split("-")[1]][1](learner), expected, rtol=1e-4, atol=1e-6)


@samples("run-*")
def test_a_killed_run_goes_on_from_its_checkpoint(name):
    """The later steps are not compared, since another kind of processor may round them differently."""
    expected = unpacked(name)
    saved = Checkpoint.read(Path("run/checkpoint/state.safetensors"))
    kept = Path("run/metrics.jsonl").read_bytes()[: saved.metrics.size]
    taken_up = []
    with before_each_step(lambda run, taken: taken or taken_up.append(run.job.get_state())):
        result = manyarms.resume("run", progress=False)
    assert_holds(taken_up[0], saved.state)
    assert kept
    assert Path("run/metrics.jsonl").read_bytes().startswith(kept)
    assert result.keys() >= expected.keys()


@samples("run-knobs-*")
def test_a_system_is_put_back_from_its_originals(name):
    unpacked(name)
    Path("level").write_text("9\n")
    assert manyarms.restore("run") == {"level": "5"}
    assert Path("level").read_text() == "5\n"


@samples("grid-*")
def test_a_finished_grid_gives_its_result_report_and_policies(name):
    expected = unpacked(name)
    assert_holds(manyarms.resume("run"), expected)
    assert 'class="chart"' in manyarms.report("run").read_text()
    assert manyarms.load(f"run/trials/{expected['best']['name']}/policy.safetensors").arms == (0, 1)


@samples("store-*")
def test_a_store_has_its_bandit_and_takes_the_rewards_it_waits_for(name):
    expected = unpacked(name)
    with manyarms.LiveBandit("live.sqlite") as live:
        status = live.status()
        assert (list(status.arms), status.decisions, status.waiting) == (["a", "b", "c"], 8, 2)
        assert np.allclose(live.snapshot().probabilities(VISITORS), expected["chances"], atol=1e-6)
        assert live.reward(expected["waiting"], 1.0)
    log = {"job": "evaluate", "data": {"log": "live.sqlite"}, "target": {"kind": "uniform"}}
    assert "6 rows" in manyarms.check(log).data


@samples("rankings-*")
def test_a_store_repeats_its_rankings_and_knows_their_rewards(name):
    expected = unpacked(name)
    with manyarms.LiveBandit("live.sqlite") as live:
        again = {id: live.rank({}, ITEMS, event_id=id) for id in expected}
        assert {id: [ranking.items, ranking.propensities] for id, ranking in again.items()} == expected
        assert (live.status().decisions, live.status().deferred) == (6, 2)
        assert [live.reward("page-0", 1.0, slot=1, key=key) for key in ("click", "sale")] == [False, True]
