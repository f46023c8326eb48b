from pathlib import Path

import gymnasium
import numpy as np
import pytest

from manyarms import InputError, RunError
from manyarms.envs import sequential
from manyarms.envs.sequential import SequentialEnv, episode_seeds

UNLIMITED = "gymnasium.envs.classic_control:CartPoleEnv"


def balance(observations):
    return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


def test_episodes_side_by_side_earn_what_they_do_alone():
    seeds = episode_seeds(3, 0, 70)
    alone = []
    env = gymnasium.make("CartPole-v1")
    for seed in seeds:
        (observation, _) = env.reset(seed=seed)
        steps = 0
        ended = False
        while not ended:
            observation, _, ended, _, _ = env.step(lean(observation[None])[0])
            steps += 1
        alone.append(steps)
    assert SequentialEnv.load("CartPole-v1", Path()).play(lean, seeds).tolist() == alone
    assert not set(seeds) & set(episode_seeds(3, 1, 70))


@pytest.mark.parametrize(
    ("name", "setting", "limit"), [("CartPole-v1", None, 500), ("CartPole-v1", 600, 600), (UNLIMITED, 90, 90)]
)
def test_the_step_limit_is_the_setting_or_else_the_environments(name, setting, limit):
    env = SequentialEnv.load(name, Path(), step_limit=setting)
    assert (env.step_limit, env.play(balance, [0]).tolist()) == (limit, [limit])


def test_an_endless_episode_is_cut_off(monkeypatch):
    monkeypatch.setattr(sequential, "ENDLESS_STEPS", 120)
    with pytest.warns(UserWarning, match="Set max_episode_steps"):
        assert SequentialEnv.load(UNLIMITED, Path()).play(balance, [0]).tolist() == [120]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Pendulum-v1", "continuous actions"),
        ("FrozenLake-v1", "must be vectors"),
        ("Nope-v0", "registered ID"),
    ],
)
def test_unsuitable_environments_are_refused(name, message):
    with pytest.raises(InputError, match=f"env: .*{message}"):
        SequentialEnv.load(name, Path())


@pytest.mark.parametrize("answer", [[2], [0.5], [0, 1], 0])
def test_impossible_actions_are_refused(answer):
    with pytest.raises(RunError, match="whole number from 0 to 1"):
        SequentialEnv.load("CartPole-v1", Path()).play(lambda _: np.array(answer), [0])
