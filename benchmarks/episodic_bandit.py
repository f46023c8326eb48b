"""The episodic bandit's regret beside LinUCB's, each at its best α."""

import argparse
import statistics
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from benchmarks.output import print_table
from manyarms.bandits.simulate.job import BanditJob
from manyarms.bandits.simulate.settings import BanditSettings
from manyarms.core.threads import limited_threads

SEEDS = range(5)


@dataclass(frozen=True)
class Task:
    data: dict[str, Any]
    horizons: tuple[int, ...]
    """The steps at which regret is read. Each is a multiple of the first."""
    first_alphas: dict[str, float]


def wheel(delta: float, *horizons: int) -> Task:
    data = {"env": "manyarms/Wheel-v0", "options": {"delta": delta}}
    return Task(data, horizons, {"episodic": 4, "ucb": 16})


TASKS = {
    "wheel, δ 0.5": wheel(0.5, 10_000),
    "wheel, δ 0.95": wheel(0.95, 10_000, 20_000),
    "digits": Task({"builtin": "digits"}, (1797,), {"episodic": 0.125, "ucb": 0.125}),
    "`manyarms/Linear-v0`": Task({"env": "manyarms/Linear-v0"}, (3000,), {"episodic": 0.25, "ucb": 1}),
}


def regrets(task: Task, kind: str, alpha: float, seed: int) -> dict[int, float]:
    settings = BanditSettings(
        job="bandit",
        data=task.data,
        policy={"kind": kind, "alpha": alpha},
        seed=seed,
        steps=task.horizons[-1],
        log_every=task.horizons[0],
        baseline=False,
    )
    with closing(BanditJob(settings)) as job:
        job.start(None)
        rows = [job.step() for _ in range(task.horizons[-1] // task.horizons[0])]
    return {row["step"]: row["regret"] for row in rows}


def at_best_alpha(task: Task, kind: str) -> dict[int, tuple[float, list[float]]]:
    """For each horizon, the power of two that beats its half and its double, and each seed's regret there."""
    runs: dict[float, list[dict[int, float]]] = {}

    def of_seeds(alpha: float, steps: int) -> list[float]:
        if alpha not in runs:
            runs[alpha] = [regrets(task, kind, alpha, seed) for seed in SEEDS]
        return [run[steps] for run in runs[alpha]]

    best = {}
    for steps in task.horizons:
        alpha = task.first_alphas[kind]
        previous = None
        while alpha != previous:
            totals = {near: sum(of_seeds(near, steps)) for near in (alpha, alpha / 2, alpha * 2)}
            previous = alpha
            alpha = min(totals, key=totals.__getitem__)
        best[steps] = alpha, of_seeds(alpha, steps)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the tasks whose name holds this")
    only = parser.parse_args().only
    rows = []
    for name, task in TASKS.items():
        if only not in name:
            continue
        with limited_threads(1):
            episodic = at_best_alpha(task, "episodic")
            linear = at_best_alpha(task, "ucb")
        for steps in task.horizons:
            cells = [
                f"{statistics.mean(runs):,.0f} ± {statistics.stdev(runs):,.0f} (α {alpha:g})"
                for alpha, runs in (episodic[steps], linear[steps])
            ]
            ratio = sum(episodic[steps][1]) / sum(linear[steps][1])
            rows.append([name, f"{steps:,}", *cells, f"{ratio:.2f}"])
    header = ["problem", "steps", "episodic", "LinUCB", "ratio"]
    print_table(f"Regret: mean ± deviation of {len(SEEDS)} seeds", header, rows)


if __name__ == "__main__":
    main()
