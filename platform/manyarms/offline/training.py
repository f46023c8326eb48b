"""What `job: offline` and `offline_trainer` share: the plan, the evaluator, and the loop as a job."""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeVar

import numpy as np

from manyarms.core.job import Job, Metrics
from manyarms.core.saved import save
from manyarms.core.settings import JobSettings, Resources
from manyarms.distributed.actors import ActorPool, evaluate_policy
from manyarms.envs.sequential import ENDLESS_STEPS, SequentialEnv, episode_seeds
from manyarms.errors import RunError, WorkerLost
from manyarms.offline.transitions.pieces import Fit
from manyarms_models import offline
from manyarms_models.offline import (
    BanditLearner,
    Comparison,
    Hooks,
    LearnerAdapter,
    LinearLearner,
    LoggedReturns,
    Policy,
    Schedule,
    Training,
    Transitions,
    actions_of,
    compare_episodes,
    episode_bounds,
    with_step_limit,
)
from manyarms_models.spaces import ActionSpace, Bounds
from manyarms_models.state import State

MAX_EPISODES = 10**6
POLICY_FILE = "policy.safetensors"

_S = TypeVar("_S", bound=JobSettings)


class EnvEvaluator:
    """Plays policies in the environment. Every epoch uses the same seeds, and fresh episodes use others."""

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
        # Ends that pile up at one length were a logger's time limit, if the policy can play for longer.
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
            self._pool = ActorPool.of_workers(self._build, self._resources, "Evaluator")
        return evaluate_policy(self._pool, _play, policy, seeds)


def _build_worker(env: SequentialEnv, prepare: Callable[[], object], _index: int) -> SequentialEnv:
    prepare()
    return env


def _play(env: SequentialEnv, seeds: list[int], policy: Policy) -> np.ndarray:
    return env.play(partial(actions_of, policy), seeds)


@dataclass(frozen=True)
class Plan:
    """The log, the schedule and the means of evaluation, as they are fixed before training."""

    log: Transitions
    actions: ActionSpace
    """With finite bounds."""
    schedule: Schedule
    env: SequentialEnv | None
    held_out: "offline.HeldOutEvaluator | None"
    """The evaluator, where there is no environment."""

    @classmethod
    def of(
        cls,
        log: Transitions,
        actions: ActionSpace,
        schedule: Schedule,
        env: SequentialEnv | None,
        holdout: float,
        gamma: float,
    ) -> Self:
        held_out = None if env else offline.HeldOutEvaluator(log, actions, holdout, gamma, schedule.seed)
        return cls(log, actions, schedule, env, held_out)

    @property
    def training_rows(self) -> np.ndarray:
        return self.held_out.training_rows if self.held_out else np.arange(len(self.log))

    def training_log(self) -> Transitions:
        return self.log[self.training_rows] if self.held_out else self.log

    def logged_reward(self) -> float:
        if self.held_out:
            return self.held_out.logged_reward()
        return float(LoggedReturns.of(self.log, self.env.step_limit if self.env else None).returns.mean())

    def adapt(self, learner: Any) -> LearnerAdapter:
        if isinstance(learner, LinearLearner):
            rows = len(self.training_rows)
            drawn = self.schedule.updates * self.schedule.batch_size
            learner = BanditLearner(learner, self.log, rows)
            if drawn < rows:
                message = f"The bandit will see {drawn:,} of its {rows:,} rows. Raise epochs or batch_size."
                warnings.warn(message, stacklevel=1)
        adapter = LearnerAdapter.of(learner)
        adapter.prepare(self.training_log(), self.env.categories if self.env else None)
        return adapter


def fit_of_env(env: SequentialEnv) -> Fit:
    return Fit(env.name, env.features, env.actions, categories=env.categories, has_own_order=True)


def action_space(log: Transitions, declared: ActionSpace | None) -> ActionSpace:
    """Return the declared action space, or else the log's. Warn of logged actions that do not fill it."""
    if not log.continuous:
        count = declared if isinstance(declared, int) else int(log.actions.max()) + 1
        if len(absent := np.flatnonzero(np.bincount(log.actions, minlength=count) == 0)):
            example = dict(enumerate(log.action_names or ())).get(absent[0], absent[0])
            warnings.warn(
                f"The log never shows {len(absent):,} of the {count:,} actions, such as {example}, so "
                f"nothing can be learnt of them.{'' if log.action_names else ' Actions are counted from 0.'}",
                stacklevel=1,
            )
        return count
    if not isinstance(declared, Bounds):
        return Bounds.of(log.actions)
    if outside := int((log.actions != log.actions.clip(*declared)).any(axis=1).sum()):
        warnings.warn(
            f"{outside:,} logged actions lie outside the range, and are learnt as clipped.", stacklevel=1
        )
    return declared.closed_by(log.actions)


class TrainingJob(Job[_S]):
    """A subclass's `start` builds the learner and any evaluator with actors, and then calls `_begin`."""

    unit = "update"

    def __init__(self, settings: _S, plan: Plan) -> None:
        super().__init__(settings)
        self.total = plan.schedule.updates
        self._plan = plan
        self._evaluator: EnvEvaluator | None = None
        self._ended = False

    @property
    def finished(self) -> bool:
        return self._ended

    def step(self) -> Metrics:
        row = self.training.step()
        self._update_progress()
        return row

    def get_state(self) -> State | None:
        return self.training.get_state() if self._learner.storable else None

    def close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()

    def _begin(self, learner: LearnerAdapter, hooks: Hooks, state: State | None) -> None:
        def on_best(policy: Any) -> None:
            self._save(policy)
            if hooks.save_fn:
                hooks.save_fn(policy)

        plan = self._plan
        evaluator = plan.held_out or self._evaluator
        assert evaluator is not None
        self._learner = learner
        all_hooks = Hooks(hooks.test_fn, on_best, hooks.stop_fn, hooks.reward_metric)
        self.training = Training(learner, plan.log, plan.training_rows, evaluator, plan.schedule, all_hooks)
        if state is not None:
            self.training.set_state(state)
            # The file may be of an evaluation after the checkpoint, which an env need not repeat.
            self._save(self.training.best_policy)
        self._update_progress()

    def _save(self, policy: Any) -> None:
        if self._learner.storable:
            save(self._learner.artifact(policy), self.folder / POLICY_FILE)

    def _update_progress(self) -> None:
        self.done = self.training.updates
        self.status = self.training.status
        self._ended = bool(self.training.ended_by)
