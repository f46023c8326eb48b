"""Running an experiment inside a Tune actor, for a grid or for the user's own `tune.Tuner`."""

import math
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import ray
from ray import tune

from manyarms.core.files import PARTIAL, as_write_error, write_atomically
from manyarms.core.folder import RunFolder
from manyarms.core.job import Job, Result, Tunable
from manyarms.core.metrics import EVENTS, read_rows
from manyarms.core.read_cache import SharedReads
from manyarms.core.run import Run
from manyarms.core.source import Source
from manyarms.core.yaml_files import dump_yaml
from manyarms.distributed.actors import hide_unreserved_gpus, install_bundle
from manyarms.tune.capacity import trial_bundles
from manyarms.tune.plan import Prepare, bundle_for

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


class InPlaceTrainable(tune.Trainable):
    """Stays in the working directory, so that the user's code sees the same files as when it runs alone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
        hide_unreserved_gpus()
        super().__init__(*args, **kwargs)


class TrialSession:
    """A run in a scratch copy of its folder, which starts from `files` and is removed by `close`."""

    def __init__(
        self,
        job: Job[Any],
        files: Mapping[str, bytes],
        scratch: str,
        on_checkpoint: Callable[[], None] | None = None,
    ) -> None:
        with ExitStack() as stack:
            self.folder = RunFolder(Path(tempfile.mkdtemp(prefix="run-", dir=scratch)))
            stack.callback(shutil.rmtree, self.folder.path, ignore_errors=True)
            self.folder.checkpoint.parent.mkdir()
            write_files(self.folder.path, files)
            self.run = stack.enter_context(closing(Run(job, self.folder, on_checkpoint)))
            self.run.start()
            self._open = stack.pop_all()

    def finish(self, home: Path | None = None) -> Result:
        """Finish the run. `home` is where its folder will be kept."""
        timing: dict[str, Any] = {"folder": home and str(home)}
        if not self.run.job.settings.workers:
            timing["hosts"] = [socket.gethostname()]
        result = self.run.finish(**timing)
        self.run.close()
        return result

    def close(self) -> None:
        self._open.close()


def make_trainable(source: Source, prepare: Prepare) -> type[tune.Trainable]:
    prepare = SharedReads(prepare)
    prepare(source)
    bundle = bundle_for(source)
    # In the class itself, the files would be copied to Ray's control store, which takes only small things.
    shipped = ray.put(bundle) if ray.is_initialized() else bundle

    def job_for(config: dict[str, Any]) -> Tunable[Any]:
        return prepare(source.overridden(_dotted(config)))

    class ManyarmsTrainable(InPlaceTrainable):
        """An iteration is one metrics row. The last also holds the result. A checkpoint is a run folder."""

        _session: TrialSession | None = None

        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            job = job_for(config)
            workers = job.settings.workers
            bundles = trial_bundles(job.settings.worker_resources(max(1, workers)), workers > 0)
            return tune.PlacementGroupFactory(bundles, strategy="SPREAD")

        def setup(self, config: dict[str, Any]) -> None:
            install_bundle(ray.get(shipped) if isinstance(shipped, ray.ObjectRef) else shipped)
            self.reset_config(config)

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.cleanup()
            self._job = job_for(new_config)
            self._files = {"experiment.yaml": dump_yaml(self._job.settings.resolved()).encode()}
            return True

        def step(self) -> dict[str, Any]:
            session = self._open()
            if not self._job.finished:
                self._latest |= session.run.advance()  # Tune wants its metric in every report
            return self._latest | (session.finish() | {"done": True} if self._job.finished else {})

        def save_checkpoint(self, checkpoint_dir: str) -> None:
            session = self._open()
            if not self._job.finished:
                session.run.checkpoint()
            write_files(Path(checkpoint_dir), read_files(session.folder.path))

        def load_checkpoint(self, checkpoint: Any) -> None:
            self.cleanup()
            self._files = read_files(Path(checkpoint))

        def cleanup(self) -> None:
            if self._session is not None:
                self._session.close()
                self._session = None

        def _open(self) -> TrialSession:
            if self._session is None:
                self._session = TrialSession(self._job, self._files, self.logdir)
                self._latest = dict.fromkeys(self._job.objectives, math.nan)
                for row in read_rows(self._session.folder.metrics):
                    self._latest |= row
            return self._session

    return ManyarmsTrainable


def _dotted(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys, so that `{"policy": {"alpha": 1}}` leaves the rest of `policy` alone."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
