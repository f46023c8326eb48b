"""Running work on Ray: objects kept in actors, and independent calls as tasks."""

import os
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

from manyarms.core.bundle import FileBundle
from manyarms.core.imports import user_modules
from manyarms.core.settings import Resources
from manyarms.distributed.placement import WaitNotice, has_room, wanted_bundle, worker_bundle
from manyarms.errors import InputError, RunError, WorkerLost

_MAX_DIRECT_CALLS = 16
_FAN_OUT = 5  # in a larger pool: the calls that the driver, or any one actor, sends

_Join = Callable[[list[Any]], Any]
_T = TypeVar("_T")
_R = TypeVar("_R")
_P = ParamSpec("_P")
_Worker = TypeVar("_Worker")
_Policy = TypeVar("_Policy")


class ActorPool(Generic[_T]):
    """A pool of the objects `build(0)`, `build(1)` and so on. Calls run in parallel, and return in order.

    Ray is never asked to restart an actor or retry a call, because it would do so with the state silently
    reset. A death raises `WorkerLost`, and the runner starts the job again from its last state.

    One process sends its calls one after another, and has one network link. So the actors of a large pool
    form a fixed tree, in which each passes calls and arguments down, and results or their sum back up.
    """

    def __init__(
        self, build: Callable[[int], _T], size: int, options: dict[str, Any] | None, name: str
    ) -> None:
        """Build `size` objects, in Ray actors with these `options`, or in this process if that is `None`."""
        self.size = size
        self._local = [build(index) for index in range(size)] if options is None else []
        self._actors: list[Any] = []
        self._still_fits: Callable[[], bool] = lambda: True
        if options is not None:
            import ray

            # The subclass gives the actors their name in Ray's dashboard and in `ps`.
            host = ray.remote(type(name, (_Host,), {})).options(**options)
            self._actors = [host.remote() for _ in range(size)]
            shared = ray.put(build)
            code = ray.put(user_code())
            self._starting: list[Any] = []

            def plant(first: int, end: int) -> list[_Branch]:
                count = end - first if size <= _MAX_DIRECT_CALLS else min(_FAN_OUT, end - first)
                bounds = np.linspace(first, end, count + 1).round().astype(int).tolist()
                for root, last in pairwise(bounds):
                    below = plant(root + 1, last)
                    self._starting.append(self._actors[root].build.remote(shared, root, code, below))
                return [_Branch(self._actors[root], last - root) for root, last in pairwise(bounds)]

            self._branches = plant(0, size)

    @classmethod
    def of_workers(
        cls, build: Callable[[int], _T], resources: Resources | None, name: str
    ) -> "ActorPool[_T]":
        if resources is None:
            return cls(build, 1, None, name)
        bundle = worker_bundle(resources)
        options = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
        pool = cls(build, resources.workers, options | _spread(), name)
        pool._still_fits = lambda: has_room(bundle, resources.workers)
        return pool

    def scatter(self, method: Callable[..., _R], shares: Sequence[Any], *common: Any) -> list[_R]:
        """Call `method(object, share, *common)` on each object with its own share."""
        if not self._actors:
            return [method(one, share, *common) for one, share in zip(self._local, shares, strict=True)]
        return self._relay(method, shares, common, _concatenate)

    def scatter_sum(self, method: Callable[..., Any], shares: Sequence[Any], *common: Any) -> Any:
        """Sum what `scatter` would return, in a fixed tree, so that few results travel to the driver."""
        if not self._actors:
            return sum(self.scatter(method, shares, *common))
        return self._relay(method, shares, common, sum)

    def broadcast(
        self, method: Callable[Concatenate[_T, _P], _R], *args: _P.args, **kwargs: _P.kwargs
    ) -> list[_R]:
        """Call `method(object, *args)` on every object."""
        if not self._actors:
            return [method(one, *args, **kwargs) for one in self._local]
        return self._gather([actor.call.remote(method, args, kwargs) for actor in self._actors])

    def hosts(self) -> list[str]:
        return sorted(set(self.broadcast(_host_name)))

    def close(self) -> None:
        if self._actors:
            import ray

            for actor in self._actors:
                ray.kill(actor)
        self._actors = []
        self._local = []

    def _relay(self, method: Callable[..., Any], shares: Sequence[Any], common: Any, join: _Join) -> Any:
        self._gather([])  # wait for the builds, which a relayed call could overtake
        return join(self._gather(_send(self._branches, method, shares, common, join)))

    def _gather(self, calls: list[Any]) -> list[Any]:
        import ray

        with translating_ray_errors():
            self._await_start()
            return ray.get(calls)

    def _await_start(self) -> None:
        import ray

        notice = WaitNotice("the workers")
        while self._starting:
            started, self._starting = ray.wait(self._starting, timeout=2)
            ray.get(started)
            if started:
                continue
            if not self._still_fits():
                raise WorkerLost("A node was lost while the workers were starting.")
            notice.give_if_due()


def user_code() -> FileBundle:
    return FileBundle.of(user_modules())


