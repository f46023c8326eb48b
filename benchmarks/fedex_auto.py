"""`tuner: auto` beside FedAvg and FedEx alone, each in one run, and beside successive halving."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from scipy import stats

from benchmarks.fedex_search import winner
from benchmarks.fedex_tasks import MEASURES, final_result, search_of, single_run_of
from benchmarks.output import print_table
from manyarms.core.job import Result
from manyarms.core.threads import limited_threads

HALVING = "successive halving with FedEx"
WIDE_SPACE = {"lr": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0], "momentum": [0, 0.5, 0.9]}


def methods(task: str) -> dict[str, dict[str, Any]]:
    """Shakespeare's clients always train for one epoch, as in the FedEx paper."""
    one_epoch = task == "shakespeare"
    return {
        "FedAvg": {"tuner": "fedex"},
        "FedEx over a wide space": {"space": WIDE_SPACE | ({} if one_epoch else {"epochs": [1, 2, 4]})},
        "auto": {"tuner": "auto"} | ({"train": {"epochs": 1}} if one_epoch else {}),
    }


def result_of(task: str, method: str, folder: Path, seed: int) -> Result:
    if method == HALVING:
        return winner(search_of(task, folder).overridden({"seed": seed}), fine_tune=False)
    return final_result(single_run_of(task, folder) | methods(task)[method] | {"seed": seed})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(), help="holds the table and the play")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", help="one method")
    parser.add_argument("tasks", nargs="*", default=list(MEASURES))
    arguments = parser.parse_args()
    rows = []
    for task in arguments.tasks:
        measure = MEASURES[task]
        for name in (*methods(task), HALVING):
            if arguments.only not in (None, name):
                continue
            results = [result_of(task, name, arguments.data, seed) for seed in range(arguments.seeds)]
            values = [result[f"test_{measure}"] for result in results]
            mean = f"{statistics.fmean(values):.4g} ± {stats.sem(values):.2g}"
            worst = max(values) if measure == "rmse" else min(values)
            rows.append(
                [f"{task}, {measure}", name, max(r["updates"] for r in results), mean, f"{worst:.4g}"]
            )
    header = ["task", "method", "client updates", "mean ± standard error", "worst"]
    print_table(f"Test figures over {arguments.seeds} seeds", header, rows)


if __name__ == "__main__":
    with limited_threads(1):
        main()
