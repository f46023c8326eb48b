"""The returns of Neural Episodic Control with its default settings."""

import argparse
import statistics

from benchmarks.output import print_table
from benchmarks.runs import result_of

STEPS = 8000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Acrobot-v1"])
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    arguments = parser.parse_args()
    rows = []
    for env in arguments.envs:
        experiment = {"job": "episodic", "env": env, "steps": STEPS}
        results = [result_of(experiment, {"seed": seed}) for seed in arguments.seeds]
        for key in ("best_reward", "confirmed_reward", "reward"):
            returns = [result[key] for result in results]
            median = statistics.median(returns)
            rows.append([env, f"`{key}`", ", ".join(f"{one:.0f}" for one in returns), f"{median:.0f}"])
    print_table(f"After {STEPS:,} steps", ["environment", "return", "by seed", "median"], rows)


if __name__ == "__main__":
    main()
