"""Continuous actions, names, numbered states and networks of the user's own, through the job."""

import re
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import manyarms
from manyarms.core import run as runner
from manyarms.offline.report import summary
from tests.support import crash, folder_of, outside_data, reproducible

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (3000, 1))
DOSES = RNG.uniform(0, 10, (3000, 1))
QUICK = {"job": "offline", "device": "cpu", "data": {"transitions": "log.npz"}, "epochs": 1}
NETS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, inputs, outputs, width=4):
        super().__init__()
        self.first = torch.nn.Linear(inputs, width)
        layers = torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.1), torch.nn.LazyLinear(outputs)
        self.rest = torch.nn.Sequential(*layers)

    def forward(self, x):
        return self.rest(self.first(x).tanh())
"""


@pytest.fixture
def run(run):
    with mock.patch.object(runner, "report_run"):
        yield run


def one_step_log(actions, rewards, observations=X):
    np.savez("log.npz", obs=observations, action=actions, reward=rewards, terminal=np.ones(len(rewards)))


def policy_of(result):
    return manyarms.load(folder_of(result) / "policy.safetensors")


def test_iql_is_the_default_for_continuous_actions_and_beats_the_log_with_no_env(run):
    one_step_log(DOSES, -np.abs(DOSES - 5 - 4 * X))
    result = run(QUICK, {"updates_per_epoch": 300, "batch_size": 128})
    assert (result["algorithm"], result["verdict"]) == ("iql", "better")
    assert policy_of(result).act([[-0.5], [0.5]])[:, 0] == pytest.approx([3, 7], abs=0.6)
    assert not re.search("confirm", str(summary(result)), re.IGNORECASE)


def test_cloning_takes_whole_numbers_as_continuous_within_a_declared_range(run):
    one_step_log(np.column_stack([np.where(X > 0, 9, -3), np.ones(3000, int)]), X)
    limits = {"low": [-2, 1], "high": [9, 1]}
    with pytest.warns(UserWarning, match="outside the range"):
        result = run(QUICK, {"algorithm.kind": "bc", "updates_per_epoch": 200, "data.action_range": limits})
    assert policy_of(result).act([-0.9]) == pytest.approx([-2, 1], abs=0.8)


def test_a_continuous_run_with_an_env_resumes_exactly(run):
    experiment = QUICK | {"env": "Pendulum-v1", "data": {"record": {"steps": 60}}, "max_episode_steps": 20}
    experiment |= {"epochs": 2, "updates_per_epoch": 4, "log_every": 2}
    whole = run(experiment)
    resumed = manyarms.resume(crash(experiment, "crashed", checkpoint_after=2, crash_after=3), progress=False)
    assert reproducible(resumed) == reproducible(whole)
    assert whole["interval"][0] < whole["confirmed_reward"] - whole["logged_reward"] < whole["interval"][1]


@pytest.mark.parametrize("kind", ["cql", "greedy"])
def test_names_are_read_from_a_table_and_given_back(run, kind):
    offers = RNG.choice(["discount", "call"], 400)
    rows = "".join(
        f"{x},{offer},{int((offer == 'call') == (x > 0))},1\n"
        for x, offer in zip(X[:400, 0], offers, strict=True)
    )
    Path("log.csv").write_text(f"obs,action,reward,done\n{rows}")
    result = run(QUICK, {"data.transitions": "log.csv", "algorithm.kind": kind, "updates_per_epoch": 100})
    assert (policy_of(result).act([0.8]), result["verdict"]) == ("call", "better")
    assert policy_of(result).act([[-0.8], [0.8]]).tolist() == ["discount", "call"]


def test_an_env_needs_the_order_of_the_names(run):
    one_step_log(np.where(X[:, 0] > 0, "right", "left"), X, np.repeat(X, 4, axis=1))
    experiment = QUICK | {"env": "CartPole-v1", "updates_per_epoch": 1}
    with pytest.raises(manyarms.InputError, match="List their names in that order"):
        manyarms.check(experiment)
    assert policy_of(run(experiment, {"data.actions": ["right", "left"]})).action_names == ["right", "left"]


def test_a_bandit_s_arms_are_matched_to_the_log_s_names():
    offers = RNG.choice(["a", "b"], 200)
    bandit = manyarms.DiscreteBandit(["b", "a"], 1, kind="greedy")
    log = {"obs": np.ones(200), "action": offers, "reward": offers == "a"}
    trained = manyarms.offline_trainer(bandit, log, epochs=1, updates_per_epoch=5, progress=False)
    assert (trained.policy.act([1]), bandit.choose([1])) == ("a", "a")


@pytest.mark.parametrize("algorithm", [{"kind": "greedy"}, {"alpha": 0}, {"kind": "bcq", "threshold": 0}])
def test_with_costs_no_learner_takes_an_action_that_was_never_logged(run, algorithm):
    actions = RNG.integers(1, 3, 3000)
    one_step_log(actions, -1.0 - (actions == 2), np.column_stack([X, np.ones(3000)]))
    with pytest.warns(UserWarning, match="never shows"):
        result = run(QUICK, {"algorithm": algorithm, "updates_per_epoch": 60})
    assert set(policy_of(result).act(np.column_stack([X, np.ones(3000)]))) == {1}


def test_numbered_states_are_read_and_taken_as_the_env_gives_them(run):
    env = gymnasium.make("FrozenLake-v1", is_slippery=False)
    steps = []
    for _ in range(3):
        state = env.reset()[0]
        for action in (1, 1, 2, 1, 2, 2):
            following, reward, terminal, *_ = env.step(action)
            steps.append(f"{state},{action},{reward},{terminal}\n")
            state = following
    Path("log.csv").write_text("state,action,reward,terminal\n" + "".join(steps))
    lake = {"env": "FrozenLake-v1", "env_options": {"is_slippery": False}, "data": {"transitions": "log.csv"}}
    with pytest.warns(UserWarning, match="never shows"):
        result = run(QUICK | lake, {"algorithm.kind": "bc", "updates_per_epoch": 60})
    policy = policy_of(result)
    assert (result["confirmed_reward"], policy.act(8), policy.act(np.eye(16)[4])) == (1, 2, 1)
    assert policy.act([0, 8]).tolist() == policy.act([[0], [8]]).tolist() == [1, 2]
    with pytest.raises(ValueError, match="holds 16, which is none"):
        policy.act(16)
    Path("log.csv").write_text("state,action,reward,terminal\n16,0,0,1\n")
    with pytest.raises(manyarms.InputError, match="row 2: state is 16"):
        manyarms.check(QUICK | lake)


@pytest.mark.parametrize("kind", ["bc", "cql", "bcq", "iql"])
def test_a_network_of_your_own_is_trained_resumed_and_loaded(run, kind):
    Path("nets.py").write_text(NETS)
    one_step_log(DOSES[:200] if kind == "iql" else X[:200] > 0, X[:200], X[:200])
    algorithm = {"kind": kind, "network": "nets:Net", "options": {"width": 5}}
    experiment = QUICK | {"algorithm": algorithm, "epochs": 2, "updates_per_epoch": 4, "log_every": 2}
    whole = run(experiment)
    resumed = manyarms.resume(crash(experiment, "crashed", checkpoint_after=3, crash_after=4), progress=False)
    assert reproducible(resumed) == reproducible(whole)

    from nets import Net

    with pytest.raises(ValueError, match=r"with_network\(YourNetwork\)"):
        policy_of(whole).act(X)
    with pytest.raises(ValueError, match="not the network that was trained"):
        policy_of(whole).with_network(Net)
    first, second = (policy_of(r).with_network(lambda i, o: Net(i, o, 5)) for r in (whole, resumed))
    assert first.act(X).tolist() == second.act(X).tolist()


def test_a_network_of_your_own_learns_what_a_line_cannot():
    class Square(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x * x)

    outer = np.abs(X[:, 0]) > 0.5
    log = manyarms.read_transitions({"obs": X, "action": outer, "reward": outer, "terminal": outer | True})
    learner = manyarms.BehaviourCloning(2, 1, network=Square, lr=0.1, seed=0)
    for _ in range(100):
        learner.update(log[:500])
    assert (learner.act(X) == outer).mean() > 0.95


@pytest.mark.slow
def test_iql_swings_the_pendulum_up_from_a_mostly_random_log(run):
    data = {"transitions": outside_data("transitions/pendulum_mixed.npz")}
    experiment = {"job": "offline", "data": data, "env": "Pendulum-v1", "batch_size": 256, "epochs": 20}
    result = run(experiment, {"stop_reward": -300})
    assert (result["verdict"], result["confirmed_reward"] > -450) == ("better", True)
