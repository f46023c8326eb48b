"""What each learner reaches with every default: on CartPole in 5,000 updates, and on Pendulum in 20,000."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.offline_logs import CARTPOLE, PENDULUM, cartpole_logs, pendulum_log
from benchmarks.output import print_table
from benchmarks.runs import result_of
from manyarms import Transitions

SEEDS = (0, 1, 2)


def row(name: str, log: Transitions, env: str, kind: str, **settings: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "log.npz"), **vars(log))
        experiment = {"job": "offline", "env": env, "data": {"transitions": file}, "device": "cpu"} | settings
        results = [result_of(experiment, {"algorithm.kind": kind, "seed": seed}) for seed in SEEDS]
    scores = [[result[key] for result in results] for key in ("best_reward", "confirmed_reward")]
    cells = [f"{statistics.median(each):.0f} ({min(each):.0f} to {max(each):.0f})" for each in scores]
    return [f"{env}, {name}", f"{results[0]['logged_reward']:.0f}", f"`{kind}`", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--logs", type=Path, help="a folder with cartpole_{mixed,random}.npz and pendulum_mixed.npz"
    )
    parser.add_argument("--kinds", nargs="+", default=["cql", "bcq", "bc", "iql"])
    arguments = parser.parse_args()
    rows = [
        row(name, log, CARTPOLE, kind)
        for name, log in cartpole_logs(arguments.logs).items()
        for kind in arguments.kinds
        if kind != "iql"
    ]
    if "iql" in arguments.kinds:
        schedule = {"epochs": 10, "updates_per_epoch": 2000, "batch_size": 256}
        rows.append(row("mixed", pendulum_log(arguments.logs), PENDULUM, "iql", **schedule))
    print_table(
        "Median and range of three seeds", ["log", "its own mean", "learner", "best", "confirmed"], rows
    )


if __name__ == "__main__":
    main()
