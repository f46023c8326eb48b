"""Independent calls as Ray tasks."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from manyarms.core.settings import Resources
from manyarms.distributed.actors import translating_ray_errors
from manyarms.distributed.placement import has_room, wanted_bundle, worker_bundle

_R = TypeVar("_R")


def run_tasks(calls: Sequence[Callable[[], _R]], resources: Resources) -> list[_R | None]:
    """Each call's answer, or `None` if its process died. A call is never tried again: it may have effects."""
    import ray

    bundle = wanted_bundle(resources)
    if not has_room(bundle, 1):  # tasks can queue, and those that do are the autoscaler's cue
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
    return call()
