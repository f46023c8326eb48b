"""Every use of Ray's private parts, each with its reason.

`pyproject.toml` holds Ray to one minor version. `test_ray_internals.py` fails where a later one differs.
Ray is imported inside the functions, since most runs never start it.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any


@contextmanager
def single_node_mode() -> Iterator[None]:
    """Make `ray.init` listen on loopback. Ray reads the public variable for that only when it is imported."""
    from ray._private import ray_constants

    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def create_auth_token() -> None:
    """Create Ray's auth token before `ray.init` does, which would announce it from C++, past any logger."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


def detected_cpus() -> int:
    """Count the CPUs that `ray.init` would give this node, which respects a container's quota."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


@contextmanager
def named_session() -> Iterator[str]:
    """Choose the session name for a `ray.init` in this block, and yield it. Ray has no option for this.

    The name identifies the processes that a killed driver leaves behind: agents, and starting workers, which
    retry for 30 seconds.
    """
    from ray._private import parameter

    name = f"session_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{os.getpid()}"
    with _replaced(parameter, "RayParams", partial(parameter.RayParams, session_name=name)):
        yield name


def has_autoscaler() -> bool:
    """Tell whether the cluster can start nodes. Ray runs an autoscaler everywhere, mostly to report."""
    if node_types := _legacy_status().get("autoscaler_report", {}).get("active_nodes"):
        return not all(re.fullmatch("node_[0-9a-f]{56}", name) for name in node_types)  # made-up types
    return any(node.instance_id for node in _cluster_status().cluster_resource_state.node_states)


def autoscaler_refusal(group_id: str) -> float | None:
    """Return a stamp of the autoscaler's latest round, if that round found no nodes for the group.

    The public status leaves out what is infeasible. Autoscaler v1 never says so, and just stays idle.
    """
    if status := _legacy_status():
        report = status.get("autoscaler_report")
        idle = report and not (report["pending_nodes"] or report["pending_launches"] or launch_failures())
        return status["time"] if idle and status["load_metrics_report"]["pg_demand"] else None
    state = _cluster_status().autoscaling_state
    refused = any(group_id in request.details for request in state.infeasible_gang_resource_requests)
    idle = not (state.pending_instances or state.pending_instance_requests)
    return state.last_seen_cluster_resource_state_version if refused and idle else None


def launch_failures() -> list[str]:
    """List why the autoscaler's nodes did not start, such as a quota, by node type."""
    if report := _legacy_status().get("autoscaler_report"):
        records = report["node_availability_summary"]["node_availabilities"].values()
        reasons = {name: "its setup failed" for _, name in report["failed_nodes"]} | {
            record["node_type"]: record["unavailable_node_information"]["description"]
            for record in records
            if not record["is_available"]
        }
    else:
        failed = _cluster_status().autoscaling_state.failed_instance_requests
        reasons = {request.ray_node_type_name: request.reason for request in failed}
    # Autoscaler v2 only logs most providers' reasons.
    return [f"{name}: {reason.rstrip('.') or '`ray monitor` shows why'}" for name, reason in reasons.items()]


def node_resources() -> dict[str, tuple[dict[str, float], dict[str, float]]]:
    """Return each live node's total and free resources, by id. Ray's public calls give only the sum."""
    from ray._private.state import available_resources_per_node, total_resources_per_node

    free = available_resources_per_node()
    return {node: (total, free.get(node, {})) for node, total in total_resources_per_node().items()}


def _cluster_status() -> Any:
    """Fetch the nodes, and autoscaler v2's latest round."""
    from ray._private.worker import global_worker
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    return GetClusterStatusReply.FromString(global_worker.gcs_client.get_cluster_status(timeout_s=60))


def _legacy_status() -> dict[str, Any]:
    """Fetch autoscaler v1's latest round, which is empty under v2."""
    from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
    from ray.experimental.internal_kv import _internal_kv_get

    return json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")


def no_checkpoint(trainable: Any) -> Any:
    """Return a result for `Trainable.save` that stores nothing.

    Tune saves a trial that it pauses, and the public `save_checkpoint` needs storage that all nodes share.
    """
    from ray.train._internal.session import _TrainingResult

    return _TrainingResult(checkpoint=None, metrics=trainable._last_result)


@contextmanager
def removing_placement_groups_with(remove: Callable[[Any], None]) -> Iterator[None]:
    """Make Tune release its placement groups by calling `remove`. Tune has no hook for this."""
    import ray.util
    from ray.air.execution.resources import placement_group as manager

    with (
        _replaced(ray.util, "remove_placement_group", remove),
        _replaced(manager, "remove_placement_group", remove),
    ):
        yield


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
