"""Room for a grid's trials. Those that wait are placement groups, for which the autoscaler starts nodes."""

import time
from typing import Any

from manyarms.distributed.autoscaling import Bundle, NodeWait
from manyarms.distributed.placement import WaitNotice, describe, has_room
from manyarms.distributed.ray_internals import has_autoscaler
from manyarms.errors import RunError
from manyarms.tune.plan import GridPlan
from manyarms.tune.session import trial_bundles

_SECONDS_BETWEEN_CHECKS = 1.0


def reserved_bundles(plan: GridPlan) -> list[list[Bundle]]:
    """What each trial reserves, once the cluster has been seen to hold one of each size."""
    sizes = [(trial.resources, trial.settings.workers > 0) for trial in plan.trials]
    # The largest first: it is the likeliest to be refused, and its nodes serve the others.
    distinct = sorted(dict.fromkeys(sizes), key=lambda size: -size[0].workers * size[0].cpus_each)
    bundles = {size: trial_bundles(*size) for size in distinct}
    return [bundles[size] for size in sizes]


class CapacityWatch:
    """Keeps a grid from waiting silently for a busy cluster, or for ever for nodes that it has lost."""

    def __init__(self, plan: GridPlan, bundles: list[list[Bundle]]) -> None:
        self._resources = [trial.resources for trial in plan.trials]
        self._bundles = bundles
        self._notice = WaitNotice("a trial")
        self._wait: NodeWait | None = None
        self._checked = time.monotonic()

    def check(self, trials: list[Any]) -> None:
        """Look at Tune's trials.

        Raises:
            RunError: If none is running, the next has no room, and no nodes will come, or came in time.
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
        """What the trial's actor reserves beside its workers."""
        bundles = self._bundles[index]
        return bundles[0] if len(bundles) > 1 else {}
