"""Ray's own autoscaler over a lone head. Its fake provider starts real nodes on this machine."""

import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from manyarms.distributed.ray_internals import single_node_mode
from tests.support import ROOT, alive, wait_until

ADDRESS = "127.0.0.1:6379"  # the provider knows no other port

_HEAD_ID = "f" * 51 + "00000"
_HEAD_TYPE = "ray.head.default"
_STORE_BYTES = 2**27
_TOKEN = secrets.token_hex()
_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


def _node_type(most, **resources):
    return {
        "resources": resources | {"object_store_memory": _STORE_BYTES},
        "min_workers": 0,
        "max_workers": most,
        "node_config": {},
    }


CONFIG = {
    "cluster_name": "test",
    "max_workers": 3,
    "idle_timeout_minutes": 0.1,
    "provider": {
        "type": "external",
        "module": "tests.cluster.provider.Provider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    },
    "head_node_type": _HEAD_TYPE,
    "available_node_types": {
        _HEAD_TYPE: _node_type(0, CPU=0),
        "cpu": _node_type(2, CPU=1),
        "gpu": _node_type(1, CPU=1, GPU=1),
    },
    "auth": {},
    "docker": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "upscaling_speed": 1.0,
} | {f"{name}_commands": [] for name in _COMMANDS}


@contextmanager
def lone_head(folder, version):
    """A head without CPUs at `ADDRESS`, under that version of the autoscaler. Yields its process."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("The autoscaler's tests need a network with only loopback: `make test-cluster`.", 1)
    (folder / "cluster.yaml").write_text(json.dumps(CONFIG))
    shared = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Any request for a cloud's metadata ends at a closed port.
        "http_proxy": "http://127.0.0.1:9",
        "https_proxy": "http://127.0.0.1:9",
        "no_proxy": "127.0.0.1,localhost",
    }
    own = {
        "PYTHONPATH": str(ROOT),  # for the provider and the pretend GPU
        "RAY_FAKE_CLUSTER": "1",
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID,
        "RAY_enable_autoscaler_v2": str(int(version == 2)),
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
    } | ({"RAY_CLOUD_INSTANCE_ID": _HEAD_ID, "RAY_NODE_TYPE_NAME": _HEAD_TYPE} if version == 2 else {})
    start = "start --head --block --num-cpus=0 --include-dashboard=false --autoscaling-config=cluster.yaml"
    log = folder / "head.log"
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        for name, value in shared.items():
            patch.setenv(name, value)
        head = psutil.Popen(
            [
                sys.executable,
                "-um",
                "ray.scripts.scripts",
                *start.split(),
                f"--object-store-memory={_STORE_BYTES}",
            ],
            cwd=folder,
            env=os.environ | own,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            wait_until(lambda: "--block" in log.read_text() or head.poll() is not None, "the head")
            assert head.poll() is None, log.read_text()
            with single_node_mode():
                yield head
        finally:
            kill_family(head)


def kill_family(process):
    family = [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    wait_until(lambda: not any(map(alive, family)), "killed processes to end")
