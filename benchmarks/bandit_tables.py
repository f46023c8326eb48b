"""Labelled tables as bandit problems, for manyarms and for Vowpal Wabbit."""

import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from manyarms.bandits.simulate.problem import Problem
from manyarms.bandits.simulate.runner import ResumableEnv
from manyarms.bandits.simulate.settings import BanditSettings

TUNED = "--cb_explore_adf --squarecb --gamma_scale 1000 -l 2 --loss0 -1 --loss1 1"
"""The best of about 30 settings of `--cbify` on the twelve tables."""


class Outcome(NamedTuple):
    mistakes: float
    """As a share of the steps."""
    seconds: float
    """Of CPU, for each step."""


def data_block(table: Path | None) -> dict[str, Any]:
    return {"table": table, "label": "label"} if table else {"builtin": "digits"}


def one_pass(table: Path | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The contexts and every arm's reward, in the order in which `job: bandit` plays them with this seed."""
    problem = Problem.load(BanditSettings(job="bandit", data=data_block(table), seed=seed))
    rollout = ResumableEnv(problem, 0).rollout(problem.rows)
    return rollout.observations, rollout.rewards


def python_loop(bandit: Any, x: np.ndarray, rewards: np.ndarray) -> Outcome:
    steps = list(zip(x, rewards.tolist(), strict=True))
    earned = 0.0
    began = time.process_time()
    for context, paid in steps:
        arm = bandit.choose(context)
        bandit.learn(context, arm, paid[arm])
        earned += paid[arm]
    return Outcome(1 - earned / len(x), (time.process_time() - began) / len(x))


def vowpal_wabbit(x: np.ndarray, rewards: np.ndarray, options: str, seed: int) -> Outcome:
    """Its C++ driver, timed on its binary cache of the same features. Numbered features would collide."""
    from vowpalwabbit import Workspace

    labels = rewards.argmax(axis=1) + 1
    lines = (
        f"{label} | " + " ".join(f"f{i}:{value:.7g}" for i, value in enumerate(row[:-1]) if value) + "\n"
        for label, row in zip(labels, x.tolist(), strict=True)  # it adds the constant itself
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows").write_text("".join(lines))
        command = f"--cbify {rewards.shape[1]} {options} --random_seed {seed} --quiet"
        command += f" -d {folder}/rows --cache_file {folder}/cache"
        Workspace(f"{command} -p {folder}/chosen").finish()
        chosen = np.loadtxt(f"{folder}/chosen")
        began = time.process_time()
        Workspace(command).finish()
        return Outcome(float(np.mean(chosen != labels)), (time.process_time() - began) / len(x))
