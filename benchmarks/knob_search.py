"""The knob engines' regret and CPU time beside Optuna's TPE and GPSampler."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from threadpoolctl import threadpool_limits

from benchmarks.knob_problems import Problem, others, smooth, table
from benchmarks.output import print_table
from manyarms_models.knobs import Config, KnobTuner, Range

SAMPLERS = {"TPE": optuna.samplers.TPESampler, "GPSampler": optuna.samplers.GPSampler}


class OptunaTuner:
    """A sampler with its defaults. Numbers are given by their rank, so it knows their order as ours does."""

    def __init__(self, sampler: str, problem: Problem, seed: int) -> None:
        self._knobs = problem.knobs
        self._study = optuna.create_study(sampler=SAMPLERS[sampler](seed=seed))

    def ask(self) -> Config:
        self._trial = self._study.ask()
        return {name: self._suggest(name, knob) for name, knob in self._knobs.items()}

    def tell(self, _config: Config, cost: float | None) -> None:
        """A failure costs infinity, so that the sampler learns from it."""
        self._study.tell(self._trial, float("inf") if cost is None else cost)

    def _suggest(self, name: str, knob: list[Any] | Range) -> Any:
        if isinstance(knob, Range):
            return self._trial.suggest_float(name, knob.low, knob.high)
        if isinstance(knob[0], str) or len(knob) <= 2:
            return self._trial.suggest_categorical(name, knob)
        return knob[self._trial.suggest_int(name, 0, len(knob) - 1)]


class Scores(NamedTuple):
    regrets: np.ndarray  # (problems, seeds)
    milliseconds: float

    def __str__(self) -> str:
        by_seed = self.regrets.mean(axis=0)
        return f"{by_seed.mean():.2f} ± {by_seed.std(ddof=1) / len(by_seed) ** 0.5:.2f}"


def search(engine: str, problem: Problem, seed: int, trials: int, noise: float) -> tuple[float, float]:
    """The true regret of the trial that looked best, and the CPU milliseconds a suggestion."""
    tuner = (
        OptunaTuner(engine, problem, seed)
        if engine in SAMPLERS
        else KnobTuner(problem.knobs, engine=engine, seed=seed)
    )
    rng = np.random.default_rng([seed, 1])
    seen = []
    began = time.process_time()
    for _ in range(trials):
        config = tuner.ask()
        cost = problem.cost(config)
        measured = None if cost is None else cost * (1 + noise * rng.standard_normal())
        tuner.tell(config, measured)
        seen.append((np.inf if measured is None else measured, config))
    milliseconds = 1000 * (time.process_time() - began) / trials
    return problem.regret(min(seen, key=lambda trial: trial[0])[1]), milliseconds


def measure(
    engine: str,
    problems: Callable[[int], list[Problem]],
    seeds: range,
    cache: Path | None,
    trials: int = 50,
    noise: float = 0,
) -> Scores:
    """Search the problems of each seed. With a cache, each of a peer's searches is run only once."""

    def run(problem: Problem, seed: int) -> tuple[float, float]:
        if not cache or engine not in SAMPLERS:
            return search(engine, problem, seed, trials, noise)
        path = cache / f"{engine}-{problem.name}-{len(problem.knobs)}-{seed}-{trials}-{noise:g}.txt"
        if not path.exists():
            np.savetxt(path, search(engine, problem, seed, trials, noise))
        return tuple(np.loadtxt(path))

    runs = np.array([[run(problem, seed) for problem in problems(seed)] for seed in seeds])
    return Scores(runs[..., 0].T, runs[..., 1].mean())


def compare(tables: list[Problem], seeds: range, cache: Path | None, *, variants: bool) -> None:
    engines = ("bandit", *SAMPLERS)
    rows = []

    def add(name: str, problems: Callable[[int], list[Problem]], **conditions: Any) -> list[Scores]:
        measured = [measure(engine, problems, seeds, cache, **conditions) for engine in engines]
        rows.append([name, *measured])
        return measured

    def add_part(name: str, measured: list[Scores], chosen: list[int]) -> None:
        rows.append([name, *(scores._replace(regrets=scores.regrets[chosen]) for scores in measured)])

    on_tables = add("the tables", lambda _: tables)
    add_part("without hsmgp", on_tables, [n for n, problem in enumerate(tables) if problem.name != "hsmgp"])
    for n, problem in enumerate(tables):
        add_part(problem.name, on_tables, [n])
    on_smooth = add("the smooth problems", smooth)
    for n, problem in enumerate(smooth(0)):
        add_part(problem.name, on_smooth, [n])
    if variants:
        for problem in others():
            add(problem.name, lambda _, problem=problem: [problem])
        add("tables, 100 trials", lambda _: tables, trials=100)
        add("tables, 24 inert knobs", lambda _: [problem.with_inert_knobs(24) for problem in tables])
        add("tables, 5% noise", lambda _: tables, noise=0.05)
    rows.append(["CPU ms a suggestion, on the tables", *(f"{s.milliseconds:.1f}" for s in on_tables)])
    print_table(f"Regret over seeds {seeds[0]} to {seeds[-1]}", ["", *engines], rows)


def compare_engines(tables: list[Problem], seeds: range) -> None:
    engines = ("random", "ppo_direct", "ppo", "bandit")
    measured = {engine: measure(engine, lambda _: tables, seeds, None) for engine in engines}
    rows = [[engine, scores, f"{scores.milliseconds:.1f}"] for engine, scores in measured.items()]
    print_table(f"Regret over {len(seeds)} seeds", ["engine", "regret", "CPU ms a suggestion"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, required=True, help="CSV files with the objective last")
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--variants", action="store_true", help="also with more trials, knobs and noise")
    parser.add_argument("--engines", action="store_true", help="compare our own engines instead")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peer's results")
    arguments = parser.parse_args()
    tables = [table(path) for path in sorted(arguments.tables.glob("*.csv"))]
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with threadpool_limits(1):
        if arguments.engines:
            compare_engines(tables, seeds)
        else:
            compare(tables, seeds, arguments.cache, variants=arguments.variants)


if __name__ == "__main__":
    main()
