"""Each library's loop of deciding and learning, on the same problem.

A contender prepares its input in the form that it likes best, outside the clock, and returns a function
that plays a range of the decisions and gives the reward they earned.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from manyarms import DiscreteBandit, ParametricBandit
from manyarms_models.bandits.exploration import Alpha
from manyarms_models.bandits.linear import Kind

ALPHA = 0.25
BATCH = 1024

Play = Callable[[range], float]


@dataclass(frozen=True)
class Problem:
    x: np.ndarray  # (decisions, features), or (decisions, candidates, features)
    rewards: np.ndarray  # (decisions, arms): 1 for the best arm of a hidden linear model, else 0

    @classmethod
    def generate(cls, decisions: int, arms: int, features: int, parametric: bool) -> "Problem":
        rng = np.random.default_rng(0)
        x = rng.standard_normal((decisions, arms, features) if parametric else (decisions, features))
        scores = x @ rng.standard_normal(features if parametric else (features, arms))
        return cls(x / np.sqrt(features), (scores == scores.max(axis=1, keepdims=True)).astype(float))

    @property
    def arms(self) -> int:
        return self.rewards.shape[1]


def manyarms_online(problem: Problem, kind: Kind = "ucb", alpha: Alpha = ALPHA) -> Play:
    bandit = DiscreteBandit(problem.arms, problem.x.shape[1], kind=kind, alpha=alpha, seed=0)
    return _online(list(problem.x), problem, bandit.choose, bandit.learn)


def manyarms_batched(problem: Problem, alpha: Alpha = ALPHA) -> Play:
    bandit = DiscreteBandit(problem.arms, problem.x.shape[1], alpha=alpha, seed=0)
    return _batched(problem, BATCH, bandit.choose, bandit.learn)


def manyarms_ranking(problem: Problem, kind: Kind = "ucb", alpha: Alpha = ALPHA) -> Play:
    bandit = ParametricBandit(problem.x.shape[2], kind=kind, alpha=alpha, seed=0)
    return _online(
        list(problem.x), problem, bandit.choose, lambda x, row, reward: bandit.learn(x[row], reward)
    )


def river(problem: Problem) -> Play:
    from river.bandit import LinUCBDisjoint

    policy = LinUCBDisjoint(seed=0)
    arms = list(range(problem.arms))
    contexts = [dict(enumerate(row)) for row in problem.x.tolist()]
    return _online(
        contexts, problem, lambda x: policy.pull(arms, context=x), lambda x, a, r: policy.update(a, x, r)
    )


def contextualbandits(problem: Problem, batch: int) -> Play:
    """Its defaults, float32 among them, but without the intercept, which would be one feature more."""
    from contextualbandits.online import LinUCB

    policy = LinUCB(problem.arms, alpha=ALPHA, fit_intercept=False, random_state=1)
    single = Problem(problem.x.astype(np.float32), problem.rewards)
    return _batched(single, batch, policy.predict, policy.partial_fit)


def mabwiser(problem: Problem, batch: int) -> Play:
    from mabwiser.mab import MAB, LearningPolicy

    policy = MAB(list(range(problem.arms)), LearningPolicy.LinUCB(alpha=ALPHA), seed=0)
    policy.fit([0], [0.0], problem.x[:1])  # it cannot predict before a fit
    return _batched(
        problem,
        batch,
        lambda x: np.atleast_1d(policy.predict(x)),
        lambda x, a, r: policy.partial_fit(a, r, x),
    )


def vowpal_wabbit(problem: Problem) -> Play:
    """Its fastest way: its own C++ driver predicts and learns over a log, read from its binary cache.

    The driver always reads on a second thread, whose CPU time counts like any other.
    """
    from vowpalwabbit import Workspace

    folder = tempfile.TemporaryDirectory()
    reduction = "--cb_explore_adf" if problem.x.ndim == 3 else f"--cb_explore {problem.arms}"
    options = f"{reduction} --quiet -d {folder.name}/log --cache_file {folder.name}/cache"
    Path(folder.name, "log").write_text("".join(map(partial(_logged, problem), range(len(problem.x)))))

    def replay(decisions: range, _kept: object = folder) -> float:
        for _ in range(len(decisions) // len(problem.x)):
            workspace = Workspace(options)
            if workspace.get_weighted_examples() < len(problem.x):
                raise RuntimeError("Vowpal Wabbit did not learn from the whole log.")
            workspace.finish()
        return float("nan")  # the log made the choices

    replay(range(len(problem.x)))
    return replay


def _logged(problem: Problem, step: int) -> str:
    def features(row: np.ndarray) -> str:
        return " ".join(f"{index}:{value:.4f}" for index, value in enumerate(row))

    arm = step % problem.arms
    label = f"{-problem.rewards[step, arm]}:{1 / problem.arms}"
    if problem.x.ndim == 2:
        return f"{arm + 1}:{label} | {features(problem.x[step])}\n"
    rows = (
        f"{f'0:{label} ' if row == arm else ''}| {features(x)}\n" for row, x in enumerate(problem.x[step])
    )
    return "".join(rows) + "\n"


def _online(contexts: list, problem: Problem, choose: Callable, learn: Callable) -> Play:
    decisions = list(zip(contexts, problem.rewards.tolist(), strict=True))

    def play(steps: range) -> float:
        earned = 0.0
        for step in steps:
            x, rewards = decisions[step % len(decisions)]
            arm = choose(x)
            learn(x, arm, rewards[arm])
            earned += rewards[arm]
        return earned

    return play


def _batched(problem: Problem, batch: int, choose: Callable, learn: Callable) -> Play:
    rows = np.arange(batch)

    def play(steps: range) -> float:
        earned = 0.0
        for step in steps[::batch]:
            start = step % len(problem.x)
            x = problem.x[start : start + batch]
            arms = choose(x)
            rewards = problem.rewards[start + rows, arms]
            learn(x, arms, rewards)
            earned += rewards.sum()
        return earned

    return play
