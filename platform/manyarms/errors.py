"""The errors that reach users as a message and an exit status."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Something the user gave is wrong. The message names it and the fix."""


class SettingError(InputError):
    """A setting does not suit the data or the machine. `Source.locating_errors` adds its file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class RunError(RuntimeError):
    """A run failed. It can be resumed from its last checkpoint."""


class WorkerLost(RunError):
    """An actor died. The job can be started again from its last state."""


class WriteError(OSError, RunError):
    """The disk is full, or the folder is read-only. What was stored before is intact."""

    def __str__(self) -> str:
        advice = " Make room, and try again." if self.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return f"{self.filename}: cannot be written: {self.strerror}.{advice}"


class Unavailable(ConnectionError, RunError):
    """A database cannot be reached or used just now. The call is not acknowledged, and may be repeated."""


def newer_format(path: Path | str, found: int, known: int) -> InputError:
    return InputError(f"{path}: it has format {found}, and this manyarms reads {known}. Upgrade it.")


@contextmanager
def as_setting_error(key: str) -> Iterator[None]:
    """Report a learner's `ValueError` as a fault of the setting `key`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise SettingError(key, str(error)) from None


def did_you_mean(wrong: str, options: Iterable[str]) -> str:
    """Suggest the option that is closest to a wrong name, or list the options if none is close."""
    known = list(options)
    lowered = {option.lower(): option for option in known}
    if near := difflib.get_close_matches(wrong.lower(), lowered, n=1):
        return f"Did you mean {lowered[near[0]]}?"
    return f"Choose from {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
