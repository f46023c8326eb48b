import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray

import manyarms
from manyarms import InputError
from manyarms.bandits.evaluate.scan import Scan, scan_log
from manyarms.bandits.logs.log import Fields
from manyarms.bandits.logs.tabular import TableLog
from manyarms.core.settings import Resources
from tests.platform.bandits.evaluate.support import UNIFORM, assert_same, clicks, experiment
from tests.support import crash

pytestmark = pytest.mark.usefixtures("ray_cluster")

CONTEXT = ["age", "device"]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr("manyarms.bandits.evaluate.scan._MIN_PIECE_BYTES", 3000)


def test_workers_give_one_process_s_result_and_a_lost_one_costs_only_its_piece():
    log = clicks(1000).assign(user_id=lambda log: log.index // 4)
    calls = Path("calls").resolve()
    driver = os.getpid()

    def policy(contexts):
        if os.getpid() != driver:
            first = contexts.index[0]
            with calls.open("a") as file:
                print(first, file=file)
            if first == 400 and calls.read_text().split().count("400") == 1:
                time.sleep(0.2)
                os._exit(1)
        return np.where(contexts["device"] == "phone", "b", "a")

    alone, shared = (
        manyarms.evaluate(log, [policy, UNIFORM], context=CONTEXT, workers=n, out=f"run{n}") for n in (0, 2)
    )
    assert_same(shared, alone)
    firsts = list(map(int, calls.read_text().split()))
    assert sorted(first for first in set(firsts) if firsts.count(first) > 1) == [372, 400]


def test_a_run_resumes_with_workers_or_without(run):
    clicks(1000)
    plan = experiment(context=CONTEXT)
    expected = run(plan)
    for before, after in ((2, 0), (0, 2)):
        folder = crash(plan | {"workers": before}, f"killed{before}")
        file = folder / "experiment.yaml"
        file.write_text(file.read_text().replace(f"workers: {before}", f"workers: {after}"))
        assert_same(manyarms.resume(folder, progress=False), expected)


def test_a_worker_names_a_fault_by_its_row():
    log = clicks(1000)
    log.assign(propensity=log.propensity.mask(log.index == 900)).to_csv("log.csv", index=False)
    with pytest.raises(InputError, match="row 902: propensity is empty"):
        manyarms.evaluate("log.csv", UNIFORM, workers=2)


def test_a_worker_that_lacks_the_file_is_sent_it():
    rewards = clicks(500).reward
    log = TableLog(Path("log.csv").resolve(), {"arm": "arm", "reward": "reward"})
    log.fingerprint()
    log._start_digest = "that of another machine's file"
    summary = scan_log([log], Scan(Fields(), None, "", False, False), Resources(2, 1, 0, "cpu"), keep=False)
    assert (summary.rows, len(summary.pieces)) == (len(rewards), 3)


def test_what_workers_parsed_is_kept_for_later_passes_and_parsed_again_once_they_are_lost():
    rewards = clicks(500).reward.tolist()
    log = TableLog(Path("log.csv").resolve(), {"arm": "arm", "reward": "reward"})
    log.fingerprint()
    pieces = scan_log(
        [log], Scan(Fields(), None, "", False, False), Resources(2, 1, 0, "cpu"), keep=True
    ).pieces

    def read():
        return [r for piece in pieces for _, batch in piece.batches(Fields(), 0, 500) for r in batch.rewards]

    with mock.patch.object(TableLog, "batches", side_effect=AssertionError):
        assert read() == rewards
    with mock.patch("ray.get", side_effect=ray.exceptions.OwnerDiedError("", None, "")):
        assert read() == rewards
