"""Does the norm guard harm honest clients? With and without it, at tame learning rates and at wild ones."""

import argparse
import statistics
from pathlib import Path

from benchmarks.fedex_tasks import MEASURES, final_result, single_run_of
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

SEEDS = range(5)
RATES = {
    "digits": {"tame": [0.03, 0.1, 0.3], "wild": [0.03, 0.1, 0.3, 1, 10]},
    "parkinsons": {"tame": [0.003, 0.01, 0.03], "wild": [0.003, 0.01, 0.03, 0.1, 1]},
    "shakespeare": {"tame": [0.3, 1, 2], "wild": [0.3, 1, 2, 10, 100]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the table and the play")
    folder = parser.parse_args().data
    rows = []
    for task, measure in MEASURES.items():
        for name, rates in RATES[task].items():
            common = single_run_of(task, folder) | {"space": {"lr": rates}, "rounds": 50}
            on, off = (
                [final_result(common | {"seed": s, "norm_guard": guard}) for s in SEEDS]
                for guard in (True, False)
            )
            dropped = sum(run["dropped_updates"] for run in on) / sum(run["updates"] for run in on)
            means = (
                statistics.fmean(run[f"test_{measure}"] or float("nan") for run in runs) for runs in (on, off)
            )
            rows.append([f"{task}, {measure}", name, *(f"{mean:.4g}" for mean in means), f"{dropped:.1%}"])
    print_table(
        f"Test figures over {len(SEEDS)} seeds", ["task", "rates", "guard", "no guard", "dropped"], rows
    )


if __name__ == "__main__":
    with limited_threads(1):
        main()
