"""Each private part of Ray that we use still does what we use it for."""

import inspect
import os
import re
from types import SimpleNamespace

import psutil
import ray
from ray.air.execution.resources.placement_group import PlacementGroupResourceManager
from ray.tune import Trainable

from manyarms.distributed import ray_internals
from tests.support import ROOT, wait_until


def raylet():
    return psutil.Process(ray._private.worker._global_node.all_processes["raylet"][0].process.pid)


def test_no_other_module_reaches_into_ray_or_mocks():
    pattern = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray\S* import _|unittest")
    sources = [*ROOT.glob("platform/**/*.py"), *ROOT.glob("models/**/*.py")]
    assert [path.name for path in sources if pattern.search(path.read_text())] == ["ray_internals.py"]


def test_single_node_mode_makes_ray_choose_loopback():
    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(ray._private.services.get_node_ip_address)
    with ray_internals.single_node_mode():
        assert ray._private.services.get_node_ip_address() == "127.0.0.1"


def test_the_detected_cpus_are_rays_default():
    assert 1 <= ray_internals.detected_cpus() <= os.cpu_count()


def test_ray_init_creates_its_token_with_the_call_that_we_make_first():
    ray_internals.create_auth_token()
    assert "ensure_token_if_auth_enabled(" in inspect.getsource(ray._private.worker)


def test_ray_takes_the_sessions_name_from_us_and_gives_it_to_its_workers(ray_cluster):
    assert "ray._private.parameter.RayParams(" in inspect.getsource(ray.init)
    assert "self._session_name = ray_params.session_name" in inspect.getsource(ray._private.node.Node)
    (worker_command,) = (word for word in raylet().cmdline() if word.startswith("--python_worker_command="))
    assert f"--session-name={ray._private.worker._global_node.session_name}" in worker_command.split()


def test_the_agents_are_given_the_session_s_logs_and_then_take_a_title(ray_cluster):
    logs = f"{ray._private.worker._global_node.session_name}/logs"
    commands = [word for word in raylet().cmdline() if re.match(r"--\w+_agent_command=", word)]
    assert [bool(re.search(f"--log-dir=.*/{logs} ", command)) for command in commands] == [True, True]

    def agents():
        return [
            child for child in raylet().children() if re.match(r"ray::\w+Agent", "".join(child.cmdline()))
        ]

    wait_until(lambda: len(agents()) == 2, "both titles")
    assert all(any(logs in file.path for file in agent.open_files()) for agent in agents())


def test_a_local_ray_has_no_autoscaler(ray_cluster):
    assert not ray_internals.has_autoscaler()
    wait_until(
        lambda: ray_internals._legacy_status().get("autoscaler_report", {}).get("active_nodes"), "a report"
    )
    assert not ray_internals.has_autoscaler()
    assert ray_internals.launch_failures() == []


def test_a_nodes_resources_are_the_whole_of_a_local_ray(ray_cluster):
    ((total, free),) = ray_internals.node_resources().values()
    assert total["CPU"] == free["CPU"] == ray.cluster_resources()["CPU"]


def test_no_checkpoint_is_what_a_trainable_saves():
    answer = ray_internals.no_checkpoint(SimpleNamespace(_last_result={"level": 1}))
    assert (answer.checkpoint, answer.metrics) == (None, {"level": 1})
    assert type(answer).__name__ in str(inspect.signature(Trainable.save).return_annotation)
    assert "self._last_result = " in inspect.getsource(Trainable.train)


def test_tunes_resource_manager_removes_groups_through_our_function():
    removed = []
    group = object()
    manager = PlacementGroupResourceManager()
    manager._acquired_pgs.add(group)
    manager._pg_to_request[group] = None
    with ray_internals.removing_placement_groups_with(removed.append):
        manager.free_resources(SimpleNamespace(placement_group=group))
    assert removed == [group]
