"""Clicks in the shop through a default `LiveBandit`, when only the clicks are reported, and late."""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.output import print_table
from benchmarks.shop import Visit, shop
from manyarms import ItemBandit, LiveBandit

VISITS = 20_000
LATEST = 300  # decisions
SECONDS_A_VISIT = 0.1  # so that no window of an hour ends


def clicks(visits: list[Visit], seed: int, *, zeros: bool) -> float:
    """Return the mean chance of a click. Each reward is sent up to `LATEST` decisions late."""
    rng = np.random.default_rng([seed, 1])
    due: dict[int, list[tuple[int, bool]]] = defaultdict(list)
    chances: list[float] = []

    def now() -> float:
        return 1.8e9 + SECONDS_A_VISIT * len(chances)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(time, "time", new=now),
        LiveBandit(Path(folder, "shop"), ItemBandit(seed=seed), fsync=False) as live,
    ):
        for number, visit in enumerate(visits):
            ranking = live.rank(visit.context, visit.items)
            chances.append(visit.means[[item["id"] for item in visit.items].index(ranking.items[0])])
            if (clicked := rng.random() < chances[-1]) or zeros:
                due[number + rng.integers(LATEST + 1)].append((ranking.id, clicked))
            for reward in due.pop(number, ()):
                live.reward(*reward)
    return float(np.mean(chances))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    rates = defaultdict(list)
    for seed in range(parser.parse_args().seeds):
        visits = list(shop(seed, VISITS))
        rates["a random choice"].append(np.mean([visit.means.mean() for visit in visits]))
        rates["only clicks are sent"].append(clicks(visits, seed, zeros=False))
        rates["every reward is sent"].append(clicks(visits, seed, zeros=True))
    random = np.mean(rates["a random choice"])
    rows = [[name, f"{np.mean(own):.1%}", f"{np.mean(own) / random:.2f}"] for name, own in rates.items()]
    print_table(f"{VISITS:,} visits", ["", "clicks", "times random's"], rows)


if __name__ == "__main__":
    main()
