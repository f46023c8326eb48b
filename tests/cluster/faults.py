"""A cluster of several nodes on this machine: where actors go, and what happens when they die."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from manyarms import InputError, RunError
from manyarms.core.settings import Resources
from manyarms.distributed.actors import ActorPool
from tests.support import DIGITS, FEDEX, alive, before_each_step, reproducible, wait_until

NODE = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 2**27}


@pytest.fixture(scope="module")
def cluster():
    """A head that runs no worker, and two nodes with a logical GPU each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("http_proxy", "http://127.0.0.1:9")  # for any request for a cloud's metadata
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setenv("RAY_health_check_initial_delay_ms", "0")
        patch.setenv("RAY_health_check_period_ms", "500")
        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 2**27}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            for _ in range(2):
                cluster.add_node(**NODE)
            ray.init(address=cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def actors(name):
    found = (process for process in psutil.Process().children(recursive=True) if alive(process))
    return [process for process in found if f"ray::{name}" in " ".join(process.cmdline())]


def kill(name):
    victim = actors(name)[0]
    os.kill(victim.pid, signal.SIGKILL)
    wait_until(lambda: not alive(victim), f"{name} to die")


def lose_node(cluster, name):
    """Remove the node on which such an actor runs."""
    raylet = actors(name)[0].parent().pid
    (node,) = (n for n in cluster.worker_nodes if n.all_processes["raylet"][0].process.pid == raylet)
    cluster.remove_node(node, allow_graceful=False)


def places(resources):
    pool = ActorPool.of_workers(int, resources, "Probe")
    try:
        context = ray.get_runtime_context
        return pool.broadcast(lambda _: (context().get_node_id(), context().get_assigned_resources()))
    finally:
        pool.close()
        wait_until(lambda: ray.available_resources().get("CPU") == 4, "the actors to go")


@pytest.mark.parametrize(
    ("resources", "each"),
    [
        (Resources(4, 0.5, 0.5, "cuda"), {"CPU": 0.5, "GPU": 0.5}),
        (Resources(2, 1, None, "auto"), {"CPU": 1, "GPU": 1}),
        (Resources(2, 1, None, "cpu"), {"CPU": 1}),
    ],
)
def test_workers_get_their_share_and_spread_over_the_nodes(cluster, resources, each):
    nodes, assigned = zip(*places(resources), strict=True)
    assert assigned == (each,) * resources.workers
    assert sorted(map(nodes.count, set(nodes))) == [resources.workers // 2] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"workers": 3, "gpus_per_worker": 0.6}, "4 CPU and 2 GPU on 3 node.*room for 2"),
        ({"workers": 1, "cpus_per_worker": 3}, "room for 0"),
        ({"workers": 1, "device": "cuda", "gpus_per_worker": 0}, "gpus_per_worker is 0"),
    ],
)
def test_what_no_node_can_hold_is_refused(cluster, run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(FEDEX, overrides)


def test_a_worker_that_always_dies_ends_the_run(cluster, run):
    Path("dying.py").write_text(
        "import os\nfrom manyarms.envs import LinearBanditEnv\n\n"
        "class Dying(LinearBanditEnv):\n    def step(self, arm):\n        os._exit(1)\n"
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="died 2 times"):  # noqa: PT012
        patch.setattr("manyarms.core.run.MAX_ATTEMPTS_PER_STEP", 2)
        run(DIGITS, {"data": {"env": "dying:Dying"}, "workers": 1})


def test_a_bandit_survives_losing_a_worker(cluster, run):
    experiment = DIGITS | {"workers": 2, "sync_every": 25, "policy": {"kind": "thompson"}}
    with before_each_step(lambda _, taken: taken == 2 and kill("BanditWorker")):
        disturbed = run(experiment)
    assert disturbed["timing"]["recoveries"] == 1
    assert reproducible(disturbed) == reproducible(run(experiment))


def test_fedex_survives_losing_a_client_actor_the_policy_and_a_node(cluster, run):
    # After the node has gone, two workers of two CPUs each no longer fit, and must close ranks.
    experiment = FEDEX | {"workers": 2, "cpus_per_worker": 2, "device": "cpu", "fedex": {"sched": "adaptive"}}
    undisturbed = run(experiment)
    wait_until(lambda: not actors("FedEx"), "the first run's actors to go")
    faults = {
        1: lambda: kill("FedExClients"),
        2: lambda: kill("FedExPolicy"),
        4: lambda: lose_node(cluster, "FedExClients"),
    }
    with before_each_step(lambda _, taken: faults.get(taken, int)()):
        disturbed = run(experiment)
    assert disturbed["timing"]["recoveries"] >= 3
    assert reproducible(disturbed) == reproducible(undisturbed)
