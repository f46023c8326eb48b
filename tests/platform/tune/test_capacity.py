from types import SimpleNamespace

import pytest

from manyarms.core.settings import Resources
from manyarms.distributed import placement, ray_internals
from manyarms.errors import RunError
from manyarms.tune import capacity


@pytest.mark.filterwarnings("ignore:Waiting up to")
@pytest.mark.parametrize(("autoscales", "message"), [(False, "Nodes were lost"), (True, "No room came")])
def test_a_grid_does_not_wait_for_ever_for_its_learners_gpu(monkeypatch, autoscales, message):
    nodes = [{"CPU": 2}, {"CPU": 1, "GPU": 1}]
    monkeypatch.setattr(placement, "live_nodes", lambda: nodes)
    monkeypatch.setattr(ray_internals, "launch_failures", list)
    monkeypatch.setattr(capacity, "has_autoscaler", lambda: autoscales)
    monkeypatch.setattr(capacity, "_SECONDS_BETWEEN_CHECKS", 0)
    resources = Resources(2, 1, None, "cpu", driver_gpus=1, wait_seconds=0)
    plan = SimpleNamespace(trials=[SimpleNamespace(resources=resources)])
    watch = capacity.CapacityWatch(plan, [[{"GPU": 1}, {"CPU": 1}, {"CPU": 1}]])
    trials = [SimpleNamespace(status="waits", PENDING="waits", RUNNING="runs", config={"index": 0})]

    watch.check(trials)
    nodes.pop()
    with pytest.raises(RunError, match=f"{message}.* learner of 1 GPU and 2 worker"):
        watch.check(trials)
