"""Redirecting the output of native code and child processes, which `contextlib.redirect_stdout` misses."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def redirect_fd(descriptor: int, target: int) -> Iterator[None]:
    """Redirect one file descriptor to another while the block runs."""
    _flush()
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        _flush()
        os.dup2(original, descriptor)
        os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
