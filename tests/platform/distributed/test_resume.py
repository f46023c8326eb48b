import os
import shutil
import signal
from pathlib import Path

import pytest

import manyarms
from manyarms import InputError
from manyarms.core.checkpoint import Checkpoint
from tests.support import DIGITS, FEDEX, before_each_step, contents, crash, reproducible

CHECKPOINT = "checkpoint/state.safetensors"
EXPERIMENTS = {
    "table, past one pass": DIGITS | {"steps": 2000, "log_every": 450, "policy": {"kind": "thompson"}},
    "batches": DIGITS | {"batch": 7, "policy": {"kind": "greedy"}},
    "parametric": DIGITS | {"data": {"env": "manyarms/Parametric-v0", "options": {"user_features": 2}}},
    "long episodes": DIGITS | {"data": {"env": "CartPole-v1"}},
    "fedex": FEDEX | {"fedex": {"sched": "adaptive", "gamma": 0.5}},
}


def resume(folder):
    return manyarms.resume(folder, progress=False)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_resumed_run_is_an_unbroken_one(run, name):
    folder = crash(EXPERIMENTS[name], "out")
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"half a ro')
    (folder / "checkpoint" / ".state.safetensors.1234.partial").write_text("half a checkpoint")
    resumed = resume(folder)
    unbroken = run(EXPERIMENTS[name])
    assert reproducible(resumed) == reproducible(unbroken)
    assert (folder / "policy.safetensors").read_bytes() == Path("run-0/policy.safetensors").read_bytes()
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize("experiment", [DIGITS, FEDEX], ids=["bandit", "fedex"])
def test_a_kill_before_the_first_checkpoint_or_after_the_last(run, experiment):
    unbroken = run(experiment)
    assert reproducible(resume(crash(experiment, "early", checkpoint_after=None))) == reproducible(unbroken)

    Path("earliest").mkdir()
    shutil.copy("run-0/experiment.yaml", "earliest")
    assert reproducible(resume("earliest")) == reproducible(unbroken)

    shutil.copytree("run-0", "late", ignore=shutil.ignore_patterns("result.json", "report.html", "policy.*"))
    assert reproducible(resume("late")) == reproducible(unbroken)
    assert Path("late/policy.safetensors").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_finishes_the_step_and_keeps_it(number):
    handler = signal.getsignal(number)
    with (
        before_each_step(lambda _, taken: taken == 3 and os.kill(os.getpid(), number)),
        pytest.raises(KeyboardInterrupt),
    ):
        manyarms.run(FEDEX, out="out", progress=False)
    assert Checkpoint.read(Path("out", CHECKPOINT)).state["done"] == 4
    assert signal.getsignal(number) is handler


def test_checkpoints_are_periodic():
    rounds = []

    def look(run, _):
        rounds.append((Checkpoint.read(run.folder.checkpoint).state or {}).get("done"))

    with before_each_step(look):
        manyarms.run(FEDEX | {"checkpoint_seconds": 0}, progress=False)
    assert rounds == [None, 1, 2, 3, 4, 5]


def test_a_finished_run_is_left_alone(run):
    result = run(DIGITS)
    before = contents("run-0")
    assert resume("run-0") == result
    assert contents("run-0") == before


def edit(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new, 1))


@pytest.fixture
def table_run():
    Path("t.csv").write_text("x,y\n1,a\n2,b\n3,a\n")
    return crash(DIGITS | {"data": {"table": "t.csv", "label": "y"}}, "out")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: os.truncate(f"out/{CHECKPOINT}", 500), "damaged"),
        (lambda: Path("out", CHECKPOINT).unlink(), "no such file"),
        (lambda: os.truncate("out/metrics.jsonl", 10), "missing or were changed"),
        (lambda: edit("t.csv", b"3,a", b"3,b"), "data has changed"),
        (
            lambda: edit("out/experiment.yaml", b"0.25", b"0.5"),
            "policy.alpha is 0.5, but the run began with 0.25",
        ),
    ],
)
def test_damage_or_change_is_refused_and_nothing_is_overwritten(table_run, harm, message):
    harm()
    before = contents(table_run)
    with pytest.raises(InputError, match=message):
        resume(table_run)
    assert contents(table_run) == before


def test_data_may_move(table_run):
    Path("t.csv").rename("moved.csv")
    edit("out/experiment.yaml", b"t.csv", b"moved.csv")
    assert resume(table_run)["steps"] == 300
