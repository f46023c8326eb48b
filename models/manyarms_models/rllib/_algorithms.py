"""LinUCB and LinTS as RLlib algorithms."""

from typing import Any, Self

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.sample_batch import concat_samples
from ray.rllib.utils.metrics import (
    NUM_AGENT_STEPS_SAMPLED,
    NUM_AGENT_STEPS_TRAINED,
    NUM_ENV_STEPS_SAMPLED,
    NUM_ENV_STEPS_TRAINED,
)

from manyarms_models import checks
from manyarms_models.linear import OnlineLinearRegression
from manyarms_models.rllib._policy import LinearBanditPolicy


class LinearBanditConfig(AlgorithmConfig):
    """Configures a linear bandit that plays greedily. The model is chosen to suit the observation space.

    `training` takes `alpha` and `ridge`, and `train_batch_size` is the number of decisions between
    updates, shared among the env runners. Each runner makes at least one.
    """

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or LinearBandit)
        self.kind = "greedy"
        self.alpha = 0.25
        self.ridge = 1.0
        self.enable_rl_module_and_learner = False
        self.enable_env_runner_and_connector_v2 = False
        self.framework_str = "torch"
        # RLlib's own exploration would sample from a softmax of the scores.
        self.explore = False
        self.exploration_config = {"type": "StochasticSampling"}
        self.num_env_runners = 0
        self.rollout_fragment_length = 1
        self.train_batch_size = 1
        self.min_sample_timesteps_per_iteration = 100
        self.simple_optimizer = True
        self._disable_preprocessor_api = True

    def training(self, *, alpha: Any = None, ridge: Any = None, **options: Any) -> Self:
        super().training(**options)
        self.alpha = self.alpha if alpha is None else alpha
        self.ridge = self.ridge if ridge is None else ridge
        return self

    def validate(self) -> None:
        super().validate()
        checks.one_of("kind", self.kind, ("ucb", "thompson", "greedy"))
        OnlineLinearRegression(1, self.alpha, self.ridge)  # refuses bad values before any runner starts


class LinUCBConfig(LinearBanditConfig):
    """Configures `LinUCB`."""

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or LinUCB)
        self.kind = "ucb"


class LinTSConfig(LinearBanditConfig):
    """Configures `LinTS`."""

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or LinTS)
        self.kind = "thompson"


class LinearBandit(Algorithm):
    """Env runners decide with the latest posterior; the local policy learns their rows in runner order."""

    @classmethod
    def get_default_config(cls) -> LinearBanditConfig:
        return LinearBanditConfig()

    @classmethod
    def get_default_policy_class(cls, config: AlgorithmConfig) -> type[LinearBanditPolicy]:
        return LinearBanditPolicy

    def training_step(self) -> dict[str, Any]:
        return self.play(max(self.config.train_batch_size, self.config.num_env_runners))

    def play(self, decisions: int) -> dict[str, Any]:
        """Make that many decisions, learn from them, and hand the posterior to the runners."""
        runners = max(1, self.config.num_env_runners)

        def sample_share(runner: Any) -> list[Any]:
            batches = []
            left = len(range(max(0, runner.worker_index - 1), decisions, runners))
            while left > 0:
                batches.append(runner.sample())
                left -= batches[-1].env_steps()
            return batches

        group = self.env_runner_group
        shares = group.foreach_env_runner(sample_share, local_env_runner=not self.config.num_env_runners)
        if not any(shares):  # RLlib restarts lost runners before the next iteration
            return {}
        batch = concat_samples([fragment for share in shares for fragment in share])
        results = self.env_runner.learn_on_batch(batch)
        for counter in (
            NUM_ENV_STEPS_SAMPLED,
            NUM_AGENT_STEPS_SAMPLED,
            NUM_ENV_STEPS_TRAINED,
            NUM_AGENT_STEPS_TRAINED,
        ):
            self._counters[counter] += batch.env_steps()
        if self.config.num_env_runners:
            group.sync_weights(timeout_seconds=None)
        return results

    # Random streams stay out of the weights, which every runner shares, so checkpoints gather them here.

    def __getstate__(self) -> dict[str, Any]:
        streams = self.env_runner_group.foreach_env_runner(lambda r: (r.worker_index, _stream(r).state))
        return {**super().__getstate__(), "random_streams": dict(streams)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        streams = state.get("random_streams", {})

        def restore(runner: Any) -> None:
            if runner.worker_index in streams:
                _stream(runner).state = streams[runner.worker_index]

        self.env_runner_group.foreach_env_runner(restore)


class LinUCB(LinearBandit):
    """Plays the arm with the highest upper confidence bound."""

    @classmethod
    def get_default_config(cls) -> LinUCBConfig:
        return LinUCBConfig()


class LinTS(LinearBandit):
    """Plays the best arm under a draw from the posterior."""

    @classmethod
    def get_default_config(cls) -> LinTSConfig:
        return LinTSConfig()


def _stream(runner: Any) -> Any:
    return runner.get_policy().model.regression.rng.bit_generator
