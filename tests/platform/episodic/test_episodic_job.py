import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import manyarms
from manyarms import InputError, RunError
from manyarms.core.state_file import read_state, write_state
from manyarms.core.threads import limited_threads
from manyarms.distributed.actors import ActorPool
from manyarms.envs.sequential import SequentialEnv, episode_seeds
from manyarms.episodic.job import EpisodicJob
from manyarms.episodic.settings import EpisodicSettings
from tests.reading import read_page
from tests.support import EPISODIC, crash, folder_of, lacks_cuda, needs_cuda, reproducible, rows_of

ENV = """
import gymnasium, numpy as np
from gymnasium.spaces import Box, Discrete

class Walk(gymnasium.Env):
    '''It never ends, reuses its array, counts across episodes and draws from numpy's global generator.'''
    observation_space, action_space = Box(-np.inf, np.inf, (2,), np.float64), Discrete(3)

    def __init__(self, fault=None):
        self.fault, self.x, self.steps = fault, np.zeros(2), 0
        self.rng = {"unseeded": np.random.default_rng(), "own seed": np.random.default_rng(0)}.get(
            fault, np.random
        )

    def reset(self, *, seed=None, options=None):
        self.x[:] = self.rng.normal(size=2)
        return self.x, {}

    def step(self, action):
        self.steps += 1
        self.x += [0.3 * (action - 1), 0.1 * self.rng.normal() + 0.01 * self.steps]
        reward = {"reward": np.nan, "rewards": [1, 2]}.get(self.fault, -abs(self.x[0]))
        if self.fault == "late" and self.steps > 60:
            self.x[:] = 1e20
        return self.x * (np.nan if self.fault == "observation" else 1), reward, False, False, {}
"""


def walk(**options):
    Path("walk.py").write_text(ENV)
    return EPISODIC | {"env": "walk:Walk", "env_options": options, "max_episode_steps": 70}


def final_state(experiment, state=None, rows=np.inf):
    with limited_threads(1), closing(EpisodicJob(EpisodicSettings(**experiment))) as job:
        job.start(state)
        while rows and not job.finished:
            rows -= 1
            job.step()
        return job.get_state()


def test_the_saved_policy_takes_a_state_s_number_as_well_as_its_one_hot_form(run):
    evaluation = {"episodes": 1, "confirm_episodes": 1}
    result = run({"job": "episodic", "env": "FrozenLake-v1", "steps": 500, "evaluation": evaluation})
    policy = manyarms.load(folder_of(result) / "policy.safetensors")
    assert_equal(policy.q_values([0, 4, 9]), policy.q_values(np.eye(16)[[0, 4, 9]]))
    assert policy.act(4) == policy.act(np.eye(16)[4])
    with pytest.raises(ValueError, match="16, which is none of the environment's categories"):
        policy.act(16)


def test_it_learns_cartpole_and_saves_the_policy_that_it_confirmed(run):
    evaluation = {"every": 1000, "episodes": 2, "confirm_episodes": 4}
    result = run({"job": "episodic", "env": "CartPole-v1", "steps": 2000, "evaluation": evaluation})
    rows = rows_of(result)
    policy = manyarms.load(folder_of(result) / "policy.safetensors")
    assert result["confirmed_reward"] > 120  # random play earns 22
    assert (
        f"{result['confirmed_reward']:.4g} on 4 fresh" in read_page(folder_of(result) / "report.html").answer
    )
    assert result["best_reward"] == max(row["reward"] for row in rows)
    env = SequentialEnv.load("CartPole-v1", Path())
    assert env.play(policy.act, episode_seeds(0, 0, 4)).mean() == result["confirmed_reward"]
    assert env.play(policy.act, episode_seeds(0, result["best_step"], 2)).mean() == result["best_reward"]


def test_it_finds_the_goal_of_mountain_car_which_random_play_never_does(run):
    evaluation = {"every": 5000, "episodes": 2, "confirm_episodes": 2}
    result = run({"job": "episodic", "env": "MountainCar-v0", "steps": 5000, "evaluation": evaluation})
    assert result["best_reward"] > -190


def test_a_killed_run_resumes_to_the_same_result_and_policy(run):
    result = run(EPISODIC)
    assert reproducible(manyarms.resume(crash(EPISODIC, "out"))) == reproducible(result)
    assert Path("out/policy.safetensors").read_bytes() == Path("run-0/policy.safetensors").read_bytes()


