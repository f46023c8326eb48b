"""Fitting a job's workers onto the nodes that there are, or that the autoscaler starts."""

import logging
import math
import time
import warnings

from manyarms.core.settings import Resources
from manyarms.distributed.autoscaling import Bundle, NodesOverdue, NodeWait, grow_until, live_nodes
from manyarms.distributed.ray_internals import has_autoscaler
from manyarms.errors import SettingError

logger = logging.getLogger(__name__)

_SECONDS_BEFORE_NOTICE = 60
_ADVICE = "Lower workers, cpus_per_worker or gpus_per_worker"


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


def ensure_capacity(resources: Resources) -> Bundle:
    """What each worker is to reserve, once there are nodes for them all. The autoscaler is asked if need be.

    Raises:
        SettingError: If the cluster can never hold them.
        NodesOverdue: If the autoscaler's nodes did not come in time.
    """
    if resources.workers and resources.device == "cuda" and resources.gpus_each == 0:
        raise SettingError("device", "it is cuda, but gpus_per_worker is 0. Use cpu or auto.")

    def fits() -> bool:
        return has_room(wanted_bundle(resources), resources.workers)

    if not fits():
        bundle = wanted_bundle(resources)
        needed = describe(bundle, resources.workers)
        if not has_autoscaler():
            raise _too_large(resources, bundle)
        wait = NodeWait(needed, resources.wait_seconds)
        if not grow_until(fits, [_as_packed(bundle)] * resources.workers, wait):
            other = ", use device: cpu" if resources.device == "cuda" else ""
            raise SettingError(
                "workers",
                f"{needed} do not fit on any nodes that the autoscaler may start. {_ADVICE}{other}, or "
                "allow it more or larger nodes.",
            )
    return wanted_bundle(resources)


def worker_bundle(resources: Resources) -> Bundle:
    """The CPUs and GPUs to ask for each worker of a run that is under way.

    The number of workers is part of the result. So if a lost node is not replaced, each makes do with less.
    """
    try:
        return ensure_capacity(resources)
    except (SettingError, NodesOverdue) as error:
        bundle = wanted_bundle(resources)
        nodes = live_nodes()
        while _room(bundle, nodes) < resources.workers and max(bundle.values()) > 0.02:
            bundle = {
                name: each // 2 if each >= 2 else max(0.01, round(each / 2, 3))
                for name, each in bundle.items()
            }
        if _room(bundle, nodes) < resources.workers:
            raise
        logger.warning("Going on with %s. %s", describe(bundle, resources.workers), error)
        return bundle


def wanted_bundle(resources: Resources) -> Bundle:
    """What each worker asks of the present nodes, whether or not they have room for all."""
    if reserved := _reserved(resources):
        return reserved
    cpus = {"CPU": resources.cpus_each}
    if resources.gpus_each is not None:
        return cpus | ({"GPU": resources.gpus_each} if resources.gpus_each else {})
    if not resources.workers or resources.device == "cpu":
        return cpus
    # Only CPUs beside a GPU can serve a worker that has one.
    nodes = [node for node in live_nodes() if node.get("GPU")]
    if resources.device == "auto" and _room(cpus, nodes) < resources.workers:
        return cpus
    even = cpus | {"GPU": _share(_total(nodes, "GPU") or 1, resources.workers)}
    # With the least share, the autoscaler starts only as many GPU nodes as the workers' CPUs need.
    return even if _room(even, nodes) >= resources.workers else cpus | {"GPU": _share(1, resources.workers)}


def has_room(bundle: Bundle, workers: int) -> bool:
    """Whether the live nodes hold that many, once nothing else is running on them."""
    return _room(bundle, live_nodes()) >= workers


def describe(bundle: Bundle, workers: int) -> str:
    return f"{workers} worker(s) of {bundle['CPU']:g} CPU and {bundle.get('GPU', 0):g} GPU each"


def _reserved(resources: Resources) -> Bundle | None:
    """Inside a Tune trial, what it reserved for each worker. The cluster may have changed since."""
    from ray.util import get_current_placement_group

    group = get_current_placement_group()
    bundles = group.bundle_specs[-resources.workers :] if group and resources.workers else []
    if bundles and bundles == bundles[:1] * resources.workers:
        bundle = {name: bundles[0][name] for name in ("CPU", "GPU") if name in bundles[0]}
        return bundle if bundle.get("CPU") == resources.cpus_each else None
    return None


def _too_large(resources: Resources, bundle: Bundle) -> SettingError:
    nodes = live_nodes()
    gpus = _total(nodes, "GPU")
    if resources.device == "cuda" and not gpus:
        return SettingError("device", "it is cuda, but Ray has no GPU. Use cpu or auto.")
    return SettingError(
        "workers",
        f"{describe(bundle, resources.workers)} do not fit: Ray can have {_total(nodes, 'CPU'):g} CPU and "
        f"{gpus:g} GPU on {len(nodes)} node(s), room for {_room(bundle, nodes)}. {_ADVICE}, or add nodes.",
    )


def _share(gpus: float, workers: int) -> float:
    return max(1, math.floor(100 / math.ceil(workers / gpus))) / 100


def _as_packed(bundle: Bundle) -> Bundle:
    """With the part of a GPU that a worker really takes up. The autoscaler only adds fractions together."""
    if not 0 < bundle.get("GPU", 0) < 1:
        return bundle
    return bundle | {"GPU": math.floor(10_000 / _fitting("GPU", 1, bundle["GPU"])) / 10_000}


def _total(nodes: list[Bundle], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)


def _room(bundle: Bundle, nodes: list[Bundle]) -> int:
    return sum(
        min(_fitting(name, node.get(name, 0), each) for name, each in bundle.items()) for node in nodes
    )


def _fitting(name: str, available: float, each: float) -> int:
    if name == "GPU" and each < 1:  # Ray never pieces a fraction together from the remains of two
        return int(available) * int(1 / each + 1e-9)
    return int(available / each + 1e-9)
