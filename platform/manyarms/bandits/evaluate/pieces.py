"""Split work on a log into pieces, cache their parsed rows, and process them locally or as Ray tasks."""

import dataclasses
import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from manyarms.bandits.logs.files import FileLog
from manyarms.bandits.logs.log import Batch, Fields, Log
from manyarms.core.bundle import FileBundle
from manyarms.core.settings import Resources
from manyarms.distributed.actors import install_bundle, translating_ray_errors, user_code
from manyarms.errors import InputError, RunError, WorkerLost
from manyarms.tables.files import MAX_BYTES

_R = TypeVar("_R")

_MAX_SPOOL_BYTES = 2**30
"""The most bytes of parsed rows that this process, or each worker, may cache."""
_RETRIES = 3
_RESULTS_HELD_PER_WORKER = 8


class LogChanged(RunError):
    def __str__(self) -> str:
        return "The log changed while it was being read. Evaluate a copy of it."


class Spool:
    """Keeps the first pass's batches in a private temporary file, so that they are parsed only once."""

    def __init__(self) -> None:
        self._room = _MAX_SPOOL_BYTES
        self._file: Any = None

    def keep(self, batch: Batch) -> Any:
        """Cache a batch and return its key for `read`, or `None` if the cache or the disk is full."""
        if self._room > 0:
            content = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
            self._room -= len(content)
            if (key := self._write(content)) is not None:
                return key
        self._room = 0
        return None

    def read(self, keys: list[Any]) -> Iterable[Batch] | None:
        """Return the batches that have these keys, or `None` if they are lost."""
        return (pickle.loads(os.pread(self._file.fileno(), size, offset)) for offset, size in keys)

    def _write(self, content: bytes) -> Any:
        with suppress(OSError):
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as the spool)
                weakref.finalize(self, self._file.close)
            offset = self._file.tell()
            if self._file.write(content) == len(content):
                return offset, len(content)
        return None


class WorkerSpool(Spool):
    """Caches a worker's batches in Ray's object store, where any other worker can read them.

    Each piece's task gets its own copy of this object, with an equal share of the size limit.
    """

    def __init__(self, workers: int, pieces: int) -> None:
        self._room = _MAX_SPOOL_BYTES * workers // pieces

    def read(self, keys: list[Any]) -> Iterable[Batch] | None:
        import ray

        with suppress(ray.exceptions.ObjectLostError):  # they went down with the worker that kept them
            return map(pickle.loads, ray.get(keys))
        return None

    def _write(self, content: bytes) -> Any:
        import ray

        with suppress(ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
            return ray.put(np.frombuffer(content, np.uint8))  # an array is read back without a copy
        return None


class Piece(NamedTuple):
    """A range of a log's rows, from `start` to before `stop`, which all lie in the file with index `file`.

    If all its batches were cached, `keys` finds them in `spool`. Cached batches have every field that the
    first pass read.
    """

    log: Log
    file: int
    start: int
    stop: int
    ends_file: bool
    spool: Spool | None
    keys: list[Any] | None

    def batches(self, fields: Fields, start: int, stop: int) -> Iterator[tuple[int, Batch]]:
        """Yield the batches that overlap the log's rows `start` to `stop`, each with its first row number."""
        row = self.start
        stop = min(stop, self.stop)
        if max(start, row) >= stop:
            return
        kept = self.spool.read(self.keys) if self.spool and self.keys else None
        for batch in kept or self.log.batches(fields):
            if row + len(batch) > start:
                yield row, batch
            if (row := row + len(batch)) >= stop:
                return
        raise LogChanged


class _Unreachable:
    """What a worker returns when it cannot open the piece's file."""


def map_pieces(
    function: Callable[..., _R], calls: Sequence[tuple[Any, ...]], resources: Resources | None
) -> Generator[_R | InputError, None, None]:
    """Yield `function(*call)` for each call in order, or the `InputError` that it raised.

    Each call's first argument is a piece of a log. `function` must have no side effects, so that Ray can
    recover from a lost worker by retrying just that worker's call.
    """
    if resources is None:
        yield from (_attempt(function, call) for call in calls)
        return
    import ray

    task = ray.remote(_run).options(num_cpus=resources.cpus_each, max_retries=_RETRIES, name="evaluate")
    shared = (ray.put(function), ray.put(user_code()))
    contents: dict[str, Any] = {}
    unsent = deque(calls)
    sent: deque[tuple[tuple[Any, ...], Any]] = deque()

    def submit(call: tuple[Any, ...]) -> Any:
        return task.remote(*shared, contents.get(str(call[0].path)), call)

    try:
        while unsent or sent:
            _, running = ray.wait([answer for _, answer in sent], num_returns=len(sent), timeout=0)
            if unsent and max(len(running), len(sent) // _RESULTS_HELD_PER_WORKER) < resources.workers:
                sent.append((unsent[0], submit(unsent.popleft())))
            elif sent[0][1] in running:
                ray.wait(running)
            elif isinstance(answer := _answer(sent[0][1]), _Unreachable):
                call = sent[0][0]
                if (name := str(call[0].path)) not in contents:
                    contents = {name: ray.put(_content(call[0]))}
                sent[0] = (call, submit(call))
            else:
                sent.popleft()
                yield answer
    finally:
        for _, pending in sent if ray.is_initialized() else ():
            ray.cancel(pending)


def _attempt(function: Callable[..., _R], call: tuple[Any, ...]) -> _R | InputError:
    try:
        return function(*call)
    except InputError as error:
        return error


def _run(function: Callable[..., Any], code: FileBundle, content: bytes | None, call: tuple[Any, ...]) -> Any:
    install_bundle(code)
    log: Log = call[0]
    if isinstance(log, FileLog) and not log.is_reachable():
        if content is None:
            return _Unreachable()
        log = log.with_part(dataclasses.replace(log.path, content=content))
    return _attempt(function, (log, *call[1:]))


def _answer(pending: Any) -> Any:
    import ray

    try:
        with translating_ray_errors():
            return ray.get(pending)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError) as error:
        raise WorkerLost(str(error)) from None


def _content(log: FileLog) -> bytes:
    if log.size > MAX_BYTES:
        raise RunError(
            f"A worker cannot open {log.path}, and it is too large to send. Put the log where every node has "
            "it at that path, or in object storage, and give its URI."
        )
    with log.path.open() as file:
        return file.read(log.size)
