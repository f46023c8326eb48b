"""Ending processes when this one ends, even by `kill -9`.

A watchdog is a shell that waits for the pipe from this process to close, which the kernel sees to.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SWEEP = """
import contextlib, os, psutil, re
session = os.environ["SESSION"]
argument = rf"--session-name={re.escape(session)} |--log-dir=.*/{re.escape(session)}/logs "
for process in psutil.process_iter(["cmdline"]):
    command = " ".join([*(process.info["cmdline"] or ()), ""])
    with contextlib.suppress(psutil.Error):
        if re.search(argument, command) or (
            command.startswith("ray::") and any(f"/{session}/" in file.path for file in process.open_files())
        ):
            process.kill()
"""


@contextmanager
def session_ending_with_us(session: str) -> Iterator[None]:
    """Kill the processes of a Ray session when the block is left, or if this process dies.

    They are found by the session's name in their arguments or, once Ray has replaced those with a process
    title, by the session's log files that they have open.
    """
    sweep = shlex.join([sys.executable, "-P", "-c", _SWEEP])
    with _watchdog(f"read line; {sweep}", os.environ | {"SESSION": session}):
        yield


@contextmanager
def group_ending_with_us(leader: int) -> Iterator[None]:
    """Kill a child's process group if this process dies inside the block. Otherwise it lives on."""
    with _watchdog(f"read line; kill -9 -{leader}") as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _watchdog(script: str, env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
    silent = subprocess.DEVNULL
    return subprocess.Popen(
        ["sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=silent,
        stderr=silent,
        env=env,
        start_new_session=True,
    )
