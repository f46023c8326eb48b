from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray

import manyarms
from manyarms.experiment.source import Source
from manyarms.jobs.offline.settings import OfflineSettings
from manyarms.runtime import run as runner
from manyarms.runtime.grid.plan import shipment_for
from tests.offline import corridor_log
from tests.support import before_each_step, folder_of, reproducible

pytestmark = pytest.mark.usefixtures("ray_cluster")

OWN = """
import numpy as np

class Tally:
    def __init__(self, actions, rate=1.0):
        self.counts, self.rate = np.zeros(actions), rate

    def update(self, batch):
        np.add.at(self.counts, batch.actions, self.rate)
        return self.counts.sum()

    def act(self, observations):
        return np.full(len(observations), self.counts.argmax())

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]
"""
EXPERIMENT = {
    "job": "offline",
    "data": {"transitions": "logs"},
    "env": "CartPole-v1",
    "algorithm": {"factory": "tally:Tally"},
    "epochs": 3,
    "updates_per_epoch": 2,
}


@pytest.fixture(autouse=True)
def _files():
    Path("tally.py").write_text(OWN)
    Path("logs").mkdir()
    for part in (0, 1):
        np.savez(f"logs/{part}.npz", **vars(corridor_log(20, seed=part)))


def test_an_actor_plays_a_user_s_learner_and_its_death_changes_nothing(run):
    def kill(going, taken):
        if taken == 2:
            ray.kill(going.job._judge._pool._actors[0])

    with mock.patch.object(runner, "write_report"):
        alone = run(EXPERIMENT)
        with before_each_step(kill):
            shared = run(EXPERIMENT, {"workers": 1})
    assert shared["timing"]["recoveries"] == 1
    assert reproducible(shared) == reproducible(alone)
    counts = manyarms.load(folder_of(shared) / "policy.safetensors")["counts"]
    assert counts.sum() == 2 * 64 * shared["best_epoch"]


def test_a_grid_ranks_by_best_reward_and_carries_a_folder_of_logs(run):
    source = Source.of(EXPERIMENT)
    source.settings(OfflineSettings)
    assert {"0.npz", "1.npz"} <= {path.name for path in shipment_for(source).files}

    # A negative rate prefers the other action, and only walking on reaches the corridor's end.
    Path("corridor.py").write_text(Path(corridor_log.__code__.co_filename).read_text())
    changes = {
        "env": "corridor:Corridor",
        "algorithm.options.rate": {"grid_search": [-1, 1]},
        "cpus_per_worker": 2,
    }
    result = run(EXPERIMENT, changes)
    assert [trial["result"]["best_reward"] for trial in result["trials"]] in (
        [1, pytest.approx(0.1)],
        [pytest.approx(0.1), 1],
    )
    assert result["best"]["config"]["algorithm"]["options"] == {"rate": 1}
    assert result["best"]["result"]["confirmed_reward"] == 1
