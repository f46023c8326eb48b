"""Ending processes when this one ends, even by `kill -9`.

Most of a local Ray dies with its driver, but its agents linger for a minute. The watchdog is this file, run
as a program: it waits for the pipe from its parent to close, which the kernel sees to.
"""

import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def ending_with_us(processes: Iterable[psutil.Process]) -> Iterator[None]:
    """The processes are killed when the block is left, or this process dies inside it."""
    command = [sys.executable, "-P", __file__, *(str(process.pid) for process in processes)]
    silent = subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, start_new_session=True
    ):
        yield


def _watch(pids: list[int]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(pid))  # it will refuse to kill another that reuses the id
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _watch([int(pid) for pid in sys.argv[1:]])
