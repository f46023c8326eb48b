"""Reserving room for a grid's trials as placement groups, and giving it back."""

import math
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ray.util import placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from manyarms.core.settings import Resources
from manyarms.distributed.placement import Bundle, NodeWait, WaitNotice, describe, ensure_capacity, has_room
from manyarms.distributed.ray_internals import has_autoscaler, removing_placement_groups_with
from manyarms.errors import RunError
from manyarms.tune.plan import GridPlan

_SECONDS_BETWEEN_CHECKS = 1.0
_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")  # the last follows a lost node
_RETRY_SECONDS = 1.5
"""How long a refused placement group may take to be retried. Ray retries at least once a second."""
_MAX_SECONDS = 10.0
"""The longest wait for Ray to place a group. Placement never ends if the node dies meanwhile."""


def trial_bundles(resources: Resources, has_workers: bool) -> list[Bundle]:
    """Return the resource bundles that Tune must reserve for a trial: its own actor's, then its workers'."""
    own = {"GPU": resources.driver_gpus} if resources.driver_gpus else {}
    if own:
        ensure_capacity(replace(resources, workers=1, cpus_each=0.01, gpus_each=own["GPU"], device="cuda"))
    bundle = ensure_capacity(resources)
    return [own, *[bundle] * resources.workers] if has_workers else [bundle]


def reserved_bundles(plan: GridPlan) -> list[list[Bundle]]:
    """Return each trial's resource bundles, after checking that the cluster can hold a trial of each size."""
    sizes = [(trial.resources, trial.settings.workers > 0) for trial in plan.trials]
    # The largest first: it is the likeliest to be refused, and its nodes serve the others.
    distinct = sorted(dict.fromkeys(sizes), key=lambda size: -size[0].workers * size[0].cpus_each)
    bundles = {size: trial_bundles(*size) for size in distinct}
    return [bundles[size] for size in sizes]


class CapacityWatch:
    """Warns when a grid waits for a busy cluster, and fails it when lost nodes are not replaced."""

    def __init__(self, plan: GridPlan, bundles: list[list[Bundle]]) -> None:
        self._resources = [trial.resources for trial in plan.trials]
        self._bundles = bundles
        self._notice = WaitNotice("a trial")
        self._wait: NodeWait | None = None
        self._checked = time.monotonic()

    def check(self, trials: list[Any]) -> None:
        """Check that Tune's pending trials can still start.

        Raises:
            RunError: If no trial runs, no pending trial fits, and the autoscaler is absent or too slow.
        """
        if time.monotonic() - self._checked < _SECONDS_BETWEEN_CHECKS:
            return
        self._checked = time.monotonic()
        if any(trial.status == trial.RUNNING for trial in trials):
            self._notice.restart()
            self._wait = None
            return
        pending = [trial.config["index"] for trial in trials if trial.status == trial.PENDING]
        if not pending or any(self._fits(index) for index in pending):
            self._notice.give_if_due()
            self._wait = None
            return
        needed = f"a trial's {self._describe(pending[0])}"
        if not has_autoscaler():
            raise RunError(f"Nodes were lost, and {needed} no longer fit. Add nodes.")
        self._wait = self._wait or NodeWait(needed, self._resources[pending[0]].wait_seconds)
        self._wait.raise_if_overdue()

    def _fits(self, index: int) -> bool:
        own = self._own(index)
        workers_fit = has_room(self._bundles[index][-1], self._resources[index].workers)
        return workers_fit and (not own or has_room(own, 1))

    def _describe(self, index: int) -> str:
        workers = describe(self._bundles[index][-1], self._resources[index].workers)
        own = self._own(index)
        return f"learner of {own['GPU']:g} GPU and {workers}" if own else workers

    def _own(self, index: int) -> Bundle:
        """Return what the trial's own actor reserves, beside its workers."""
        bundles = self._bundles[index]
        return bundles[0] if len(bundles) > 1 else {}


def careful_removal() -> AbstractContextManager[None]:
    """Make Tune wait until Ray has placed a group, or found no room, before it removes that group.

    If a group is removed while Ray is placing it, the node may keep its resources reserved for good. Tune
    does that when a queued trial takes over another's actor, and a later trial then waits for ever.
    """
    return removing_placement_groups_with(_Remover())


class _Remover:
    def __init__(self) -> None:
        self._freed_at = -math.inf

    def __call__(self, group: PlacementGroup) -> None:
        deadline = time.monotonic() + _MAX_SECONDS
        try:
            while self._may_be_placing(entry := placement_group_table(group)) and time.monotonic() < deadline:
                time.sleep(0.005)
        finally:  # Tune has already forgotten the group
            remove_placement_group(group)
        if any(entry["bundles_to_node_id"].values()):
            self._freed_at = time.monotonic()

    def _may_be_placing(self, entry: dict[str, Any]) -> bool:
        if entry["state"] in ("CREATED", "REMOVED"):
            return False
        refused = entry["stats"]["scheduling_state"] in _REFUSED
        # A group still reads as refused during its next try, which may succeed on what was just freed.
        return not refused or time.monotonic() - self._freed_at < _RETRY_SECONDS
