"""A cache that lets the trials of a grid read their data only once."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

_active: ContextVar[dict[Any, tuple[Any, Any]] | None] = ContextVar("read_cache", default=None)


class SharedReads(Generic[_P, _R]):
    """Wraps a function so that its calls share the cache of `read_once` readers. Pickling drops the cache."""

    def __init__(self, function: Callable[_P, _R]) -> None:
        self._function = function
        self._latest: dict[Any, tuple[Any, Any]] = {}

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        token = _active.set(self._latest)
        try:
            return self._function(*args, **kwargs)
        finally:
            _active.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedReads, (self._function,)


def read_once(reader: Callable[_P, _R]) -> Callable[_P, _R]:
    """Cache a reader's latest result, inside a `SharedReads` call. Callers must not modify the result.

    The cache is used while the arguments are equal and the `Path` files among them are unchanged.
    """

    @functools.wraps(reader)
    def cached(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (latest := _active.get()) is None:
            return reader(*args, **kwargs)
        key = (args, kwargs, [file_stamp(path) for path in args if isinstance(path, Path)])
        if reader not in latest or latest[reader][0] != key:
            latest.pop(reader, None)  # free the old result's memory first
            latest[reader] = (key, reader(*args, **kwargs))
        return latest[reader][1]

    return cached


def file_stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a file's inode, size and change time, or `None` if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
