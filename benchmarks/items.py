"""`ItemBandit` beside Vowpal Wabbit: clicks in a shop, mistakes on a table, and speed."""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import vowpalwabbit
from sklearn.datasets import load_digits

from benchmarks.output import print_table
from benchmarks.shop import Fields, Ours, Ranker, Visit, play, shop, table
from manyarms import ItemBandit
from manyarms_models.bandits.features import leaves

VISITS = 20_000
TURNS = 10
VISITS_A_TURN = 200


class Vowpal:
    """`--cb_explore_adf -q UA --epsilon 0.05` through its Python API.

    It is given standardised numbers, without which it does far worse. An item's text is built once.
    """

    def __init__(
        self, seed: int, scales: dict[str, tuple[float, float]], *, chosen_only: bool = False
    ) -> None:
        self._workspace = vowpalwabbit.Workspace("--cb_explore_adf -q UA --epsilon 0.05 --quiet")
        self._rng = np.random.default_rng(seed)
        self._scales = scales
        self._chosen_only = chosen_only
        self._texts: dict[Any, str] = {}

    def choose(self, visit: Visit, slots: int) -> list[tuple[int, float]]:
        probabilities = np.array(self._workspace.predict(self._lines(visit, visit.items)))
        probabilities /= probabilities.sum()
        index = int(probabilities.cumsum().searchsorted(self._rng.random()))
        return [(index, probabilities[index])]

    def learn(self, visit: Visit, index: int, propensity: float, reward: float, slot: int) -> None:
        lines = self._lines(visit, [visit.items[index]] if self._chosen_only else visit.items)
        labelled = 1 if self._chosen_only else 1 + index
        lines[labelled] = f"0:{-reward}:{propensity} {lines[labelled]}"
        self._workspace.learn(lines)

    def _lines(self, visit: Visit, items: list[Fields]) -> list[str]:
        for item in items:
            if item["id"] not in self._texts:
                self._texts[item["id"]] = f"|A {self._words(item)}"
        return [f"shared |U {self._words(visit.context)}", *(self._texts[item["id"]] for item in items)]

    def _words(self, fields: Fields) -> str:
        words = []
        for path, value in leaves(fields):
            if isinstance(value, str):
                words.append(f"{path}={value}")
            elif path in self._scales:
                mean, deviation = self._scales[path]
                words.append(f"{path}:{(value - mean) / deviation:.4f}")
        return " ".join(words)


SHOP_SCALES = {"price": (120.0, 30.0), "user.age": (40.0, 12.0), "hour": (11.5, 6.9)}


def clicks(seeds: range) -> None:
    rates: dict[str, list[float]] = {}
    for seed in seeds:
        visits = list(shop(seed, VISITS))
        found = {
            "random": np.mean([visit.means.mean() for visit in visits]),
            "Vowpal Wabbit": play(Vowpal(seed, SHOP_SCALES), iter(visits), seed).mean(),
            "`ItemBandit`": play(Ours(ItemBandit(seed=seed)), iter(visits), seed, unit=2500).mean(),
            "an oracle": np.mean([visit.means.max() for visit in visits]),
        }
        for name, rate in found.items():
            rates.setdefault(name, []).append(float(rate))
    rows = [
        [name, f"{np.mean(own):.1%}", f"{sum(own) / sum(rates['random']):.2f}"] for name, own in rates.items()
    ]
    print_table(f"The shop, seeds {seeds.start} to {seeds.stop - 1}", ["ranker", "clicks", "× random"], rows)


def mistakes(seeds: range) -> None:
    digits = load_digits(as_frame=True)
    rows = digits.data.to_dict("records")
    scales = {name: (column.mean(), column.std() or 1.0) for name, column in digits.data.items()}
    rankers: dict[str, Callable[[int], Ranker]] = {
        "Vowpal Wabbit": lambda seed: Vowpal(seed, scales),
        "`ItemBandit`": lambda seed: Ours(ItemBandit(seed=seed)),
    }
    shares = {
        name: 1
        - np.mean([play(make(seed), table(rows, list(digits.target), seed), seed, delay=0) for seed in seeds])
        for name, make in rankers.items()
    }
    print_table("Digits as items", ["ranker", "mistakes"], [[name, f"{x:.1%}"] for name, x in shares.items()])


def speed(_seeds: range) -> None:
    """By CPU time. The rankers take turns, so that a drift in the machine's speed meets them all."""
    rankers: dict[str, Ranker] = {
        "`ItemBandit`": Ours(ItemBandit(seed=0)),
        "Vowpal Wabbit": Vowpal(0, SHOP_SCALES),
        "Vowpal Wabbit, learning from the chosen item alone": Vowpal(0, SHOP_SCALES, chosen_only=True),
    }
    visits: Iterator[Visit] = shop(0, (TURNS + 1) * VISITS_A_TURN, items=100)
    seconds = dict.fromkeys(rankers, 0.0)
    for turn in range(TURNS + 1):
        batch = [next(visits) for _ in range(VISITS_A_TURN)]
        for name, ranker in rankers.items():
            began = time.process_time()
            play(ranker, iter(batch), turn, delay=0)
            seconds[name] += (time.process_time() - began) * bool(turn)  # the first turn warms up
    ours = seconds["`ItemBandit`"]
    rows = [
        [name, f"{TURNS * VISITS_A_TURN / own:,.0f}", f"{own / ours:.1f}"] for name, own in seconds.items()
    ]
    print_table("100 candidates", ["ranker", "rankings and updates a second", "time ÷ ours"], rows)


def main() -> None:
    parts = {"clicks": clicks, "mistakes": mistakes, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for name, part in parts.items():
        if arguments.only in (None, name):
            part(range(arguments.first_seed, arguments.first_seed + arguments.seeds))


if __name__ == "__main__":
    main()
