"""Mistakes on labelled tables played as bandits."""

import argparse
import statistics
from pathlib import Path

from benchmarks.output import print_table, verdict
from benchmarks.runs import result_of

SEEDS = range(10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", type=Path, default=Path("../shared/data/tables"), help="holds NAME.csv.gz"
    )
    tables = parser.parse_args().tables
    tasks = [
        ("shuttle", {"table": tables / "shuttle.csv.gz", "label": "label"}, 10_000, 700),
        ("mushroom", {"table": tables / "mushroom.csv.gz", "label": "label"}, 8_124, 32),
        ("digits", {"builtin": "digits"}, 1_797, 270),
    ]
    rows = []
    for name, data, steps, target in tasks:
        if "table" in data and not data["table"].exists():
            print(f"Skipped {name}: {data['table']} is absent.")
            continue
        experiment = {"job": "bandit", "data": data, "steps": steps}
        ucb, thompson = (
            [result_of(experiment, {"seed": seed, "policy.kind": kind})["regret"] for seed in SEEDS]
            for kind in ("ucb", "thompson")
        )
        cells = [f"{statistics.mean(runs):.0f} ± {statistics.stdev(runs):.0f}" for runs in (ucb, thompson)]
        rows.append([name, f"{steps:,}", *cells, verdict(str(target), statistics.mean(ucb) <= target)])
    header = ["table", "steps", "UCB", "Thompson", "target for UCB"]
    print_table(f"Mistakes at α 0.25: mean ± deviation of {len(SEEDS)} seeds", header, rows)


if __name__ == "__main__":
    main()
