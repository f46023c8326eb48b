"""Rankings a second through `manyarms serve` on one core, beside release 0.1, and each part's CPU time."""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks.output import print_table
from benchmarks.release import release_environment
from benchmarks.shop import shop
from manyarms import ItemBandit, LiveBandit
from manyarms.bandits.live.calls import Rank
from tests.postgres import running_postgres

CONNECTIONS = 32
ITEMS = 20
REWARDED = 10  # one ranking in this many is followed by a reward
RANKINGS_A_TURN = 3200
KEY = "benchmark"
SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]

_event_numbers = count()


@dataclass
class Server:
    process: psutil.Process
    port: int
    native: bool = False
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0


@contextmanager
def serving(
    store: Path | str, environment: dict[str, str] | None = None
) -> Iterator[tuple[psutil.Process, int]]:
    """Yield a server's process and its port."""
    command = [
        "taskset",
        "-c",
        str(SERVER_CORE),
        sys.executable,
        "-m",
        "manyarms",
        "serve",
        "--port=0",
        str(store),
    ]
    variables = (environment or os.environ.copy()) | {"MANYARMS_API_KEY": KEY}
    with subprocess.Popen([*command, "--window=30"], stdout=subprocess.PIPE, env=variables) as server:
        try:
            yield psutil.Process(server.pid), int(re.findall(rb":(\d+)$", server.stdout.readline())[0])
        finally:
            server.kill()


def rank_bodies(native: bool) -> list[bytes]:
    """Return requests from the shop, in which `%d` stands for the event's number."""
    bodies = []
    for visit in shop(0, 2000, items=ITEMS):
        features = [{name: item[name] for name in item if name != "id"} for item in visit.items]
        actions = [
            {"id": item["id"], "features": [own]} for item, own in zip(visit.items, features, strict=True)
        ]
        ours = {"event_id": "e%d", "context": visit.context, "items": visit.items}
        theirs = {"eventId": "e%d", "contextFeatures": [visit.context], "actions": actions}
        bodies.append(json.dumps(ours if native else theirs).encode())
    return bodies


async def load(server: Server, bodies: list[bytes], rankings: int) -> list[float]:
    """Rank as fast as the server answers, and return every ranking's seconds."""
    seconds = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)

        async def post(path: bytes, body: bytes) -> float:
            began = time.perf_counter()
            head = b"POST %s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n"
            writer.write(
                head % (b"/v1/bandits/default" * server.native + path, KEY.encode(), len(body)) + body
            )
            answer = await reader.readuntil(b"\r\n\r\n")
            if not answer.startswith(b"HTTP/1.1 20"):
                raise RuntimeError(answer.decode())
            for length in re.findall(rb"content-length: (\d+)", answer):
                await reader.readexactly(int(length))
            return time.perf_counter() - began

        for _ in range(rankings // CONNECTIONS):
            number = next(_event_numbers)
            seconds.append(await post(b"/rank", bodies[number % len(bodies)] % number))
            if number % REWARDED == 0 and server.native:
                await post(b"/reward", b'{"id": "e%d", "value": 1}' % number)
            elif number % REWARDED == 0:
                await post(b"/events/e%d/reward" % number, b'{"value": 1}')
        writer.close()

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return seconds


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def speed(folder: Path, turns: int) -> None:
    """The servers take turns, so that a drift in the machine's speed meets them all."""
    bodies = {native: rank_bodies(native) for native in (False, True)}
    with ExitStack() as stack:
        postgres = stack.enter_context(running_postgres())
        servers = {
            "release 0.1, unflushed": Server(
                *stack.enter_context(serving(folder / "0", release_environment(folder)))
            ),
            "SQLite, Personalizer's routes": Server(*stack.enter_context(serving(folder / "1"))),
            "SQLite": Server(*stack.enter_context(serving(folder / "2")), native=True),
            "PostgreSQL": Server(*stack.enter_context(serving(postgres.address)), native=True),
        }
        for server in servers.values():
            uvloop.run(load(server, bodies[server.native], 640))
        database_before = cpu_seconds(postgres.process())
        for _ in range(turns):
            for server in servers.values():
                began, before = time.perf_counter(), cpu_seconds(server.process)
                server.latencies += uvloop.run(load(server, bodies[server.native], RANKINGS_A_TURN))
                server.seconds += time.perf_counter() - began
                server.cpu_seconds += cpu_seconds(server.process) - before
        database = (cpu_seconds(postgres.process()) - database_before) / (turns * RANKINGS_A_TURN)
    release = servers["release 0.1, unflushed"].seconds
    rows = [
        [
            name,
            f"{len(own.latencies) / own.seconds:,.0f}",
            f"{release / own.seconds:.2f}",
            f"{1e6 * own.cpu_seconds / len(own.latencies):.0f}",
            *(f"{1000 * seconds:.1f}" for seconds in np.percentile(own.latencies, [50, 99])),
        ]
        for name, own in servers.items()
    ]
    header = [
        "server",
        "rankings a second",
        "ratio",
        "CPU, µs a ranking",
        "median, ms",
        "99th percentile, ms",
    ]
    print_table(f"{ITEMS} items, {CONNECTIONS} connections", header, rows)
    print(f"PostgreSQL itself: {1e6 * database:.0f} µs of CPU a ranking.\n")


def parts() -> None:
    """Time the two parts that more replicas do not speed up: learning, and holding the head's lock."""
    calls = [
        Rank(visit.context, visit.items, event_id=f"e{n}")
        for n, visit in enumerate(shop(0, 6400, items=ITEMS))
    ]
    rows = []
    with running_postgres() as postgres:
        for size in (16, 64, 256):
            with LiveBandit(postgres.address, ItemBandit(), name=str(size), window=1) as live:
                replica = live._replica
                with replica.lock:  # which keeps the background thread out
                    replica._learner.policy.warm_up()
                    locked = 0.0
                    for start in range(0, len(calls), size):
                        group = calls[start : start + size]
                        drafts = list(map(replica._draft, group))
                        began = time.perf_counter()
                        replica._commit(group, drafts)
                        locked += time.perf_counter() - began
                    time.sleep(1)
                    began = time.perf_counter()
                    replica._learn()
                    learning = time.perf_counter() - began
                    replica.writer.settle()
                    settling = time.perf_counter() - began - learning
            rows.append(
                [
                    str(size),
                    *(f"{1e6 * seconds / len(calls):.0f}" for seconds in (locked, settling, learning)),
                ]
            )
    print_table(
        "µs a ranking, on PostgreSQL", ["group", "committing", "ending its window", "learning it"], rows
    )


def growth(folder: Path, decisions: int) -> None:
    bodies = rank_bodies(native=True)
    store = folder / "growing"
    rows = []
    done = 0
    with serving(store) as (process, port):
        for size in (decisions // 10, decisions // 2, decisions):
            uvloop.run(load(Server(process, port, native=True), bodies, size - done))
            done = size
            sizes = store.stat().st_size, process.memory_info().rss
            rows.append([f"{size:,}", *(f"{each / 2**20:.0f}" for each in sizes)])
    print_table("As the log grows", ["decisions", "store, MiB", "memory, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4, help="for the speed; 0 leaves that out")
    parser.add_argument("--decisions", type=int, default=500_000, help="for the memory; 0 leaves that out")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {CLIENT_CORE})  # PostgreSQL shares the clients' core
    with tempfile.TemporaryDirectory() as folder:
        if arguments.turns:
            speed(Path(folder), arguments.turns)
            parts()
        if arguments.decisions:
            growth(Path(folder), arguments.decisions)


if __name__ == "__main__":
    main()
