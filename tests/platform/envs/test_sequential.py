from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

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


class Spaces(gymnasium.Env):
    """It pays the sum of its action, which must be in its space."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = observations or spaces.Box(0, 1, (2,))
        self.action_space = actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), np.sum(action), True, False, {}


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"actions": spaces.MultiDiscrete([2, 2])}, "must be Discrete"),
        ({"actions": spaces.Discrete(2, start=1)}, "counted from 0"),
        ({"actions": spaces.Discrete(10**12)}, "the limit is 100,000"),
        ({"observations": spaces.Text(5)}, "make no vector"),
        ({"observations": spaces.Discrete(10**12)}, "the limit is 1,000,000"),
    ],
)
def test_unsuitable_environments_are_refused(own, message):
    with pytest.raises(InputError, match=f"env: .*{message}"):
        SequentialEnv.of("it", lambda: Spaces(**own))


def test_categories_are_expanded_as_gymnasium_does():
    parts = spaces.Discrete(3, start=-1), spaces.Box(0, 1, (2, 2)), spaces.MultiDiscrete([2, 4], start=[1, 0])
    space = spaces.Tuple(parts, seed=0)
    env = SequentialEnv.of("it", lambda: Spaces(space))
    samples = [space.sample() for _ in range(20)]
    rows = np.array([np.concatenate([np.ravel(part) for part in sample]) for sample in samples])
    assert env.features == env.categories.features == 13
    assert env.categories.encode(rows).tolist() == [spaces.flatten(space, one).tolist() for one in samples]


def test_continuous_actions_are_clipped_and_reshaped():
    env = SequentialEnv.of("it", lambda: Spaces(actions=spaces.Box(1, 2, (2, 2))))
    assert env.play(lambda _: [[0, 1.5, 1.5, 9]], [0]).tolist() == [6]
    with pytest.raises(RunError, match="must give 4 number"):
        env.play(lambda _: [[1, 1]], [0])


@pytest.mark.parametrize("answer", [[2], [0.5], [0, 1], 0])
def test_impossible_actions_are_refused(answer):
    with pytest.raises(RunError, match="whole number from 0 to 1"):
        SequentialEnv.load("CartPole-v1", Path()).play(lambda _: np.array(answer), [0])
