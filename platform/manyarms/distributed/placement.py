"""Fitting a job's workers onto the cluster's nodes, and asking the autoscaler for more."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from manyarms.core.interrupts import raise_if_interrupted
from manyarms.core.settings import Resources
from manyarms.distributed import ray_internals
from manyarms.distributed.ray_internals import has_autoscaler
from manyarms.errors import RunError, SettingError

logger = logging.getLogger(__name__)

Bundle = dict[str, float]

_POLL_SECONDS = 0.25
_PLACING_SECONDS = 5
_REFUSALS = 3
"""The autoscaler must refuse this many rounds in a row. One refusal may be due to a starting or lost node."""
_MAY_NEVER_FIT = (
    "The autoscaler finds no nodes for {} beside the other jobs. They may not fit even once those have "
    "ended: compare them with the cluster's maximum."
)
_SECONDS_BEFORE_NOTICE = 60
_ADVICE = "Lower workers, cpus_per_worker or gpus_per_worker"


class NodesOverdue(RunError):
    """The nodes that a run needs did not come in time."""


class NodeWait:
    """A time-limited wait for the autoscaler. Creating one tells the user that the run is waiting.

    Args:
        needed: What the nodes are for, in words.
        seconds: The limit.
        setting: How the user gives that limit.
    """

    def __init__(self, needed: str, seconds: float, setting: str = "node_wait_seconds") -> None:
        self._setting = setting
        self._needed = needed
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._is_refused = False
        self._has_warned = False
        warnings.warn(
            f"Waiting up to {seconds:,g} s for the autoscaler to start nodes for {needed}.", stacklevel=1
        )

    def note_refusal(self, is_refused: bool) -> None:
        """Record whether the autoscaler keeps refusing while other jobs run. The first time, warn."""
        self._is_refused = is_refused
        if is_refused and not self._has_warned:
            self._has_warned = True
            warnings.warn(_MAY_NEVER_FIT.format(self._needed), stacklevel=1)

    def raise_if_overdue(self) -> None:
        if time.monotonic() >= self._deadline:
            failures = "".join(f" A node failed to start: {why}." for why in ray_internals.launch_failures())
            setting = self._setting
            advice = (
                f"{_MAY_NEVER_FIT.format('them')} If they are within it, raise {setting}."
                if self._is_refused
                else f"`ray status` shows what the autoscaler is doing. To wait longer, raise {setting}."
            )
            raise NodesOverdue(f"No room came for {self._needed} in {self._seconds:,g} s.{failures} {advice}")


def grow_until(
    arrived: Callable[[], bool], bundles: Sequence[Bundle], wait: NodeWait, strategy: str = "SPREAD"
) -> bool:
    """Ask for nodes that hold all the bundles, until `arrived()`. The request ends with this call.

    The request is a placement group, which Ray drops with its owner. `request_resources` would replace
    other jobs' requests, and would keep its machines running after a `kill -9`.

    Returns:
        False if the autoscaler can never provide them.

    Raises:
        NodesOverdue: If the wait runs out.
    """
    from ray.util import get_current_placement_group, placement_group, remove_placement_group

    # A trial's group asks for its lost bundles by itself. Another would double the request.
    reserved = get_current_placement_group()
    group = reserved or placement_group(list(bundles), strategy)
    try:
        if not _await(arrived, group, bundles, wait):
            return False
        group.wait(_PLACING_SECONDS)  # removing a group as Ray places it can lose its CPUs
        logger.info("The nodes have joined.")
        return True
    finally:
        if not reserved:
            remove_placement_group(group)


def await_node_count(count: int, seconds: float) -> bool:
    """Wait until the cluster has `count` nodes, including the head. Any autoscaler is asked for them.

    Returns:
        False if the autoscaler can never have so many.

    Raises:
        NodesOverdue: If they have not joined in that many seconds.
    """

    def arrived() -> bool:
        return len(live_nodes()) >= count

    if arrived():
        return True
    if ray_internals.has_autoscaler():
        # A head without CPUs counts as a node, but can hold no bundle.
        with_cpus = count - sum("CPU" not in node for node in live_nodes())
        wait = NodeWait(f"a cluster of {count}", seconds, "--wait")
        return grow_until(arrived, [{"CPU": 0.01}] * with_cpus, wait, "STRICT_SPREAD")
    warnings.warn(f"Waiting up to {seconds:,g} s for {count} nodes to join.", stacklevel=1)
    deadline = time.monotonic() + seconds
    while not arrived():
        if time.monotonic() >= deadline:
            raise NodesOverdue(f"Only {len(live_nodes())} of {count} nodes joined in {seconds:,g} s.")
        time.sleep(_POLL_SECONDS)
    return True


def live_nodes() -> list[Bundle]:
    """Return each live node's total resources."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _await(arrived: Callable[[], bool], group: Any, bundles: Sequence[Bundle], wait: NodeWait) -> bool:
    refusals: set[float] = set()
    when_alone: set[float] = set()
    while not arrived():
        raise_if_interrupted()
        wait.raise_if_overdue()
        refusal = ray_internals.autoscaler_refusal(group.id.hex())
        if refusal is None:
            refusals.clear()
        else:
            refusals.add(refusal)
        # The autoscaler also refuses what would fit once other work has ended.
        if refusal is None or _others_use(bundles[0], group):
            when_alone.clear()
        else:
            when_alone.add(refusal)
        if len(when_alone) >= _REFUSALS:
            return False
        wait.note_refusal(len(refusals) >= _REFUSALS)
        time.sleep(_POLL_SECONDS)
    return True


