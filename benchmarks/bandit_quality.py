"""Mistakes and time on labelled tables played as bandits, beside Vowpal Wabbit."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.bandit_tables import TUNED, one_pass, python_loop, vowpal_wabbit
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads
from manyarms_models.bandits.auto import AutoBandit
from manyarms_models.bandits.linear import DiscreteBandit

NAMES = ("auto", "ucb, α 0.25", "ucb", "Vowpal Wabbit")


def contest(x: np.ndarray, rewards: np.ndarray, seed: int) -> list[tuple[float, float]]:
    shape = rewards.shape[1], x.shape[1]
    bandits = (
        AutoBandit(*shape, seed=seed),
        DiscreteBandit(*shape, alpha=0.25, seed=seed),
        DiscreteBandit(*shape, seed=seed),
    )
    return [*(python_loop(bandit, x, rewards) for bandit in bandits), vowpal_wabbit(x, rewards, TUNED, seed)]


def slowest_call(x: np.ndarray, rewards: np.ndarray) -> float:
    """The CPU seconds of `AutoBandit`'s slowest `choose` or `learn`."""
    bandit = AutoBandit(rewards.shape[1], x.shape[1], seed=0)
    clock = [time.thread_time()]
    for context, paid in zip(x, rewards, strict=True):
        arm = bandit.choose(context)
        clock.append(time.thread_time())
        bandit.learn(context, arm, paid[arm])
        clock.append(time.thread_time())
    return np.diff(clock).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", type=Path, help="a folder of NAME.csv.gz with a column label; else digits"
    )
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    tables = sorted(arguments.tables.glob("*.csv.gz")) if arguments.tables else [None]
    contest(*(part[:300] for part in one_pass(None, 0)), seed=0)  # loads the compiled loops
    rows = []
    means = []
    for table in tables:
        passes = [one_pass(table, seed) for seed in range(arguments.seeds)]
        outcomes = [contest(*each, seed) for seed, each in enumerate(passes)]
        mistakes, seconds = np.mean(outcomes, axis=0).T
        means.append(mistakes)
        rows.append(
            [
                table.name.removesuffix(".csv.gz") if table else "digits",
                *(f"{100 * share:.1f}" for share in mistakes),
                *(f"{1e6 * seconds[index]:.0f}" for index in (0, 2, 3)),
                f"{seconds[0] / seconds[2]:.0f}×",
                f"{1e3 * slowest_call(*passes[0]):.1f}",
            ]
        )
    ratios = [f"{geometric_mean(each[0] / each[index] for each in means):.3f}" for index in range(len(NAMES))]
    rows.append(["geometric mean of auto / column", *ratios, *[""] * 5])
    times = ["auto, µs", "ucb, µs", "Vowpal Wabbit, µs", "auto / ucb", "auto's slowest call, ms"]
    print_table(
        f"Mistakes in percent, and CPU time a step: {arguments.seeds} seeds", ["table", *NAMES, *times], rows
    )


if __name__ == "__main__":
    with limited_threads(1):
        main()
