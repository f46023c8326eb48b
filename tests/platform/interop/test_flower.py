"""The strategies, with the manual's client: in this process, and then under Flower's own servers."""

import json
import os
import random
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

import manyarms
from manyarms import AutoFedPolicy, FedExPolicy
from tests.manual.pages import blocks
from tests.support import wait_until

pytest.importorskip("flwr")
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from manyarms.interop.flower import AutoStrategy, FedExStrategy, client_reply

TRUTH = [1, -2, 3]
CLIENT = blocks("flower", "python")[0]


class LocalGrid:
    """Hands each message straight to a function of the message and the node."""

    def __init__(self, answer, nodes=6):
        self.answer = answer
        self.nodes = range(1, nodes + 1)

    def get_node_ids(self):
        return self.nodes

    def send_and_receive(self, messages, timeout=None):
        return [self.answer(message, message.metadata.dst_node_id) for message in messages]


@pytest.fixture(autouse=True)
def _as_in_a_server_app(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


@pytest.fixture
def manuals_client():
    Path("client.py").write_text(CLIENT)
    app = runpy.run_path("client.py")["app"]
    return lambda message, node: app(message, Context(0, node, {"partition-id": node}, RecordDict(), {}))


def start(strategy, answer, rounds, arrays=None, **options):
    return strategy.start(LocalGrid(answer), arrays or ArrayRecord([np.zeros(3)]), rounds, **options)


def test_auto_finds_the_optimum_although_a_node_always_fails(manuals_client):
    def answer(message, node):
        return (
            Message(Error(1, "flat battery"), reply_to=message)
            if node == 2
            else manuals_client(message, node)
        )

    result = start(AutoStrategy(AutoFedPolicy(rounds=40), fraction_evaluate=0.0), answer, 40)
    assert_allclose(result.arrays.to_numpy_ndarrays()[0], TRUTH, atol=0.01)
    assert {metrics["updates"] for metrics in result.train_metrics_clientapp.values()} == {5}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply: reply.clear(),
        lambda reply: reply.pop("arrays", None),
        lambda reply: reply["metrics"].pop("trained-loss", None),
        lambda reply: reply["metrics"].update({"arrays-loss": [1.0, 2.0]}),
        lambda reply: reply["metrics"].update({"num-examples": float("nan")}),
        lambda reply: reply.update(arrays=ArrayRecord([np.zeros(4)])),
        lambda reply: reply.update(arrays=ArrayRecord([np.array(list("abc"))])),
        lambda reply: reply.update(arrays=ArrayRecord({"0": Array("float64", (3,), "numpy.ndarray", b"x")})),
    ],
)
@pytest.mark.parametrize("is_auto", [False, True])
def test_a_malformed_reply_counts_as_a_drop_out(manuals_client, caplog, spoil, is_auto):
    def trained(fails):
        def answer(message, node):
            reply = manuals_client(message, node)
            if node != 2 or "config" not in message.content:
                return reply
            spoil(reply.content)
            return Message(Error(1, "gone"), reply_to=message) if fails else reply

        strategy = (
            AutoStrategy(AutoFedPolicy(rounds=2), max_probes=2, fraction_evaluate=0.0)
            if is_auto
            else FedExStrategy(FedExPolicy({"lr": [0.1]}), fraction_evaluate=0.0)
        )
        random.seed(0)  # Flower samples the nodes with it
        result = start(strategy, answer, 2)
        assert result.train_metrics_clientapp[2]["updates"] == 5
        return result.arrays.to_numpy_ndarrays()[0].tolist()

    assert trained(fails=False) == trained(fails=True)
    assert "It is left out" in caplog.text


