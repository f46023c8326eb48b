"""Giving back Tune's placement groups without losing their CPUs.

If a group is removed while Ray is placing it, the node may keep its resources reserved for good. Tune does
that when a trial that it has just queued takes over another's actor, and a later trial then waits for ever.
"""

import math
import time
from contextlib import AbstractContextManager
from typing import Any

from ray.util import placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from manyarms.distributed.ray_internals import removing_placement_groups_with

_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")  # the last follows a lost node
_RETRY_SECONDS = 1.5
"""Ray tries a waiting group again at least once a second."""
_MAX_SECONDS = 10.0
"""Placing never ends if the node dies meanwhile."""


def careful_removal() -> AbstractContextManager[None]:
    """Within the block, Tune waits for Ray to place a group, or find no room, before it removes it."""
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
