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
from rich.table import Column

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(name: str, unit: str, total: int, *, enabled: bool) -> Iterator[Callable[..., None]]:
    """Yield a callback for the amount done and a status. Without a terminal it prints lines, not a bar."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (TextColumn(name, markup=False), BarColumn(), MofNCompleteColumn(), TextColumn(f"{unit}s"))
    wrapping = TextColumn("{task.description}", markup=False, table_column=Column())
    after = (TimeElapsedColumn(), TimeRemainingColumn(), wrapping)
    bar = Progress(*columns, *after, console=console, disable=not (enabled and live))
    task = bar.add_task("", total=total or None)
    printed = time.monotonic()

    def update(done: int, status: str = "", total: int = total) -> None:
        nonlocal printed
        bar.update(task, completed=done, total=total, description=status)
        if enabled and not live and (done >= total or time.monotonic() - printed >= _SECONDS_BETWEEN_LINES):
            line = f"{name}: {done:,}/{total:,} {unit}s ({done / total:.0%}) {status}"
            console.out(line.rstrip(), highlight=False)
            printed = time.monotonic()

    if bar.disable:
        yield update
    else:
        with bar:
            yield update
