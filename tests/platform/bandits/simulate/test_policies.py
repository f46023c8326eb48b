from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import manyarms
from manyarms import InputError, RunError
from manyarms.bandits.simulate.native import Outcome, merge
from manyarms.bandits.simulate.settings import BanditSettings
from tests.support import DIGITS, crash, reproducible

EPISODIC = {"policy": {"kind": "episodic"}}


def test_the_episodic_bandit_learns_what_no_line_can_and_resumes_exactly(run):
    points = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    Path("t.csv").write_text(
        "x,y,sign\n" + "".join(f"{x},{y},{'same' if x * y > 0 else 'mixed'}\n" for x, y in points)
    )
    experiment = {"job": "bandit", "data": {"table": "t.csv", "label": "sign"}, "log_every": 100} | EPISODIC
    result = run(experiment)
    assert result["regret"] < 0.25 * result["random_regret"]
    bandit = manyarms.load("run-0/policy.safetensors")
    assert bandit.choose([{"x": -0.5, "y": -0.5}, {"x": -0.5, "y": 0.5}]).tolist() == ["same", "mixed"]
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)


def test_episodic_workers_merge_into_the_bandit_that_learnt_every_row_once():
    driver, alone, *workers = (manyarms.EpisodicBandit(2, 2, seed=0) for _ in range(5))
    rng = np.random.default_rng(0)
    for _sync in range(2):
        updates = []
        for worker in workers:
            worker.set_posterior(driver.get_posterior())
            x, arms, rewards = rng.integers(3, size=(4, 2)), rng.integers(2, size=4), rng.random(4)
            rows = [Outcome(x[row], [{"id": arms[row]}], rewards[row], np.nan) for row in range(4)]
            for outcome in rows:
                outcome.update(worker)
            alone.learn(x, arms, rewards)
            updates.append(rows if updates else worker.get_posterior())
        merge(driver, updates)
    np.testing.assert_equal(driver.get_posterior(), alone.get_posterior())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"x": 1e20, "reward": 1}, "a context: x"), ({"x": 1, "reward": 1e20}, "reward is")],
)
def test_a_number_that_only_the_episodic_bandit_cannot_take_stops_the_run(run, options, message):
    Path("huge.py").write_text(
        "from gymnasium import Env, spaces\n"
        "class Huge(Env):\n"
        "    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)\n"
        "    def __init__(self, x, reward): self.x, self.reward = [x], reward\n"
        "    def reset(self, *, seed=None, options=None): return self.x, {}\n"
        "    def step(self, arm): return self.x, self.reward, False, False, {}\n"
    )
    with pytest.raises(RunError, match=message):
        run({"job": "bandit", "data": {"env": "huge:Huge", "options": options}} | EPISODIC)


def test_the_floor_and_forgetting_reach_the_bandit(run):
    result = run(DIGITS, {"steps": 60, "policy": {"kind": "ucb", "epsilon": 1, "forgetting": 0.5}})
    bandit = manyarms.load("run-0/policy.safetensors")
    assert (bandit.epsilon, bandit.forgetting) == (1, 0.5)
    assert bandit.regression.precision[:, -1, -1].sum() == pytest.approx(10 + 2)  # ridges, and 1 + ½ + ¼ + …
    assert result["mean_reward"] < 0.25


def test_a_key_of_another_kind_is_said_to_have_no_effect():
    with pytest.warns(UserWarning, match="neighbours has no effect, since policy.kind is ucb"):
        manyarms.check(DIGITS, overrides={"policy.neighbours": 3})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (EPISODIC | {"engine": "rllib"}, "RLlib has no episodic bandit"),
        (EPISODIC | {"data": {"env": "manyarms/Parametric-v0"}}, "needs fixed arms"),
        ({"policy": {"kind": "episodic", "capacity": 10**12}}, "policy: .*Lower the capacity"),
        ({"policy.epsilon": 0.1, "engine": "rllib"}, "policy.epsilon: RLlib"),
        ({"policy.forgetting": 0.9, "engine": "rllib"}, "policy.forgetting: RLlib"),
        ({"policy.alpha": "auto", "engine": "rllib"}, "policy.alpha: RLlib"),
        ({"policy.alpha": "atuo"}, 'a number or "auto"'),
        ({"policy.kind": "atuo"}, "auto"),
        ({"policy.budget": 1}, "needs each arm's cost"),
        ({"data.costs": {"0": 1}}, "a cost for each arm"),
    ],
)
def test_a_policy_that_cannot_be_played_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        manyarms.check(DIGITS, overrides=changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"policy": {"kind": "auto"}},
        {"policy": {"kind": "thompson", "alpha": "auto"}},
        pytest.param(
            {"policy": {"kind": "auto", "forgetting": 0.999}, "workers": 2, "sync_every": 25},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_bandit_without_settings_learns_and_resumes_exactly(run, changes):
    experiment = {
        "job": "bandit",
        "data": {"env": "manyarms/Wheel-v0"},
        "steps": 600,
        "log_every": 100,
    } | changes
    result = run(experiment)
    assert result["regret"] < 0.5 * result["random_regret"]
    assert manyarms.load("run-0/policy.safetensors").pulls.tolist() == list(result["pulls"].values())
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)