@pytest.mark.parametrize("rows", [1, 2, 4], ids=["warming up", "in a third segment", "after evictions"])
def test_a_state_from_the_middle_of_an_episode_goes_on_bit_for_bit(rows):
    experiment = walk() | {"steps": 150, "evaluation": {"every": 30, "episodes": 1}}
    state = final_state(experiment, rows=rows)
    assert len(state["training"]["episode"]["segments"]) > 0
    write_state(Path("state"), "test", state)
    assert_equal(final_state(experiment, read_state(Path("state"))[1]), final_state(experiment))


def test_evaluation_changes_nothing_in_training():
    seldom = EPISODIC | {"evaluation": {"every": 250, "episodes": 1}}
    assert_equal(*(final_state(experiment)["training"]["learner"] for experiment in (EPISODIC, seldom)))


def test_workers_share_the_evaluations_and_change_nothing(monkeypatch):
    alone = final_state(EPISODIC, rows=2)
    monkeypatch.setattr(
        ActorPool, "of_workers", lambda build, needs, name: ActorPool(build, needs.workers, None, name)
    )
    assert_equal(final_state(EPISODIC | {"workers": 3}, rows=2), alone)


def test_numbered_states_are_one_hot():
    state = final_state(EPISODIC | {"env": "FrozenLake-v1"}, rows=1)
    assert state["best"]["policy"]["sizes"][0] == 16


def test_a_comparison_groups_seeds(run):
    folders = [folder_of(run(EPISODIC, {"seed": seed, "steps": 50})) for seed in (1, 2)]
    assert [len(group["runs"]) for group in manyarms.compare(folders)["groups"]] == [2]


def test_the_seed_reaches_the_learner():
    first, second = (final_state(EPISODIC | {"seed": seed}, rows=1)["latest"] for seed in (1, 2))
    assert first["loss"] != second["loss"]


@pytest.mark.parametrize("fault", [None, "unseeded", "own seed"])
def test_an_environment_whose_copies_all_start_alike_is_warned_of(fault, recwarn):
    EpisodicJob(EpisodicSettings(**walk(fault=fault)))
    assert any("all will start alike" in str(warning.message) for warning in recwarn) == (fault == "own seed")


def test_an_environment_that_never_repeats_still_resumes():
    experiment = walk(fault="unseeded")
    state = final_state(experiment, rows=2)
    with pytest.warns(UserWarning, match="does not repeat"):
        assert final_state(experiment, state)["latest"]["step"] == 250


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_options.fault": "reward"}, "gave the reward nan"),
        ({"env_options.fault": "rewards"}, "one finite number"),
        ({"env_options.fault": "observation"}, r"gave the observation \[nan nan\]"),
        ({"env_options.fault": "late"}, r"gave the observation \[1.0*\d*e\+20"),
        ({"train.lr": 1e30}, "diverged at step .* Lower train.lr"),
        ({"train.memory_lr": 1e30}, "diverged at step"),
    ],
)
def test_nonsense_stops_the_run(run, changes, message):
    with pytest.raises(RunError, match=message):
        run(walk(), changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "Pendulum-v1"}, "continuous actions"),
        ({"steps": 39}, "steps: nothing is learnt before step 40"),
        ({"memory.capacity": 4}, "memory.capacity: it must be at least neighbours"),
        ({"memory.capacity": 10**12}, "memory: .* Lower the capacity"),
        ({"train.replay": 10**12}, "train.replay: .* Lower its capacity"),
        ({"encoder.hidden": [10**6, 10**6]}, "encoder.hidden: .*weights"),
        ({"train.batch_size": 16_000, "memory": {"neighbours": 4000}}, "train.batch_size: .*GiB"),
        ({"memory.index": "faiss"}, r"manyarms\[faiss\]"),
        ({"memory.index": "faiss", "device": "cuda"}, "faiss works on the CPU"),
        ({"memory.neighbors": 3}, "Did you mean neighbours"),
        pytest.param({"device": "cuda"}, "no such GPU", marks=lacks_cuda),
    ],
)
def test_what_cannot_run_is_refused_before_anything_starts(run, monkeypatch, changes, message):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(InputError, match=message):
        run(EPISODIC, changes)
    assert not Path("run-0").exists()


@pytest.mark.slow
@needs_cuda
def test_it_learns_on_a_gpu(run):
    assert (
        run({"job": "episodic", "env": "CartPole-v1", "steps": 2000, "device": "cuda"})["best_reward"] > 120
    )
