"""How soon, and how often wrongly, a store's status names the winner of an A/B/n test.

The store's own tally reads the decisions from memory, since hundreds of runs through SQLite would take hours.
"""

import argparse
import math
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from benchmarks.output import print_table
from manyarms import AutoBandit, DiscreteBandit
from manyarms.bandits.live.clocks import Clocks
from manyarms.bandits.live.decision_log import Entry
from manyarms.bandits.live.records import REWARDED, Head, Options
from manyarms.bandits.live.status import arm_rewards, winner
from manyarms.bandits.live.tally import Tally

ARMS = list(range(5))
UNEQUAL = np.array([0.03, 0.035, 0.04, 0.04, 0.05])
LOOK_EVERY = 200
LONGEST = 100_000
USERS = 3000
BANDITS = {
    "the manual's recipe": lambda seed: DiscreteBandit(5, {}, kind="thompson", epsilon=0.7, seed=seed),
    "an even split": lambda seed: DiscreteBandit(5, {}, kind="random", seed=seed),
    "`AutoBandit`": lambda seed: AutoBandit(5, {}, seed=seed),
}


class MemoryLog:
    """As much of a `DecisionLog` as a tally reads."""

    def __init__(self) -> None:
        self.latest: list[Entry] = []
        self._units: dict[int, Any] = {}

    def entries(self, after: int, *_: Any, **__: Any) -> Iterator[Entry]:
        return (entry for entry in self.latest if entry.id > after)

    def changes(self, *_: Any) -> Iterator[Any]:
        return iter(())

    def policies(self, after: int, _last: int) -> list[Any]:
        return [(1, "arms", ARMS)][after:]

    def items(self, _ids: Any) -> dict[int, Any]:
        return {}

    def units(self, units: Collection[int]) -> dict[int, Any]:
        return {unit: self._units[unit] for unit in units if unit in self._units}

    def replace_units(self, _old: Any, new: dict[int, Any], _latest: int) -> None:
        self._units |= new

    def write_tally(self, _state: str) -> None:
        pass


def run(
    bandit: Any, seed: int, rates: np.ndarray, *, drifts: bool = False, returns: bool = False
) -> tuple[Any, float, float]:
    """Return the first winner, the decisions until then, and the clicks lost to the other arms."""
    rng = np.random.default_rng([seed, 1])
    log: Any = MemoryLog()
    head = Head("", "", Options(), Clocks(0, 0, 0))
    tally = Tally()
    blank = Entry(*[0] * len(Entry._fields))._replace(
        policy=1, slots=1, candidates=None, state=REWARDED, cost=None
    )
    # Each user has an eagerness and a taste for each arm, and both average to 1.
    tastes = rng.gamma(1, 1, (USERS, 1)) * rng.dirichlet(np.ones(5), USERS) * 5
    tastes /= tastes.mean(axis=0)
    lost = 0.0
    for start in range(0, LONGEST, LOOK_EVERY):
        probabilities = bandit.probabilities({})
        arms = rng.choice(5, LOOK_EVERY, p=probabilities)
        users = rng.integers(USERS, size=LOOK_EVERY)
        chances = (
            rates[arms]
            * (1 + 0.6 * drifts * math.sin(start / 3000))
            * (tastes[users, arms] if returns else 1)
        )
        rewards = (rng.random(LOOK_EVERY) < chances).astype(float)
        bandit.learn([{}] * LOOK_EVERY, arms, rewards)
        lost += (rates.max() - rates[arms]).sum()
        packed = zlib.compress(probabilities.tobytes())
        log.latest = [
            blank._replace(
                id=start + at + 1,
                arm=arm,
                value=reward,
                probabilities=packed,
                unit=user + 1 if returns else None,
            )
            for at, (arm, reward, user) in enumerate(
                zip(arms.tolist(), rewards.tolist(), users.tolist(), strict=True)
            )
        ]
        head.next_id = start + LOOK_EVERY + 1
        tally.catch_up(log, head, ARMS, 0, save=True)
        if (named := winner(arm_rewards(tally, ARMS))) is not None:
            return named, start + LOOK_EVERY, lost
    return None, math.inf, lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    seeds = range(parser.parse_args().runs)
    rows = []
    for name, make in BANDITS.items():
        named, decisions, lost = zip(*(run(make(seed), seed, UNEQUAL) for seed in seeds), strict=True)
        wrong = sum(arm not in (4, None) for arm in named)
        rows.append(
            [name, f"{np.median(decisions):,.0f}", f"{np.median(lost):.0f}", f"{wrong / len(seeds):.0%}"]
        )
    print_table(
        "Arms of 3%, 3.5%, 4%, 4% and 5%", ["bandit", "median decisions", "clicks lost", "wrong"], rows
    )

    rows = []
    make = BANDITS["the manual's recipe"]
    tied = np.array([0.02, 0.02, 0.02, 0.05, 0.05])  # the hardest case: one false step names a winner
    for name, options in {
        "steady": {},
        "the base rate drifts": {"drifts": True},
        "users return": {"returns": True},
    }.items():
        false = [
            sum(run(make(seed), seed, rates, **options)[0] is not None for seed in seeds)
            for rates in (np.full(5, 0.04), tied)
        ]
        rows.append([name, *(f"{count / len(seeds):.0%}" for count in false)])
    print_table(
        f"False winners in {LONGEST:,} decisions", ["", "five equal arms", "two equal best arms"], rows
    )


if __name__ == "__main__":
    main()