@pytest.mark.parametrize(
    ("given", "kind", "alpha"),
    [
        ({}, "auto", "auto"),
        ({"policy": {"epsilon": 0.1}}, "auto", "auto"),
        ({"policy": {"alpha": 0.5}}, "ucb", 0.5),
        ({"policy": {"ridge": 2}}, "ucb", "auto"),
        ({"policy": {"kind": "thompson"}}, "thompson", "auto"),
        ({"engine": "rllib"}, "ucb", 0.25),
    ],
)
def test_the_default_learner_is_auto_unless_a_key_asks_for_a_linear_one(given, kind, alpha):
    policy = BanditSettings(job="bandit", data={"builtin": "digits"}, **given).policy
    assert (policy.kind, policy.alpha) == (kind, alpha)


def tickets(rows=400):
    rng = np.random.default_rng(0)
    topics = rng.choice(["refund", "parcel", "password"], rows)
    fillers = ["my", "the", "please", "about", "today", "help", "again", "need", "why", "still"]
    lines = (f"{' '.join(rng.permutation([topic, *rng.choice(fillers, 4)]))},{topic}\n" for topic in topics)
    Path("tickets.csv").write_text("message,team\n" + "".join(lines))
    return {"job": "bandit", "data": {"table": "tickets.csv", "label": "team"}, "log_every": 50}


@pytest.mark.parametrize("kind", ["auto", "ucb", "items"])
def test_a_column_of_sentences_is_read_as_text_and_the_run_resumes_exactly(run, kind):
    experiment = tickets() | {"policy": {"kind": kind}}
    result = run(experiment)
    assert result["mean_reward"] > 0.75
    assert "free text: message" in result["data"]
    policy = manyarms.load("run-0/policy.safetensors")
    teams = [{"id": team} for team in ("refund", "parcel")]
    assert policy.score({"message": "where is my parcel now"}, teams).expected_rewards().argmax() == 1
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)


def test_an_item_bandit_plays_an_environment_with_candidates(run):
    result = run(
        {
            "job": "bandit",
            "data": {"env": "manyarms/Parametric-v0"},
            "steps": 500,
            "policy": {"kind": "items"},
        }
    )
    assert result["regret"] < 0.4 * result["random_regret"]


def test_a_budget_holds_the_mean_cost_and_the_run_resumes_exactly(run):
    experiment = tickets(600) | {"policy": {"budget": 0.2}}
    experiment["data"]["costs"] = {"refund": 1, "parcel": 0, "password": 0}
    result = run(experiment)
    assert result["mean_cost"] == result["pulls"]["refund"] / 600 == pytest.approx(0.2, rel=0.1)
    assert (result["budget"], result["budget_feasible"]) == (0.2, True)
    assert f"at a mean cost of {result['mean_cost']:.3g}" in manyarms.report("run-0").read_text()
    assert reproducible(manyarms.resume(crash(experiment, "out"))) == reproducible(result)


@pytest.mark.parametrize(("kind", "with_text"), [("auto", False), ("auto", True), ("items", False)])
def test_a_column_of_lists_is_read_as_vectors(run, kind, with_text):
    vectors = np.random.default_rng(0).normal(size=(400, 4))
    table = pd.DataFrame({"v": [None, *vectors[1:]], "sign": vectors[:, 2] > 0})
    table.assign(**{"note": "six words that say nothing much"} if with_text else {}).to_parquet("t.parquet")
    result = run({"job": "bandit", "data": {"table": "t.parquet", "label": "sign"}, "policy": {"kind": kind}})
    assert result["mean_reward"] > 0.8
    assert "vectors: v" in result["data"]
