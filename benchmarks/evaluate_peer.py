"""The estimates, their error and their CPU time, beside those of Open Bandit Pipeline (`obp`)."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from obp.ope import (
    DoublyRobust,
    InverseProbabilityWeighting,
    RegressionModel,
    SelfNormalizedInverseProbabilityWeighting,
)
from scipy.special import expit, softmax
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import manyarms
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

ARMS = 10
ROWS = 5000
MODELS = {"logistic": LogisticRegression(max_iter=1000), "boosting": HistGradientBoostingClassifier()}

Problem = tuple[np.ndarray, np.ndarray]
"""Contexts, and each arm's chance of a reward in them."""


def shared_slopes(rng: np.random.Generator) -> Problem:
    """The rewards are what obp's logistic model assumes: the arms differ only in their levels."""
    x = rng.normal(size=(ROWS, 5))
    return x, expit(x @ rng.normal(size=(5, 1)) + rng.normal(size=ARMS))


def own_slopes(rng: np.random.Generator) -> Problem:
    x = rng.normal(size=(ROWS, 5))
    return x, expit(x @ rng.normal(size=(5, ARMS)) - 1)


def digits(rng: np.random.Generator) -> Problem:
    images, labels = load_digits(return_X_y=True)
    rows = rng.integers(len(labels), size=ROWS)
    return images[rows, 18:46:2] / 16, np.eye(ARMS)[labels[rows]]


def ours(log: pd.DataFrame, x: np.ndarray, target: np.ndarray) -> list[float]:
    contexts = pd.DataFrame(x).add_prefix("x")
    result = manyarms.evaluate(log.join(contexts), lambda rows: target[rows.index], context=list(contexts))
    return [result["estimates"][name]["value"] for name in ("ips", "snips", "dr")]


def theirs(log: pd.DataFrame, x: np.ndarray, target: np.ndarray, model: str) -> list[float]:
    """Cross-fit with obp's usual three folds. No intervals are asked for, which it would bootstrap."""
    rows = {"action": log["arm"].to_numpy(), "reward": log["reward"].to_numpy()}
    rows["position"] = np.zeros(len(log), int)
    regression = RegressionModel(MODELS[model], n_actions=target.shape[1])
    modelled = regression.fit_predict(x, **rows, n_folds=3, random_state=0)
    estimators = (InverseProbabilityWeighting(), SelfNormalizedInverseProbabilityWeighting(), DoublyRobust())
    rows |= {"pscore": log["propensity"].to_numpy(), "action_dist": target[..., None]}
    return [
        each.estimate_policy_value(**rows, estimated_rewards_by_reg_model=modelled) for each in estimators
    ]


def contest(log: pd.DataFrame, x: np.ndarray, target: np.ndarray, models: list[str]) -> np.ndarray:
    """Return IPS, SNIPS, DR and the CPU seconds: ours, and then obp's with each model."""
    rows = []
    for model in (None, *models):
        began = time.process_time()
        estimates = theirs(log, x, target, model) if model else ours(log, x, target)
        rows.append([*estimates, time.process_time() - began])
    return np.array(rows)


def synthetic(problem: Callable[[np.random.Generator], Problem], logs: int, models: list[str]) -> list[Any]:
    found = []
    for seed in range(logs):
        rng = np.random.default_rng(seed)
        x, chances = problem(rng)
        logging = 0.7 * softmax(x @ rng.normal(size=(x.shape[1], ARMS)), axis=1) + 0.3 / ARMS
        target = softmax(4 * chances + x @ rng.normal(size=(x.shape[1], ARMS)) / 2, axis=1)
        arms = rng.multinomial(1, logging).argmax(axis=1)
        shown = (np.arange(ROWS), arms)
        rewards = 1 * (rng.random(ROWS) < chances[shown])
        log = pd.DataFrame({"arm": arms, "reward": rewards, "propensity": logging[shown]})
        found.append(contest(log, x, target, models) - [0, 0, (target * chances).sum(axis=1).mean(), 0])
    results = np.array(found)
    errors = np.sqrt((results[..., 2] ** 2).mean(axis=0))
    return _cells(problem.__name__.replace("_", " "), results, errors)


def open_bandit(file: Path, models: list[str]) -> list[Any]:
    """Estimate the uniform policy, with the users' four categories as the context."""
    table = pd.read_csv(file)
    log = table[["item_id", "click", "propensity_score"]].set_axis(["arm", "reward", "propensity"], axis=1)
    x = pd.get_dummies(table.filter(like="user_feature"), dtype=float).to_numpy()
    arms = log["arm"].max() + 1
    results = contest(log, x, np.full((len(log), arms), 1 / arms), models)
    return _cells(file.name, results[None], results[:, 2])


def _cells(name: str, results: np.ndarray, robust: np.ndarray) -> list[Any]:
    difference = np.abs(results[:, 0, :2] - results[:, 1, :2]).max()
    seconds = np.median(results[..., 3], axis=0)
    return [name, f"{difference:.0e}", *(f"{x:.5f}" for x in robust), *(f"{1000 * x:.0f}" for x in seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=20)
    parser.add_argument("--open-bandit", nargs="*", type=Path, default=[], help="the dataset's CSV files")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    names = ["manyarms", *(f"obp, {model}" for model in arguments.models)]
    header = ["log", "IPS and SNIPS differ by", *names, *(f"ms: {name}" for name in names)]
    problems = (shared_slopes, own_slopes, digits)
    with limited_threads(1):
        rows = [synthetic(problem, arguments.logs, arguments.models) for problem in problems]
        print_table(
            f"The doubly robust estimate's RMSE over {arguments.logs} logs of {ROWS:,} rows", header, rows
        )
        if arguments.open_bandit:
            rows = [open_bandit(file, arguments.models) for file in arguments.open_bandit]
            print_table("The doubly robust estimate", header, rows)


if __name__ == "__main__":
    main()
