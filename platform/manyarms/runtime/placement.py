"""Fitting a job's workers onto the cluster that there is."""

import math

from manyarms.experiment.errors import SettingError
from manyarms.experiment.job import Resources

Bundle = dict[str, float]


def worker_bundle(resources: Resources, nodes: list[Bundle] | None = None) -> Bundle:
    """The CPUs and GPUs to ask for each worker. A request that the nodes can never meet is an error."""
    nodes = live_nodes() if nodes is None else nodes
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    gpus_each = resources.gpus_each
    if gpus_each is None:
        usable = gpus and resources.workers and resources.device != "cpu"
        gpus_each = math.floor(100 / math.ceil(resources.workers / gpus)) / 100 if usable else 0
    if resources.workers and resources.device == "cuda" and not (gpus and gpus_each):
        cause = "gpus_per_worker is 0" if gpus else "Ray has no GPU"
        raise SettingError("device", f"it is cuda, but {cause}. Use cpu or auto.")

    bundle = {"CPU": resources.cpus_each} | ({"GPU": gpus_each} if gpus_each else {})
    room = sum(min(_fitting(node.get(name, 0), each) for name, each in bundle.items()) for node in nodes)
    if room < resources.workers:
        cpus = sum(node.get("CPU", 0) for node in nodes)
        raise SettingError(
            "workers",
            f"{resources.workers} worker(s) of {resources.cpus_each:g} CPU and {gpus_each:g} GPU each do not "
            f"fit: Ray has {cpus:g} CPU and {gpus} GPU on {len(nodes)} node(s), which is room for {room}. "
            "Lower workers, cpus_per_worker or gpus_per_worker, or add nodes.",
        )
    return bundle


def live_nodes() -> list[Bundle]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _fitting(available: float, each: float) -> int:
    # Ray never pieces a fraction together from the remains of two units.
    return int(available) * int(1 / each + 1e-9) if each < 1 else int(available // each)
