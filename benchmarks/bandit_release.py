"""CPU time beside release 0.1: the README's bandit on a fresh installation, and a step of `AutoBandit`."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.bandit_tables import one_pass
from benchmarks.output import print_table
from benchmarks.release import release_environment

STEPS = """
import sys, time, numpy as np
from manyarms import AutoBandit

for file in sys.argv[1:]:
    x, rewards = np.load(file).values()
    AutoBandit(rewards.shape[1], x.shape[1], seed=0).simulate(x[:600], rewards[:600])  # loads the loops
    bandit = AutoBandit(rewards.shape[1], x.shape[1], seed=0)
    began = time.process_time()
    for context, paid in zip(x, rewards.tolist()):
        arm = bandit.choose(context)
        bandit.learn(context, arm, paid[arm])
    print((time.process_time() - began) / len(x))
"""


def run_seconds(folder: Path, environment: dict[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "manyarms", "run", "digits.yaml"]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", type=Path, help="a folder of NAME.csv.gz with a column label; else digits"
    )
    tables = parser.parse_args().tables
    problems = [one_pass(table, 0) for table in (sorted(tables.glob("*.csv.gz")) if tables else [None])]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30_000, 8))
    rewards = np.sin(x @ rng.normal(0, 0.5, (8, 5))) + rng.normal(0, 0.5, (30_000, 5))
    problems += [(x[:3000], rewards[:3000]), (x, rewards)]
    columns = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "digits.yaml").write_text("job: bandit\ndata: {builtin: digits}\npolicy: {kind: auto}\n")
        files = [folder / f"{index}.npz" for index in range(len(problems))]
        for file, problem in zip(files, problems, strict=True):
            np.savez(file, *problem)
        for cache, environment in (("old", release_environment(folder)), ("new", dict(os.environ))):
            environment |= {"NUMBA_CACHE_DIR": str(folder / cache), "OMP_NUM_THREADS": "1"}
            first, *later = (run_seconds(folder, environment) for _ in range(4))
            printed = subprocess.check_output(
                [sys.executable, "-c", STEPS, *files], cwd=folder, env=environment
            )
            *steps, short, long = (1e6 * float(line) for line in printed.split())
            columns.append([first, statistics.median(later), statistics.geometric_mean(steps), short, long])
    names = [
        "the first run, s",
        "a later run, s",
        "a step on tables, µs",
        "a step of 3,000, µs",
        "a step of 30,000, µs",
    ]
    rows = [
        [name, f"{old:.1f}", f"{new:.1f}", f"{new / old:.2f}"]
        for name, old, new in zip(names, *columns, strict=True)
    ]
    print_table("CPU time", ["work", "release 0.1", "now", "ratio"], rows)


if __name__ == "__main__":
    main()