def _others_use(bundle: Bundle, group: Any) -> bool:
    """Tell whether other work holds CPUs or GPUs on a node that is large enough for the bundle."""
    from ray.util import placement_group_table

    table = placement_group_table(group)
    for node, (total, free) in ray_internals.node_resources().items():
        own = [table["bundles"][index] for index, at in table["bundles_to_node_id"].items() if at == node]
        if all(total.get(name, 0) >= amount for name, amount in bundle.items()) and any(
            total.get(name, 0) - free.get(name, 0) - sum(each.get(name, 0) for each in own) > 1e-6
            for name in bundle
        ):
            return True
    return False


class WaitNotice:
    """Warns once of a long wait. Waiting is no error: the cluster may be busy, or nodes may be starting."""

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
    """Wait until the cluster can hold the workers, asking the autoscaler, and return each one's bundle.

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
    """Return the CPUs and GPUs for each worker of a run that is under way.

    The number of workers affects the result. So if a lost node is not replaced, each worker gets less.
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
    """Return what each worker asks for, whether or not the present nodes have room for all."""
    if reserved := _reserved(resources):
        return reserved
    cpus = {"CPU": resources.cpus_each}
    if resources.gpus_each is not None:
        return cpus | ({"GPU": resources.gpus_each} if resources.gpus_each else {})
    if not resources.workers or resources.device == "cpu":
        return cpus
    # A worker with a GPU can use only the CPUs of nodes that have GPUs.
    nodes = [node for node in live_nodes() if node.get("GPU")]
    if resources.device == "auto" and _room(cpus, nodes) < resources.workers:
        return cpus
    even = cpus | {"GPU": _share(_total(nodes, "GPU") or 1, resources.workers)}
    # With the least share, the autoscaler starts only as many GPU nodes as the workers' CPUs need.
    return even if _room(even, nodes) >= resources.workers else cpus | {"GPU": _share(1, resources.workers)}


def has_room(bundle: Bundle, workers: int) -> bool:
    """Tell whether the live nodes could hold that many workers, if nothing else were running."""
    return _room(bundle, live_nodes()) >= workers


def describe(bundle: Bundle, workers: int) -> str:
    return f"{workers} worker(s) of {bundle['CPU']:g} CPU and {bundle.get('GPU', 0):g} GPU each"


def _reserved(resources: Resources) -> Bundle | None:
    """Return what the enclosing Tune trial reserved for each worker, if there is one."""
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
    """Round a GPU fraction up to the share that it occupies when packed.

    The autoscaler just sums fractions.
    """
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
    if name == "GPU" and each < 1:  # a fraction cannot span two GPUs
        return int(available) * int(1 / each + 1e-9)
    return int(available / each + 1e-9)
