"""Requests a second through `manyarms serve`, beside the same server with handlers that do nothing."""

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
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import uvloop
from fastapi import APIRouter, Response
from manyarms.bandits.serving.guard import LimitedRoute

from benchmarks.output import print_table
from benchmarks.shop import shop
from manyarms.bandits.serving import app, personalizer, schemas

CLIENTS = 8
ITEMS = 20
TURNS = 4
PAIRS_A_TURN = 2000
KEY = "benchmark"

_event_numbers = count()


@contextmanager
def serving(store: Path, *, idle: bool = False) -> Iterator[tuple[psutil.Process, int]]:
    """The server's process and its port."""
    program = (
        ["benchmarks.serve_load", "--idle-server"]
        if idle
        else ["manyarms", "serve", "--port=0", "--window=30"]
    )
    variables = os.environ | {"MANYARMS_API_KEY": KEY}
    with subprocess.Popen(
        [sys.executable, "-m", *program, store], stdout=subprocess.PIPE, env=variables
    ) as server:
        try:
            yield psutil.Process(server.pid), int(re.findall(rb":(\d+)$", server.stdout.readline())[0])
        finally:
            server.terminate()


def idle_server(store: Path) -> None:
    """The key, the limits, the validation and the metrics stay. The bandit and the store are not called."""
    personalizer.router = APIRouter(route_class=LimitedRoute)

    @personalizer.router.post("/rank")
    async def rank(body: schemas.RankRequest) -> Response:
        return Response(b"{}", 201)

    @personalizer.router.post("/events/{event_id:path}/reward")
    async def reward(event_id: str, body: schemas.RewardRequest) -> Response:
        return Response(status_code=204)

    app.serve(store, "127.0.0.1", 0, {}, lambda line: print(line, flush=True))


def rank_bodies() -> list[bytes]:
    """From the shop. `%d` stands for the event's number."""
    bodies = []
    for visit in shop(0, 2000, items=ITEMS):
        actions = [
            {"id": item["id"], "features": [{name: item[name] for name in item if name != "id"}]}
            for item in visit.items
        ]
        body = {"eventId": "e%d", "contextFeatures": [visit.context], "actions": actions}
        bodies.append(json.dumps(body).encode())
    return bodies


async def load(port: int, bodies: list[bytes], pairs: int, rewarded: int = 1) -> list[float]:
    """Each client ranks, and rewards one ranking in `rewarded`. Gives every request's seconds."""
    seconds = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        async def post(path: bytes, body: bytes) -> None:
            began = time.perf_counter()
            head = b"POST %s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n"
            writer.write(head % (path, KEY.encode(), len(body)) + body)
            answer = await reader.readuntil(b"\r\n\r\n")
            if not answer.startswith(b"HTTP/1.1 20"):
                raise RuntimeError(answer.decode())
            for length in re.findall(rb"content-length: (\d+)", answer):
                await reader.readexactly(int(length))
            seconds.append(time.perf_counter() - began)

        for _ in range(pairs // CLIENTS):
            number = next(_event_numbers)
            await post(b"/rank", bodies[number % len(bodies)] % number)
            if number % rewarded == 0:
                await post(b"/events/e%d/reward" % number, b'{"value": %d}' % (number % 10 == 0))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return seconds


def speed(folder: Path) -> None:
    bodies = rank_bodies()
    with serving(folder / "real") as (_, real), serving(folder / "idle", idle=True) as (_, idle):
        ports = {"`manyarms serve`": real, "handlers that do nothing": idle}
        latencies: dict[str, list[float]] = {name: [] for name in ports}
        elapsed = dict.fromkeys(ports, 0.0)
        for port in ports.values():
            uvloop.run(load(port, bodies, 200))
        for _ in range(TURNS):
            for name, port in ports.items():
                began = time.perf_counter()
                latencies[name] += uvloop.run(load(port, bodies, PAIRS_A_TURN))
                elapsed[name] += time.perf_counter() - began
    rows = [
        [name, f"{len(own) / elapsed[name]:,.0f}", *(f"{1000 * x:.1f}" for x in np.percentile(own, [50, 99]))]
        for name, own in latencies.items()
    ]
    header = ["server", "requests a second", "median, ms", "99th percentile, ms"]
    print_table(f"{ITEMS} items, {CLIENTS} clients", header, rows)


def growth(folder: Path, decisions: int) -> None:
    """Only the clicks are reported. The other decisions take the default when their window ends."""
    bodies = rank_bodies()
    store = folder / "growing"
    rows = []
    done = 0
    with serving(store) as (server, port):
        for size in (decisions // 10, decisions // 2, decisions):
            for _ in range((size - done) // PAIRS_A_TURN):
                uvloop.run(load(port, bodies, PAIRS_A_TURN, rewarded=10))
            done = size
            rows.append(
                [f"{size:,}", *(f"{n / 2**20:.0f}" for n in (store.stat().st_size, server.memory_info().rss))]
            )
    print_table("As the log grows", ["decisions", "store, MiB", "memory, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=1_000_000, help="for the memory; 0 leaves that out")
    parser.add_argument("--only-memory", action="store_true")
    parser.add_argument("--idle-server", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.idle_server:
        return idle_server(arguments.idle_server)
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.only_memory:
            speed(Path(folder))
        if arguments.decisions:
            growth(Path(folder), arguments.decisions)
    return None


if __name__ == "__main__":
    main()
