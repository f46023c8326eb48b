"""The same algorithms on RLlib's old and new API stacks."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from numpy.testing import assert_allclose, assert_equal
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.examples.envs.classes.multi_agent.bandit_envs_recommender_system import ParametricRecSys
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import get_trainable_cls

import manyarms
from manyarms.envs import LinearBanditEnv, ParametricBanditEnv
from manyarms_models.linear import cross_features
from manyarms_models.rllib import LinTS, LinTSConfig, LinUCBConfig, load_bandit

pytestmark = pytest.mark.usefixtures("ray_cluster")

STACKS = pytest.mark.parametrize("new", [False, True], ids=["old", "new"])


class Page(gymnasium.Env):
    observation_space = Box(0, 1, (1,), np.float64)
    action_space = MultiDiscrete([2, 3])

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        return np.ones(1), {}

    def step(self, action):
        return np.ones(1), float(tuple(action) == (1, 0)), True, False, {}


def on_stack(config, new):
    config = config.api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    return config.debugging(seed=0)


def regression_of(runner):
    return (runner.module if hasattr(runner, "module") else runner.get_policy().model).regression


def posterior(algorithm):
    return regression_of(algorithm.env_runner).get_arrays()


def on_runners(algorithm):
    def read(runner):
        regression = runner.module.regression
        return regression.get_arrays(), regression.rng.bit_generator.state["state"]["state"]

    return tuple(zip(*algorithm.env_runner_group.foreach_env_runner(read), strict=True))


@pytest.mark.parametrize("env", [LinearBanditEnv(), ParametricBanditEnv(5, 3, 2)], ids=["arms", "candidates"])
def test_both_stacks_learn_the_same_posterior_from_the_same_rows(env):
    options = {"candidates": 5, "features": 3, "user_features": 2} if type(env) is ParametricBanditEnv else {}
    config = LinUCBConfig().environment(type(env), env_config=options).training(ridge=2.0)
    old, new = (on_stack(config.copy(), stack).build_algo() for stack in (False, True))
    seen = [env.reset(seed=step)[0] for step in range(41)]
    actions = np.arange(40) % 5
    rewards = np.sin(np.arange(40.0))
    observations = old.get_policy().model.shape.batch_of(seen[:40])
    rows = SampleBatch(rewards=rewards, actions=actions, obs=observations)
    episode = SingleAgentEpisode(
        observations=seen, actions=list(actions), rewards=list(rewards), len_lookback_buffer=0
    )
    for given in ({"batch": rows}, {"episodes": [episode]}):
        old.get_policy().learn_on_batch(rows)
        new.learner_group.update(**given)
        assert_equal(new.learner_group.get_weights()["default_policy"], posterior(old))
    assert posterior(old)["counts"].sum() == 80


@pytest.mark.slow
def test_remote_runners_of_the_new_stack_share_weights_not_draws_and_restore_exactly(tmp_path):
    config = LinTSConfig().environment(LinearBanditEnv).env_runners(num_env_runners=2)
    algorithm = on_stack(config.training(train_batch_size=20), True).build_algo()
    try:
        results = [algorithm.train()["env_runners"] for _ in range(3)]
        assert results[-1]["episode_return_mean"] > results[0]["episode_return_mean"] + 0.1
        weights, streams = on_runners(algorithm)
        assert results[-1]["num_env_steps_sampled_lifetime"] == weights[0]["counts"].sum() == 300
        assert_equal(weights, [weights[0]] * 3)
        assert len(set(streams)) == 3
        checkpoint = algorithm.save(str(tmp_path / "checkpoint"))
        algorithm.train()
        algorithm.restore(checkpoint)
        assert_equal(on_runners(algorithm), (weights, streams))
    finally:
        algorithm.stop()


@STACKS
def test_a_checkpoint_opens_as_an_algorithm_and_as_a_bandit_that_goes_live(new, tmp_path):
    config = LinTSConfig().environment(Page).training(alpha=0.5, ridge=2.0, train_batch_size=5)
    algorithm = on_stack(config, new).build_algo()
    algorithm.train()
    saved = algorithm.save(str(tmp_path / "checkpoint"))
    assert_equal(posterior(Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))), posterior(algorithm))

    bandit = load_bandit(saved)
    assert (bandit.kind, bandit.alpha, bandit.ridge) == ("thompson", 0.5, 2.0)
    assert_equal(bandit.get_posterior(), posterior(algorithm))
    assert bandit.arms[bandit.pulls.argmax()] == bandit.arms[bandit.expected_rewards([1]).argmax()] == "1,0"
    with manyarms.LiveBandit("live.sqlite", load_bandit("checkpoint", arms=list("abcdef"), seed=0)) as live:
        assert live.decide([1.0]).arm == "d"
    with pytest.raises(ValueError, match="has 6 arms"):
        load_bandit(saved, arms=["a"])


@STACKS
@pytest.mark.parametrize("slate", [1, 2])
def test_it_plays_rllibs_recommender_and_its_checkpoint_ranks(new, slate, tmp_path):
    options = {"embedding_size": 2, "num_docs_to_select_from": 12, "slate_size": slate}
    name = f"recommender-{slate}"
    tune.register_env(name, lambda _: ParametricRecSys(**options))
    config = LinUCBConfig().environment(name).training(alpha=20.0, train_batch_size=50)
    algorithm = on_stack(config, new).reporting(min_sample_timesteps_per_iteration=200).build_algo()
    algorithm.train()
    bandit = load_bandit(algorithm.save(str(tmp_path / "checkpoint")))
    assert isinstance(bandit, manyarms.ParametricBandit)
    assert_equal(bandit.get_posterior(), posterior(algorithm))

    model = algorithm.get_module() if new else algorithm.get_policy().model
    observation = ParametricRecSys(**options).reset()[0]
    items = cross_features([[*observation["doc"][str(row)], 1] for row in range(12)], observation["user"])
    assert_allclose(model.predict(observation)[0], bandit.expected_rewards(items))
    bounds = model.predict(observation, use_ucb=True)
    assert model.best_actions(bounds).tolist() == [bandit.rank(items, slate)]
    assert bandit.regression.precision[2, 2] == 1 + 200 * slate**2  # each row sums its slate's constants


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(ValueError, match="num_learners may be at most 1"):
        on_stack(LinUCBConfig().environment(Page).learners(num_learners=2), True).validate()
    with pytest.raises(ValueError, match="holds no checkpoint"):
        load_bandit(tmp_path)


@pytest.mark.slow
def test_the_new_stack_runs_by_name_under_a_tuner(tmp_path):
    assert get_trainable_cls("LinTS") is LinTS
    config = on_stack(LinTSConfig().environment(LinearBanditEnv).training(train_batch_size=10), True)
    run_config = tune.RunConfig(
        stop={"training_iteration": 2},
        storage_path=str(tmp_path),
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    )
    (result,) = tune.Tuner("LinTS", param_space=config.to_dict(), run_config=run_config).fit()
    assert load_bandit(result).pulls.sum() == 200
