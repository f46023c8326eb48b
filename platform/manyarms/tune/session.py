"""A run inside a Tune actor, and moving its folder between machines that share no disk."""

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

from manyarms.core.files import PARTIAL, as_write_error, write_atomically
from manyarms.core.folder import RunFolder
from manyarms.core.job import Job, Metrics, Result
from manyarms.core.metrics import EVENTS
from manyarms.core.run import Run
from manyarms.core.settings import Resources
from manyarms.distributed.actors import hide_unreserved_gpus
from manyarms.distributed.placement import ensure_capacity

# A checkpoint refers to metrics rows, and a result vouches for everything else.
_ORDER = {"metrics.jsonl": -1, "result.json": 1}


def read_files(folder: Path) -> dict[str, bytes]:
    """Read a run's files, apart from its page, which is large and can be written again from them."""
    paths = (
        path
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != PARTIAL and path.name not in ("lock", "report.html")
    )
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write a run's files in an order that leaves the folder resumable if it is interrupted."""
    if any(name.startswith(EVENTS) for name in files):
        for stale in folder.glob(f"{EVENTS}*"):
            stale.unlink()
    for name in sorted(files, key=lambda name: _ORDER.get(name, 0)):
        with as_write_error(folder):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, files[name])


class FolderStore:
    """The actor through which trials on any node read and write their folders on the driver's disk."""

    def read(self, folder: Path) -> dict[str, bytes]:
        return read_files(folder)

    def write(self, folder: Path, files: dict[str, bytes]) -> None:
        write_files(folder, files)


def start_folder_store() -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # It has no state, and its calls may safely be repeated.
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 3, "scheduling_strategy": here}
    return ray.remote(FolderStore).options(**options).remote()


def trial_bundles(resources: Resources, has_workers: bool) -> list[dict[str, float]]:
    """Return what Tune must reserve: first for the trial's own actor, and then for any workers."""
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
        """Finish the run. `home` is where its folder will be kept."""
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
