"""Helpers that several test modules share."""

import io
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import openpyxl
import psutil
import pytest
import torch
from hypothesis import strategies as st

import manyarms
from manyarms.core.run import Run

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "manyarms"]

DIGITS = {
    "job": "bandit",
    "data": {"builtin": "digits"},
    "steps": 300,
    "policy": {"kind": "ucb", "alpha": 0.25},
}
FEDEX = {
    "job": "fedex",
    "workers": 0,
    "data": {"builtin": "digits", "clients": 12, "dirichlet": 0.5},
    "rounds": 6,
    "clients_per_round": 4,
    "model": {"kind": "mlp", "hidden": [16]},
    "space": {"lr": [0.01, 0.1, 0.3], "dropout": [0.0, 0.3], "momentum": [0, 0.5]},
}
FEDEX_SEARCH = {key: value for key, value in FEDEX.items() if key != "space"} | {
    "rounds": 8,
    "train": {"lr": {"loguniform": [0.001, 1]}, "epochs": {"randint": [1, 3]}, "batch_size": 32},
    "server": {"momentum": {"choice": [0, 0.5]}},
    "perturb": {"arms": 5, "eps": 0.1},
    "tune": {"budget": 19, "scheduler": "sha", "reduction": 2},
}
EPISODIC = {
    "job": "episodic",
    "env": "CartPole-v1",
    "steps": 250,
    "memory": {"capacity": 25, "neighbours": 5},
    "train": {"horizon": 8, "every": 8, "replay": 70, "memory_lr": 0.001},
    "exploration": {"warmup": 40, "decay_steps": 50},
    "evaluation": {"every": 50, "episodes": 2, "confirm_episodes": 3},
}

needs_cuda = pytest.mark.cuda
lacks_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def outside_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return path


def folder_of(result):
    return Path(result["timing"]["folder"])


def rows_of(result):
    return [json.loads(line) for line in (folder_of(result) / "metrics.jsonl").read_text().splitlines()]


def reproducible(result):
    """All of a run that must be the same for one seed."""
    return {key: value for key, value in result.items() if key != "timing"}, rows_of(result)


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock"
    }


@contextmanager
def before_each_step(action):
    """Call `action(run, steps so far)` before every step of the runs inside."""
    advance = Run.advance
    taken = []

    def hooked(run):
        action(run, len(taken))
        taken.append(None)
        return advance(run)

    with mock.patch.object(Run, "advance", hooked):
        yield


class Crash(BaseException):
    pass


def crash(experiment, out, *, checkpoint_after=2, crash_after=4):
    """Leave a run as a kill would: with metrics rows beyond its last checkpoint."""

    def action(run, taken):
        if taken == checkpoint_after:
            run.checkpoint()
        if taken == crash_after:
            raise Crash

    with before_each_step(action), pytest.raises(Crash):
        manyarms.run(experiment, out=out, overrides={"checkpoint_seconds": 1e6}, progress=False)
    return Path(out)


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def rows_written(folder):
    metrics = Path(folder, "metrics.jsonl")
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workbook(**sheets):
    """An xlsx file's bytes, from each sheet's rows."""
    book = openpyxl.Workbook(write_only=True)
    content = io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def damaged(text, alphabet):
    """A strategy: the text with a few stretches cut out or replaced by pieces of `alphabet`."""

    def edited(edits):
        result = text
        for share, length, pieces in edits:
            at = int(share * len(result))
            result = result[:at] + "".join(pieces) + result[at + length :]
        return result

    share = st.integers(0, 9999).map(lambda n: n * 0.618034 % 1)  # spread evenly, whatever hypothesis favours
    edit = st.tuples(share, st.integers(0, 6), st.lists(st.sampled_from(alphabet), max_size=3))
    return st.lists(edit, min_size=1, max_size=3).map(edited)
