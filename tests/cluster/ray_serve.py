"""`cluster/serve.yaml`, deployed with two replicas on a local Ray and a real PostgreSQL."""

import socket
from pathlib import Path

import httpx
import ray
import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from manyarms.distributed.connection import connected
from tests.platform.bandits.live.support import ITEMS
from tests.platform.bandits.serving.support import KEY
from tests.platform.bandits.serving.test_replicas import eventually, under_load
from tests.postgres import PASSWORD, running_postgres
from tests.support import ROOT


def replicas():
    applications = serve.status().applications
    deployment = "manyarms" in applications and applications["manyarms"].deployments.get("Bandits")
    return deployment and deployment.replica_states.get("RUNNING")


def test_two_replicas_serve_one_store_and_a_killed_one_is_replaced(monkeypatch):
    config = yaml.safe_load((ROOT / "cluster" / "serve.yaml").read_text())
    on_kubernetes = yaml.safe_load((ROOT / "cluster" / "rayservice.yaml").read_text())["spec"][
        "serveConfigV2"
    ]
    assert yaml.safe_load(on_kubernetes)["applications"] == config["applications"]
    config["applications"][0]["args"] = {"bandits": ["home"], "window": 600}
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    address = f"http://127.0.0.1:{port}"

    with running_postgres() as postgres:
        monkeypatch.setenv("MANYARMS_STORE", postgres.address)
        monkeypatch.setenv("MANYARMS_API_KEY", KEY)
        with connected("local", cpus=2):
            serve.start(http_options=config["http_options"] | {"port": port})
            serve.context._get_global_client().deploy_apps(
                ServeDeploySchema(applications=config["applications"])
            )
            try:
                eventually(lambda: replicas() == 2, seconds=300)
                headers = {"Authorization": f"Bearer {KEY}"}
                answer = httpx.post(f"{address}/v1/bandits/home/rank", json={"items": ITEMS}, headers=headers)
                assert answer.json()["id"] == 1
                assert httpx.get(f"{address}/status").status_code == 401

                def running():
                    return [
                        each for each in ray.util.list_named_actors(True) if "SERVE_REPLICA" in each["name"]
                    ]

                with under_load(postgres.address, [address]):
                    victim = running()[0]
                    ray.kill(ray.get_actor(**victim))
                    eventually(
                        lambda: victim not in running() and len(running()) == replicas() == 2, seconds=300
                    )
            finally:
                serve.shutdown()
            logs = Path(ray._private.worker._global_node.get_logs_dir_path())
            assert not [file for file in logs.rglob("*.*") if PASSWORD.encode() in file.read_bytes()]
