"""The CPU time that a large round takes of the head: the driver's and the policy actor's, with 16 workers."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.fedex_speed import experiment
from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS, step_seconds

WORKERS = 16
ROUNDS = {1000: 12, 10_000: 4}
"""Those that are measured, by clients a round. One comes before them, and one with the evaluation after."""


def measure(clients: int) -> list[float]:
    """The driver's and the policy actor's CPU milliseconds in a mean round."""
    rounds = ROUNDS[clients] + 2
    policy: list[psutil.Process] = []
    clocks = []

    def read_clocks() -> None:
        if not policy:
            children = psutil.Process().children(recursive=True)
            policy.extend(child for child in children if "FedExPolicy" in " ".join(child.cmdline()))
        (actor,) = policy
        clocks.append([time.process_time(), sum(actor.cpu_times()[:2])])

    settings = experiment("64-64-10", clients=clients) | {
        "workers": WORKERS,
        "cpus_per_worker": 1 / WORKERS,
        "clients_per_round": clients,
        "rounds": rounds,
        "evaluation": {"every": rounds},
    }
    step_seconds(settings, between=read_clocks)
    return (1000 * np.subtract(clocks[-2], clocks[0]) / ROUNDS[clients]).tolist()


def measure_checkout(checkout: Path, clients: int) -> list[float]:
    """The same in a process of its own, with that checkout's manyarms."""
    path = os.pathsep.join(str(checkout.resolve() / root) for root in ("platform", "models"))
    code = f"from benchmarks.fedex_head import measure; print(measure({clients}))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=EXPERIMENTS.parent, env=os.environ | {"PYTHONPATH": path}, text=True
    )
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*", default=[EXPERIMENTS.parent], help="to compare")
    parser.add_argument("--clients", type=int, choices=ROUNDS, help="only this many a round")
    arguments = parser.parse_args()
    rows = []
    for clients in [arguments.clients] if arguments.clients else ROUNDS:
        for checkout in arguments.checkouts:
            driver, policy = measure_checkout(checkout, clients)
            rows.append(
                [f"{clients:,}", checkout.name, *(f"{ms:.1f}" for ms in (driver, policy, driver + policy))]
            )
    print_table("CPU ms a round", ["clients a round", "checkout", "driver", "policy actor", "both"], rows)


if __name__ == "__main__":
    main()
