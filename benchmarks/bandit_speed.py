"""Decisions per CPU-second, learning included, beside four peers on one thread."""

import os
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import contenders
from benchmarks.contenders import BATCH, Play, Problem
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

TURNS = 11
SECONDS_PER_TURN = 0.3


@dataclass(frozen=True)
class Work:
    name: str
    problem: Callable[[], Problem]
    contenders: dict[str, Callable[[Problem], Play]]
    peer: str


def works() -> list[Work]:
    online = {
        "manyarms": contenders.manyarms_online,
        "manyarms, α auto": partial(contenders.manyarms_online, alpha="auto"),
        "manyarms, Thompson": partial(contenders.manyarms_online, kind="thompson"),
        "river": contenders.river,
        "contextualbandits": partial(contenders.contextualbandits, batch=1),
        "MABWiser": partial(contenders.mabwiser, batch=1),
        "Vowpal Wabbit": contenders.vowpal_wabbit,
    }
    batched = {
        "manyarms": contenders.manyarms_batched,
        "manyarms, α auto": partial(contenders.manyarms_batched, alpha="auto"),
        "contextualbandits": partial(contenders.contextualbandits, batch=BATCH),
        "MABWiser": partial(contenders.mabwiser, batch=BATCH),
    }
    ranking = {
        "manyarms": contenders.manyarms_ranking,
        "manyarms, α auto": partial(contenders.manyarms_ranking, alpha="auto"),
        "manyarms, Thompson": partial(contenders.manyarms_ranking, kind="thompson"),
        "Vowpal Wabbit": contenders.vowpal_wabbit,
    }
    shapes = {
        f"{k} arms × {d}": partial(Problem.generate, 8 * BATCH, k, d, False) for k, d in ((10, 32), (100, 64))
    }
    return [
        *(Work(f"online, {name}", problem, online, "river") for name, problem in shapes.items()),
        *(
            Work(f"batched, {name}", problem, batched, "contextualbandits")
            for name, problem in shapes.items()
        ),
        Work(
            "online, 100 candidates × 32",
            partial(Problem.generate, BATCH, 100, 32, True),
            ranking,
            "Vowpal Wabbit",
        ),
    ]


def measure(work: Work) -> dict[str, list[float]]:
    """Contenders take turns, so that a drift in the machine's speed meets them all."""
    problem = work.problem()
    plays = {name: prepare(problem) for name, prepare in work.contenders.items()}
    rates: dict[str, list[float]] = {name: [] for name in plays}
    done = dict.fromkeys(plays, 0)
    with limited_threads(1):
        for _ in range(1 + TURNS):
            for name, play in plays.items():
                chunk = len(problem.x) if name == "Vowpal Wabbit" else BATCH if "batched" in work.name else 64
                first = done[name]
                began = time.process_time()
                while (seconds := time.process_time() - began) < SECONDS_PER_TURN:
                    play(range(done[name], done[name] + chunk))
                    done[name] += chunk
                rates[name].append((done[name] - first) / seconds)
    return {name: turns[1:] for name, turns in rates.items()}  # the first turn warms up


def main() -> None:
    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # so Vowpal Wabbit's two threads do not spin
    names = list(works()[0].contenders)
    speeds = []
    ratios = []
    for work in works():
        rates = measure(work)
        speeds.append(
            [work.name, *(f"{statistics.median(rates[n]):,.0f}" if n in rates else "" for n in names)]
        )
        turns = [ours / theirs for ours, theirs in zip(rates["manyarms"], rates[work.peer], strict=True)]
        ratio = statistics.median(turns)
        spread = f"{min(turns):.1f} to {max(turns):.1f}"
        ratios.append([work.name, work.peer, f"{ratio:.1f}×", spread])
    print_table(f"Decisions per CPU-second, median of {TURNS} turns", ["work", *names], speeds)
    print_table("UCB against the peer, turn by turn", ["work", "peer", "median", "range"], ratios)


if __name__ == "__main__":
    main()