def install_bundle(bundle: FileBundle) -> None:
    """Give this worker the driver's files and working directory. Copies live in Ray's session folder."""
    import ray

    context = ray.get_runtime_context()
    bundle.install(Path(context.get_temp_dir(), context.get_session_name()))
    # A worker starts where Ray was started, and the driver may have moved since.
    if bundle.working_directory.is_dir() and not context.runtime_env.get("working_dir"):
        os.chdir(bundle.working_directory)


def hide_unreserved_gpus() -> None:
    """Hide all GPUs from an actor that reserved none. Ray leaves them visible, though other actors hold them.

    CUDA reads `CUDA_VISIBLE_DEVICES` only once, so call this before any code that may use a GPU.
    """
    import ray

    if ray.is_initialized() and ray.get_runtime_context().get_actor_id() and not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@contextmanager
def translating_ray_errors() -> Iterator[None]:
    """Convert Ray's errors: a lost actor to `WorkerLost`, and an error in its code to a fatal error."""
    from ray import exceptions

    lost = (exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError)
    try:
        yield
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | RunError):
            raise error.cause from None
        if isinstance(error.cause, lost):  # such as an argument that went down with its node
            raise WorkerLost(str(error.cause)) from None
        raise RunError(f"A worker failed.\n{error.traceback_str}") from None
    except lost as error:
        raise WorkerLost(str(error)) from None


def _host_name(_hosted: object) -> str:
    return socket.gethostname()


def _spread() -> dict[str, Any]:
    """Return the option that spreads actors over the nodes, unless a Tune trial has reserved their places."""
    from ray.util import get_current_placement_group

    return {} if get_current_placement_group() else {"scheduling_strategy": "SPREAD"}


class _Branch(NamedTuple):
    """A subtree of the pool: its root actor, and its size. Its other actors follow the root by index."""

    actor: Any
    size: int


def _send(
    branches: list[_Branch], method: Callable[..., Any], shares: Sequence[Any], common: Any, join: _Join
) -> list[Any]:
    import ray

    once = ray.put(common) if common and len(branches) > 1 else common
    bounds = pairwise(accumulate((size for _, size in branches), initial=0))
    pairs = zip(branches, bounds, strict=True)
    return [actor.relay.remote(method, shares[first:end], once, join) for (actor, _), (first, end) in pairs]


def _concatenate(lists: list[list[Any]]) -> list[Any]:
    return [result for results in lists for result in results]


class _Host:
    """The Ray actor that holds a pool's object.

    The object is built in a method call, so that an error there is not mistaken for the actor's death.
    """

    def __init__(self) -> None:
        hide_unreserved_gpus()

    def build(
        self, build: Callable[[int], Any], index: int, code: FileBundle, branches: list[_Branch]
    ) -> None:
        self._branches = branches
        install_bundle(code)
        self._hosted = _keeping_traceback(build, index)

    def relay(self, method: Callable[..., Any], shares: Sequence[Any], common: Any, join: _Join) -> Any:
        import ray

        calls = _send(self._branches, method, shares[1:], common, join)
        own = _keeping_traceback(method, self._hosted, shares[0], *common)
        return join([own if join is sum else [own], *(ray.get(calls) if calls else ())])

    def call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _keeping_traceback(method, self._hosted, *args, **kwargs)


def _keeping_traceback(function: Callable[..., _R], /, *args: Any, **kwargs: Any) -> _R:
    """Call a function, and re-raise an error as text, since the driver may be unable to unpickle it."""
    try:
        return function(*args, **kwargs)
    except (InputError, RunError):
        raise
    except Exception:
        raise RunError(f"A worker failed.\n{traceback.format_exc().rstrip()}") from None


def evaluate_policy(
    pool: ActorPool[_Worker],
    play: Callable[[_Worker, list[int], _Policy], np.ndarray],
    policy: _Policy,
    seeds: Sequence[int],
) -> np.ndarray:
    """Play one episode for each seed on a pool's workers, and return the returns in the seeds' order.

    `play(worker, seeds, policy)` runs on each worker, and gives what `SequentialEnv.play` does.
    """
    shares = [share.tolist() for share in np.array_split(seeds, pool.size)]
    return np.concatenate([returns for returns in pool.scatter(play, shares, policy) if len(returns)])


def run_tasks(calls: Sequence[Callable[[], _R]], resources: Resources) -> list[_R | None]:
    """Run calls as Ray tasks, without retries. A call whose process dies gives `None`."""
    import ray

    bundle = wanted_bundle(resources)
    if not has_room(bundle, 1):  # queued tasks make the autoscaler add nodes
        bundle = worker_bundle(resources)
    task = ray.remote(_call).options(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), max_retries=0)
    answers: list[_R | None] = []
    for pending in [task.remote(call) for call in calls]:
        with translating_ray_errors():
            try:
                answers.append(ray.get(pending))
            except (
                ray.exceptions.WorkerCrashedError,
                ray.exceptions.NodeDiedError,
                ray.exceptions.OutOfMemoryError,
            ):
                answers.append(None)
    return answers


def _call(call: Callable[[], _R]) -> _R:
    with chdir("."):  # restore the directory for the worker's next task
        return call()