@pytest.mark.parametrize("odd", [{"loss": 9.0}, {"num-examples": 1}, {"loss": [9.0], "num-examples": 1}])
def test_a_malformed_evaluation_is_left_out(manuals_client, odd):
    def answer(message, node):
        if message.metadata.message_type == "train":
            return manuals_client(message, node)
        metrics = MetricRecord(odd if node == 2 else {"loss": 2.0, "num-examples": 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    result = start(FedExStrategy(FedExPolicy({"lr": [0.1]})), answer, 1)
    assert result.evaluate_metrics_clientapp[1]["loss"] == pytest.approx(2)


def test_the_range_test_replaces_trainers_that_go_offline(manuals_client):
    def answer(message, node):
        is_offline = node <= 3 and "config" in message.content
        return Message(Error(1, "gone"), reply_to=message) if is_offline else manuals_client(message, node)

    policy = AutoFedPolicy(rounds=1)
    start(AutoStrategy(policy, fraction_evaluate=0.0), answer, 1)
    assert 0.02 < policy.lr < 1


def test_a_saved_auto_policy_goes_on_exactly(manuals_client):
    def trained(policy, rounds):
        strategy = AutoStrategy(policy, fraction_evaluate=0.0, max_probes=0)
        return start(strategy, manuals_client, rounds).arrays.to_numpy_ndarrays()[0].tolist()

    whole, halted = (AutoFedPolicy(rounds=8, space={"epochs": [1, 3]}) for _ in range(2))
    with pytest.warns(UserWarning, match="has 8 rounds left"):
        trained(halted, 5)
    manyarms.save(halted, "policy.safetensors")
    assert trained(manyarms.load("policy.safetensors"), None) == trained(whole, 8)
    assert whole.fedex.rounds == 8


def test_fedex_learns_the_rate_and_the_guard_drops_the_wild_one(manuals_client):
    policy = FedExPolicy({"lr": [0.0001, 0.1, 0.2, 0.3, 30]})
    grid = LocalGrid(manuals_client, nodes=15)
    result = FedExStrategy(policy, fraction_evaluate=0.0).start(grid, ArrayRecord([np.zeros(3)]), 12)
    assert policy.usual_config["lr"] in (0.1, 0.2, 0.3)
    assert sum(metrics["left-out"] for metrics in result.train_metrics_clientapp.values()) > 0
    assert_allclose(result.arrays.to_numpy_ndarrays()[0], TRUTH, atol=0.01)


def test_models_are_averaged_by_training_rows_and_keep_their_dtypes():
    def record(value):
        arrays = {"w": np.full((2, 2), value, np.float32), "steps": np.array(int(value))}
        return ArrayRecord({name: Array(array) for name, array in arrays.items()})

    def answer(message, node):
        trained = record(node)
        if node == 6:
            trained["w"] = Array(np.full((2, 2), np.nan, np.float32))
        return client_reply(
            message,
            train=lambda *_: trained,
            validate=lambda _: 1.0,
            training_rows=node,
            validation_rows=node % 2,
        )

    strategy = FedExStrategy(FedExPolicy({"lr": [1]}), fraction_evaluate=0.0)
    weights, steps = start(strategy, answer, 1, record(0)).arrays.to_numpy_ndarrays()
    assert_allclose(weights, np.full((2, 2), 55 / 15), rtol=1e-6)
    assert (weights.dtype, steps.dtype, steps.shape, steps) == (np.float32, np.int64, (), 4)


def test_mistakes_are_named(manuals_client):
    with pytest.raises(ValueError, match="train_config sets lr"):
        start(AutoStrategy(AutoFedPolicy(5)), manuals_client, 5, train_config=ConfigRecord({"lr": 0.1}))
    with pytest.raises(ValueError, match="Build its reply with client_reply"):
        start(
            FedExStrategy(FedExPolicy({"lr": [1]})),
            lambda message, _: Message(RecordDict(), reply_to=message),
            1,
        )
    with pytest.raises(ValueError, match="must be a FedExPolicy"):
        FedExStrategy({"lr": [1]})


PROJECT = """
[project]
name = "tuned"
version = "1.0.0"
dependencies = []

[tool.flwr.app]
publisher = "tests"

[tool.flwr.app.components]
serverapp = "server:app"
clientapp = "client:app"
"""
SERVER = """
import json, os, pathlib
import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from manyarms import AutoFedPolicy, FedExPolicy
from manyarms.interop.flower import AutoStrategy, FedExStrategy

app = ServerApp()

@app.main()
def main(grid, context):
    found = []
    for strategy in (
        AutoStrategy(AutoFedPolicy(rounds=1), max_probes=1, fraction_evaluate=0.0),
        FedExStrategy(FedExPolicy({"lr": [0.1]}), fraction_evaluate=0.0),
    ):
        result = strategy.start(grid, ArrayRecord([np.zeros(3)]), 1)
        found.append(result.arrays.to_numpy_ndarrays()[0].tolist())
    pathlib.Path(OUT + ".part").write_text(json.dumps(found))
    os.replace(OUT + ".part", OUT)
"""


@pytest.mark.slow
def test_flowers_real_server_and_clients_give_what_this_process_does(manuals_client):
    out = Path("found.json").resolve()
    app = Path("app")
    app.mkdir()
    files = {"pyproject.toml": PROJECT, "client.py": CLIENT, "server.py": f"OUT = {str(out)!r}\n{SERVER}"}
    for name, text in files.items():
        (app / name).write_text(text)
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        link_port, *node_ports = (each.getsockname()[1] for each in sockets)
    home = Path("flwr").resolve()
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink.test]\naddress = "127.0.0.1:{link_port}"\ninsecure = true\n'
    )
    environment = os.environ | {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    def end(process):
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()

    def listens(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ExitStack() as stack:

        def launch(command):
            stack.callback(end, psutil.Popen(command.split(), env=environment))

        launch(f"flower-superlink --insecure --host 127.0.0.1 --port {link_port}")
        wait_until(lambda: listens(link_port), "the SuperLink")
        for node, port in enumerate(node_ports, 1):
            link = f"--insecure --superlink 127.0.0.1:{link_port}"
            launch(
                f"flower-supernode {link} --host 127.0.0.1 --port {port} --node-config partition-id={node}"
            )
        subprocess.run(["flwr", "run", "app", "test"], env=environment, check=True, timeout=120)
        wait_until(out.exists, "the run", seconds=400)
    found = json.loads(out.read_text())

    out.unlink()
    runpy.run_path("app/server.py")["main"](LocalGrid(manuals_client, nodes=2), None)
    assert_allclose(found, json.loads(out.read_text()))
    assert (np.abs(np.subtract(found, TRUTH)) < np.abs(TRUTH)).all()
