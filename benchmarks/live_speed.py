"""Decide-and-reward pairs a second through `LiveBandit`, and its memory as the log grows."""

import argparse
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.output import print_table
from manyarms import DiscreteBandit, LiveBandit

ARMS = 10
FEATURES = 32
LATE_BY = 100  # decisions
PAIRS_A_TURN = 1000
TURNS = 25
LOG_SIZES = (50_000, 150_000, 400_000)


def turns(live: LiveBandit, contexts: list[Any]) -> Iterator[None]:
    """Play for ever, with a pause after each turn. A reward follows its decision by `LATE_BY` others."""
    waiting: deque[tuple[int, bool]] = deque()
    luck = np.random.default_rng(1).random(len(contexts)).tolist()
    while True:
        for context, chance in zip(contexts, luck, strict=True):
            decision = live.decide(context)
            waiting.append((decision.id, chance < 0.3 + 0.02 * int(decision.arm)))
            if len(waiting) > LATE_BY:
                live.reward(*waiting.popleft())
        yield


def vectors() -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((PAIRS_A_TURN, FEATURES)) / np.sqrt(FEATURES))


def fields() -> list[dict[str, Any]]:
    """Three numbers and four texts of seven values each, which with the constant are 32 features."""
    rng = np.random.default_rng(0)
    return [
        {name: rng.normal() for name in "abc"} | {name: f"text {rng.integers(7)}" for name in "defg"}
        for _ in range(PAIRS_A_TURN)
    ]


def speed(folder: Path) -> None:
    """By the wall clock. The cases take turns, so that a drift in the machine's speed meets them all."""
    cases: dict[str, tuple[list[Any], dict[str, Any], bool]] = {  # contexts, the bandit's options, fsync
        "UCB": (vectors(), {}, False),
        "Thompson": (vectors(), {"kind": "thompson"}, False),
        "UCB, dicts of 7 fields": (fields(), {}, False),
        "UCB with `forgetting`": (vectors(), {"forgetting": 0.9999}, False),
        "UCB with `fsync=True`": (vectors(), {}, True),
    }
    players = {}
    seconds = dict.fromkeys(cases, 0.0)
    with ExitStack() as stack:
        for index, (name, (contexts, options, fsync)) in enumerate(cases.items()):
            features = contexts if isinstance(contexts[0], dict) else FEATURES
            bandit = DiscreteBandit(ARMS, features, epsilon=0.05, seed=0, **options)
            live = stack.enter_context(LiveBandit(folder / str(index), bandit, fsync=fsync))
            players[name] = turns(live, contexts)
            next(players[name])
        for _ in range(TURNS):
            for name, playing in players.items():
                began = time.perf_counter()
                next(playing)
                seconds[name] += time.perf_counter() - began
    rates = {name: TURNS * PAIRS_A_TURN / total for name, total in seconds.items()}
    rows = [[name, f"{rate:,.0f}"] for name, rate in rates.items()]
    print_table(f"{ARMS} arms × {FEATURES} features", ["bandit", "pairs a second"], rows)


def growth(folder: Path) -> None:
    path = folder / "growing"
    rows = []
    memory = []
    done = 0
    with LiveBandit(path, DiscreteBandit(ARMS, FEATURES, epsilon=0.05, seed=0)) as live:
        playing = turns(live, vectors())
        for size in LOG_SIZES:
            began = time.perf_counter()
            for _ in range((size - done) // PAIRS_A_TURN):
                next(playing)
            rate = (size - done) / (time.perf_counter() - began)
            done = size
            memory.append(psutil.Process().memory_info().rss / 2**20)
            rows.append(
                [f"{size:,}", f"{path.stat().st_size / 2**20:.0f}", f"{memory[-1]:.0f}", f"{rate:,.0f}"]
            )
    print_table("As the log grows", ["decisions", "store, MiB", "memory, MiB", "pairs a second"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--disk", type=Path, help="a folder on the disk to measure; by default the temporary one"
    )
    with tempfile.TemporaryDirectory(dir=parser.parse_args().disk) as folder:
        speed(Path(folder))
        growth(Path(folder))


if __name__ == "__main__":
    main()
