"""Built-in environments played in blocks, and action spaces other than `Discrete`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

import manyarms
from manyarms.envs import BanditEnv, LinearBanditEnv, ParametricBanditEnv, TableBanditEnv, WheelBanditEnv
from manyarms.envs.making import flattened


class Coin(BanditEnv):
    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,), np.float64), 2, noise=0.5)

    def draw(self):
        side = self.np_random.random(1)
        return side, np.append(side, 1 - side)


@pytest.mark.parametrize(
    "make",
    [
        LinearBanditEnv,
        lambda: LinearBanditEnv(noise=0),
        lambda: ParametricBanditEnv(3, 2, user_features=2),
        lambda: ParametricBanditEnv(3, 2, noise=0),
        WheelBanditEnv,
        lambda: WheelBanditEnv(noise=0, bias=False),
        lambda: TableBanditEnv(np.arange(14.0).reshape(7, 2), np.arange(7) % 3, shard=(1, 3)),
        lambda: TableBanditEnv(np.eye(2), np.arange(2), shard=(3, 5)),
        Coin,
    ],
)
def test_a_rollout_is_so_many_steps(make):
    stepped, rolled = make(), make()
    observation, _ = stepped.reset(seed=3)
    rolled.reset(seed=3)
    for steps in (1, 20, 5):
        rollout = rolled.rollout(steps)
        arms = np.arange(steps) % 2
        for step, outcome in enumerate(zip(*rollout.outcomes(arms), strict=True)):
            seen = rollout.observations
            assert_equal(
                {k: v[step] for k, v in seen.items()} if isinstance(seen, dict) else seen[step], observation
            )
            _, reward, _, _, info = stepped.step(arms[step])
            assert (reward, info["regret"]) == outcome
            observation, _ = stepped.reset()
    assert_equal(rolled.get_state(), stepped.get_state())


class Page(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (1,), np.float64)

    def __init__(self, space=None):
        self.action_space = space or spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1), {}

    def step(self, action):
        return np.ones(1), float(tuple(action) == (1, 2)), True, False, {}


@pytest.mark.parametrize(
    ("space", "count", "last"),
    [
        (spaces.Discrete(3, start=-1), 3, 1),
        (spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]), 6, "2,2"),
        (spaces.MultiBinary(3), 8, "1,1,1"),
        (
            spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.MultiBinary(1), spaces.Discrete(3)])),
            12,
            "1,1,2",
        ),
    ],
)
def test_each_action_of_a_finite_space_is_one_arm(space, count, last):
    env = flattened(Page(space))
    actions = [env.action(arm) for arm in range(env.action_space.n)]
    assert all(map(space.contains, actions))
    assert (len(set(map(repr, actions))), len(env.arms), env.arms[-1]) == (count, count, last)


def test_a_job_finds_the_best_combination_and_names_it(run):
    gymnasium.register("Page-v0", Page)
    result = run({"job": "bandit", "data": {"env": "Page-v0"}, "steps": 200})
    assert result["pulls"]["1,2"] > 150
    assert manyarms.load("run-0/policy.safetensors").choose([1.0]) == "1,2"


def test_too_many_combinations_are_refused():
    with pytest.raises(ValueError, match="1,073,741,824 combinations"):
        flattened(Page(spaces.MultiBinary(30)))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("Parametric", {"candidates": 10**9}),
        ("Parametric", {"features": 10**5, "user_features": 10**5}),
        ("Linear", {"arms": 5 * 10**8, "features": 1}),
    ],
)
def test_a_problem_that_would_fill_the_memory_is_refused(env, options):
    with pytest.raises(manyarms.InputError, match="at most"):
        manyarms.check({"job": "bandit", "data": {"env": f"manyarms/{env}-v0", "options": options}})
