"""The knob engines' regret and CPU time beside Optuna's TPE and GPSampler."""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from threadpoolctl import threadpool_limits

from benchmarks.knob_problems import Problem, functions, table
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
    engine: str, problems: list[Problem], seeds: range, cache: Path | None, trials: int = 50, noise: float = 0
) -> Scores:
    """With a cache, each of a peer's searches is run only once."""
    runs = np.zeros((len(problems), len(seeds), 2))
    for row, problem in enumerate(problems):
        for column, seed in enumerate(seeds):
            key = f"{engine}-{problem.name}-{len(problem.knobs)}-{seed}-{trials}-{noise:g}.txt"
            path = cache / key if cache and engine in SAMPLERS else None
            if path and path.exists():
                runs[row, column] = np.loadtxt(path)
                continue
            runs[row, column] = search(engine, problem, seed, trials, noise)
            if path:
                np.savetxt(path, runs[row, column])
    return Scores(runs[..., 0], runs[..., 1].mean())


def compare(peer: str, tables: list[Problem], seeds: range, cache: Path | None, *, variants: bool) -> None:
    def both(problems: list[Problem], **conditions: Any) -> list[Scores]:
        return [measure(engine, problems, seeds, cache, **conditions) for engine in ("bandit", peer)]

    overall = both(tables)
    pairs = {"eight tables": overall}
    for row, problem in enumerate(tables):
        pairs[problem.name] = [scores._replace(regrets=scores.regrets[[row]]) for scores in overall]
    pairs |= {problem.name: both([problem]) for problem in functions()}
    if variants:
        pairs["tables, 100 trials"] = both(tables, trials=100)
        pairs["tables, 24 inert knobs"] = both([problem.with_inert_knobs(24) for problem in tables])
        pairs["tables, 5% noise"] = both(tables, noise=0.05)
    rows = [[name, ours, theirs] for name, (ours, theirs) in pairs.items()]
    rows.append(["CPU ms a suggestion", *(f"{scores.milliseconds:.1f}" for scores in overall)])
    print_table(f"Regret over seeds {seeds[0]} to {seeds[-1]}", ["", "bandit", peer], rows)


def compare_engines(tables: list[Problem], seeds: range) -> None:
    engines = ("random", "ppo_direct", "ppo", "bandit")
    measured = {engine: measure(engine, tables, seeds, None) for engine in engines}
    rows = [[engine, scores, f"{scores.milliseconds:.1f}"] for engine, scores in measured.items()]
    print_table(f"Regret over {len(seeds)} seeds", ["engine", "regret", "CPU ms a suggestion"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, required=True, help="CSV files with the objective last")
    parser.add_argument("--peer", choices=SAMPLERS, default="TPE")
    parser.add_argument("--seeds", type=int, default=20, help="how many")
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
            compare(arguments.peer, tables, seeds, arguments.cache, variants=arguments.variants)


if __name__ == "__main__":
    main()
