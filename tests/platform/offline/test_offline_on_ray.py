from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import manyarms
from manyarms.core import run as runner
from tests.offline import corridor_log
from tests.support import folder_of, reproducible

pytestmark = pytest.mark.usefixtures("ray_cluster")

OWN = """
import numpy as np

class Tally:
    def __init__(self, actions):
        self.counts = np.zeros(actions)

    def update(self, batch):
        np.add.at(self.counts, batch.actions, 1)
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
    "env": "corridor:Corridor",
    "algorithm": {"factory": "tally:Tally"},
    "epochs": 3,
    "updates_per_epoch": 2,
}


@pytest.fixture(autouse=True)
def _files():
    Path("tally.py").write_text(OWN)
    Path("corridor.py").write_text(Path(corridor_log.__code__.co_filename).read_text())
    Path("logs").mkdir()
    for part in (0, 1):
        np.savez(f"logs/{part}.npz", **vars(corridor_log(20, seed=part)))


def test_an_actor_plays_a_user_s_learner(run):
    with mock.patch.object(runner, "report_run"):
        alone = run(EXPERIMENT)
        shared = run(EXPERIMENT, {"workers": 1})
    assert reproducible(shared) == reproducible(alone)
    counts = manyarms.load(folder_of(shared) / "policy.safetensors")["counts"]
    assert (shared["best_reward"], counts.sum()) == (1, 2 * 64)
