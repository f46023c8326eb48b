"""The Tune trainable behind a grid."""

import json
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from manyarms.core.bundle import FileBundle
from manyarms.core.files import to_json
from manyarms.core.folder import ERROR_FILE
from manyarms.distributed.actors import install_bundle
from manyarms.distributed.ray_internals import no_checkpoint
from manyarms.errors import InputError, RunError, WriteError
from manyarms.tune.leaderboard import STOPPED_FILE, WORST_SCORE, row_at, stage_value, trial_folder
from manyarms.tune.plan import GridPlan, milestones
from manyarms.tune.trainable import InPlaceTrainable, TrialSession, read_files, write_files

_SECONDS_BETWEEN_REPORTS = 1.0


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
    """What all trials share. It crosses the network once for each actor."""

    plan: GridPlan
    bundle: FileBundle
    folder_store: Any
    folder: Path


class GridTrial(InPlaceTrainable):
    """Reports `level`, the last rung reached, and `score`, the metric there with higher as better.

    A trial's state is its run folder, not a Tune checkpoint. After a pause, a lost node or a resume, it
    reports the rungs that its folder's metrics already cover, and only then goes back to work. So the
    scheduler's view is rebuilt without any stored pickle, and without storage that the nodes share.
    """

    def setup(self, config: dict[str, Any], context: GridContext) -> None:
        self._context = context
        self._session: TrialSession | None = None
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
        self._failed = ERROR_FILE in self._files
        self._report = {"level": 0, "score": WORST_SCORE}
        self._unwritable: tuple[Any, ...] | None = None
        return True

    def step(self) -> dict[str, Any]:
        """Work towards the next rung. A full disk is reported to the driver, which stops the grid."""
        if self._unwritable is None:
            try:
                return self._step()
            except WriteError as error:
                cause = getattr(error, "cause", error)  # Ray wraps the folder store's
                self._unwritable = (cause.errno, cause.strerror, cause.filename)
        return self._report | {"unwritable": self._unwritable, "done": True}

    def _step(self) -> dict[str, Any]:
        levels = self._context.plan.tune.levels
        level = next(level for level in levels if level > self._report["level"])
        last = level == levels[-1]
        if STOPPED_FILE in self._files and not self._reached(level):
            return self._report | {"done": True}
        try:
            self._work_towards(level)
        except WriteError:
            raise
        except Exception as error:
            # Tune is told of a worst score, since a scheduler may wait for ever on a trial that raised.
            self._fail(error)
        if arrived := self._reached(level):
            self._report = {"level": level, "score": self._score(level)}
        return self._report | {"done": arrived and last}

    def save(self, checkpoint_dir: str | None = None) -> Any:
        return no_checkpoint(self)

    def cleanup(self) -> None:
        if self._session is not None:
            session = self._session
            self._session = None
            session.close()

    def _work_towards(self, level: int) -> None:
        if self._reached(level):
            return
        if self._session is None:
            job = self._context.plan.prepare(self._trial.point.source)
            self._session = TrialSession(job, self._files, self.logdir, self._send_home)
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
        plan = self._context.plan
        if self._finished or self._failed or level == plan.tune.levels[-1]:
            return self._finished or self._failed
        return row_at(self._rows, plan.job_type.unit, self._milestones[level]) is not None

    def _score(self, level: int) -> float:
        plan = self._context.plan
        start = max((amount for earlier, amount in self._milestones.items() if earlier < level), default=0)
        stage = start, self._milestones[level]
        if self._failed and row_at(self._rows, plan.job_type.unit, stage[1]) is None:
            return WORST_SCORE
        value = stage_value(self._rows, plan.job_type.unit, str(plan.tune.metric), stage, plan.tune.discount)
        return WORST_SCORE if value is None else value if plan.tune.mode == "max" else -value

    def _send_home(self) -> None:
        assert self._session is not None
        self._write(read_files(self._session.folder.path))

    def _write(self, files: dict[str, bytes]) -> None:
        ray.get(self._context.folder_store.write.remote(self._home, files))

    def _fail(self, error: Exception) -> None:
        text = str(error) if isinstance(error, InputError | RunError) else traceback.format_exc()
        self._failed = True
        self._write({ERROR_FILE: text.encode(errors="replace")})
        with suppress(Exception):
            self.cleanup()
