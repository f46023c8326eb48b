"""Fitting a job's workers onto the cluster that there is."""

import math
import time
import warnings

from manyarms.errors import SettingError
from manyarms.experiment.settings import Resources
from manyarms.runtime.ray_internals import cluster_config

Bundle = dict[str, float]

_MAX_NODES_PER_GROUP = 10_000
_SECONDS_BEFORE_NOTICE = 60


class WaitNotice:
    """One warning for a long wait. It is no error: others may hold the cluster, or nodes may be starting."""

    def __init__(self, awaited: str) -> None:
        self._text = f"Waiting for Ray to start {awaited}; `ray status` shows what is in use."
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + _SECONDS_BEFORE_NOTICE

    def give_if_due(self) -> None:
        if time.monotonic() > self._due:
            self._due = math.inf
            warnings.warn(self._text, stacklevel=1)


def check_capacity(resources: Resources) -> None:
    """Refuse a request that the cluster can never meet, and say what is missing."""
    nodes = possible_nodes()
    bundle = _wanted(resources, nodes)
    cpus = _total(nodes, "CPU")
    gpus = _total(nodes, "GPU")
    if resources.workers and resources.device == "cuda" and not (gpus and "GPU" in bundle):
        cause = "gpus_per_worker is 0" if gpus else "Ray has no GPU"
        raise SettingError("device", f"it is cuda, but {cause}. Use cpu or auto.")
    if (room := _room(bundle, nodes)) < resources.workers:
        raise SettingError(
            "workers",
            f"{resources.workers} worker(s) of {bundle['CPU']:g} CPU and {bundle.get('GPU', 0):g} GPU each "
            f"do not fit: Ray can have {cpus:g} CPU and {gpus:g} GPU on {len(nodes)} node(s), "
            f"room for {room}. Lower workers, cpus_per_worker or gpus_per_worker, or add nodes.",
        )


def worker_bundle(resources: Resources) -> Bundle:
    """The CPUs and GPUs to ask for each worker.

    The number of workers is part of the result, so after a lost node they close ranks on what is left.
    """
    nodes = possible_nodes()
    bundle = _wanted(resources, nodes)
    while _room(bundle, nodes) < resources.workers and max(bundle.values()) > 0.02:
        bundle = {
            name: each // 2 if each >= 2 else max(0.01, round(each / 2, 3)) for name, each in bundle.items()
        }
    if _room(bundle, nodes) < resources.workers:
        check_capacity(resources)
    return bundle


def possible_nodes() -> list[Bundle]:
    """The nodes that are alive, or all that the autoscaler may start if that is more."""
    import ray

    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    config = cluster_config()
    planned = [
        dict(group.resources)
        for group in (config.node_group_configs if config else ())
        for _ in range(
            group.max_count if 0 <= group.max_count < _MAX_NODES_PER_GROUP else _MAX_NODES_PER_GROUP
        )
    ]
    return max(alive, planned, key=lambda nodes: _total(nodes, "CPU") + _total(nodes, "GPU"))


def _wanted(resources: Resources, nodes: list[Bundle]) -> Bundle:
    gpus_each = resources.gpus_each
    if gpus_each is None:
        # Only CPUs beside a GPU can serve a worker that has one.
        gpus = _total(nodes, "GPU")
        with_gpu = [node for node in nodes if node.get("GPU")]
        fits = _room({"CPU": resources.cpus_each}, with_gpu) >= resources.workers
        uses = (
            gpus
            and resources.workers
            and (resources.device == "cuda" or (resources.device == "auto" and fits))
        )
        gpus_each = max(1, math.floor(100 / math.ceil(resources.workers / gpus))) / 100 if uses else 0
    return {"CPU": resources.cpus_each} | ({"GPU": gpus_each} if gpus_each else {})


def _total(nodes: list[Bundle], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)


def _room(bundle: Bundle, nodes: list[Bundle]) -> int:
    return sum(min(_fitting(node.get(name, 0), each) for name, each in bundle.items()) for node in nodes)


def _fitting(available: float, each: float) -> int:
    # Ray never pieces a fraction together from the remains of two units.
    return int(available) * int(1 / each + 1e-9) if each < 1 else int(available // each)
