"""How well fitted Q evaluation ranks policies, against their returns in the environment."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

import manyarms
from benchmarks.offline_logs import ACROBOT, CARTPOLE, cartpole_logs, environment, half_expert, swinging
from benchmarks.output import print_table
from manyarms.envs.sequential import SequentialEnv, episode_seeds

SEEDS = (3, 4, 5)
LEARNERS = (manyarms.DiscreteCQL, manyarms.DiscreteBCQ, manyarms.BehaviourCloning)


def estimates_and_truths(kind: type, log: manyarms.Transitions, env: SequentialEnv, seed: int) -> np.ndarray:
    """For each epoch's policy. The trainer is not given the environment."""
    learner = kind(env.actions, log.observations, seed=seed)
    truths = []

    def play(_epoch: int, _update: int) -> None:
        truths.append(env.play(learner.policy().act, episode_seeds(seed, 0, 10)).mean())

    with tempfile.TemporaryDirectory() as out:
        summary = manyarms.offline_trainer(
            learner, log, epochs=6, updates_per_epoch=400, test_fn=play, out=out, seed=seed, progress=False
        )
    return np.array([[evaluation.reward for evaluation in summary.evaluations], truths])


def measures(log: manyarms.Transitions, env: SequentialEnv, seed: int) -> list[float]:
    """One seed holds out the same episodes for every learner, so their estimates compare."""
    estimates, truths = np.hstack([estimates_and_truths(kind, log, env, seed) for kind in LEARNERS])
    return [spearmanr(estimates, truths).statistic, truths[estimates.argmax()], truths.max(), truths.mean()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a folder with cartpole_mixed.npz and cartpole_random.npz")
    torch.set_num_threads(1)
    problems = [(CARTPOLE, name, log) for name, log in cartpole_logs(parser.parse_args().logs).items()]
    problems.append((ACROBOT, "mixed", half_expert(ACROBOT, swinging, 0.2)))
    rows = []
    for env, name, log in problems:
        columns = zip(*(measures(log, environment(env), seed) for seed in SEEDS), strict=True)
        cells = [
            f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
            for values, form in zip(columns, (".2f", ".0f", ".0f", ".0f"), strict=True)
        ]
        rows.append([f"{env}, {name}", *cells])
    header = ["log", "rank correlation", "return of its choice", "of the best", "of a blind choice"]
    print_table("Among 21 policies: the median and range of three seeds", header, rows)


if __name__ == "__main__":
    main()
