"""Running policies in an environment, to evaluate them and to record a log."""

import itertools
from contextlib import closing
from functools import partial
from typing import Literal

import numpy as np

from manyarms.core.imports import Reference
from manyarms.distributed.actors import ActorPool, evaluate_policy
from manyarms.envs.sequential import ENDLESS_STEPS, Act, SequentialEnv, episode_seeds
from manyarms.errors import InputError, RunError, SettingError, WorkerLost
from manyarms.offline.settings import TrainingSettings
from manyarms.offline.transitions.checking import require_memory
from manyarms.offline.transitions.pieces import Fit
from manyarms.offline.transitions.reading import read_log
from manyarms_models.offline import (
    Comparison,
    LoggedReturns,
    Policy,
    Transitions,
    actions_of,
    compare_episodes,
    episode_bounds,
    with_step_limit,
)
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import ActionSpace, Bounds, checked_actions

_STREAM = 2  # evaluations use seed streams 0 and 1


class EnvEvaluator:
    """Evaluates policies in the environment. Every epoch uses the same seeds; the final check uses others."""

    name: Literal["env"] = "env"

    def __init__(self, env: SequentialEnv, log: Transitions, settings: TrainingSettings) -> None:
        self.training_rows = np.arange(len(log))
        self._env = env
        self._log = log
        self._seeds = episode_seeds(settings.seed, 0, settings.evaluation.episodes)
        self._fresh_seeds = episode_seeds(settings.seed, 1, settings.evaluation.confirm_episodes)
        self._settings = settings
        self._pool: ActorPool[SequentialEnv] | None = None

    def logged_reward(self) -> float:
        """Estimate the mean return of the policy that made the log."""
        return float(LoggedReturns.of(self._log, self._env.step_limit).returns.mean())

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        """Return each episode's return, or an array (episodes, agents) for several agents.

        `fresh` uses the confirmation seeds, which play no part in selecting the best policy.
        """
        seeds = self._fresh_seeds if fresh else self._seeds
        restarts = self._settings.worker_restarts
        if not restarts:
            return self._evaluate(policy, seeds)
        for _ in range(1 + restarts):
            try:
                return self._evaluate(policy, seeds)
            except WorkerLost as error:
                self.close()
                cause = error
        raise RunError(f"A worker died {1 + restarts} times over one evaluation. The last time: {cause}")

    def compare(self, policy: Policy, returns: np.ndarray) -> Comparison:
        # If many logged episodes end at one length and the policy lasts longer, that was a time limit.
        limited = with_step_limit(self._log)
        was_cut = (limited.terminals != self._log.terminals).any() and self._outlasts_the_log(policy)
        log = limited if was_cut else self._log
        return compare_episodes(returns, log, self._env.step_limit or ENDLESS_STEPS)

    def hosts(self) -> list[str]:
        return self._pool.hosts() if self._pool else []

    def close(self) -> None:
        pool = self._pool
        self._pool = None
        if pool is not None:
            pool.close()

    def _outlasts_the_log(self, policy: Policy) -> bool:
        def steps(seed: int) -> int:
            counter = itertools.count()

            def act(observations: np.ndarray) -> np.ndarray:
                next(counter)
                return actions_of(policy, observations)

            self._env.play(act, [seed])
            return next(counter)

        longest = np.diff(episode_bounds(self._log)).max()
        return any(steps(seed) > longest for seed in self._fresh_seeds)

    def _evaluate(self, policy: Policy, seeds: list[int]) -> np.ndarray:
        if self._pool is None:
            build = partial(_build_worker, self._env, self._settings.own_code())
            self._pool = ActorPool.of_workers(build, self._settings.resources(), "Evaluator")
        return evaluate_policy(self._pool, _play, policy, seeds)


def _build_worker(env: SequentialEnv, code: Reference | None, _index: int) -> SequentialEnv:
    if code:  # load the user's class, so that policies of that class can be unpickled
        code.load()
    return env


def _play(env: SequentialEnv, seeds: list[int], policy: Policy) -> np.ndarray:
    return env.play(partial(actions_of, policy), seeds)


def fit_of_env(env: SequentialEnv) -> Fit:
    return Fit(env.name, env.features, env.actions, categories=env.categories, has_own_order=True)


def record(env: SequentialEnv, steps: int, act: Act | None, epsilon: float, seed: int) -> Transitions:
    """Record `steps` steps of `act`, with a share `epsilon` of random actions.

    Without `act`, all actions are random.
    """
    space = env.actions
    continuous = isinstance(space, Bounds)
    require_memory(
        "data.record.steps", steps, env.features + (len(space.low) if isinstance(space, Bounds) else 0)
    )
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(5,)))
    actions = _random_actions(space, steps, rng, needed=act is None or epsilon > 0)
    at_random = rng.random(steps) < (epsilon if act else 1)
    observations, following = (np.empty((steps, env.features), np.float32) for _ in range(2))
    rewards = np.empty(steps, np.float32)
    terminals = np.empty(steps, bool)
    timeouts = np.empty(steps, bool)
    with closing(env.make()) as instance, seeded_globals(seed):
        observation, _ = instance.reset(seed=episode_seeds(seed, _STREAM, 1)[0])
        for step in range(steps):
            observations[step] = observation
            if act and not at_random[step]:
                actions[step] = _action(act, observations[step], space)
            action = actions[step].copy() if continuous else int(actions[step])
            observation, reward, terminals[step], timeouts[step], _ = instance.step(action)
            if np.asarray(reward).size != 1:
                raise SettingError(
                    "data.record", f"{env.name} gives several rewards a step, and a log has one."
                )
            following[step] = observation
            rewards[step] = np.asarray(reward).item()
            if terminals[step] or timeouts[step]:
                observation, _ = instance.reset()
    try:
        return read_log(
            Transitions(observations, actions, rewards, following, terminals, timeouts), {}, None, Fit()
        )
    except InputError as error:
        raise SettingError("env", f"in what {env.name} gave, {error}") from None


def _random_actions(space: ActionSpace, steps: int, rng: np.random.Generator, *, needed: bool) -> np.ndarray:
    if not isinstance(space, Bounds):
        return rng.integers(space, size=steps)
    if not needed:
        return np.zeros((steps, len(space.low)), np.float32)
    if not np.isfinite(space).all():
        raise SettingError("data.record", "unbounded actions cannot be drawn. Give a policy, and no epsilon.")
    return rng.uniform(*space, (steps, len(space.low))).astype(np.float32)


def _action(act: Act, observation: np.ndarray, space: ActionSpace) -> np.ndarray:
    chosen = np.asarray(act(observation[None].copy()))
    try:
        return checked_actions(chosen.reshape((1, -1) if isinstance(space, Bounds) else -1), 1, space)[0]
    except ValueError as error:
        raise SettingError("data.record.policy", str(error)) from None
