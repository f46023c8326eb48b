"""The runner that drives one job from this process."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from manyarms.core.folder import RunFolder
from manyarms.core.interrupts import deferred_interrupts
from manyarms.core.job import Job, Result
from manyarms.core.progress import progress_bar
from manyarms.core.run import Run
from manyarms.distributed.connection import connected
from manyarms.distributed.placement import ensure_capacity


def run_to_end(job: Job[Any], folder: RunFolder, *, address: str | None, progress: bool) -> Result:
    """Run a job from its checkpoint to its end. Ctrl-C saves a checkpoint and raises `KeyboardInterrupt`."""
    with after_last_step(job, folder, address=address, progress=progress) as run:
        return run.finish()


@contextmanager
def after_last_step(
    job: Job[Any], folder: RunFolder, *, address: str | None, progress: bool
) -> Iterator[Run]:
    """Run all remaining steps, and yield the run before its actors are shut down."""
    run = Run(job, folder)
    with ExitStack() as stack:
        interrupted = stack.enter_context(deferred_interrupts())
        show = stack.enter_context(progress_bar(job.settings.job, job.unit, job.total, enabled=progress))
        if resources := job.settings.resources():
            stack.enter_context(connected(address, resources.workers * resources.cpus_each))
            ensure_capacity(resources)
        elif address is not None:
            warnings.warn("With workers: 0 the job runs in this process, not on the cluster.", stacklevel=1)
        stack.enter_context(closing(run))
        run.start()
        while not job.finished:
            if interrupted.is_set():
                run.checkpoint()
                raise KeyboardInterrupt
            run.advance()
            show(job.done, job.status, job.total)
        yield run
