"""Giving a job the same number of threads wherever it runs, since that number can change how sums round."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def limited_threads(cpus: float) -> Iterator[None]:
    """Limit the threads of BLAS, OpenMP and torch to `cpus`. Only libraries already loaded are affected."""
    threads = math.ceil(cpus)
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(threadpool_limits(threads))
        if torch:
            torch.set_num_threads(threads)
        yield
