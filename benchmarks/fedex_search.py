"""Does FedEx help? Random search and successive halving, each with and without it, at one budget."""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS
from manyarms.experiment.job import Metrics, Result
from manyarms.experiment.search import tune_settings
from manyarms.experiment.source import Source
from manyarms.grids.budgets import milestones
from manyarms.grids.plan import GridPlan
from manyarms.jobs.fedex.job import FedExJob
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms.runtime.threads import limited_threads

TASKS = {"digits": "accuracy", "parkinsons": "rmse", "shakespeare": "accuracy"}
SEARCHES = {"random search": "none", "successive halving": "sha"}
ARMS = (1, 27)


def data_of(task: str, folder: Path) -> dict[str, Path]:
    files = {"parkinsons": ("table", "parkinsons_updrs.csv"), "shakespeare": ("play", "tinyshakespeare.txt")}
    return {f"data.{key}": folder.resolve() / name for key, name in [files[task]]} if task in files else {}


def with_interval(values: list[float], sign: str = "") -> str:
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{statistics.fmean(values):{sign}.3f} ± {half:.3f}"


def winner(source: Source) -> Result:
    """The result of the trial that the search picks.

    It runs the trials that `manyarms run` would, to the same rungs, but in this process and with no run
    folders, which takes a third of the time. A test holds the two to the same winner.
    """
    tune = tune_settings(source, FedExJob.objectives)
    plan = GridPlan.of(source.overridden({"evaluation.finetune": False}), tune, FedExJob, prepared)
    alive = [(trial, prepared(trial.point.source)) for trial in plan.trials]
    for _, job in alive:
        job.start(None)
    for rounds in milestones(tune, plan.trials[0].total):
        losses = {trial.number: advanced(job, rounds)[str(tune.metric)] for trial, job in alive}
        alive.sort(key=lambda pair: np.nan_to_num(losses[pair[0].number], nan=np.inf))
        del alive[max(1, len(alive) // tune.reduction) :]
    # Only the winner is fine-tuned, since that plays no part in the choice.
    job = prepared(alive[0][0].point.source.overridden({"evaluation.finetune": True}))
    job.start(None)
    advanced(job, job.total)
    return job.result()


def prepared(source: Source) -> FedExJob:
    return FedExJob(source.settings(FedExSettings))


def advanced(job: FedExJob, rounds: float) -> Metrics:
    return [job.step() for _ in range(int(rounds) - job.done)][-1]


def compare(task: str, folder: Path, seeds: int) -> None:
    rows = []
    for search, scheduler in SEARCHES.items():
        source = Source.of(EXPERIMENTS / "benchmarks" / f"{task}.yaml")
        source = source.overridden(data_of(task, folder) | {"tune.scheduler": scheduler})
        plain, fedex = (
            [winner(source.overridden({"seed": seed, "perturb.arms": arms})) for seed in range(seeds)]
            for arms in ARMS
        )
        for model, key in (
            ("global", f"test_{TASKS[task]}"),
            ("fine-tuned", f"finetuned_test_{TASKS[task]}"),
        ):
            without, with_it = ([result[key] for result in results] for results in (plain, fedex))
            gains = [a - b for a, b in zip(with_it, without, strict=True)]
            rows.append(
                [search, model, with_interval(without), with_interval(with_it), with_interval(gains, "+")]
            )
            print(task, search, model, without, with_it, file=sys.stderr)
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
    with limited_threads(1):
        for task in arguments.tasks:
            compare(task, arguments.data, arguments.seeds)


if __name__ == "__main__":
    main()
