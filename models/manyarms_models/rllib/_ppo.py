"""Knob engines on RLlib's PPO, over the actions and observations of `KnobEnv`.

They drive RLlib's policy and loss themselves, with no `Algorithm`: a tuner is asked and told, so nothing can
step an environment for it, and no Ray need run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch

from manyarms_models.knobs import Engine, History, KnobSpace, gaussian_ranks
from manyarms_models.knobs._engines import SurrogateEngine
from manyarms_models.knobs._env import Levels

_ROLLOUT = 5
_EPOCHS = 4
_IMAGINED_ROLLOUTS = 10
_IMAGINED_STEPS = 128


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Also on one thread: the network is tiny, and on a busy machine more would only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**63)
            yield
    finally:
        torch.set_num_threads(threads)


class _Learner:
    """Episodes are one step long, so an action's advantage is its reward less the rollout's mean."""

    def __init__(self, levels: Levels, lr: float, clip: float) -> None:
        config = (
            PPOConfig()
            .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
            .training(lr=lr, clip_param=clip, kl_coeff=0.0, vf_loss_coeff=0.0, entropy_coeff=0.01)
        )
        config.model |= {"fcnet_hiddens": [32], "fcnet_activation": "relu", "vf_share_layers": True}
        config.exploration_config = {"type": "StochasticSampling"}
        self._policy = PPOTorchPolicy(levels.observation_space, levels.action_space, config.to_dict())
        self._levels = levels
        self._first_weights = {name: array.copy() for name, array in self._policy.get_weights().items()}

    def forget(self) -> None:
        self._policy.set_weights(self._first_weights)
        for optimiser in self._policy._optimizers:
            optimiser.state.clear()

    def act(self, observation: np.ndarray, count: int) -> np.ndarray:
        with torch.no_grad():
            return self._distribution(np.tile(observation, (count, 1))).sample().numpy()

    def learn(self, observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, epochs: int) -> None:
        with torch.no_grad():
            logits = self._policy.model({"obs": torch.tensor(observations)})[0]
            logp = self._policy.dist_class(logits, self._policy.model).logp(torch.tensor(actions))
        advantages = ((rewards - rewards.mean()) / (rewards.std() or 1.0)).astype(np.float32)
        columns = {
            "obs": observations,
            "actions": actions,
            "advantages": advantages,
            "value_targets": advantages,
        }
        columns |= {"action_dist_inputs": logits.numpy(), "action_logp": logp.numpy()}
        for _ in range(epochs):
            self._policy.learn_on_batch(SampleBatch(columns))

    def _distribution(self, observations: np.ndarray) -> Any:
        logits = self._policy.model({"obs": torch.tensor(observations)})[0]
        return self._policy.dist_class(logits, self._policy.model)


class SurrogatePPO(SurrogateEngine):
    """Before each real trial, a fresh policy plays a thousand imagined ones against the surrogate."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._levels = Levels(space)
        with _seeded(seed):
            self._learner = _Learner(self._levels, lr=0.05, clip=0.5)

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        levels = self._levels
        learner = self._learner
        observation = levels.observations(levels.actions(self._fit(history)[:1]))
        points = []
        bounds = []
        learner.forget()
        with _seeded(int(rng.integers(2**63))):
            for _ in range(_IMAGINED_ROLLOUTS):
                actions = learner.act(observation, _IMAGINED_STEPS)
                points.append(levels.points(actions))
                bounds.append(self._bounds(points[-1]))
                learner.learn(np.tile(observation, (len(actions), 1)), actions, bounds[-1], epochs=1)
        return np.vstack(points)[np.argsort(-np.concatenate(bounds), kind="stable")]


class DirectPPO(Engine):
    """A-Tune's recipe: the policy learns from real trials alone, five at a time. It needs very many."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._levels = Levels(space)
        self._learnt = 0
        with _seeded(seed):
            self._learner = _Learner(self._levels, lr=5e-4, clip=0.3)

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        actions = self._levels.actions(history.points)
        observations = self._levels.observations(np.vstack([np.zeros_like(actions[:1]), actions]))
        with _seeded(int(rng.integers(2**63))):
            # The policy follows from the history, so a restored engine catches up here.
            while (end := self._learnt + _ROLLOUT) <= len(actions):
                rollout = slice(self._learnt, end)
                self._learnt = end
                rewards = gaussian_ranks(history.costs[:end])[rollout]
                self._learner.learn(observations[rollout], actions[rollout], rewards, _EPOCHS)
            return self._levels.points(self._learner.act(observations[-1], 64))
