"""Jobs and grids that grow a cluster from a lone head, and let it shrink. `make test-cluster` runs this file.

The autoscaler may start two nodes of one CPU, and one of one CPU and one logical GPU.
"""

import os
import signal
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

import manyarms
from cluster import submit
from manyarms import InputError, RunError
from manyarms.core.settings import Resources
from manyarms.distributed.actors import ActorPool
from manyarms.distributed.placement import await_node_count, ensure_capacity, live_nodes, worker_bundle
from manyarms.distributed.ray_internals import has_autoscaler
from manyarms.tune import runner
from manyarms_models.devices import resolve_device
from tests.cluster.autoscaler import ADDRESS, kill_family, lone_head
from tests.cluster.provider import QUOTA_FILE
from tests.support import FEDEX, before_each_step, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:Waiting up to")

JOB = FEDEX | {"workers": 2, "rounds": 4, "space": {"lr": [0.1, 0.3]}}
NOTING_MODEL = """
import torch

class Noting(torch.nn.Linear):
    def forward(self, x):
        if x.is_cuda:
            open(NOTE, "w").close()
        return super().forward(x)

def build(features, outputs):
    return Noting(features, outputs)
"""
GATED_MODEL = """
import os, time, torch

def build(features, outputs):
    if raylet := os.environ.get("RAY_RAYLET_PID"):  # in a trial
        open(f"{GATE}-{raylet}", "w").close()
        while not os.path.exists(GATE):
            time.sleep(0.1)
    return torch.nn.Linear(features, outputs)
"""


@contextmanager
def driver(*, alone=True, **runtime_env):
    """It stays connected after the run, so nodes go only if the run has let go of them."""
    ray.init(address=ADDRESS, log_to_driver=False, runtime_env=runtime_env)
    try:
        if alone:
            await_lone_head()
        yield
        assert not requests()
    finally:
        ray.shutdown()


def await_lone_head():
    wait_until(lambda: len(live_nodes()) == 1, "the autoscaler to end the idle nodes")


def requests():
    return [group for group in placement_group_table().values() if group["state"] != "REMOVED"]


def nodes_ever():
    return len(ray.nodes())


def lose_node(head, title):
    """Kill the raylet, and all its children, under which such an actor runs."""
    for process in head.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if f"ray::{title}" in " ".join(process.cmdline()):
                return kill_family(process.parent())
    raise AssertionError(f"no {title} runs")


@pytest.fixture(scope="class")
def head(tmp_path_factory):
    with lone_head(tmp_path_factory.mktemp("head"), version=2) as process:
        yield process


