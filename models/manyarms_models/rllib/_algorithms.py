"""LinUCB and LinTS as RLlib algorithms, and reading their checkpoints."""

import json
import pickle
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Self

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.policy.policy import Policy
from ray.rllib.policy.sample_batch import concat_samples
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_AGENT_STEPS_SAMPLED,
    NUM_AGENT_STEPS_TRAINED,
    NUM_ENV_STEPS_SAMPLED,
    NUM_ENV_STEPS_TRAINED,
)

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm, combination_names
from manyarms_models.bandits.linear import (
    DiscreteBandit,
    OnlineLinearRegression,
    ParametricBandit,
    runner_stream,
)
from manyarms_models.rllib._learner import LinearBanditLearner
from manyarms_models.rllib._module import KINDS, LinearBanditModule
from manyarms_models.rllib._policy import LinearBanditPolicy
from manyarms_models.rllib._scoring import LinearScoring

_STREAMS = "random_streams"
_MODULE = "learner_group/learner/rl_module/default_policy"
_POLICY = "policies/default_policy/policy_state.pkl"


class LinearBanditConfig(AlgorithmConfig):
    """Configures a linear bandit that plays greedily. The model is chosen to suit the observation space.

    `training` takes `alpha` and `ridge`, and `train_batch_size` is the number of decisions between
    updates, shared among the env runners. Each runner makes at least one.

    It uses the `TorchModelV2` models. For `LinearBanditModule` and `LinearBanditLearner` in their place, call
    `api_stack(enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)`.

    Args:
        algo_class: The algorithm that `build_algo` builds, if it is a subclass of your own.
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
        checks.one_of("kind", self.kind, KINDS)
        if self.enable_rl_module_and_learner and self.num_learners > 1:
            raise ValueError("A linear bandit has one posterior, so num_learners may be at most 1.")
        OnlineLinearRegression(1, self.alpha, self.ridge)  # refuses bad values before any runner starts

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=LinearBanditModule)

    def get_default_learner_class(self) -> type[LinearBanditLearner]:
        return LinearBanditLearner

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return {"kind": self.kind, "alpha": self.alpha, "lambda_": self.ridge}


class LinUCBConfig(LinearBanditConfig):
    """Configures `LinUCB`, as `LinearBanditConfig` describes.

    Args:
        algo_class: The algorithm that `build_algo` builds, if it is a subclass of your own.
    """

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or LinUCB)
        self.kind = "ucb"


class LinTSConfig(LinearBanditConfig):
    """Configures `LinTS`, as `LinearBanditConfig` describes.

    Args:
        algo_class: The algorithm that `build_algo` builds, if it is a subclass of your own.
    """

    def __init__(self, algo_class: type[Algorithm] | None = None) -> None:
        super().__init__(algo_class or LinTS)
        self.kind = "thompson"


class LinearBandit(Algorithm):
    """A linear bandit on either API stack. Build it from a `LinearBanditConfig`.

    Env runners decide with the latest posterior, and their rows are learnt in the runners' order.
    """

    @classmethod
    def get_default_config(cls) -> LinearBanditConfig:
        return LinearBanditConfig()

    @classmethod
    def get_default_policy_class(cls, config: AlgorithmConfig) -> type[LinearBanditPolicy]:
        return LinearBanditPolicy

    def setup(self, config: AlgorithmConfig) -> None:
        super().setup(config)
        # A policy seeds itself, but a module does not know its runner's index.
        if self.config.enable_rl_module_and_learner:
            for group in filter(None, (self.env_runner_group, self.eval_env_runner_group)):
                group.foreach_env_runner(_seed_module)

    def training_step(self) -> dict[str, Any] | None:
        config = self.config
        if not config.enable_rl_module_and_learner:
            return self.play(max(config.train_batch_size, config.num_env_runners))
        self.play(max(config.total_train_batch_size, config.num_env_runners))
        return None

    def play(self, decisions: int) -> dict[str, Any]:
        """Make some decisions, learn from them, and hand the posterior to the runners.

        Args:
            decisions: The total number of decisions, over all runners.

        Returns:
            The learner's statistics. On the new API stack they go to `metrics` instead, and this is empty.
        """
        if self.config.enable_rl_module_and_learner:
            self._play_with_learner(decisions)
            return {}
        return self._play_with_policy(decisions)

    def _play_with_policy(self, decisions: int) -> dict[str, Any]:
        def sample(runner: Any, left: int) -> list[Any]:
            batches = []
            while left > 0:
                batches.append(runner.sample())
                left -= batches[-1].env_steps()
            return batches

        shares = self._share_out(decisions, sample)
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
            self.env_runner_group.sync_weights(timeout_seconds=None)
        return results

    def _play_with_learner(self, decisions: int) -> None:
        shares = self._share_out(
            decisions, lambda runner, steps: (runner.sample(num_timesteps=steps), runner.get_metrics())
        )
        self.metrics.aggregate([metrics for _, metrics in shares], key=ENV_RUNNER_RESULTS)
        if episodes := [episode for share, _ in shares for episode in share]:
            self.metrics.aggregate(self.learner_group.update(episodes=episodes), key=LEARNER_RESULTS)
            self._sync_modules()

    def _share_out(self, decisions: int, sample: Callable[[Any, int], Any]) -> list[Any]:
        runners = max(1, self.config.num_env_runners)
        return self.env_runner_group.foreach_env_runner(
            lambda runner: sample(runner, len(range(max(0, runner.worker_index - 1), decisions, runners))),
            local_env_runner=not self.config.num_env_runners,
        )

    def _sync_modules(self) -> None:
        """Send the learner's posterior to every env runner, and wait until each has it.

        On the new API stack, RLlib's `sync_weights` does not wait, and skips a runner that is busy.
        """
        posterior = self.learner_group.get_weights()[DEFAULT_MODULE_ID]
        self.env_runner_group.foreach_env_runner(lambda runner: runner.module.set_state(posterior))

    # Random streams stay out of the weights, which every runner shares, so checkpoints gather them here.
    # The old API stack stores with the first pair of methods, and the new one with the second.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _STREAMS: self._get_streams()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_streams(state.get(_STREAMS, {}))

    def get_state(self, components: Any = None, *, not_components: Any = None, **options: Any) -> Any:
        state = super().get_state(components, not_components=not_components, **options)
        if self._check_component(_STREAMS, components, not_components):
            state[_STREAMS] = json.dumps(list(self._get_streams().items()))  # msgpack has no 128-bit numbers
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._set_streams(dict(json.loads(state.get(_STREAMS, "[]"))))
        self._sync_modules()

    def _get_streams(self) -> dict[int, Any]:
        return dict(self.env_runner_group.foreach_env_runner(lambda r: (r.worker_index, _stream(r).state)))

    def _set_streams(self, streams: dict[int, Any]) -> None:
        def restore(runner: Any) -> None:
            if runner.worker_index in streams:
                _stream(runner).state = streams[runner.worker_index]

        self.env_runner_group.foreach_env_runner(restore)


class LinUCB(LinearBandit):
    """Plays the arm with the highest upper confidence bound. Tune knows it by this name."""

    @classmethod
    def get_default_config(cls) -> LinUCBConfig:
        return LinUCBConfig()


class LinTS(LinearBandit):
    """Plays the best arm under a draw from the posterior. Tune knows it by this name."""

    @classmethod
    def get_default_config(cls) -> LinTSConfig:
        return LinTSConfig()


# Unlike `tune.register_trainable`, this registration holds for every Ray cluster that the process uses.
ALGORITHMS["LinUCB"] = lambda: (LinUCB, LinUCBConfig())
ALGORITHMS["LinTS"] = lambda: (LinTS, LinTSConfig())


def load_bandit(
    checkpoint: Any, *, arms: Iterable[Arm] | None = None, epsilon: float = 0.0, seed: int | None = None
) -> DiscreteBandit | ParametricBandit:
    """Read a checkpoint of `LinUCB`, `LinTS` or `LinearBandit`, of either API stack. It does not start Ray.

    RLlib's checkpoints are pickles, so read only those that you trust.

    Args:
        checkpoint: Its folder, or what `Algorithm.save` gave, or a Tune result or its `checkpoint`.
        arms: Names for the arms. By default they are numbered, and combinations are named like `"1,2"`.
        epsilon: The bandit's exploration floor.
        seed: Seeds its choices.

    Returns:
        A bandit on the CPU, with the algorithm's posterior, kind, α and ridge. For an observation with
        candidates, it takes `BanditShape.of(observation_space, action_space).features_of(observation)`,
        and its `rank` gives a slate.

    Raises:
        ValueError: If it is no such checkpoint, or `arms` does not fit it.
    """
    checkpoint = getattr(checkpoint, "checkpoint", checkpoint)
    if hasattr(checkpoint, "as_directory"):
        with checkpoint.as_directory() as folder:
            model = _read_model(Path(folder))
    elif isinstance(checkpoint, str | PathLike):
        model = _read_model(Path(checkpoint))
    else:
        raise ValueError(f"The checkpoint is {checkpoint!r}; give its folder.")
    shape = model.shape
    options: dict[str, Any] = {
        "kind": model.kind,
        "alpha": model.regression.alpha,
        "ridge": model.regression.lambda_,
        "epsilon": epsilon,
        "seed": seed,
    }
    bandit: DiscreteBandit | ParametricBandit
    if shape.parametric:
        if arms is not None:
            raise ValueError("The checkpoint ranks candidates, which have no names. Leave out arms.")
        bandit = ParametricBandit(shape.features, **options)
    else:
        unnamed = combination_names(map(range, shape.action_sizes)) if shape.action_sizes else shape.arms
        bandit = DiscreteBandit(unnamed if arms is None else arms, shape.features, **options)
        if len(bandit.arms) != shape.arms:
            raise ValueError(f"The checkpoint has {shape.arms} arms, but arms names {len(bandit.arms)}.")
    bandit.set_posterior(model.regression.get_arrays())
    return bandit


def _read_model(folder: Path) -> LinearScoring:
    model = None
    if (folder / _MODULE).is_dir():
        model = RLModule.from_checkpoint((folder / _MODULE).resolve())
    elif (folder / _POLICY).is_file():
        state = pickle.loads((folder / _POLICY).read_bytes())
        state["policy_spec"]["config"]["num_gpus"] = 0
        model = Policy.from_state(state).model
    if not isinstance(model, LinearScoring):
        raise ValueError(f"{folder} holds no checkpoint of LinUCB, LinTS or LinearBandit.")
    return model


def _stream(runner: Any) -> Any:
    model = runner.module if runner.config.enable_rl_module_and_learner else runner.get_policy().model
    return model.regression.rng.bit_generator


def _seed_module(runner: Any) -> None:
    """Give a runner's module its own random stream, or all runners would make the same Thompson draws."""
    seed = runner.module.model_config.get("seed", runner.config.seed)
    runner.module.regression.rng = runner_stream(seed, runner.worker_index)
