"""Running an experiment inside a Tune actor, for a grid or for the user's own `tune.Tuner`."""

import json
import math
import os
import shutil
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from manyarms.core.bundle import FileBundle
from manyarms.core.files import PARTIAL, as_write_error, to_json, write_atomically
from manyarms.core.folder import ERROR_FILE, RunFolder
from manyarms.core.job import Job, Result, Tunable
from manyarms.core.metrics import EVENTS, read_rows
from manyarms.core.read_cache import SharedReads
from manyarms.core.run import Run
from manyarms.core.source import Source
from manyarms.core.yaml_files import dump_yaml
from manyarms.distributed.actors import hide_unreserved_gpus, install_bundle
from manyarms.distributed.ray_internals import no_checkpoint
from manyarms.errors import InputError, RunError, WriteError
from manyarms.tune.capacity import trial_bundles
from manyarms.tune.leaderboard import STOPPED_FILE, WORST_SCORE, row_at, stage_value, trial_folder
from manyarms.tune.plan import GridPlan, Prepare, bundle_for, milestones

_SECONDS_BETWEEN_REPORTS = 1.0
# Write metrics first, since a checkpoint refers to their rows, and the result last, since it marks the run as
# complete.
_ORDER = {"metrics.jsonl": -1, "result.json": 1}


def read_files(folder: Path) -> dict[str, bytes]:
    """Read a run folder's files by name. The HTML report is skipped: it is large and can be regenerated."""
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


class _InPlaceTrainable(tune.Trainable):
    """A trainable that keeps the working directory, so user code sees the same files as outside Tune."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
        hide_unreserved_gpus()
        super().__init__(*args, **kwargs)


class _Session:
    """A run in a temporary run folder, which starts with `files` and is deleted by `close`."""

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


class FolderStore:
    """The actor through which trials on any node read and write their folders on the driver's disk."""

    read = staticmethod(read_files)
    write = staticmethod(write_files)


def start_folder_store() -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # It has no state, and its calls may safely be repeated.
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 3, "scheduling_strategy": here}
    return ray.remote(FolderStore).options(**options).remote()


@dataclass(frozen=True)
class GridContext:
    """The data that all of a grid's trials share. It is sent once to each actor."""

    plan: GridPlan
    bundle: FileBundle
    folder_store: Any
    folder: Path


class GridTrial(_InPlaceTrainable):
    """The Tune trainable that runs one trial of a grid.

    It reports `level`, the last rung reached, and `score`, the metric at that rung, signed so that higher is
    better. A trial's state is its run folder, not a Tune checkpoint. After a pause, a lost node or a resume,
    it first reports again the rungs that its stored metrics cover, and then continues training. This rebuilds
    the scheduler's state without stored pickles or storage shared between nodes.
    """

    def setup(self, config: dict[str, Any], context: GridContext) -> None:
        self._context = context
        self._session: _Session | None = None
        install_bundle(context.bundle)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        context = self._context
        self._trial = context.plan.trials[new_config["index"]]
        if "varied" in new_config:
            self._trial = context.plan.trial_with(self._trial.number, json.loads(new_config["varied"]))
        amounts = milestones(context.plan.tune, self._trial.total)
        self._milestones = dict(zip(context.plan.tune.levels, amounts, strict=True))
        self._home = trial_folder(context.folder, self._trial).path
        self._files = ray.get(context.folder_store.read.remote(self._home))
        self._rows = [json.loads(line) for line in self._files.get("metrics.jsonl", b"").split(b"\n")[:-1]]
        self._finished = "result.json" in self._files
        self._report = {"level": 0, "score": WORST_SCORE}
        return True

    def step(self) -> dict[str, Any]:
        """Work towards the next rung. A full disk is reported to the driver, which stops the grid."""
        try:
            return self._step()
        except WriteError as error:
            cause = getattr(error, "cause", error)  # Ray wraps an error from the folder store
            return self._report | {"unwritable": (cause.errno, cause.strerror, cause.filename), "done": True}

    def _step(self) -> dict[str, Any]:
        level = next(level for level in self._milestones if level > self._report["level"])
        if not self._reached(level):
            if STOPPED_FILE in self._files:
                return self._report | {"done": True}
            try:
                self._work_towards(level)
            except WriteError:
                raise
            except Exception as error:  # Tune would retry a trial that raised, in a new actor
                text = str(error) if isinstance(error, InputError | RunError) else traceback.format_exc()
                self._write({ERROR_FILE: text.encode(errors="replace")})
                with suppress(Exception):
                    self.cleanup()
                return self._report | {"done": True}
        if self._reached(level):
            self._report = {"level": level, "score": self._score(level)}
        return self._report | {"done": self._report["level"] == max(self._milestones)}

    def save(self, checkpoint_dir: str | None = None) -> Any:
        return no_checkpoint(self)

    def cleanup(self) -> None:
        if self._session is not None:
            session = self._session
            self._session = None
            session.close()

    def _work_towards(self, level: int) -> None:
        if self._session is None:
            job = self._context.plan.prepare(self._trial.point.source)
            self._session = _Session(job, self._files, self.logdir, self._send_home)
            del self._rows[sum(row[job.unit] <= job.done for row in self._rows) :]
        session = self._session
        deadline = time.monotonic() + _SECONDS_BETWEEN_REPORTS
        while not self._reached(level) and time.monotonic() < deadline:
            if not session.run.job.finished:
                self._rows.append(json.loads(to_json(session.run.advance())))
            if session.run.job.finished:
                session.finish(self._home)
                self._finished = True
        if self._finished:
            self._send_home()
            self.cleanup()
        elif self._reached(level):
            session.run.checkpoint()  # the scheduler may stop or pause it here

    def _reached(self, level: int) -> bool:
        if self._finished or level == max(self._milestones):
            return self._finished
        return row_at(self._rows, self._context.plan.job_type.unit, self._milestones[level]) is not None

    def _score(self, level: int) -> float:
        plan = self._context.plan
        start = max((amount for earlier, amount in self._milestones.items() if earlier < level), default=0)
        stage = start, self._milestones[level]
        value = stage_value(self._rows, plan.job_type.unit, str(plan.tune.metric), stage, plan.tune.discount)
        return WORST_SCORE if value is None else value if plan.tune.mode == "max" else -value

    def _send_home(self) -> None:
        assert self._session is not None
        self._write(read_files(self._session.folder.path))

    def _write(self, files: dict[str, bytes]) -> None:
        ray.get(self._context.folder_store.write.remote(self._home, files))


def make_trainable(source: Source, prepare: Prepare) -> type[tune.Trainable]:
    """Return the trainable for a user's own `tune.Tuner`, whose configs override the experiment."""
    prepare = SharedReads(prepare)
    prepare(source)
    bundle = bundle_for(source)
    # In the class itself, the files would be copied to Ray's control store, which takes only small things.
    shipped = ray.put(bundle) if ray.is_initialized() else bundle

    def job_for(config: dict[str, Any]) -> Tunable[Any]:
        return prepare(source.overridden(_dotted(config)))

    class ManyarmsTrainable(_InPlaceTrainable):
        """Runs the experiment under Tune.

        Each iteration reports one metrics row, and the last adds the result. A checkpoint is a copy of the
        run folder.
        """

        _session: _Session | None = None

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

        def _open(self) -> _Session:
            if self._session is None:
                self._session = _Session(self._job, self._files, self.logdir)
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
