"""Showing on standard error how far a run has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def showing_progress(name: str, unit: str, total: int, *, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done. A terminal gets a bar, a log a line now and then."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (TextColumn(name, markup=False), BarColumn(), MofNCompleteColumn(), TextColumn(f"{unit}s"))
    bar = Progress(
        *columns, TimeElapsedColumn(), TimeRemainingColumn(), console=console, disable=not (enabled and live)
    )
    task, printed = bar.add_task(name, total=total), time.monotonic()

    def update(done: int) -> None:
        nonlocal printed
        bar.update(task, completed=done)
        if enabled and not live and (done >= total or time.monotonic() - printed >= _SECONDS_BETWEEN_LINES):
            console.out(f"{name}: {done:,}/{total:,} {unit}s ({done / total:.0%})", highlight=False)
            printed = time.monotonic()

    if bar.disable:
        yield update
    else:
        with bar:
            yield update
