"""What each learner reaches on CartPole's logs in 5,000 updates, with every default."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.offline_logs import CARTPOLE, cartpole_logs
from benchmarks.output import print_table, verdict
from benchmarks.runs import result_of

SEEDS = (0, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a folder with cartpole_mixed.npz and cartpole_random.npz")
    rows = []
    medians = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, log in cartpole_logs(parser.parse_args().logs).items():
            np.savez(file := Path(folder, f"{name}.npz"), **vars(log))
            experiment = {"job": "offline", "env": CARTPOLE, "data": {"transitions": file}, "device": "cpu"}
            for kind in ("cql", "bcq", "bc"):
                results = [result_of(experiment, {"algorithm.kind": kind, "seed": seed}) for seed in SEEDS]
                scores = [[result[key] for result in results] for key in ("best_reward", "confirmed_reward")]
                medians[name, kind] = statistics.median(scores[0])
                cells = [
                    f"{statistics.median(each):.0f} ({min(each):.0f}-{max(each):.0f})" for each in scores
                ]
                rows.append([name, f"{results[0]['logged_reward']:.0f}", f"`{kind}`", *cells])
    print_table(
        "Median and range of three seeds", ["log", "its own mean", "learner", "best", "confirmed"], rows
    )
    print(verdict("\nCQL reaches 475 from the mixed log", medians["mixed", "cql"] >= 475))
    print(verdict("CQL reaches 100 from the random log", medians["random", "cql"] >= 100))


if __name__ == "__main__":
    main()
