from types import SimpleNamespace

import pytest
import ray

from manyarms.tune import capacity


def entry(state, scheduling, *nodes):
    return {
        "state": state,
        "stats": {"scheduling_state": scheduling},
        "bundles_to_node_id": dict(enumerate(nodes or [""])),
    }


PLACED = entry("CREATED", "FINISHED", "node")
PLACING = entry("PENDING", "QUEUED")
REFUSED = entry("PENDING", "NO_RESOURCES")
LOST = entry("RESCHEDULING", "FAILED_TO_COMMIT_RESOURCES")
HALF_LOST = entry("RESCHEDULING", "FAILED_TO_COMMIT_RESOURCES", "node", "")


@pytest.fixture
def fake(monkeypatch):
    """A Ray and a clock. A group is a function from the time to its entry in Ray's table."""
    fake = SimpleNamespace(now=0, removals=[])
    fake.monotonic = lambda: fake.now
    fake.sleep = lambda seconds: setattr(fake, "now", fake.now + seconds)
    monkeypatch.setattr(capacity, "time", fake)
    monkeypatch.setattr(capacity, "placement_group_table", lambda group: group(fake.now))
    monkeypatch.setattr(capacity, "remove_placement_group", lambda _: fake.removals.append(fake.now))
    with capacity.careful_removal():
        yield fake


@pytest.mark.parametrize(
    ("entries", "seconds"),
    [
        ([REFUSED, REFUSED, PLACED, PLACED], [0, 0, 0, 0]),
        ([LOST, LOST, LOST], [0, 0, 0]),
        ([PLACED, REFUSED, REFUSED], [0, 1.5, 1.5]),
        ([HALF_LOST, REFUSED], [0, 1.5]),
        ([PLACING], [10]),
    ],
)
def test_a_removal_waits_only_while_ray_may_be_placing_the_group(fake, entries, seconds):
    for each in entries:
        ray.util.remove_placement_group(lambda _, each=each: each)
    assert fake.removals == pytest.approx(seconds, abs=0.01)


def test_a_group_goes_as_soon_as_it_is_placed(fake):
    ray.util.remove_placement_group(lambda now: PLACING if now < 0.3 else PLACED)
    assert fake.removals == pytest.approx([0.3], abs=0.01)


def test_ctrl_c_during_the_wait_leaves_no_group_behind(fake):
    def interrupting(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ray.util.remove_placement_group(interrupting)
    assert len(fake.removals) == 1
