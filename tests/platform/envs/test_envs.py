import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from manyarms.envs import LinearBanditEnv, ParametricBanditEnv, TableBanditEnv, WheelBanditEnv


def table(**options):
    return TableBanditEnv(np.arange(12.0).reshape(12, 1), np.arange(12) % 3, **options)


ENVS = {
    "table": table,
    "linear": lambda: gymnasium.make("manyarms/Linear-v0", noise=0),
    "parametric": lambda: gymnasium.make("manyarms/Parametric-v0", noise=0),
    "with a user": lambda: ParametricBanditEnv(user_features=3, noise=0),
    "wheel": lambda: gymnasium.make("manyarms/Wheel-v0", noise=0),
}


def rows(env, count, seed):
    return [int(env.reset(seed=seed if step == 0 else None)[0][0]) for step in range(count)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ENVS)
def test_gymnasiums_checker_passes(name):
    check_env(ENVS[name](), skip_render_check=True)


@pytest.mark.parametrize("name", ENVS)
def test_regret_is_the_gap_to_the_best_arm(name):
    env = ENVS[name]()
    for seed in range(20):
        outcomes = []
        for arm in range(env.action_space.n):
            env.reset(seed=seed)
            outcomes.append(env.step(arm))
        best = max(outcome[1] for outcome in outcomes)
        assert [o[4]["regret"] for o in outcomes] == pytest.approx([best - o[1] for o in outcomes])


def test_a_table_is_reshuffled_for_every_pass():
    seen = rows(table(), 24, seed=0)
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]
    assert rows(table(), 12, seed=1) != seen[:12]


def test_shards_share_out_each_pass():
    shards = [rows(table(shard=(index, 2)), 12, seed=0) for index in range(2)]
    assert [row for pair in zip(*shards, strict=True) for row in pair] == rows(table(), 24, seed=0)


def test_the_wheel_pays_outside_its_radius_by_quadrant():
    env = WheelBanditEnv(delta=0.7, noise=0)
    rich = 0
    for seed in range(1000):
        x, y, _ = env.reset(seed=seed)[0]
        arm = {(True, True): 1, (False, True): 2, (False, False): 3, (True, False): 4}[x > 0, y > 0]
        reward = env.step(arm)[1]
        assert reward == (50 if np.hypot(x, y) > 0.7 else 1)
        rich += reward == 50
    assert rich / 1000 == pytest.approx(1 - 0.7**2, abs=0.05)


@pytest.mark.parametrize("arm", [-1, 10])
def test_an_unknown_arm_is_refused(arm):
    env = LinearBanditEnv()
    env.reset()
    with pytest.raises(ValueError, match="Unknown arm"):
        env.step(arm)
