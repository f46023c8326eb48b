"""One worker against two, and a grid of many trials against a grid of one."""

import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.fedex_speed import experiment
from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS, step_seconds
from manyarms.distributed.connection import connected

BANDIT = {
    "job": "bandit",
    "data": {"env": "manyarms/Linear-v0", "options": {"arms": 10, "features": 32}},
    "policy": {"kind": "ucb", "alpha": 0.25},
    "baseline": False,
    "sync_every": 5000,
    "log_every": 10_000,
    "steps": 200_000,
}
FEDEX = experiment("784-200-10") | {"rounds": 20, "train": {"batch_size": 10, "epochs": 3}}
SELDOM_SYNCED = BANDIT | {"sync_every": 50_000, "log_every": 100_000, "steps": 2_000_000}
JOBS = {
    "bandit, decisions, `sync_every` 5,000": (BANDIT, 10_000),
    "bandit, decisions, `sync_every` 50,000": (SELDOM_SYNCED, 100_000),
    "FedEx, client updates": (FEDEX, 100),
}


def rate(settings: dict[str, Any], work_a_step: int, workers: int) -> float:
    return work_a_step / statistics.median(step_seconds(settings | {"workers": workers})[1:])


def command_seconds(trials: int) -> float:
    """The whole command, Ray's start included."""
    seeds = f"seed={{grid_search: {list(range(trials))}}}"
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "manyarms", "run", EXPERIMENTS / "bandit.yaml", "--set", seeds]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> None:
    rows = []
    with connected("local", cpus=2):
        for name, job in JOBS.items():
            one = rate(*job, workers=1)
            two = rate(*job, workers=2)
            rows.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}×"])
    print_table("Work a second", ["job", "one worker", "two", "ratio"], rows)
    one = command_seconds(1)
    many = command_seconds(24)
    row = [f"{one:.1f}", f"{many:.1f}", f"{many / one:.2f}×"]
    print_table("Seconds for a grid of digits bandits", ["1 trial", "24 trials", "ratio"], [row])


if __name__ == "__main__":
    main()
