"""How often the verdict with no environment is right, on pairs of a log and a policy whose truth is known."""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import manyarms
from benchmarks.offline_problems import PROBLEMS, Problem, cut_short
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads
from manyarms.envs.sequential import episode_seeds
from manyarms_models.offline import IQL, Comparison, HeldOutEvaluator, episode_returns
from manyarms_models.offline._transitions import Batches
from manyarms_models.offline._verdict import compare_episodes

PUBLISHED_SEED = 4000
"""The estimator's constants were chosen with other seeds."""
WIDE = 1.0  # in deviations of a logged episode's return


@dataclass(frozen=True)
class Pair:
    problem: str
    log: str
    policy: str
    gap: float
    """The policy's true mean return, less the log's. Neither is discounted."""
    wide: bool
    comparison: Comparison
    estimate: float
    """By which epochs are chosen."""
    verdict_with_env: str

    @property
    def truth(self) -> str:
        return "better" if self.gap > 0 else "worse"

    def has(self, verdict: str) -> bool:
        return self.comparison.verdict == verdict


def train(problem: Problem, log: manyarms.Transitions, rows: np.ndarray, seed: int, folder: Path) -> None:
    """Store an untrained policy, an undertrained one, a trained one and a clone, each with its returns."""
    env = problem.env()
    examples = log.observations[rows]
    learner = (IQL if log.continuous else manyarms.DiscreteCQL)(env.actions, examples, seed=seed)
    clone = manyarms.BehaviourCloning(env.actions, examples, seed=seed)
    stages = [(learner, (0, 200, 6000 if log.continuous else 3000)), (clone, (500,))]
    seeds = episode_seeds(seed, 0, problem.episodes)
    returns = {}
    for model, checkpoints in stages:
        model.prepare(log[rows])
        batches = Batches(log, rows, 256 if log.continuous else 64, seed)
        for update in range(checkpoints[-1] + 1):
            if update in checkpoints:
                name = f"{type(model).__name__}-{update}"
                manyarms.save(policy := model.policy(), folder / f"{name}.safetensors")
                returns[name] = env.play(policy.act, seeds)
            model.update(batches[update])
    np.savez(folder / "returns.npz", **returns)


def pairs(name: str, kind: str, seed: int, cache: Path) -> Iterator[Pair]:
    problem = PROBLEMS[name]
    folder = cache / str(seed) / name / kind
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "log.npz").exists():
        np.savez(folder / "log.npz", **vars(problem.log(kind, seed)))
    whole = manyarms.Transitions(**np.load(folder / "log.npz"))
    log = cut_short(whole, problem.cut_share, seed) if problem.cut_share else whole
    evaluator = HeldOutEvaluator(log, problem.env().actions, holdout=0.3, gamma=0.99, seed=seed)
    if not (folder / "returns.npz").exists():
        train(problem, log, evaluator.training_rows, seed, folder)
    logged = episode_returns(whole)[:-1]  # the last is cut short
    played = dict(np.load(folder / "returns.npz"))
    policies = {name: manyarms.load(folder / f"{name}.safetensors") for name in played}
    if kind != "expert":
        policies["controller"] = SimpleNamespace(act=problem.expert)
        played["controller"] = problem.env().play(problem.expert, episode_seeds(seed, 0, problem.episodes))
    for policy, returns in played.items():
        gap = returns.mean() - logged.mean()
        error = np.sqrt(returns.var() / len(returns) + logged.var() / len(logged))
        wide = abs(gap) > max(WIDE * logged.std(), 3 * error, 0.1 * abs(logged.mean()))
        comparison = evaluator.compare(policies[policy])
        estimate = evaluator.returns(policies[policy], fresh=False).mean()
        in_env = compare_episodes(returns.ravel(), log, problem.env().step_limit).verdict
        yield Pair(name, kind, policy, gap, bool(wide), comparison, estimate, in_env)


def counts(label: str, group: list[Pair]) -> list[object]:
    wide = [pair for pair in group if pair.wide]
    covered = [pair for pair in wide if pair.log != "expert"]
    return [
        label,
        len(group),
        *(sum(pair.has(verdict) for pair in group) for verdict in ("better", "worse", "undecided")),
        *(sum(pair.has(v) and pair.truth != v for pair in group) for v in ("better", "worse")),
        *(f"{sum(pair.has(pair.truth) for pair in each)} of {len(each)}" for each in (covered, wide)),
    ]


def shares_of_the_best(found: list[Pair]) -> list[float]:
    """For each log with a wide gap, where its chosen policy lies between the worst, 0, and the best, 1."""
    shares = []
    for _, of_log in groupby(found, lambda pair: (pair.problem, pair.log)):
        learnt = [pair for pair in of_log if pair.policy != "controller"]
        gaps = [pair.gap for pair in learnt]
        if any(pair.wide for pair in learnt):
            shares.append((max(learnt, key=lambda pair: pair.estimate).gap - min(gaps)) / np.ptp(gaps))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=PUBLISHED_SEED)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the logs and the policies")
    parser.add_argument("--only", default="", help="run the problems whose name holds this")
    parser.add_argument("--pairs", action="store_true", help="list every pair")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch, limited_threads(1):
        found = [
            pair
            for name, problem in PROBLEMS.items()
            if arguments.only in name
            for kind in problem.logs
            for pair in pairs(name, kind, arguments.seed, arguments.cache or Path(scratch))
        ]
    if arguments.pairs:
        rows = [
            [
                pair.problem,
                pair.log,
                pair.policy,
                f"{pair.gap:.3g}{' (wide)' * pair.wide}",
                pair.comparison.verdict,
                "{:.3g} to {:.3g}".format(*pair.comparison.interval or (np.nan, np.nan)),
                f"{pair.comparison.coverage:.2f}",
                pair.comparison.reason,
            ]
            for pair in found
        ]
        print_table(
            "Pairs", ["problem", "log", "policy", "gap", "verdict", "interval", "coverage", "reason"], rows
        )
    header = ["problem", "pairs", "better", "worse", "undecided", "wrong `better`", "wrong `worse`"]
    header += ["right, of wide gaps on logs that explore", "of all wide gaps"]
    names = dict.fromkeys(pair.problem for pair in found)
    rows = [counts(name, [pair for pair in found if pair.problem == name]) for name in names]
    print_table("Verdicts", header, [*rows, counts("all", found)])
    wrong = sum(pair.verdict_with_env not in (pair.truth, "undecided") for pair in found)
    print(f"\nWith the environment, {wrong} of the {len(found)} verdicts are wrong.")
    gains = [pair for pair in found if pair.wide and pair.gap > 0 and pair.log == "random"]
    better = sum(pair.has("better") for pair in gains)
    print(f"Of {len(gains)} wide gains over a random log, {better} are better.")
    shares = np.array(shares_of_the_best(found))
    print(
        f"Choosing on {len(shares)} logs: a mean share of {shares.mean():.2f}, at least {shares.min():.2f}."
    )


if __name__ == "__main__":
    main()
