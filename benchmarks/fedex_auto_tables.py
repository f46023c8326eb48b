"""`tuner: auto` beside the best fixed learning rate in hindsight, on a folder of classification tables."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from benchmarks.fedex_tasks import final_result
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

RATES = (0.01, 0.03, 0.1, 0.3, 1)


def experiment(table: Path) -> dict[str, Any]:
    """The rows are dealt to 40 unlike clients."""
    data = {"table": table.resolve(), "label": "label", "clients": 40, "dirichlet": 0.5}
    return {"job": "fedex", "workers": 0, "data": data, "rounds": 50}


def accuracies(table: Path, settings: dict[str, Any], seeds: range) -> list[float]:
    """In percent."""
    results = (final_result(experiment(table) | settings | {"seed": seed}) for seed in seeds)
    return [100 * result["test_accuracy"] for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", help="each with a column named label")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    rows = []
    leads = []
    for table in arguments.tables:
        fixed = {
            lr: statistics.fmean(accuracies(table, {"train": {"lr": lr, "epochs": 3}}, seeds)) for lr in RATES
        }
        best = max(fixed, key=fixed.__getitem__)
        auto = statistics.fmean(accuracies(table, {"tuner": "auto"}, seeds))
        leads.append(auto - fixed[best])
        rows.append(
            [table.name.partition(".")[0], best, f"{fixed[best]:.1f}", f"{auto:.1f}", f"{leads[-1]:+.1f}"]
        )
    rows.append(["mean", "", "", "", f"{statistics.fmean(leads):+.1f}"])
    header = ["table", "best fixed rate", "its accuracy, %", "auto, %", "lead"]
    print_table(f"Test accuracy over {len(seeds)} seeds", header, rows)


if __name__ == "__main__":
    with limited_threads(1):
        main()
