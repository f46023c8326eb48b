"""The PPO engines, over the actions and observations of `KnobEnv`."""

from importlib import import_module
from typing import Any

import numpy as np

from manyarms_models.knobs._engines import Engine, History, SurrogateEngine
from manyarms_models.knobs._env import Levels
from manyarms_models.knobs._space import KnobSpace
from manyarms_models.knobs._surrogate import gaussian_ranks

_ROLLOUT = 5
_EPOCHS = 4
_SIMULATED_ROLLOUTS = 10
_SIMULATED_STEPS = 128


def _policy(levels: Levels, **options: float) -> Any:
    ppo = import_module("manyarms_models.rllib._ppo")  # an optional backend: the other engines need no Ray
    return ppo.OneStepPPO(levels.observation_space, levels.action_space, **options)


class SurrogatePPO(SurrogateEngine):
    """Before each real trial, a fresh policy is trained on simulated ones, rewarded by the surrogate."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._levels = Levels(space)
        self._policy = _policy(self._levels, lr=0.05, clip=0.5, seed=seed)

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        levels = self._levels
        acquisition, best = self._fit(history)
        observation = levels.observations(levels.actions(best[:1]))
        observations = np.tile(observation, (_SIMULATED_STEPS, 1))
        points = []
        worth = []
        self._policy.reset()
        with self._policy.seeded(int(rng.integers(2**63))):
            for _ in range(_SIMULATED_ROLLOUTS):
                actions = self._policy.act(observation, _SIMULATED_STEPS)
                points.append(levels.points(actions))
                worth.append(acquisition(points[-1]))
                self._policy.learn(observations, actions, gaussian_ranks(-worth[-1]), epochs=1)
        return np.vstack(points)[np.argsort(-np.concatenate(worth), kind="stable")]


class DirectPPO(Engine):
    """A-Tune's recipe: the policy learns from real trials alone, five at a time. It needs very many."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._levels = Levels(space)
        self._policy = _policy(self._levels, lr=5e-4, clip=0.3, seed=seed)
        self._learnt = 0

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        actions = self._levels.actions(history.points)
        observations = self._levels.observations(np.vstack([np.zeros_like(actions[:1]), actions]))
        with self._policy.seeded(int(rng.integers(2**63))):
            # The policy follows from the history, so a restored engine catches up here.
            while (end := self._learnt + _ROLLOUT) <= len(actions):
                rollout = slice(self._learnt, end)
                self._learnt = end
                rewards = gaussian_ranks(history.costs[:end])[rollout]
                self._policy.learn(observations[rollout], actions[rollout], rewards, _EPOCHS)
            return self._levels.points(self._policy.act(observations[-1], 64))
