import pytest

from tests.support import EPISODIC, reproducible

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


def test_a_trial_of_a_grid_is_the_run_of_its_settings(run):
    short = EPISODIC | {"steps": 100, "cpus_per_worker": 1}
    (trial,) = run(short, {"seed": {"grid_search": [2]}})["trials"]
    assert trial["result"] == reproducible(run(short, {"seed": 2}))[0]
