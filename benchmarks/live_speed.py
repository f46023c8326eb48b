"""Decisions and rewards a second through `LiveBandit`, beside release 0.1, and its memory."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any

import numpy as np
import psutil

from benchmarks.output import print_table
from benchmarks.release import release_environment
from manyarms import DiscreteBandit, LiveBandit

ARMS = 10
FEATURES = 32
LATE_BY = 100  # decisions
PAIRS_A_TURN = 1000
TURNS = 15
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


def threaded_turns(live: LiveBandit, contexts: list[Any], threads: int) -> Iterator[None]:
    """Share each turn among threads, as a web application does."""
    players = [turns(live, contexts[thread::threads]) for thread in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        while True:
            list(pool.map(next, players))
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


CASES: dict[str, tuple[Any, dict[str, Any], bool, int]] = {  # contexts, the bandit's options, fsync, threads
    "UCB": (vectors, {}, True, 1),
    "UCB, 16 threads": (vectors, {}, True, 16),
    "UCB, `fsync=False`": (vectors, {}, False, 1),
    "Thompson, `fsync=False`": (vectors, {"kind": "thompson"}, False, 1),
    "UCB on dicts of 7 fields, `fsync=False`": (fields, {}, False, 1),
}


def play(folder: Path) -> None:
    """For each name of a case on standard input, play one turn and print its seconds."""
    players = {}
    with ExitStack() as stack:
        for index, (name, (make, options, fsync, threads)) in enumerate(CASES.items()):
            contexts = make()
            features = contexts if isinstance(contexts[0], dict) else FEATURES
            bandit = DiscreteBandit(ARMS, features, epsilon=0.05, seed=0, **options)
            live = stack.enter_context(LiveBandit(folder / str(index), bandit, fsync=fsync))
            players[name] = threaded_turns(live, contexts, threads)
            next(players[name])
            next(players[name])  # by now every thread's rewards have begun
        for name in sys.stdin:
            began = time.perf_counter()
            next(players[name.strip()])
            print(time.perf_counter() - began, flush=True)


def speed(folder: Path) -> None:
    """Time by the wall clock. The cases take turns, so that a drift in the machine's speed meets them all."""
    seconds = {name: [0.0, 0.0] for name in CASES}
    with ExitStack() as stack:
        players = []
        for environment in (None, release_environment(folder)):
            command = [sys.executable, "-m", "benchmarks.live_speed", "--play", "--disk", str(folder)]
            player = subprocess.Popen(command, env=environment, stdin=PIPE, stdout=PIPE, text=True)
            players.append(stack.enter_context(player))
        for name in list(CASES) * TURNS:
            for side, player in enumerate(players):
                print(name, file=player.stdin, flush=True)
                seconds[name][side] += float(player.stdout.readline())
    pairs = TURNS * PAIRS_A_TURN
    rows = [[name, f"{pairs / now:,.0f}", f"{then / now:.2f}"] for name, (now, then) in seconds.items()]
    print_table(f"{ARMS} arms × {FEATURES} features", ["bandit", "pairs a second", "times 0.1's"], rows)


def growth(folder: Path) -> None:
    path = folder / "growing"
    rows = []
    memory = []
    done = 0
    with LiveBandit(path, DiscreteBandit(ARMS, FEATURES, epsilon=0.05, seed=0), fsync=False) as live:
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
    parser.add_argument("--play", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
        for part in [play] if arguments.play else [speed, growth]:
            part(Path(folder))


if __name__ == "__main__":
    main()
