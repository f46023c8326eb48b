"""Every kind of bandit works everywhere, and a new one takes a class and a registry line."""

import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import manyarms
from manyarms_models.bandits.kinds import KINDS, make_bandit
from manyarms_models.bandits.named import Bandit


class MeanBandit(Bandit):
    """ε-greedy on each arm's mean reward."""

    kind = "mean"

    def __init__(self, arms, features, *, epsilon=0.1, seed=None):
        super().__init__(arms, features, epsilon=epsilon, seed=seed)
        self.sums = np.zeros((len(self.arms), 2))

    @property
    def pulls(self):
        return self.sums[:, 0]

    def get_posterior(self):
        return {"sums": self.sums.copy()}

    def set_posterior(self, knowledge):
        self.sums = knowledge["sums"].copy()

    def _expected_rewards(self, x):
        return np.tile(self.sums[:, 1] / np.maximum(self.pulls, 1), (len(x), 1))

    def _learn(self, x, arms, rewards, weights):
        weights = np.ones(len(x)) if weights is None else weights
        np.add.at(self.sums, arms, np.column_stack([weights, weights * rewards]))

    def _resize(self, kept, added):
        self.sums = np.vstack([self.sums[list(kept)], np.zeros((added, 2))])


@pytest.fixture(params=[kind for kind in KINDS if kind not in ("greedy", "random")] + ["mean"])
def kind(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "toy", sys.modules[__name__])
    monkeypatch.setitem(KINDS, "mean", "toy:MeanBandit")
    return request.param


def trained(kind):
    """Arm b pays most, everywhere."""
    rng = np.random.default_rng(0)
    bandit = make_bandit(kind, ["a", "b", "c"], {"x": [-1, 1]}, {"epsilon": 0.1}, seed=0)
    arms = rng.choice(bandit.arms, 90)
    bandit.learn([{"x": x} for x in rng.uniform(-1, 1, 90)], arms, 0.2 + 0.6 * (arms == "b"))
    return bandit


def test_it_decides_by_the_shared_rules(kind):
    bandit = trained(kind)
    assert_allclose(bandit.expected_rewards({"x": 0}), [0.2, 0.8, 0.2], atol=0.1)
    assert bandit.pulls.sum() == 90
    probabilities = bandit.probabilities({"x": 0}, allowed=["a", "b"])
    assert (probabilities.argmax(), probabilities[2], probabilities[0] >= 0.05) == (1, 0, True)
    chosen = bandit.choose([{"x": 0}] * 2000, allowed=["a", "b"])
    assert_allclose([np.mean(chosen == arm) for arm in bandit.arms], probabilities, atol=0.03)
    bandit.remove_arm("a")
    bandit.add_arm("d")
    assert sorted(bandit.rank({"x": 0})) == ["b", "c", "d"]
    assert_allclose(bandit.expected_rewards({"x": 0})[:2], [0.8, 0.2], atol=0.1)


def test_it_runs_as_a_job(kind, run):
    Path("t.csv").write_text("x,best\n" + "".join(f"{row % 7},{'ab'[row % 10 > 0]}\n" for row in range(300)))
    result = run({"job": "bandit", "data": {"table": "t.csv", "label": "best"}, "policy": {"kind": kind}})
    assert result["mean_reward"] > 0.7
    assert manyarms.load("run-0/policy.safetensors").kind == kind


def test_it_goes_on_identically_after_save_and_load(kind):
    bandit = trained(kind)
    manyarms.save(bandit, "bandit.safetensors")
    loaded = manyarms.load("bandit.safetensors")
    assert repr(loaded) == repr(bandit)
    x = np.random.default_rng(1).normal(size=(60, 2))
    assert_equal(loaded.simulate(x, np.cos(x[:, [0, 1, 0]])), bandit.simulate(x, np.cos(x[:, [0, 1, 0]])))


def test_it_runs_live_and_is_evaluated_on_its_own_log(kind, run):
    with manyarms.LiveBandit(
        "live.sqlite", make_bandit("random", ["a", "b", "c"], {"x": [-1, 1]}, {}, seed=0)
    ) as live:
        for step in range(400):
            if step == 380:
                live.switch(trained(kind))
            decision = live.decide({"x": np.sin(step)})
            live.reward(decision.id, float(decision.arm == "b"))
        live.backup("crashed.sqlite")
        learnt = live.snapshot()
    with manyarms.LiveBandit("crashed.sqlite") as recovered:
        assert_equal(recovered.snapshot().get_state(), learnt.get_state())
    assert learnt.pulls.sum() == 110

    manyarms.save(learnt, "learnt.safetensors")
    for target in ({"kind": kind}, {"saved": "learnt.safetensors"}):
        result = run({"job": "evaluate", "data": {"log": "live.sqlite"}, "target": target})
        assert result["estimates"]["dr"]["value"] > 0.85
