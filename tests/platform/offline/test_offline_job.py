import itertools
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_equal
from typer.testing import CliRunner

import manyarms
from manyarms import DiscreteCQL, InputError
from manyarms.cli import app
from manyarms.core import run as runner
from manyarms.core.source import Source
from manyarms.distributed.actors import ActorPool
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import WorkerLost
from manyarms.offline.environment import EnvEvaluator, record
from manyarms.offline.job import OfflineJob
from manyarms.offline.report import figures, summary
from manyarms.offline.settings import OfflineSettings, TrainingSettings
from manyarms.tune.plan import bundle_for
from tests.offline import CELLS, Corridor, corridor_log
from tests.support import (
    before_each_step,
    crash,
    folder_of,
    needs_cuda,
    outside_data,
    reproducible,
    rows_of,
)

SMALL = {
    "job": "offline",
    "device": "cpu",
    "data": {"transitions": "log.npz"},
    "env": "tests.offline:Corridor",
    "algorithm": {"hidden": [8], "lr": 0.02, "target_sync": 5},
    "epochs": 3,
    "updates_per_epoch": 8,
    "log_every": 3,
}
CLONING = {"kind": "bc", "hidden": [8]}


@pytest.fixture(autouse=True)
def _log():
    np.savez("log.npz", **vars(corridor_log()))


@pytest.fixture
def run(run):
    """Drawing a report takes longer than the training."""
    with mock.patch.object(runner, "report_run"):
        yield run


def policy_of(result):
    return manyarms.load(folder_of(result) / "policy.safetensors")


def test_the_job_is_the_trainer_s_loop_and_its_report_marks_the_best_epoch():
    changes = {"updates_per_epoch": 40, "log_every": 20, "algorithm.alpha": 0.1, "seed": 3}
    result = manyarms.run(SMALL, overrides=changes, progress=False)
    assert (result["best_reward"], result["confirmed_reward"], result["updates"]) == (1, 1, 120)
    assert summary(result)["Verdict"].startswith("better. On 30 fresh episodes against 300 logged ones")
    assert result["logged_reward"] == pytest.approx(0.1 + 0.9 * 0.6**4, abs=0.05)
    assert policy_of(result).act(CELLS).tolist() == [1, 1, 1, 1]

    log = manyarms.read_transitions("log.npz")
    learner = DiscreteCQL(2, log.observations, alpha=0.1, seed=3, **SMALL["algorithm"])
    same = manyarms.offline_trainer(
        learner, log, Corridor, epochs=3, updates_per_epoch=40, seed=3, progress=False
    )
    assert (same.losses, same.best_epoch) == (result["losses"], result["best_epoch"])

    rewards, losses, _ = figures(rows_of(result))
    assert list(rewards.marks.values()) == [(result["best_epoch"], 1)]
    assert (losses.x, list(losses.series)) == (list(range(20, 121, 20)), ["loss", "td", "conservative"])
    assert "Evaluation reward" in (folder_of(result) / "report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "checkpoint_after"),
    [
        ({"env_options": {"noise": 0.3}}, 1),
        ({"algorithm.kind": "bcq", "env": None}, 5),
        ({"algorithm": CLONING, "data": {"record": {"steps": 99}}}, 0),
    ],
)
def test_a_resumed_run_is_the_uninterrupted_one(run, changes, checkpoint_after):
    whole = run(SMALL, changes)
    experiment = manyarms.check(SMALL, overrides=changes).settings
    folder = crash(experiment, "crashed", checkpoint_after=checkpoint_after, crash_after=8)
    assert manyarms.load(folder / "policy.safetensors").actions == 2
    resumed = manyarms.resume(folder, progress=False)
    assert reproducible(resumed) == reproducible(whole)
    assert_equal(policy_of(resumed).get_state(), policy_of(whole).get_state())


def test_a_changed_log_is_not_resumed():
    folder = crash(SMALL, "crashed")
    np.savez("log.npz", **vars(corridor_log(seed=1)))
    with pytest.raises(InputError, match="data"):
        manyarms.resume(folder, progress=False)


def test_a_diverging_run_ends_with_a_result_and_its_best_policy(run):
    with pytest.warns(UserWarning, match="training stopped"):
        result = run(SMALL, {"algorithm.lr": 1e30})
    assert (result["ended_by"], result["best_epoch"]) == ("nan_loss", 0)
    assert math.isfinite(result["confirmed_reward"])
    assert "NaN" in summary(result)["Warning"]
    assert all(
        np.isfinite(array).all() for layer in policy_of(result).get_state()["scores"] for array in layer
    )


def test_a_diverging_run_prints_its_result_and_exits_with_1(run):
    Path("run.yaml").write_text(json.dumps(SMALL | {"algorithm": {"lr": 10**30}}))
    with pytest.warns(UserWarning, match="training stopped"):
        first = CliRunner().invoke(app, ["run", "run.yaml", "--out", "out", "--json"])
    for ended in (first, CliRunner().invoke(app, ["resume", "out", "--json"])):
        assert (ended.exit_code, json.loads(ended.stdout)["ended_by"]) == (1, "nan_loss")
        assert "The run failed. A loss or the learner's values were NaN" in ended.stderr


