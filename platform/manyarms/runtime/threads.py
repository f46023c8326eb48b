"""Giving a job the same number of threads wherever it runs, since that number can change how sums round."""

import math
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def limited_threads(cpus: float) -> Iterator[None]:
    import torch
    from threadpoolctl import threadpool_limits

    threads = math.ceil(cpus)
    before = torch.get_num_threads()
    try:
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)
