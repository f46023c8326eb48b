"""Peak memory as a federation grows, with a factory that makes one client at a time."""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks import fedex_work
from benchmarks.fedex_speed import experiment
from benchmarks.output import print_table
from benchmarks.runs import step_seconds

ROUNDS = 10


def peak_mebibytes(process: psutil.Process) -> float:
    """The kernel's own record of the resident set, which misses no peak."""
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) / 1024


def measure(clients: int) -> tuple[float, float]:
    """The driver's peak and the largest worker's, over a run that ends by evaluating every client."""
    workers: list[float] = []

    def read_workers() -> None:
        children = psutil.Process().children(recursive=True)
        workers.extend(
            peak_mebibytes(each) for each in children if "FedExClients" in " ".join(each.cmdline())
        )

    data = {"factory": "benchmarks.fedex_work:client", "clients": clients}
    settings = experiment("64-64-10") | {"data": data, "rounds": ROUNDS, "evaluation": {"every": ROUNDS}}
    step_seconds(settings, between=read_workers)
    return peak_mebibytes(psutil.Process()), max(workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[1000, 100_000])
    rows = []
    for clients in parser.parse_args().sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks = fresh.submit(measure, clients).result()
        data = clients * sum(array.nbytes for array in fedex_work.client(0)) / 2**20
        rows.append([f"{figure:,.0f}" for figure in (clients, data, *peaks)])
    print_table("Peak MiB", ["clients", "their rows", "the driver", "a worker"], rows)


if __name__ == "__main__":
    main()
