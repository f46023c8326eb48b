"""Stopping between two steps, not in the middle of one."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_requested: ContextVar[threading.Event | None] = ContextVar("requested", default=None)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C, SIGTERM or SIGHUP sets the event, for the caller. A second interrupts at once."""
    requested = threading.Event()

    def on_signal(number: int, frame: FrameType | None) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    token = _requested.set(requested)
    try:
        with _handling(on_signal):
            yield requested
    finally:
        _requested.reset(token)


def raise_if_interrupted() -> None:
    """For a long wait, in which there is no step to finish: act on a deferred interrupt now."""
    if (requested := _requested.get()) and requested.is_set():
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that must not be left half done, however often Ctrl-C is pressed."""
    with _handling(lambda _number, _frame: None):
        yield


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    in_charge = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_charge}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
