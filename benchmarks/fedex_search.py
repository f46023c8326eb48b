"""Does FedEx help? Random search and successive halving, each with and without it, at one budget."""

import argparse
import statistics
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.fedex_tasks import MEASURES, job_of, search_of
from benchmarks.output import print_table
from manyarms.core.job import Metrics, Result
from manyarms.core.search import tune_settings
from manyarms.core.source import Source
from manyarms.core.threads import limited_threads
from manyarms.federated.job import FedExJob
from manyarms.tune.plan import GridPlan, milestones

SEARCHES = {"none": "random search", "sha": "successive halving"}
ARMS = (1, 27)


def with_interval(values: list[float], sign: str = "") -> str:
    half = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{statistics.fmean(values):{sign}.3f} ± {half:.3f}"


def winner(source: Source, *, fine_tune: bool = True) -> Result:
    """The result of the trial that the search picks, with the `updates` of all trials together.

    It runs the trials that `manyarms run` would, to the same rungs, but in this process and with no run
    folders, which takes a third of the time. A test holds the two to the same winner.
    """
    tune = tune_settings(source, FedExJob.objectives)
    plan = GridPlan.of(source.overridden({"evaluation.finetune": False}), tune, FedExJob, job_of)
    total = plan.trials[0].total
    # The latest validation loss needs measuring only where trials are compared.
    sparse = {"evaluation.every": total} if tune.metric == "validation_loss" else {}
    alive = [(trial, job_of(trial.point.source.overridden(sparse))) for trial in plan.trials]
    jobs = [job for _, job in alive]
    for job in jobs:
        job.start(None)
    for rounds in milestones(tune, total):
        losses = {trial.number: advanced(job, rounds)[str(tune.metric)] for trial, job in alive}
        alive.sort(key=lambda pair: np.nan_to_num(losses[pair[0].number], nan=np.inf))
        del alive[max(1, len(alive) // tune.reduction) :]
    spent = {"updates": sum(job.get_state()["counts"]["updates"] for job in jobs)}
    if not fine_tune:
        return alive[0][1].result() | spent
    # Only the winner is fine-tuned, since that plays no part in the choice.
    job = job_of(alive[0][0].point.source.overridden({"evaluation.finetune": True} | sparse))
    job.start(None)
    advanced(job, total)
    return job.result() | spent


def advanced(job: FedExJob, rounds: float) -> Metrics:
    row = [job.step() for _ in range(int(rounds) - job.done)][-1]
    return row if "validation_loss" in row else row | job.evaluate()


def compare(task: str, folder: Path, seeds: int, schedulers: list[str], metric: str) -> None:
    rows = []
    for scheduler in schedulers:
        search = SEARCHES[scheduler]
        source = search_of(task, folder).overridden({"tune.scheduler": scheduler, "tune.metric": metric})
        plain, fedex = (
            [winner(source.overridden({"seed": seed, "perturb.arms": arms})) for seed in range(seeds)]
            for arms in ARMS
        )
        for model, key in (
            ("global", f"test_{MEASURES[task]}"),
            ("fine-tuned", f"finetuned_test_{MEASURES[task]}"),
        ):
            without, with_it = ([result[key] for result in results] for results in (plain, fedex))
            gains = [a - b for a, b in zip(with_it, without, strict=True)]
            rows.append(
                [search, model, with_interval(without), with_interval(with_it), with_interval(gains, "+")]
            )
    header = ["search", "model", "without FedEx", "with", "difference"]
    print_table(f"{task}: test {MEASURES[task]} over {seeds} seeds, with 95% intervals", header, rows)
    if means := [result["client_mean_rmse"] for result in plain if "client_mean_rmse" in result]:
        print(f"\nEach client's own mean: {with_interval(means)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the table and the play")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--scheduler", choices=SEARCHES, help="only this search")
    parser.add_argument("--metric", default="validation_loss", help="what picks the winner")
    parser.add_argument("tasks", nargs="*", default=list(MEASURES))
    arguments = parser.parse_args()
    schedulers = [arguments.scheduler] if arguments.scheduler else list(SEARCHES)
    with limited_threads(1):
        for task in arguments.tasks:
            compare(task, arguments.data, arguments.seeds, schedulers, arguments.metric)


if __name__ == "__main__":
    main()
