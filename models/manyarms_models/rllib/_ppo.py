"""RLlib's PPO policy and loss for one-step episodes, with no `Algorithm` and so no running Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch


class OneStepPPO:
    """A small PPO policy whose caller collects the rollouts.

    Episodes are one step long, so an action's advantage is its reward less the rollout's mean.
    """

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        *,
        lr: float,
        clip: float,
        seed: int,
    ) -> None:
        config = (
            PPOConfig()
            .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
            .training(lr=lr, clip_param=clip, kl_coeff=0.0, vf_loss_coeff=0.0, entropy_coeff=0.01)
        )
        config.model |= {"fcnet_hiddens": [32], "fcnet_activation": "relu", "vf_share_layers": True}
        config.exploration_config = {"type": "StochasticSampling"}
        with self.seeded(seed):
            self._policy = PPOTorchPolicy(observation_space, action_space, config.to_dict())
        self._initial_weights = {name: array.copy() for name, array in self._policy.get_weights().items()}

    @staticmethod
    @contextmanager
    def seeded(seed: int) -> Iterator[None]:
        """Seed torch for the block, and use one thread, since more do not help so small a network."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed % 2**63)
                yield
        finally:
            torch.set_num_threads(threads)

    def reset(self) -> None:
        """Go back to the initial weights, with a fresh optimiser."""
        self._policy.set_weights(self._initial_weights)
        for optimiser in self._policy._optimizers:
            optimiser.state.clear()

    @torch.no_grad()
    def act(self, observation: np.ndarray, count: int) -> np.ndarray:
        """Sample `count` actions for one observation."""
        return self._distribution(np.tile(observation, (count, 1))).sample().numpy()

    def learn(self, observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, epochs: int) -> None:
        """Take `epochs` gradient steps on one rollout."""
        with torch.no_grad():
            distribution = self._distribution(observations)
            logp = distribution.logp(torch.tensor(actions))
        advantages = ((rewards - rewards.mean()) / (rewards.std() or 1.0)).astype(np.float32)
        columns = {
            "obs": observations,
            "actions": actions,
            "advantages": advantages,
            "value_targets": advantages,
            "action_dist_inputs": distribution.inputs.numpy(),
            "action_logp": logp.numpy(),
        }
        for _ in range(epochs):
            self._policy.learn_on_batch(SampleBatch(columns))

    def _distribution(self, observations: np.ndarray) -> Any:
        logits = self._policy.model({"obs": torch.tensor(observations)})[0]
        return self._policy.dist_class(logits, self._policy.model)
