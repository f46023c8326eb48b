"""Running the user's commands."""

import logging
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from manyarms.distributed.watchdog import group_ending_with_us
from manyarms.knobs.commands import with_output

logger = logging.getLogger(__name__)

_MIN_FREE_BYTES = 2**16


class TrialFailed(Exception):
    """A command or a measurement went wrong."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason, output)
        self.reason = reason
        self.output = output


class TimedOut(TrialFailed):
    """A command or an objective was stopped at its time limit."""


class DiskFull(TrialFailed):
    """The disk is full, so a command's output may be lost. The configuration is not at fault."""


@dataclass(frozen=True)
class Shell:
    """Runs commands under `sh`. Each method raises `TrialFailed` unless the command succeeds.

    Output goes to temporary files, since a server that inherited a pipe would hold it open.
    """

    folder: Path
    timeout: float

    def run(self, what: str, command: str, variables: Mapping[str, str], *, may_linger: bool = True) -> str:
        """Run a command and return its output and errors together. A time-out kills its process group.

        With `may_linger`, background processes that the command started keep running, as a server must.
        """
        return self._execute(what, command, variables, may_linger, errors_apart=False)[0]

    def answer(
        self, what: str, command: str, variables: Mapping[str, str], *, may_linger: bool = True
    ) -> str:
        """Run a command and return only its standard output, trimmed, so that no warning becomes a value."""
        answer, complaint = self._execute(what, command, variables, may_linger, errors_apart=True)
        if complaint.strip() and not answer.strip():  # a pipeline reports only its last command's status
            raise TrialFailed(f"{what} printed only an error", complaint)
        return answer.strip()

    def run_on(self, what: str, command: str, output: str, variables: Mapping[str, str]) -> str:
        """Run a command with `$out` set to `output`. The text is passed in a file, so it may be any size."""
        scratch = self._scratch_folder(len(output.encode()))
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=scratch) as file:
            file.write(output.replace("\0", ""))
            file.flush()
            script = f'out=$(cat "$MANYARMS_OUTPUT")\n{with_output(command)}'
            return self.answer(what, script, {**variables, "MANYARMS_OUTPUT": file.name}, may_linger=False)

    def _scratch_folder(self, size: int = 0) -> str:
        """Find a folder with free space, so that a full temporary folder cannot prevent a restore."""
        for folder in (tempfile.gettempdir(), "/dev/shm", str(self.folder)):
            if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= size + _MIN_FREE_BYTES:
                return folder
        raise DiskFull(f"there is no space left in {tempfile.gettempdir()}")

    def _execute(
        self, what: str, command: str, variables: Mapping[str, str], may_linger: bool, *, errors_apart: bool
    ) -> tuple[str, str]:
        """Run a command, and return its standard output and its standard error."""
        logger.debug("Running %s: %s", what, command)
        scratch = self._scratch_folder()
        with (
            tempfile.TemporaryFile("a+b", dir=scratch) as out,
            tempfile.TemporaryFile("a+b", dir=scratch) as err,
        ):
            try:
                process = subprocess.Popen(
                    ["sh", "-c", command],
                    cwd=self.folder,
                    env={**os.environ, **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err if errors_apart else out,
                    start_new_session=True,  # Ctrl-C is ours to handle
                )
            except (OSError, ValueError) as error:
                raise TrialFailed(f"{what} could not start: {error}") from None
            status = None
            try:
                with group_ending_with_us(process.pid), suppress(subprocess.TimeoutExpired):
                    status = process.wait(self.timeout)
            finally:
                if status is None or not may_linger:
                    end_group(process.pid)
                process.wait()
            printed = _text(out), _text(err)
            self._require_success(what, status, "\n".join(filter(None, printed)), scratch)
        return printed

    def _require_success(self, what: str, status: int | None, output: str, scratch: str) -> None:
        # The command's own files are likely to be in the temporary folder too.
        for folder in (scratch, tempfile.gettempdir()) if status else (scratch,):
            if shutil.disk_usage(folder).free < _MIN_FREE_BYTES // 2:
                raise DiskFull(f"there is no space left in {folder}, after {what}", output)
        if status is None:
            raise TimedOut(f"{what} took over {self.timeout:g} s", output)
        if status:
            ending = f"status {status}" if status > 0 else f"signal {-status}"
            raise TrialFailed(f"{what} ended with {ending}", output)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def variable_name(knob: str) -> str:
    """Return the environment variable in which commands find a knob's value."""
    return "KNOB_" + re.sub(r"\W", "_", knob, flags=re.ASCII).upper()


def end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
