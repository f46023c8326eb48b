import numpy as np
import pytest
from numpy.testing import assert_equal
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm

from manyarms.envs import LinearBanditEnv, ParametricBanditEnv
from manyarms_models.rllib import DiscreteLinearModelThompsonSampling, LinTSConfig, LinUCBConfig

pytestmark = pytest.mark.usefixtures("ray_cluster")


def regret(algorithm, env):
    observation = env.reset(seed=9)[0]
    total = 0.0
    for _ in range(200):
        total += env.step(algorithm.get_policy().compute_single_action(observation)[0])[4]["regret"]
        observation = env.reset()[0]
    return total / 200


def on_runners(algorithm, read):
    return algorithm.env_runner_group.foreach_env_runner(lambda runner: read(runner.get_policy()))


def stream(policy):
    return policy.model.regression.rng.bit_generator.state["state"]["state"]


def test_remote_runners_learn_share_weights_not_draws_and_restore_exactly(tmp_path):
    options = {"candidates": 5, "features": 3, "user_features": 2}
    config = LinTSConfig().environment(ParametricBanditEnv, env_config=options).env_runners(num_env_runners=2)
    algorithm = config.training(train_batch_size=20, alpha=0.1).debugging(seed=0).build_algo()
    try:
        assert isinstance(algorithm, Algorithm)
        assert len(set(on_runners(algorithm, stream))) == 3
        untrained = regret(algorithm, ParametricBanditEnv(**options))
        results = [algorithm.train() for _ in range(2)]
        assert (
            results[-1]["num_env_steps_sampled"]
            == algorithm.get_policy().get_weights()["counts"].sum()
            == 200
        )
        assert regret(algorithm, ParametricBanditEnv(**options)) < 0.1 * untrained

        weights = algorithm.get_policy().get_weights()
        streams = on_runners(algorithm, stream)
        assert_equal(on_runners(algorithm, lambda policy: policy.get_weights()), [weights] * 3)
        checkpoint = algorithm.save(str(tmp_path / "checkpoint"))
        algorithm.train()
        algorithm.restore(checkpoint)
        assert_equal(on_runners(algorithm, lambda policy: policy.get_weights()), [weights] * 3)
        assert on_runners(algorithm, stream) == streams
    finally:
        algorithm.stop()


@pytest.mark.parametrize("flattened", [False, True])
def test_a_checkpoint_opens_as_a_new_algorithm(tmp_path, flattened):
    config = LinUCBConfig().environment(ParametricBanditEnv).training(ridge=3.0)
    algorithm = config.experimental(_disable_preprocessor_api=not flattened).build_algo()
    algorithm.train()
    algorithm.save(str(tmp_path / "checkpoint"))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    assert_equal(restored.get_policy().get_weights(), algorithm.get_policy().get_weights())
    assert restored.get_policy().get_weights()["inverse"].dtype == np.float64
    assert restored.get_policy().model.regression.lambda_ == 3.0
    assert regret(restored, ParametricBanditEnv()) < 0.1


def test_a_model_of_your_choice_takes_its_own_options():
    model = {"custom_model": DiscreteLinearModelThompsonSampling, "custom_model_config": {"alpha": 2.0}}
    config = LinUCBConfig().environment("manyarms/Linear-v0").training(model=model)
    built = config.build_algo().get_policy().model
    assert (type(built), built.regression.alpha) == (DiscreteLinearModelThompsonSampling, 2.0)


def test_ridge_zero_is_refused_before_anything_starts():
    with pytest.raises(ValueError, match="ridge"):
        LinUCBConfig().training(ridge=0).validate()


def test_it_runs_by_name_under_a_plain_tuner(tmp_path):
    config = LinUCBConfig().environment(LinearBanditEnv).debugging(seed=0)
    results = tune.Tuner(
        "LinUCB",
        param_space=config.training(alpha=tune.grid_search([0.25, 100.0])),
        run_config=tune.RunConfig(stop={"training_iteration": 3}, storage_path=str(tmp_path), verbose=0),
    ).fit()
    returns = {
        result.config["alpha"]: result.metrics["env_runners"]["episode_return_mean"] for result in results
    }
    assert not results.errors
    assert returns[0.25] > returns[100.0] + 0.3