def test_a_learner_is_built_without_the_held_out_episodes(run):
    job = OfflineJob(Source.of(SMALL | {"env": None}).settings(OfflineSettings))
    log = job.log
    rows = job.evaluator.training_rows
    centre = job.build_learner("cpu").policy().get_state()["centre"]
    assert centre == pytest.approx(log.observations[rows].mean(axis=0))
    Path("peek.py").write_text("def make(transitions): raise KeyError(len(transitions))")
    with pytest.raises(KeyError, match=f"^{len(rows)}$"):
        run(SMALL, {"env": None, "algorithm": {"factory": "peek:make"}})


def test_a_lost_actor_changes_nothing(run):
    def scatter(pool, *arguments):
        if next(calls) == 2:
            raise WorkerLost("it died")
        return real(pool, *arguments)

    calls = itertools.count()
    real = ActorPool.scatter
    changes = {"env_options": {"noise": 0.3}}
    with (
        mock.patch.object(ActorPool, "of_workers", lambda build, _, name: ActorPool(build, 2, None, name)),
        mock.patch.object(ActorPool, "scatter", scatter),
        before_each_step(lambda going, _: setattr(going, "_has_workers", True)),
    ):
        shared = run(SMALL, changes)
    assert shared["timing"]["recoveries"] == 1
    assert reproducible(shared) == reproducible(run(SMALL, changes))


def test_a_grid_carries_a_folder_of_logs():
    Path("logs").mkdir()
    Path("log.npz").rename("logs/part.npz")
    source = Source.of(SMALL | {"data": {"transitions": "logs"}})
    source.settings(OfflineSettings)
    assert "part.npz" in {path.name for path in bundle_for(source).files}


def test_stop_reward_can_end_a_run_before_its_first_update(run):
    result = run(SMALL, {"stop_reward": 0})
    assert (result["ended_by"], result["updates"], len(figures(rows_of(result)))) == ("stop_reward", 0, 2)


def test_a_bandit_learns_from_a_table_with_its_own_names(run):
    rng = np.random.default_rng(0)
    age = rng.normal(size=600)
    offer = rng.integers(3, size=600)
    rows = np.column_stack([age, np.ones(600), offer, (offer - 1) * age])
    np.savetxt("offers.csv", rows, delimiter=",", header="Age,one,offer,sales", comments="")
    columns = {"observations": ["age", "one"], "actions": "offer", "rewards": "sales"}
    data = {"transitions": "offers.csv", "columns": columns}
    result = run(SMALL, {"env": None, "data": data, "algorithm": {"kind": "thompson", "alpha": 0.5}})
    assert result["confirmed_reward"] == pytest.approx(math.sqrt(2 / math.pi), abs=0.2)  # the mean of |age|
    assert policy_of(result).act([[-1, 1], [1, 1]]).tolist() == [0, 2]
    bandit = manyarms.load(folder_of(result) / "bandit.safetensors")
    assert (bandit.kind, bandit.alpha, bandit.choose([3, 1])) == ("thompson", 0.5, 2)


def test_recording_follows_the_policy_and_keeps_time_outs_apart():
    env = SequentialEnv.of("corridor", Corridor, step_limit=3)
    log = record(env, 7, lambda seen: np.ones(len(seen), int), 0, seed=0)
    assert log.observations.argmax(axis=1).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert log.next_observations.argmax(axis=1).tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert (np.flatnonzero(log.timeouts).tolist(), log.terminals.any()) == ([2, 5, 6], False)
    assert record(env, 2000, lambda _: 1, 0.4, seed=0).actions.mean() == pytest.approx(0.8, abs=0.03)
    with pytest.raises(InputError, match="data.record.policy: .* from 0 to 1"):
        record(env, 7, lambda _: 2, 0, seed=0)


