"""How often the 95% intervals hold the truth, on scikit-learn's digits turned into logs."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import manyarms
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

REPEATS = 200
ROWS = 2000
ESTIMATORS = ("ips", "snips", "dr")


def taught(images: pd.DataFrame, labels: np.ndarray, epsilon: float) -> manyarms.DiscreteBandit:
    bandit = manyarms.DiscreteBandit(10, images, kind="greedy", ridge=10, epsilon=epsilon)
    for arm in range(10):
        bandit.learn(images, [arm] * len(images), labels == arm)
    return bandit


def main() -> None:
    digits = load_digits(as_frame=True)
    images = digits.data.iloc[:, 18:46:2]
    labels = digits.target.to_numpy()
    logging = taught(images[:40], labels[:40], epsilon=0.3).probabilities(images)
    candidate = taught(images, labels, epsilon=0.05)
    with limited_threads(1):
        targets: dict[str, tuple[dict[str, Any], float]] = {
            "a better classifier": (
                {"saved": candidate},
                candidate.probabilities(images)[np.arange(len(labels)), labels].mean(),
            ),
            "uniform": ({"kind": "uniform"}, 0.1),
            "always 8": ({"kind": "constant", "arm": 8}, np.mean(labels == 8)),
        }
        covered = np.zeros((len(targets), len(ESTIMATORS)))
        for seed in range(REPEATS):
            rng = np.random.default_rng(seed)
            rows = rng.integers(len(labels), size=ROWS)
            arms = rng.multinomial(1, logging[rows]).argmax(axis=1)
            log = images.iloc[rows].assign(
                arm=arms, reward=arms == labels[rows], propensity=logging[rows, arms]
            )
            for count, (target, truth) in zip(covered, targets.values(), strict=True):
                found = manyarms.evaluate(log, target, context=list(images))["estimates"]
                count += [found[name]["low"] <= truth <= found[name]["high"] for name in ESTIMATORS]
    table = []
    for (name, (_, truth)), counts in zip(targets.items(), covered, strict=True):
        shares = dict(zip(ESTIMATORS, counts / REPEATS, strict=True))
        table.append([name, f"{truth:.3f}", *(f"{share:.1%}" for share in shares.values())])
    print_table(f"{REPEATS} logs of {ROWS:,} rows", ["target", "truth", *ESTIMATORS], table)


if __name__ == "__main__":
    main()
