"""Handling Ctrl-C and signals so that a run stops between two steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_requested: ContextVar[threading.Event | None] = ContextVar("requested", default=None)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Defer Ctrl-C, SIGTERM and SIGHUP: yield an event that the first signal sets.

    A second signal raises `KeyboardInterrupt`.
    """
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
    """Raise `KeyboardInterrupt` if an interrupt was deferred. Call this during a long wait."""
    if (requested := _requested.get()) and requested.is_set():
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C and signals, for work that must not be left half done."""
    with _handling(lambda _number, _frame: None):
        yield


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