def test_dones_are_told_apart_by_the_setting_or_else_the_env_s_limit():
    ends = np.arange(1000) % 500 == 499
    np.savez("log.npz", obs=np.zeros((1000, 4)), actions=ends, rewards=np.ones(1000), dones=ends)
    assert "2 timed out" in manyarms.check(SMALL, overrides={"env": "CartPole-v1"}).data
    longer = {"env": "CartPole-v1", "data.max_episode_steps": 600}
    assert "0 timed out" in manyarms.check(SMALL, overrides=longer).data


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "Pendulum-v1"}, "and cql takes discrete ones. Use iql or bc"),
        ({"algorithm": {"kind": "iql"}}, "iql takes continuous ones"),
        ({"data.actions": ["a", "b", "c"]}, "data.actions: there are 3 names, but"),
        ({"data.actions": [True, False]}, "Put it in quotes"),
        ({"env": None, "data.action_range": {"low": 1, "high": 0}}, "low at most high"),
        ({"env": None, "data.actions": 0}, "data.actions"),
        (
            {"algorithm": {"network": "own:wide"}},
            "algorithm.network: the network must map (rows, 4) to (rows, 2)",
        ),
        ({"env": "Acrobot-v1"}, "log.npz, row 0: observations has the shape (4,), but Acrobot-v1's"),
        ({"env": None, "data.actions": 1}, "actions is 1. data.actions has the actions 0 to 0"),
        ({"data.actions": 3}, "data.actions: tests.offline:Corridor has 2"),
        ({"env": None, "data": {"record": {}}}, "data.record: it plays the environment"),
        ({"data": {"record": {"steps": 10**13}}}, "GB of memory"),
        ({"data.sheet": "June"}, "log.npz is no workbook"),
        ({"data.record": {}}, "exactly one of transitions, record"),
        ({"data.columns.action": "a"}, "Did you mean actions?"),
        ({"data.transitions": "gone.npz"}, "gone.npz: cannot be read"),
        ({"algorithm.kind": "sac"}, "algorithm.kind is 'sac'"),
        ({"algorithm.hidden": [10**6, 10**6]}, "algorithm.hidden: the network would have"),
        ({"algorithm": {"kind": "ucb"}}, "algorithm.kind: a bandit learns from one-step logs"),
        ({"algorithm": {"factory": "own:Learner"}}, "algorithm.factory: the learner needs state_dict()"),
        ({"algorithm": {"factory": "own:Learner", "options": {"x": 1}}}, "algorithm.factory: its parameters"),
        (
            {"seed": {"grid_search": [1, 2]}, "tune.scheduler": "asha"},
            "updates_per_epoch: trials are compared after 3 updates",
        ),
        ({"batch_size": 10**10}, "batch_size: it is 10,000,000,000"),
    ],
)
def test_check_names_the_mistake(changes, message):
    Path("own.py").write_text(
        "class Learner:\n    def __init__(self): ...\n    update = act = print\n"
        "import torch\ndef wide(inputs, outputs): return torch.nn.Linear(inputs, outputs + 1)\n"
    )
    with pytest.raises(InputError, match=re.escape(message)):
        manyarms.check(SMALL, overrides=changes)


def test_several_agents_need_a_reward_metric(run):
    Path("team.py").write_text(
        "from tests.offline import CELLS, Corridor\n"
        "class Team(Corridor):\n"
        "    def step(self, action): return CELLS[0], [2, 5], True, False, {}\n"
        "def total(returns): return returns.sum(axis=1)\n"
    )
    with pytest.raises(InputError, match="evaluation.reward_metric: the env rewards 2 agents"):
        run(SMALL, {"env": "team:Team"})
    assert run(SMALL, {"env": "team:Team", "evaluation.reward_metric": "team:total"})["best_reward"] == 7


def test_a_setting_that_does_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match="threshold has no effect, since cql does not use it"):
        manyarms.check(SMALL, overrides={"algorithm.threshold": 0.5})


@needs_cuda
def test_it_trains_on_a_gpu_and_its_policy_needs_none(run):
    result = run(SMALL, {"device": "cuda", "updates_per_epoch": 60, "algorithm.alpha": 0.1})
    assert policy_of(result).act(CELLS).tolist() == [1, 1, 1, 1]


def test_cql_leaves_the_random_policy_far_behind_on_its_own_logs(run):
    data = {"transitions": outside_data("transitions/cartpole_random.npz")}
    experiment = {"job": "offline", "data": data, "env": "CartPole-v1", "evaluation": {"confirm_episodes": 5}}
    result = run(experiment, {"epochs": 10, "updates_per_epoch": 500, "stop_reward": 100})
    assert result["logged_reward"] < 25 < 100 <= result["best_reward"]


@pytest.mark.parametrize(
    ("verdict", "interval", "words"),
    [
        ("better", [2, 3.5], "is better than the one that made the log, by 2 to 3.5"),
        ("worse", [-3.5, -2], "is worse than the one that made the log, by 2 to 3.5"),
        ("undecided", None, "not known"),
    ],
)
def test_the_page_opens_with_the_verdict(verdict, interval, words):
    result = {"verdict": verdict, "interval": interval, "evaluated_by": "env"}
    assert words in OfflineJob.reporter.answer(result)


def test_only_a_run_with_no_env_calls_its_curve_an_estimate(run):
    captions = [figures(rows_of(run(SMALL | changes)))[0].caption for changes in ({}, {"env": None})]
    assert ["estimate" in caption for caption in captions] == [False, True]


def test_a_comparison_groups_seeds(run):
    folders = [folder_of(run(SMALL, {"seed": seed})) for seed in (1, 2)]
    assert [len(group["runs"]) for group in manyarms.compare(folders)["groups"]] == [2]


def test_a_time_limit_that_was_logged_as_terminal_gives_no_better():
    def balance(observations):
        return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)

    log = record(SequentialEnv.load("CartPole-v1", Path(), {}, 20), 400, balance, 0, 0)
    log = replace(log, terminals=log.timeouts, timeouts=log.terminals)
    settings = TrainingSettings(job="offline", evaluation={"confirm_episodes": 2})
    evaluator = EnvEvaluator(SequentialEnv.load("CartPole-v1", Path()), log, settings)
    assert evaluator.compare(SimpleNamespace(act=balance), np.full(30, 200.0)).verdict == "undecided"
