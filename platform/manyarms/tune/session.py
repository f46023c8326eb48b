"""A run inside a Tune actor, in a scratch folder whose files come from and go to somewhere else."""

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import tune

from manyarms.core.folder import RunFolder
from manyarms.core.job import Job, Metrics, Result
from manyarms.core.run import Run
from manyarms.core.settings import Resources
from manyarms.distributed.actors import hide_unreserved_gpus
from manyarms.distributed.placement import ensure_capacity
from manyarms.tune.transfer import read_files, write_files


def trial_bundles(resources: Resources, has_workers: bool) -> list[dict[str, float]]:
    """What Tune must reserve: first for the trial's own actor, which needs nothing if workers do the work."""
    own = {"GPU": resources.driver_gpus} if resources.driver_gpus else {}
    if own:
        ensure_capacity(replace(resources, workers=1, cpus_each=0.01, gpus_each=own["GPU"], device="cuda"))
    bundle = ensure_capacity(resources)
    return [own, *[bundle] * resources.workers] if has_workers else [bundle]


class InPlaceTrainable(tune.Trainable):
    """Stays in the working directory, so that the user's code sees the same files as when it runs alone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
        hide_unreserved_gpus()
        super().__init__(*args, **kwargs)


class TrialSession:
    def __init__(
        self,
        job: Job[Any],
        files: Mapping[str, bytes],
        scratch: str,
        on_checkpoint: Callable[[], None] | None = None,
    ) -> None:
        self.job = job
        with ExitStack() as stack:
            self.folder = RunFolder(Path(tempfile.mkdtemp(prefix="run-", dir=scratch)))
            stack.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            self.folder.checkpoint.parent.mkdir()
            write_files(self.folder.path, files)
            self.run = stack.enter_context(closing(Run(job, self.folder, on_checkpoint)))
            self.run.start()
            self._open = stack.pop_all()

    def advance(self) -> Metrics:
        return self.run.advance()

    def finish(self, home: Path | None = None) -> Result:
        """`home` is where the folder will be kept."""
        timing: dict[str, Any] = {"folder": home and str(home)}
        if not self.job.settings.workers:
            timing["hosts"] = [socket.gethostname()]
        result = self.run.finish(**timing)
        self.run.close()
        return result

    def files(self) -> dict[str, bytes]:
        return read_files(self.folder.path)

    def close(self) -> None:
        self._open.close()
