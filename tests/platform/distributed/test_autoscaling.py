"""The wait for nodes, against a pretend autoscaler that has a round each second."""

from types import SimpleNamespace

import pytest

from manyarms.distributed import placement, ray_internals


@pytest.fixture
def wait_for_nodes(monkeypatch):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 1)
    monkeypatch.setattr(placement, "time", clock)
    monkeypatch.setattr(ray_internals, "launch_failures", list)

    def wait_for_nodes(*, refusals, shared):
        def refusal(_):
            return clock.now if clock.now < refusals else None

        monkeypatch.setattr(ray_internals, "autoscaler_refusal", refusal)
        monkeypatch.setattr(placement, "_others_use", lambda *_: shared)
        wait = placement.NodeWait("9 workers", 10)
        return placement._await(lambda: False, SimpleNamespace(id=b"1"), [{"CPU": 1}], wait)

    return wait_for_nodes


def test_three_refusals_are_final_on_an_idle_cluster(wait_for_nodes, recwarn):
    assert not wait_for_nodes(refusals=3, shared=False)
    assert len(recwarn) == 1  # that it waits


@pytest.mark.parametrize(
    ("refusals", "doubts", "advice"),
    [(2, 0, "To wait longer"), (5, 1, "To wait longer"), (99, 1, "may not fit even once")],
)
def test_beside_other_jobs_they_bring_a_warning(wait_for_nodes, recwarn, refusals, doubts, advice):
    with pytest.raises(placement.NodesOverdue, match=advice):
        wait_for_nodes(refusals=refusals, shared=True)
    assert sum("may not fit" in str(warning.message) for warning in recwarn) == doubts
