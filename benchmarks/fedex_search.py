"""Does FedEx help? Random search and successive halving, each with and without it, at one budget."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from scipy import stats

from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS, result_of
from manyarms.runtime.connection import connected

TASKS = {"digits": "accuracy", "parkinsons": "rmse", "shakespeare": "accuracy"}
SEARCHES = {"random search": "none", "successive halving": "sha"}
ARMS = (1, 27)


def data_of(task: str, folder: Path) -> dict[str, Path]:
    files = {"parkinsons": ("table", "parkinsons_updrs.csv"), "shakespeare": ("play", "tinyshakespeare.txt")}
    return {f"data.{key}": folder.resolve() / name for key, name in [files[task]]} if task in files else {}


def with_interval(values: list[float], sign: str = "") -> str:
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{statistics.fmean(values):{sign}.3f} ± {half:.3f}"


def winner(task: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """The result of the trial that validation picked."""
    return result_of(EXPERIMENTS / "benchmarks" / f"{task}.yaml", overrides)["best"]["result"]


def compare(task: str, folder: Path, seeds: int) -> None:
    rows = []
    for search, scheduler in SEARCHES.items():
        common = data_of(task, folder) | {"tune.scheduler": scheduler}
        plain, fedex = (
            [winner(task, common | {"seed": seed, "perturb.arms": arms}) for seed in range(seeds)]
            for arms in ARMS
        )
        for model, key in (
            ("global", f"test_{TASKS[task]}"),
            ("fine-tuned", f"finetuned_test_{TASKS[task]}"),
        ):
            # A winner whose model is not finite has no RMSE; it must spoil the mean, not drop out of it.
            without, with_it = (
                [r[key] if r[key] is not None else float("nan") for r in runs] for runs in (plain, fedex)
            )
            gains = [a - b for a, b in zip(with_it, without, strict=True)]
            rows.append(
                [search, model, with_interval(without), with_interval(with_it), with_interval(gains, "+")]
            )
    header = ["search", "model", "without FedEx", "with", "difference"]
    print_table(f"{task}: test {TASKS[task]} over {seeds} seeds, with 95% intervals", header, rows)
    if means := [result["client_mean_rmse"] for result in plain if "client_mean_rmse" in result]:
        print(f"\nEach client's own mean: {with_interval(means)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the table and the play")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    arguments = parser.parse_args()
    with connected("local", cpus=2):
        for task in arguments.tasks:
            compare(task, arguments.data, arguments.seeds)


if __name__ == "__main__":
    main()
