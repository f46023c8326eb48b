"""Decisions per CPU-second of a whole `job: bandit` on a table, beside a Python loop and Vowpal Wabbit."""

import argparse
import statistics
import time
from pathlib import Path

from benchmarks.bandit_tables import data_block, one_pass, python_loop, vowpal_wabbit
from benchmarks.output import print_table
from benchmarks.runs import result_of
from manyarms.core.threads import limited_threads
from manyarms_models.bandits.linear import DiscreteBandit

TURNS = 5
LONG = 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", type=Path, help="a table with a column label; else digits")
    table = parser.parse_args().table
    x, rewards = one_pass(table, 0)

    def job(steps: int) -> float:
        began = time.process_time()
        data = data_block(table and table.resolve())
        result_of({"job": "bandit", "data": data, "steps": steps, "policy": {"kind": "ucb"}}, {})
        return (time.process_time() - began) / steps

    contenders = {
        "`choose` and `learn` in a Python loop": lambda: (
            python_loop(DiscreteBandit(rewards.shape[1], x.shape[1]), x, rewards).seconds
        ),
        f"the job, one pass of {len(x):,} rows": lambda: job(len(x)),
        f"the job, {LONG:,} steps": lambda: job(LONG),
        "Vowpal Wabbit, `--cbify`": lambda: vowpal_wabbit(x, rewards, "", 0).seconds,
    }
    turns = [[1 / seconds() for seconds in contenders.values()] for _ in range(1 + TURNS)][1:]
    rows = [
        [
            name,
            f"{statistics.median(turn[index] for turn in turns):,.0f}",
            f"{statistics.median(turn[index] / turn[0] for turn in turns):.2f}×",
        ]
        for index, name in enumerate(contenders)
    ]
    print_table(f"Median of {TURNS} turns", ["contender", "decisions per CPU-second", "to the loop"], rows)


if __name__ == "__main__":
    with limited_threads(1):
        main()
