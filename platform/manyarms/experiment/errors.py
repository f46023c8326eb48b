"""The errors that reach users as a message and an exit status."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something the user gave is wrong. The message names it and the fix."""


class SettingError(InputError):
    """A setting does not suit the data or the machine. Whoever knows the file adds its name and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class RunError(RuntimeError):
    """A run could not go on. Its last checkpoint stands."""


class WorkerLost(RunError):
    """An actor died. The job can be started again from its last state."""


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Report a learner's `ValueError` as a fault of the setting `key`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise SettingError(key, str(error)) from None


def suggestion(wrong: str, options: Iterable[str]) -> str:
    """A sentence that names the nearest option, or the options when none is near."""
    known = list(options)
    if near := difflib.get_close_matches(wrong.lower(), known, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}."
