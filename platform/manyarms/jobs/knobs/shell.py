"""Running the user's commands, and putting data into them."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from manyarms.runtime.watchdog import group_ending_with_us

_COMMAND_START = r"""(?:^|[;|&(`{\n!]|\b(?:then|do|else|if|exec|command|env|sudo|xargs)\s)\s*["']?"""
_SHELL = r"\b(?:ba|da|z|k)?sh\b"
_RUNS_ITS_ARGUMENT = re.compile(
    rf"{_COMMAND_START}(?:eval\b|ssh\b|source\b|\.\s|\$\{{?out\b)"
    rf"|(?<![.\w]){_SHELL}(?:\s+-\w+)*?\s+-\w*c"
    rf"|{_COMMAND_START}(?:[\w/]*/)?{_SHELL}(?![.-])(?![ \t]+(?!/dev/)[\w./])"  # a shell with no script
    r"|\$\(\("
)


class TrialFailed(Exception):
    """A command or a measurement went wrong."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason, output)
        self.reason = reason
        self.output = output


@dataclass(frozen=True)
class Shell:
    folder: Path
    timeout: float

    def run(self, what: str, command: str, variables: Mapping[str, str], *, may_linger: bool = True) -> str:
        """Standard output and error together. On a time-out its whole process group ends.

        `may_linger` lets what it started in the background live on, as a server must.
        """
        # A file, since a server that inherited a pipe would hold it open.
        with tempfile.TemporaryFile("a+b") as file:
            if fault := self._fault_of(command, variables, file, file, may_linger):
                raise TrialFailed(f"{what} {fault}", _text(file))
            return _text(file)

    def answer(
        self, what: str, command: str, variables: Mapping[str, str], *, may_linger: bool = True
    ) -> str:
        """Standard output alone, trimmed, so that a warning is never taken for a value."""
        with tempfile.TemporaryFile("a+b") as out, tempfile.TemporaryFile("a+b") as errors:
            fault = self._fault_of(command, variables, out, errors, may_linger)
            answer = _text(out).strip()
            complaint = _text(errors)
        if fault or (complaint.strip() and not answer):  # a pipeline hides all statuses but its last
            raise TrialFailed(f"{what} {fault or 'printed only an error'}", f"{answer}\n{complaint}".lstrip())
        return answer

    def run_on(self, what: str, command: str, output: str, variables: Mapping[str, str]) -> str:
        """Run a command in which `$out` is that output. It comes from a file, so it may be of any size."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(output.replace("\0", ""))
            file.flush()
            script = f'out=$(cat "$MANYARMS_OUTPUT")\n{as_variable(command, "$out", "out")}'
            return self.answer(what, script, {**variables, "MANYARMS_OUTPUT": file.name}, may_linger=False)

    def _fault_of(
        self, command: str, variables: Mapping[str, str], out: IO[bytes], errors: IO[bytes], may_linger: bool
    ) -> str | None:
        try:
            process = subprocess.Popen(
                ["sh", "-c", command],
                cwd=self.folder,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        except (OSError, ValueError) as error:
            return f"could not start: {error}"
        status = None
        try:
            with group_ending_with_us(process.pid), suppress(subprocess.TimeoutExpired):
                status = process.wait(self.timeout)
        finally:
            if status is None or not may_linger:
                end_group(process.pid)
            process.wait()
        if status is None:
            return f"took over {self.timeout:g} s"
        return f"ended with {f'status {status}' if status > 0 else f'signal {-status}'}" if status else None


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def variable_name(knob: str) -> str:
    return "KNOB_" + re.sub(r"\W", "_", knob, flags=re.ASCII).upper()


def end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def could_run_output(command: str) -> bool:
    """Whether `$out` is the command itself, or is in one that hands text to a second shell."""
    return bool(re.search(r"\$\{?out\b", command) and _RUNS_ITS_ARGUMENT.search(command))


def as_variable(command: str, placeholder: str, variable: str) -> str:
    """The command with each placeholder expanding to that shell variable, as one word, inside any quotes."""
    pieces = []
    enclosing = ["("]
    index = 0
    while index < len(command):
        context = enclosing[-1]
        piece = command[index]
        if command.startswith(placeholder, index) and (
            variable != "out" or not re.match(r"\w", command[index + 4 : index + 5])
        ):
            reference = f"${{{variable}}}"
            pieces.append({"'": f"'\"{reference}\"'", '"': reference}.get(context, f'"{reference}"'))
            index += len(placeholder)
            continue
        if piece == {"(": ")"}.get(context, context):
            enclosing = enclosing[:-1] or ["("]
        elif context == "'":
            pass
        elif piece == "\\" or command.startswith("$(", index):
            piece = command[index : index + 2]
            enclosing += ["("] * (piece == "$(")
        elif piece == "`" or (context != '"' and piece in "'\"("):
            enclosing.append(piece)
        pieces.append(piece)
        index += len(piece)
    return "".join(pieces)
