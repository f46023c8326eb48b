"""Asking Ray's autoscaler for nodes, and waiting until they come or it is clear that they will not.

The request is a placement group. The autoscaler starts nodes for all of a group or says that it cannot, and
Ray drops the group with its owner. `request_resources` would replace other jobs' requests, and would keep
its machines running after a `kill -9`.
"""

import logging
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from manyarms.core.interrupts import raise_if_interrupted
from manyarms.distributed import ray_internals
from manyarms.errors import RunError

logger = logging.getLogger(__name__)

Bundle = dict[str, float]

_POLL_SECONDS = 0.25
_PLACING_SECONDS = 5
_REFUSALS = 3
"""The autoscaler's rounds in a row that must refuse. In a single one, a node may be half started or gone."""
_MAY_NEVER_FIT = (
    "The autoscaler finds no nodes for {} beside the other jobs. They may not fit even once those have "
    "ended: compare them with the cluster's maximum."
)


class NodesOverdue(RunError):
    """The nodes that a run needs did not come in time."""


class NodeWait:
    """A wait for the autoscaler, which is announced as it begins and has a limit.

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
    """Wait for that many nodes, the head included, and ask the autoscaler for them if there is one.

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
    """Each node's resources, in use or not."""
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
    """Whether anything but the group holds CPUs or GPUs on a node that is large enough for the bundle."""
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
