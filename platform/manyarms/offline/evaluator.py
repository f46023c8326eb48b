"""Evaluating a policy by playing it, here or on Ray actors."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from manyarms.core.settings import Resources
from manyarms.distributed.actors import ActorPool
from manyarms.distributed.rollouts import evaluate_policy
from manyarms.envs.sequential import SequentialEnv, episode_seeds
from manyarms.errors import RunError, WorkerLost
from manyarms_models.offline import Comparison, Policy, Transitions, actions_of, compare_episodes

MAX_EPISODES = 10**6


class EnvEvaluator:
    """Every epoch plays from the same seeds, so that they share their luck. Fresh episodes have others."""

    name: Literal["env"] = "env"

    def __init__(
        self,
        env: SequentialEnv,
        log: Transitions,
        seed: int,
        episodes: int,
        confirm_episodes: int,
        resources: Resources | None,
        *,
        retries: int = 0,
        on_each_actor: Callable[[], object] = int,
    ) -> None:
        """`on_each_actor` imports the code of the policies.

        With `retries`, lost actors are replaced here, for a learner that the runner could not roll back.
        """
        self._env = env
        self._log = log
        self._seeds = episode_seeds(seed, 0, episodes)
        self._fresh_seeds = episode_seeds(seed, 1, confirm_episodes)
        self._resources = resources
        self._retries = retries
        self._build = partial(_build_worker, env, on_each_actor)
        self._pool: ActorPool[SequentialEnv] | None = None

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        seeds = self._fresh_seeds if fresh else self._seeds
        if not self._retries:
            return self._evaluate(policy, seeds)
        for _ in range(1 + self._retries):
            try:
                return self._evaluate(policy, seeds)
            except WorkerLost as error:
                self.close()
                cause = error
        raise RunError(f"A worker died {1 + self._retries} times over one evaluation. The last time: {cause}")

    def compare(self, policy: Policy, returns: np.ndarray) -> Comparison:
        return compare_episodes(returns, self._log, self._env.step_limit)

    def hosts(self) -> list[str]:
        return self._pool.hosts() if self._pool else []

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool is not None:
            pool.close()

    def _evaluate(self, policy: Policy, seeds: list[int]) -> np.ndarray:
        if self._pool is None:
            self._pool = ActorPool.of_workers(self._build, self._resources, "Evaluator")
        return evaluate_policy(self._pool, _play, policy, seeds)


def _build_worker(env: SequentialEnv, prepare: Callable[[], object], _index: int) -> SequentialEnv:
    prepare()
    return env


def _play(env: SequentialEnv, seeds: list[int], policy: Policy) -> np.ndarray:
    return env.play(partial(actions_of, policy), seeds)
