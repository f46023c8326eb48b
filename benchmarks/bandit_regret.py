"""Regret on the built-in environments: the bandits without settings against LinUCB."""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.output import print_table
from manyarms.envs import BanditEnv, LinearBanditEnv, WheelBanditEnv
from manyarms_models.bandits.auto import AutoBandit
from manyarms_models.bandits.linear import DiscreteBandit

STEPS = 5_000
ALPHAS = (0.03, 0.1, 0.25, 0.5, 1, 2, 4, 16, 64)
PROBLEMS: dict[str, Callable[[int], BanditEnv]] = {
    "linear, 10 arms × 8, noise 0.1": lambda seed: LinearBanditEnv(problem=seed),
    "linear, 5 arms × 4, noise 0.5": lambda seed: LinearBanditEnv(5, 4, 0.5, seed),
    "linear, 10 arms × 8, noise 1": lambda seed: LinearBanditEnv(10, 8, 1.0, seed),
    "linear, 20 arms × 16, noise 0.1": lambda seed: LinearBanditEnv(20, 16, 0.1, seed),
    "wheel, δ 0.5": lambda _: WheelBanditEnv(0.5),
    "wheel, δ 0.95": lambda _: WheelBanditEnv(0.95),
}


def mean_regret(problem: Callable[[int], BanditEnv], make: Callable[..., Any], seeds: int) -> float:
    regrets = []
    for seed in range(seeds):
        env = problem(seed)
        env.reset(seed=seed)
        rollout = env.rollout(STEPS)
        bandit = make(rollout.rewards.shape[1], rollout.observations.shape[1], seed=seed)
        regrets.append(rollout.outcomes(bandit.simulate(rollout.observations, rollout.rewards))[1].sum())
    return statistics.mean(regrets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    warnings.filterwarnings("ignore", "alpha is")
    rows = []
    for name, problem in PROBLEMS.items():
        ucb = {a: mean_regret(problem, partial(DiscreteBandit, alpha=a), seeds) for a in (*ALPHAS, "auto")}
        best = min(ALPHAS, key=ucb.__getitem__)
        regrets = (mean_regret(problem, AutoBandit, seeds), ucb["auto"], ucb[0.25], ucb[best])
        rows.append([name, *(f"{regret:,.0f}" for regret in regrets), f"{best:g}"])
    header = ["problem", "auto", "ucb", "ucb, α 0.25", "ucb, best α", "that α"]
    print_table(f"Regret after {STEPS:,} steps, mean of {seeds} seeds", header, rows)


if __name__ == "__main__":
    main()
