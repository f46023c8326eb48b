"""Judging a policy by playing it, here or on Ray actors."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from manyarms.envs.sequential import SequentialEnv, episode_seeds
from manyarms.errors import WorkerLost
from manyarms.experiment.settings import Resources
from manyarms.runtime.actors import ActorPool
from manyarms_models.offline import Policy, actions_of

MAX_EPISODES = 10**6


class EnvJudge:
    """Every epoch plays from the same seeds, so that they share their luck. Fresh episodes have others."""

    name: Literal["env"] = "env"

    def __init__(
        self,
        env: SequentialEnv,
        seed: int,
        episodes: int,
        confirm_episodes: int,
        resources: Resources | None,
        *,
        retries: int = 0,
        on_each_actor: Callable[[], object] = int,
    ) -> None:
        """`retries` is how often to replace lost actors. `on_each_actor` imports the code of the policies."""
        self._seeds = episode_seeds(seed, 0, episodes)
        self._fresh_seeds = episode_seeds(seed, 1, confirm_episodes)
        self._resources = resources
        self._retries = retries
        self._build = partial(_evaluator, env, on_each_actor)
        self._pool: ActorPool[SequentialEnv] | None = None

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        seeds = self._fresh_seeds if fresh else self._seeds
        for _ in range(self._retries):
            try:
                return self._spread(policy, seeds)
            except WorkerLost:
                self.close()
        return self._spread(policy, seeds)

    def hosts(self) -> list[str]:
        return self._pool.hosts() if self._pool else []

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool is not None:
            pool.close()

    def _spread(self, policy: Policy, seeds: list[int]) -> np.ndarray:
        if self._pool is None:
            self._pool = ActorPool.of_workers(self._build, self._resources, "Evaluator")
        shares = [share.tolist() for share in np.array_split(seeds, self._pool.size)]
        return np.concatenate([part for part in self._pool.scatter(_play, shares, policy) if len(part)])


def _evaluator(env: SequentialEnv, prepare: Callable[[], object], _index: int) -> SequentialEnv:
    prepare()
    return env


def _play(env: SequentialEnv, seeds: list[int], policy: Policy) -> np.ndarray:
    return env.play(partial(actions_of, policy), seeds)