class TestTheSecondAutoscaler:
    def test_what_can_never_fit_is_refused_and_starts_no_node(self, head, run):
        with driver():
            with pytest.raises(
                InputError, match="4 worker.* do not fit on any nodes that the autoscaler may"
            ):
                run(JOB, {"workers": 4})
            with pytest.raises(InputError, match="2 worker.* 0.6 GPU each do not fit"):
                run(JOB, {"cpus_per_worker": 0.5, "gpus_per_worker": {"grid_search": [0.6, 0.1]}})
            assert nodes_ever() == 1
        assert not list(Path().glob("run-*"))

    def test_fedex_grows_the_cluster_has_a_lost_node_replaced_and_lets_them_go(self, head, run):
        sizes = []

        def lose_one(_, taken):
            sizes.append(sum(node.get("CPU", 0) for node in live_nodes()))
            if taken == 2:
                lose_node(head, "FedExClients")

        with driver():
            before = nodes_ever()
            with (
                before_each_step(lose_one),
                pytest.warns(
                    UserWarning, match="Waiting up to 1,800 s .* for 2 worker.s. of 1 CPU and 0 GPU"
                ),
            ):
                result = run(JOB)
            assert sizes[0] == 2 <= sizes[-1]
            assert nodes_ever() >= before + 3  # the autoscaler may take the survivor to be still busy
            assert result["timing"]["recoveries"] >= 1
            await_lone_head()
        assert result["test_loss"] == pytest.approx(run(JOB, {"workers": 0})["test_loss"], rel=1e-5)

    def test_a_grid_grows_the_cluster_outlives_a_node_and_lets_them_go(self, head, run):
        on_step_end = runner._Watcher.on_step_end

        def lose_one(*args, **info):
            raylets = [int(path.name.removeprefix("open-")) for path in Path().glob("open-*")]
            if len(raylets) == 2 and not Path("open").exists():
                kill_family(psutil.Process(raylets[0]))
                Path("open").touch()
            on_step_end(*args, **info)

        Path("gated.py").write_text(f"GATE = {str(Path.cwd() / 'open')!r}" + GATED_MODEL)
        grid = JOB | {"workers": 0, "seed": {"grid_search": [0, 1]}, "model": {"factory": "gated:build"}}
        with driver():
            before = nodes_ever()
            with mock.patch.object(runner._Watcher, "on_step_end", lose_one):
                result = run(grid)
            assert nodes_ever() >= before + 2
            await_lone_head()
        for trial in result["trials"]:
            assert trial["result"]["test_loss"] == run(trial["config"])["test_loss"]

    def test_cuda_starts_a_gpu_node_for_a_job_and_a_grid_from_a_head_without_one(self, head, run):
        used = Path.cwd() / "used-a-gpu"
        Path("noting.py").write_text(f"NOTE = {str(used)!r}" + NOTING_MODEL)
        experiment = JOB | {"rounds": 2, "cpus_per_worker": 0.5, "model": {"factory": "noting:build"}}
        with driver(worker_process_setup_hook="tests.pretend_cuda.install"):
            before = nodes_ever()
            on_gpu = run(experiment, {"device": "cuda"})
            used.unlink()
            assert nodes_ever() == before + 1

            # It lands on the one node that has CPUs, beside the GPU.
            neighbour = ActorPool.of_workers(int, Resources(1, 0.5, 0, "cpu"), "Neighbour")
            assert neighbour.broadcast(lambda _: resolve_device("auto").type) == ["cpu"]

            grid = run(experiment, {"device": "cuda", "workers": 0, "seed": {"grid_search": [0]}})
            neighbour.close()
            assert used.exists()
        on_cpu = run(experiment, {"device": "cpu", "workers": 0})
        for result in (on_gpu, grid["best"]["result"]):
            assert result["test_loss"] == pytest.approx(on_cpu["test_loss"], rel=1e-4)

    def test_a_wait_for_what_others_hold_ends_at_its_limit_or_at_ctrl_c(self, head, run):
        """Beside other jobs, a refusal by the autoscaler may be for now or for ever, so the run waits.

        Three workers would not do. The autoscaler may not yet know that the GPU node is taken, and then
        starts the other two, after which the run waits its turn without a limit.
        """
        with driver():
            others = placement_group([{"CPU": 1, "GPU": 1}])
            assert others.wait(60)
            with pytest.raises(RunError, match="No room came for 4 worker.* in 6 s.*node_wait_seconds"):
                run(JOB, {"workers": 4, "node_wait_seconds": 6})

            ctrl_c = mock.Mock(warn=lambda *_, **__: os.kill(os.getpid(), signal.SIGINT))
            with (
                mock.patch("manyarms.distributed.placement.warnings", ctrl_c),
                pytest.raises(KeyboardInterrupt),
            ):
                manyarms.resume("run-0", progress=False)
            remove_placement_group(others)

    def test_the_entry_script_asks_for_the_nodes_that_it_waits_for(self, head, monkeypatch, capsys):
        monkeypatch.setenv("RAY_ADDRESS", ADDRESS)
        assert submit.main(["run", "absent.yaml", "--nodes", "5"]) == 2
        assert "cannot have 5 nodes" in capsys.readouterr().err
        with driver():
            assert await_node_count(3, seconds=120)
            assert len(live_nodes()) == 3

    def test_without_quota_a_new_run_fails_and_one_under_way_makes_do(self, head):
        """The last of its class, since the autoscaler avoids a type of node that has failed."""
        with driver():
            # With this held, the workers are still within the cluster's maximum, so a launch is tried.
            held = placement_group([{"CPU": 1}])
            assert held.wait(120)
            Path(head.cwd(), QUOTA_FILE).touch()
            resources = Resources(2, 1, None, "cpu", wait_seconds=6)
            with pytest.raises(RunError, match=r"No room came .* failed to start: .pu: \S"):
                ensure_capacity(resources)
            assert worker_bundle(replace(resources, wait_seconds=0)) == {"CPU": 0.5}
            remove_placement_group(held)


def test_the_first_autoscaler_refuses_and_grows_too(tmp_path):
    with lone_head(tmp_path, version=1), driver():
        wait_until(has_autoscaler, "the autoscaler's first round")
        with pytest.raises(InputError, match="1 worker.s. of 2 CPU .* do not fit on any nodes"):
            ensure_capacity(Resources(1, 2, None, "cpu"))
        assert ensure_capacity(Resources(1, 1, None, "cuda")) == {"CPU": 1, "GPU": 1}
