import pytest

from tests.support import EPISODIC, reproducible

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_a_grid_ranks_trials_that_are_the_runs_of_their_settings(run):
    grid = run(EPISODIC, {"seed": {"grid_search": [1, 2]}, "cpus_per_worker": 2})
    alone = reproducible(run(EPISODIC, {"seed": 2, "cpus_per_worker": 2}))[0]
    first, second = (trial["result"] for trial in grid["trials"])
    assert first != second == alone
