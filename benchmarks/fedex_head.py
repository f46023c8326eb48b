"""The CPU time that a large round takes of the head: the driver's and the policy actor's, with 5 workers."""

import time
from typing import Any
from unittest import mock

import numpy as np
import psutil

from benchmarks.fedex_speed import experiment
from benchmarks.output import print_table
from benchmarks.runs import step_seconds
from manyarms.federated.rounds import Rounds

WORKERS = 5  # as many as the head calls itself in a large pool
COHORTS = [1000] * 13 + [10_000] * 4 + [100]
"""The clients in each round. One run has both sizes, since starting the workers takes most of its time.

The first round warms up and the last one evaluates, so neither is counted.
"""
SIZES = sorted(set(COHORTS[1:-1]))


def measure() -> list[list[float]]:
    """For each size, the driver's and the policy actor's CPU milliseconds in a mean round."""
    policy: list[psutil.Process] = []
    clocks = []
    sample = Rounds._sample

    def cohort(rounds: Rounds, _size: int, round_index: int) -> Any:
        return sample(rounds, COHORTS[round_index], round_index)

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
    with mock.patch.object(Rounds, "_sample", cohort):
        step_seconds(settings, between=read_clocks)
    milliseconds = 1000 * np.diff(clocks, axis=0)
    return [milliseconds[np.equal(COHORTS[1:], size)].mean(axis=0).tolist() for size in SIZES]


def main() -> None:
    rows = [
        [f"{size:,}", *(f"{figure:.0f}" for figure in (driver, policy, driver + policy))]
        for size, (driver, policy) in zip(SIZES, measure(), strict=True)
    ]
    print_table("CPU ms a round", ["clients a round", "driver", "policy actor", "both"], rows)


if __name__ == "__main__":
    main()
