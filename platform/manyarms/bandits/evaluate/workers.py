"""Working through the pieces of a log in order, in this process or as Ray tasks."""

import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from manyarms.bandits.logs.files import FileLog
from manyarms.bandits.logs.log import Log
from manyarms.core.bundle import FileBundle
from manyarms.core.settings import Resources
from manyarms.distributed.actors import install_bundle, translating_ray_errors, user_code
from manyarms.errors import InputError, RunError, WorkerLost
from manyarms.tables.files import MAX_BYTES

_R = TypeVar("_R")

_RETRIES = 3
_RESULTS_HELD_PER_WORKER = 8


class _Unreachable:
    """The answer of a worker that does not have the piece's file."""


def map_pieces(
    function: Callable[..., _R], calls: Sequence[tuple[Any, ...]], resources: Resources | None
) -> Generator[_R | InputError, None, None]:
    """Yield `function(*call)` for each call in order, or the `InputError` that it raised.

    A call starts with a piece of a log, and must have no effects. So Ray may repeat the call of a worker
    that is lost, and nothing else has to be done again.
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
            running = (
                ray.wait([answer for _, answer in sent], num_returns=len(sent), timeout=0)[1] if sent else []
            )
            has_room = (
                len(running) < resources.workers and len(sent) < _RESULTS_HELD_PER_WORKER * resources.workers
            )
            if unsent and has_room:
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
