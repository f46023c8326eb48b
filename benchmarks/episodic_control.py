"""The steps in which Neural Episodic Control learns a task with its defaults, beside RLlib's PPO."""

import argparse
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import manyarms
from benchmarks.output import print_table
from manyarms.core.metrics import read_rows
from manyarms.envs.sequential import SequentialEnv, episode_seeds


class Task(NamedTuple):
    goal: float
    """The mean return of five greedy episodes that counts as having learnt it."""
    steps: int


TASKS = {"CartPole-v1": Task(475, 8000), "Acrobot-v1": Task(-110, 20_000), "MountainCar-v0": Task(-150, 8000)}
Curve = list[tuple[int, float]]


def episodic(env: str, steps: int, seed: int) -> tuple[Curve, float]:
    """Return each evaluation's step and return, and the best policy's return on fresh episodes."""
    with tempfile.TemporaryDirectory() as folder:
        experiment = {"job": "episodic", "env": env, "steps": steps, "seed": seed}
        result = manyarms.run(experiment, out=folder, progress=False)
        rows = read_rows(Path(folder) / "metrics.jsonl")
    return [(row["step"], row["reward"]) for row in rows], result["confirmed_reward"]


def ppo(env: str, steps: int, seed: int) -> Iterator[tuple[int, float]]:
    """Train until the task is learnt, and yield the steps and the greedy return after each iteration."""
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment(env).debugging(seed=seed, log_level="ERROR")
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    config.training(lr=3e-4, num_epochs=6, vf_loss_coeff=0.01)
    algorithm = config.build_algo()

    def act(observations: np.ndarray) -> np.ndarray:
        outputs = algorithm.get_module().forward_inference({"obs": torch.tensor(observations)})
        return outputs["action_dist_inputs"].argmax(dim=1).numpy()

    done = 0
    reward = -math.inf
    while done < steps and reward < TASKS[env].goal:
        done = int(algorithm.train()["num_env_steps_sampled_lifetime"])
        reward = SequentialEnv.load(env, Path()).play(act, episode_seeds(seed, done, 5)).mean()
        yield done, reward
    algorithm.stop()


def cells(curves: list[Curve], goal: float, steps: int) -> list[str]:
    needed = [next((step for step, reward in curve if reward >= goal), math.inf) for curve in curves]
    best = [max(reward for _, reward in curve) for curve in curves]
    return [", ".join(f"{each:,}" if each < math.inf else f"over {steps:,}" for each in needed), listed(best)]


def listed(returns: list[float]) -> str:
    return f"{statistics.median(returns):.0f} ({min(returns):.0f} to {max(returns):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    parser.add_argument("--ppo-seeds", type=int, default=3)
    parser.add_argument("--ppo-steps", type=int, default=60_000)
    arguments = parser.parse_args()
    rows = []
    for env in arguments.envs:
        goal, steps = TASKS[env]
        if runs := [episodic(env, steps, seed) for seed in range(arguments.seeds)]:
            curves, confirmed = map(list, zip(*runs, strict=True))
            rows.append([env, goal, "episodic", *cells(curves, goal, steps), listed(confirmed)])
        if curves := [list(ppo(env, arguments.ppo_steps, seed)) for seed in range(arguments.ppo_seeds)]:
            rows.append([env, goal, "PPO", *cells(curves, goal, arguments.ppo_steps), ""])
    header = ["environment", "goal", "learner", "steps to the goal, by seed", "best return", "confirmed"]
    print_table("Returns, as the median and the range", header, rows)


if __name__ == "__main__":
    main()
