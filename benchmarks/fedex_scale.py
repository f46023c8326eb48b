"""What a round of 100 clients costs as the federation grows."""

import statistics

import psutil

from benchmarks.fedex_speed import experiment
from benchmarks.output import print_table
from benchmarks.runs import step_seconds
from manyarms.distributed.connection import connected

SIZES = (1000, 10_000)
ROUNDS = 100
WARM_UP = 2


def workers_mebibytes() -> float:
    """Private memory: the rows themselves lie once in Ray's shared store."""
    children = psutil.Process().children(recursive=True)
    workers = [child for child in children if "FedExClients" in child.name() + " ".join(child.cmdline())]
    return (
        max((worker.memory_info().rss - worker.memory_info().shared for worker in workers), default=0) / 2**20
    )


def measured(clients: int) -> tuple[float, float, float]:
    """The median round and the mean one, which includes evaluation, in ms; and a worker's peak memory."""
    memory: list[float] = []
    settings = experiment("64-64-10", clients=clients) | {"rounds": ROUNDS}
    seconds = step_seconds(settings, between=lambda: memory.append(workers_mebibytes()))[WARM_UP:]
    return 1000 * statistics.median(seconds), 1000 * statistics.mean(seconds), max(memory)


def main() -> None:
    with connected("local", cpus=2):
        figures = [measured(clients) for clients in SIZES]
    rows = [
        [f"{clients:,}", *(f"{figure:.0f}" for figure in row)]
        for clients, row in zip(SIZES, figures, strict=True)
    ]
    print_table("A round of 100 clients", ["clients", "median ms", "mean ms", "a worker's MiB"], rows)
    ratio = figures[1][1] / figures[0][1]
    print(f"\nThe mean round costs {ratio:.2f} times as much.")


if __name__ == "__main__":
    main()
