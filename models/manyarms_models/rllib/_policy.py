"""The RLlib policy that plays a linear model's best score and learns by regression."""

from typing import Any

import numpy as np
from ray.rllib.models.modelv2 import restore_original_dimensions
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2

from manyarms_models.bandits.linear import runner_stream
from manyarms_models.linear import BanditShape
from manyarms_models.rllib import _models

_MODELS = {
    "greedy": (_models.DiscreteLinearModel, _models.ParametricLinearModel),
    "ucb": (_models.DiscreteLinearModelUCB, _models.ParametricLinearModelUCB),
    "thompson": (_models.DiscreteLinearModelThompsonSampling, _models.ParametricLinearModelThompsonSampling),
}

Actions = tuple[np.ndarray, list[Any], dict[str, Any]]


class LinearBanditPolicy(TorchPolicyV2):
    """A policy that bypasses RLlib's tensor conversion, which would round float64 to float32."""

    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        shape = BanditShape.of(getattr(observation_space, "original_space", observation_space), action_space)
        model = dict(config["model"])
        model["custom_model"] = model.get("custom_model") or _MODELS[config["kind"]][shape.parametric]
        options = {"alpha": config["alpha"], "lambda_": config["ridge"]}
        model["custom_model_config"] = options | (model.get("custom_model_config") or {})
        super().__init__(observation_space, action_space, {**config, "model": model})
        # Each env runner needs a stream of its own, or all would make the same Thompson draws.
        seed = model["custom_model_config"].get("seed", config.get("seed"))
        self.model.regression.rng = runner_stream(seed, config.get("worker_index", 0))

    def optimizer(self) -> list[Any]:
        return []

    def compute_actions_from_input_dict(self, input_dict: Any, *_: Any, **__: Any) -> Actions:
        return self.compute_actions(input_dict[SampleBatch.OBS])

    def compute_actions(self, obs_batch: Any, *_: Any, **__: Any) -> Actions:
        """Play the best score. The scores include all the exploration, so `explore` has no effect."""
        scores, _state = self.model.forward({SampleBatch.OBS: self._structured(obs_batch)}, [], None)
        self.global_timestep += len(scores)
        return self.model.best_actions(scores), [], {}

    def learn_on_batch(self, samples: SampleBatch) -> dict[str, Any]:
        observations = self._structured(samples[SampleBatch.OBS])
        self.model.partial_fit(observations, samples[SampleBatch.REWARDS], samples[SampleBatch.ACTIONS])
        return {"learner_stats": {"mean_reward": float(np.mean(samples[SampleBatch.REWARDS]))}}

    def get_weights(self) -> dict[str, np.ndarray]:
        return self.model.regression.get_arrays()

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        self.model.regression.set_arrays(weights)

    def _structured(self, observations: Any) -> Any:
        if isinstance(observations, dict):
            return observations
        if isinstance(observations[0], dict):
            return self.model.shape.batch_of(observations)
        return restore_original_dimensions(np.asarray(observations), self.observation_space, "numpy")
