from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import manyarms
from tests.support import DIGITS, crash, folder_of, reproducible

pytestmark = pytest.mark.usefixtures("ray_cluster")

RECORDING = """
import os, numpy as np
from manyarms.envs import LinearBanditEnv

class Recording(LinearBanditEnv):
    def __init__(self, folder):
        super().__init__(arms=3, features=4)
        self.log = f"{folder}/{os.getpid()}.log"

    def step(self, arm):
        x, reward, *rest = super().step(arm)
        with open(self.log, "a") as log:
            print(arm, reward, *x, file=log)
        return x, reward, *rest
"""
THOMPSON = {"policy": {"kind": "thompson", "alpha": 0.25}}
RANKING = {"env": "manyarms/Parametric-v0", "options": {"user_features": 2}}


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch": 7} | THOMPSON, {"data": RANKING} | THOMPSON],
    ids=["ucb", "thompson in batches", "parametric"],
)
def test_rllib_makes_the_same_choices_and_learns_the_same_posterior(run, settings):
    native = run(DIGITS | settings)
    rllib = run(DIGITS | settings | {"engine": "rllib"})
    assert reproducible(rllib) == reproducible(native)
    saved = [(folder_of(result) / "policy.safetensors").read_bytes() for result in (native, rllib)]
    assert saved[0] == saved[1]


@pytest.mark.parametrize("engine", ["native", "rllib"])
def test_two_workers_learn_every_row_exactly_once_and_resume(run, engine, tmp_path):
    Path("recording.py").write_text(RECORDING)
    experiment = {
        "job": "bandit",
        "data": {"env": "recording:Recording", "options": {"folder": str(tmp_path)}},
        **THOMPSON,
        "engine": engine,
        "workers": 2,
        "steps": 203,
        "batch": 4,
        "sync_every": 8,
        "baseline": False,
    }
    result = run(experiment)
    logs = [np.loadtxt(log) for log in tmp_path.glob("*.log")]
    assert sorted(map(len, logs)) == [101, 102]
    assert not np.array_equal(logs[0][0], logs[1][0])
    rows = np.concatenate(logs)
    alone = manyarms.DiscreteBandit(3, 4, alpha=0.25)
    alone.learn(rows[:, 2:], rows[:, 0].astype(int), rows[:, 1])
    for name, learnt in manyarms.load("run-0/policy.safetensors").regression.get_arrays().items():
        assert_allclose(learnt, alone.regression.get_arrays()[name], atol=1e-11)
    assert result["feedback_delay"] == {"native": 4 + 1.5, "rllib": 2 + 1.5}[engine]
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)
