"""A job's device is checked where it works, and may change when the run is resumed."""

from pathlib import Path

import pytest

import manyarms
from manyarms import InputError
from manyarms.core.metrics import read_rows
from manyarms.core.migrations import migrated
from tests.pretend_cuda import pretend_gpu
from tests.support import DIGITS, EPISODIC, FEDEX, crash, lacks_cuda

OFFLINE = {
    "job": "offline",
    "env": "CartPole-v1",
    "data": {"record": {"steps": 200}},
    "algorithm": {"hidden": [8]},
    "epochs": 2,
    "updates_per_epoch": 6,
    "log_every": 2,
    "evaluation": {"episodes": 1, "confirm_episodes": 2},
}
JOBS = {
    "bandit": DIGITS | {"data": {"env": "manyarms/Parametric-v0"}, "steps": 20, "log_every": 4},
    "fedex": FEDEX | {"clients_per_round": 2, "space": {"lr": [0.1, 0.3]}},
    "episodic": EPISODIC
    | {
        "steps": 32,
        "exploration": {"warmup": 12, "decay_steps": 10},
        "evaluation": {"every": 8, "episodes": 1, "confirm_episodes": 2},
    },
    "offline": OFFLINE,
}


def last_figures(folder):
    row = read_rows(Path(folder, "metrics.jsonl"))[-1]
    return {key: value for key, value in row.items() if isinstance(value, int | float)}


def move(folder, old, new):
    experiment = Path(folder, "experiment.yaml")
    experiment.write_text(experiment.read_text().replace(f"device: {old}", f"device: {new}"))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(run, job, first, then):
    experiment = JOBS[job]
    with pretend_gpu() as counts:
        folder = crash(experiment | {"device": first}, "out", checkpoint_after=3, crash_after=3)
        assert bool(counts["kernels"]) == (first == "cuda")
    move(folder, first, then)
    with pretend_gpu() as counts:
        manyarms.resume(folder, progress=False)
        assert (counts["kernels"] > 10) == (then == "cuda")
        run(experiment, {"device": first})
    assert last_figures(folder) == pytest.approx(last_figures("run-0"), rel=0.01)


def test_an_old_checkpoint_no_longer_holds_a_run_to_its_device():
    settings = {"job": "bandit", "policy.kind": "ucb"}
    old = {"settings": settings | {"device": "cuda", "trial 0001's device": "cuda"}, "state": None}
    assert migrated("checkpoint", old, 1)["settings"] == settings


@lacks_cuda
@pytest.mark.parametrize("job", JOBS)
def test_the_card_is_checked_when_the_work_starts_and_not_before(run, job):
    experiment = JOBS[job] | {"device": "cuda"}
    assert manyarms.check(experiment).settings["device"] == "cuda"
    with pytest.raises(InputError, match="device: .*no such GPU"):
        run(experiment)
    with pretend_gpu(usable=False), pytest.raises(InputError, match="device: .*no kernel image"):
        run(experiment)
    assert not list(Path().glob("run-*"))


SHORT_FEDEX = JOBS["fedex"] | {"rounds": 2}
OWN_MODEL = """
from torch import nn

def build(features, outputs):
    return nn.Sequential(nn.Linear(features, 4), nn.LayerNorm(4), nn.Linear(4, outputs))
"""
FEDERATED = {
    "tuner auto": {key: value for key, value in SHORT_FEDEX.items() if key != "space"} | {"tuner": "auto"},
    "adam": SHORT_FEDEX | {"train": {"optimizer": "adam", "clip": 1}, "server": {"optimizer": "adam"}},
    "own model": SHORT_FEDEX | {"model": {"factory": "own_layers:build"}},
}


@pytest.mark.slow
@pytest.mark.parametrize("learner", FEDERATED)
def test_a_federated_learner_gives_on_a_gpu_what_it_gives_on_the_cpu(run, learner):
    Path("own_layers.py").write_text(OWN_MODEL)
    with pretend_gpu() as counts:
        run(FEDERATED[learner], {"device": "cuda"})
        assert counts["kernels"] > 10
    run(FEDERATED[learner], {"device": "cpu"})
    assert last_figures("run-0") == pytest.approx(last_figures("run-1"), rel=0.01)
