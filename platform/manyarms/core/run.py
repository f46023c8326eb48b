"""The run loop: it steps a job, writes checkpoints, recovers from lost workers and writes the result."""

import hashlib
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, TypeVar

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.files import write_atomically, write_json
from manyarms.core.folder import RunFolder
from manyarms.core.job import Job, Metrics, Result
from manyarms.core.metrics import MetricsLog, read_rows, read_up_to
from manyarms.core.threads import limited_threads
from manyarms.errors import InputError, RunError, WorkerLost

logger = logging.getLogger(__name__)

MAX_ATTEMPTS_PER_STEP = 4
_R = TypeVar("_R")


class Run:
    """A job in its run folder. The constructor only checks the folder, and `start` begins the work."""

    def __init__(
        self, job: Job[Any], folder: RunFolder, on_checkpoint: Callable[[], None] | None = None
    ) -> None:
        self.job = job
        self.folder = folder
        job.folder = folder.path
        self._on_checkpoint = on_checkpoint
        self._saved = checked_checkpoint(folder, Checkpoint(job.settings.defining_values(), job.fingerprint))
        self._state = self._saved.state
        """With workers, the job's state after the latest step, which is restored if a worker is lost."""
        self._recoveries = self._saved.recoveries
        self._has_workers = job.settings.resources() is not None
        self._log: MetricsLog | None = None
        self._began = self._saved_at = time.monotonic()
        self._thread_limits = ExitStack()

    @property
    def seconds(self) -> float:
        """The running time so far, including that before the run was resumed."""
        return self._saved.seconds + time.monotonic() - self._began

    def start(self) -> None:
        self._began = self._saved_at = time.monotonic()
        self._limit_threads()
        self._with_recovery(lambda: self.job.start(self._state), starts=True)
        self._limit_threads()  # starting may have loaded more libraries
        job = self.job
        logger.info(
            "Starting %s at %s %d of %d: %s", self.folder.path, job.unit, job.done, job.total, job.description
        )

    def advance(self) -> Metrics:
        """Take one step and record it. A checkpoint follows if one is due."""
        row = self._with_recovery(self._step)
        self._open_log().append(row)
        overdue = time.monotonic() - self._saved_at >= self.job.settings.checkpoint_seconds
        if overdue or self.job.finished or self.job.wants_checkpoint:
            self.checkpoint()
        return row

    def checkpoint(self) -> None:
        state = self._state if self._has_workers else self.job.get_state()
        mark = self._open_log().mark()
        replace(
            self._saved, state=state, metrics=mark, seconds=self.seconds, recoveries=self._recoveries
        ).write(self.folder.checkpoint)
        logger.debug("Saved a checkpoint at %s %d.", self.job.unit, self.job.done)
        if self._on_checkpoint is not None:
            self._on_checkpoint()
        self._saved_at = time.monotonic()

    def finish(self, **timing: Any) -> Result:
        """Write what was learnt and the report. `result.json` comes last, and marks the run as done."""
        outcome, artifacts = self._with_recovery(lambda: (self.job.result(), self.job.artifacts()))
        self._open_log()
        measured = outcome.pop("timing", {}) | {
            "seconds": round(self.seconds, 3),
            "recoveries": self._recoveries,
            "folder": str(self.folder.path),
        }
        digest = hashlib.sha256(ascii(self.job.data_identity).encode()).hexdigest()[:12]
        result = {"job": self.job.settings.job, **outcome, "data_digest": digest, "timing": measured | timing}
        for name, artifact in artifacts.items():
            self.folder.write_artifact(name, artifact)
        report_run(type(self.job), self.folder, result)
        write_json(self.folder.result, result)
        logger.info("Finished in %.1f s.", self.seconds)
        return self.folder.read_result() or result

    def close(self) -> None:
        try:
            self.job.close()
        finally:
            self._thread_limits.close()
            if self._log is not None:
                self._log.close()
                self._log = None

    def _limit_threads(self) -> None:
        self._thread_limits.enter_context(limited_threads(self.job.settings.cpus_per_worker))

    def _step(self) -> Metrics:
        row = self.job.step()
        if self._has_workers:
            self._state = self.job.get_state()
        return row

    def _with_recovery(self, work: Callable[[], _R], *, starts: bool = False) -> _R:
        for attempt in range(MAX_ATTEMPTS_PER_STEP):
            try:
                if attempt:
                    self.job.close()
                if attempt and not starts:
                    self.job.start(self._state)
                return work()
            except WorkerLost as error:
                logger.warning("A worker was lost; going back to the last step. %s", error)
                self._recoveries += 1
                cause = error
                if self._log is not None and self._has_workers:
                    self.checkpoint()  # waiting for a new node may be long, or fail
        raise RunError(
            f"A worker died {MAX_ATTEMPTS_PER_STEP} times during the same step. The last time: {cause}"
        )

    def _open_log(self) -> MetricsLog:
        if self._log is None:
            self.folder.remove_partial_files()
            self.folder.error.unlink(missing_ok=True)
            self._log = MetricsLog(self.folder.metrics, self.job.unit, self._saved.metrics)
        return self._log


def checked_checkpoint(folder: RunFolder, fresh: Checkpoint) -> Checkpoint:
    """Read the folder's checkpoint, and check that it is intact and has the settings and data of `fresh`.

    In a new folder, `fresh` is written first.
    """
    if not folder.checkpoint.exists() and not folder.metrics.exists():
        fresh.write(folder.checkpoint)
    try:
        saved = Checkpoint.read(folder.checkpoint)
        read_up_to(folder.metrics, saved.metrics)
    except InputError as error:
        raise InputError(
            f"{error} Nothing was changed. Restore it from a copy, or start again with "
            f"`manyarms run {folder.experiment}`."
        ) from None
    saved.require_same(fresh.settings, fresh.fingerprint, folder.experiment)
    return saved


def report_run(job_type: type[Job[Any]], folder: RunFolder, result: Result | None) -> None:
    """Write the report of a run, finished or not, from what its folder holds."""
    answer, summary, figures = job_type.reporter.describe(result, read_rows(folder.metrics), job_type.unit)
    if result is None and folder.error.exists():
        cause = folder.error.read_text(errors="replace").strip().partition("\n")[0]
        answer, summary = f"The run failed: {cause} (see {folder.error.name})", {"Progress": answer}
    folder.write_report(answer, summary, figures)


def report_failure(job_type: type[Job[Any]], folder: RunFolder, error: Exception) -> None:
    """Keep an error and its traceback in the run folder, and write a report that opens with it."""
    text = "".join([*traceback.format_exception_only(error), "\n", *traceback.format_exception(error)])
    with suppress(OSError, InputError):  # the error itself matters more, and may be a full disk
        write_atomically(folder.error, text.encode(errors="replace"))
        report_run(job_type, folder, None)
