"""The CPU time that a large round takes of the head: the driver's and the policy actor's, with 16 workers."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
from manyarms.federated.availability import Availability

from benchmarks.fedex_speed import experiment
from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS, step_seconds

WORKERS = 16
COHORTS = [1000] * 13 + [10_000] * 4 + [100]
"""The clients in each round. One run has both sizes, since starting the workers takes most of its time.

The first round warms up and the last one evaluates, so neither is counted.
"""
SIZES = sorted(set(COHORTS[1:-1]))


def measure() -> list[list[float]]:
    """For each size, the driver's and the policy actor's CPU milliseconds in a mean round."""
    policy: list[psutil.Process] = []
    clocks = []
    sample = Availability.cohort

    def cohort(availability: Availability, _size: int, round_index: int) -> Any:
        return sample(availability, COHORTS[round_index], round_index)

    def read_clocks() -> None:
        if not policy:
            children = psutil.Process().children(recursive=True)
            policy.extend(child for child in children if "FedExPolicy" in " ".join(child.cmdline()))
        (actor,) = policy
        clocks.append([time.process_time(), sum(actor.cpu_times()[:2])])

    settings = experiment("64-64-10", clients=max(SIZES)) | {
        "workers": WORKERS,
        "cpus_per_worker": 1 / WORKERS,
        "rounds": len(COHORTS),
        "evaluation": {"every": len(COHORTS)},
    }
    with mock.patch.object(Availability, "cohort", cohort):
        step_seconds(settings, between=read_clocks)
    milliseconds = 1000 * np.diff(clocks, axis=0)
    return [milliseconds[np.equal(COHORTS[1:], size)].mean(axis=0).tolist() for size in SIZES]


def measure_checkout(checkout: Path) -> list[list[float]]:
    """The same in a process of its own, with that checkout's manyarms."""
    path = os.pathsep.join(str(checkout.resolve() / root) for root in ("platform", "models"))
    command = [sys.executable, "-c", "from benchmarks.fedex_head import measure; print(measure())"]
    printed = subprocess.check_output(
        command, cwd=EXPERIMENTS.parent, env=os.environ | {"PYTHONPATH": path}, text=True
    )
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*", default=[EXPERIMENTS.parent], help="to compare")
    rows = [
        [
            checkout.resolve().name,
            f"{size:,}",
            *(f"{figure:.0f}" for figure in (driver, policy, driver + policy)),
        ]
        for checkout in parser.parse_args().checkouts
        for size, (driver, policy) in zip(SIZES, measure_checkout(checkout), strict=True)
    ]
    print_table("CPU ms a round", ["checkout", "clients a round", "driver", "policy actor", "both"], rows)


if __name__ == "__main__":
    main()
