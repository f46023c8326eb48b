"""How often the intervals for rankings of several slots hold a known truth."""

import argparse
import tempfile
from contextlib import chdir
from typing import Any

import numpy as np

import manyarms
from benchmarks.output import print_table
from manyarms import ItemBandit, LiveBandit
from manyarms_models.bandits.exploration import position_probabilities

ITEMS = [{"id": f"item{n}", "kind": f"k{n % 3}"} for n in range(6)]
ATTENTION = np.array([1.0, 0.6, 0.4])
APPEAL = np.random.default_rng(0).uniform(0.05, 0.5, (3, len(ITEMS)))  # by segment
RANKINGS = 600
SLOTS = {"item-position": 3, "cascade": [{"features": {"size": "large"}}, {}, {}]}


def taught(seed: int, rewards: int, epsilon: float) -> ItemBandit:
    rng = np.random.default_rng(seed)
    bandit = ItemBandit(epsilon=epsilon, bits=10, seed=seed)
    for segment, item in zip(
        rng.integers(3, size=rewards), rng.integers(len(ITEMS), size=rewards), strict=True
    ):
        bandit.learn({"segment": f"s{segment}"}, ITEMS[item], rng.random() < APPEAL[segment, item])
    return bandit


def true_reward(bandit: ItemBandit) -> float:
    """A slot, on average. The bandit ignores the slots' features, so this holds with them too."""
    chances = [
        position_probabilities(bandit.scores({"segment": f"s{n}"}, ITEMS), 3, bandit.epsilon)
        for n in range(3)
    ]
    return float(np.einsum("spi,si,p->", chances, APPEAL, ATTENTION) / 9)


def write_log(path: str, slots: Any, seed: int) -> None:
    """By a bandit that learns as it goes. A visitor's mood, which is not logged, ties the slots together."""
    rng = np.random.default_rng(seed)
    with LiveBandit(path, ItemBandit(epsilon=0.6, bits=10, seed=seed)) as live:
        for segment in rng.integers(3, size=RANKINGS):
            ranking = live.rank({"segment": f"s{segment}"}, ITEMS, slots=slots)
            chances = (
                rng.choice([0.1, 1.9]) * ATTENTION * APPEAL[segment, [int(id[4:]) for id in ranking.items]]
            )
            live.reward(ranking.id, dict(enumerate(rng.random(3) < chances)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100)
    logs = parser.parse_args().logs
    ranker = taught(0, 2000, 0.05)
    ranker.ignore = ["slot"]
    targets = {
        "a trained `ItemBandit`": ({"saved": "ranker"}, true_reward(ranker)),
        "uniform": ({"kind": "uniform"}, APPEAL.mean() * ATTENTION.mean()),
    }
    covered: dict[tuple[str, str], list[list[bool]]] = {}
    for seed in range(logs):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            manyarms.save(ranker, "ranker")
            for estimator, slots in SLOTS.items():
                write_log(estimator, slots, seed)
                for name, (target, truth) in targets.items():
                    found = manyarms.evaluate(estimator, target)["estimates"]
                    holds = [
                        found[key]["low"] <= truth <= found[key]["high"] for key in ("ips", "snips", "dr")
                    ]
                    covered.setdefault((estimator, name), []).append(holds)
    rows = [[*case, *(f"{share:.0%}" for share in np.mean(held, axis=0))] for case, held in covered.items()]
    print_table(
        f"{logs} logs of {RANKINGS} rankings", ["weights", "target", "IPS", "SNIPS", "doubly robust"], rows
    )


if __name__ == "__main__":
    main()
