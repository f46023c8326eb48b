"""The knob engines' regret and CPU time beside Optuna's TPE."""

import argparse
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from threadpoolctl import threadpool_limits

from benchmarks.knob_problems import Problem, functions, table
from benchmarks.output import print_table, verdict
from manyarms_models.knobs import Config, KnobTuner, Range


class Tpe:
    """With its defaults. Numbers are given by their rank, so that it knows their order as ours does."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._knobs = problem.knobs
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))

    def ask(self) -> Config:
        self._trial = self._study.ask()
        return {name: self._suggest(name, knob) for name, knob in self._knobs.items()}

    def tell(self, _config: Config, cost: float | None) -> None:
        self._study.tell(
            self._trial, float("inf") if cost is None else cost
        )  # so that it learns from failures

    def _suggest(self, name: str, knob: list[Any] | Range) -> Any:
        if isinstance(knob, Range):
            return self._trial.suggest_float(name, knob.low, knob.high)
        if isinstance(knob[0], str) or len(knob) <= 2:
            return self._trial.suggest_categorical(name, knob)
        return knob[self._trial.suggest_int(name, 0, len(knob) - 1)]


def search(
    engine: str, problem: Problem, seed: int, stops: Iterable[int], noise: float
) -> tuple[list[float], float]:
    """The true regret of what looked best at each stop, and the CPU ms a suggestion up to the first."""
    tuner = Tpe(problem, seed) if engine == "tpe" else KnobTuner(problem.knobs, engine=engine, seed=seed)
    rng = np.random.default_rng([seed, 1])
    seen = []
    seconds = []
    for _ in range(max(stops)):
        began = time.process_time()
        config = tuner.ask()
        cost = problem.cost(config)
        measured = None if cost is None else cost * (1 + noise * rng.standard_normal())
        tuner.tell(config, measured)
        seconds.append(time.process_time() - began)
        seen.append((np.inf if measured is None else measured, config))
    regrets = [problem.regret(min(seen[:stop], key=lambda trial: trial[0])[1]) for stop in stops]
    return regrets, 1000 * statistics.fmean(seconds[: min(stops)])


def measure(
    engine: str, problems: list[Problem], seeds: range, stops: tuple[int, ...] = (50,), noise: float = 0
) -> tuple[np.ndarray, float]:
    """Regrets as (stops, problems, seeds), and milliseconds."""
    runs = [[search(engine, problem, seed, stops, noise) for seed in seeds] for problem in problems]
    regrets = np.array([[regret for regret, _ in row] for row in runs]).transpose(2, 0, 1)
    return regrets, float(np.mean([[milliseconds for _, milliseconds in row] for row in runs]))


def shown(regrets: np.ndarray) -> str:
    by_seed = np.atleast_2d(regrets).mean(axis=0)
    return f"{by_seed.mean():.2f} ± {by_seed.std(ddof=1) / len(by_seed) ** 0.5:.2f}"


def row(name: str, ours: np.ndarray, theirs: np.ndarray, most: float | None = 1.0) -> list[str]:
    ratio = ours.mean() / theirs.mean() if theirs.any() else np.nan
    return [
        name,
        shown(ours),
        shown(theirs),
        f"{ratio:.2f}",
        verdict(f"{most:g}", ratio <= most) if most else "",
    ]


def against_tpe(tables: list[Problem], seeds: range) -> None:
    (ours, our_ms), (theirs, their_ms) = (measure(e, tables, seeds, (50, 100)) for e in ("bandit", "tpe"))
    rows = [row("tables, 50 trials", ours[0], theirs[0], 0.6), row("100 trials", ours[1], theirs[1])]
    others = [("24 inert knobs", [t.with_inert_knobs(24) for t in tables], 0.0), ("5% noise", tables, 0.05)]
    for name, problems, noise in [*others, *((f.name, [f], 0.0) for f in functions())]:
        rows.append(row(name, *(measure(e, problems, seeds, noise=noise)[0][0] for e in ("bandit", "tpe"))))
    speed = [f"{our_ms:.1f}", f"{their_ms:.1f}", f"{our_ms / their_ms:.2f}", verdict("1", our_ms <= their_ms)]
    header = ["", "bandit", "TPE", "ratio", "target"]
    print_table(f"Regret over {len(seeds)} seeds", header, [*rows, ["CPU ms a suggestion", *speed]])
    by_table = [row(t.name, ours[0][n], theirs[0][n], None)[:-1] for n, t in enumerate(tables)]
    print_table("Each table, at 50 trials", header[:-1], by_table)


def other_engines(tables: list[Problem], seeds: range) -> None:
    measured = {
        engine: measure(engine, tables, seeds) for engine in ("random", "ppo_direct", "ppo", "bandit")
    }
    rows = [[engine, shown(regrets[0]), f"{ms:.1f}"] for engine, (regrets, ms) in measured.items()]
    print_table(
        f"Regret at 50 trials over {len(seeds)} seeds", ["engine", "regret", "CPU ms a suggestion"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, required=True, help="CSV files with the objective last")
    parser.add_argument("--engines", action="store_true", help="compare our own engines, on five seeds")
    arguments = parser.parse_args()
    tables = [table(path) for path in sorted(arguments.tables.glob("*.csv"))]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with threadpool_limits(1):
        other_engines(tables, range(5)) if arguments.engines else against_tpe(tables, range(20))


if __name__ == "__main__":
    main()
