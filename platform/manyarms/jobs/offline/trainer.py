"""`offline_trainer`: the job's loop, for a learner and hooks that are Python objects."""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from manyarms.data.transitions.checking import MAX_ACTIONS
from manyarms.data.transitions.reading import LogSource, read_log
from manyarms.envs.making import Env
from manyarms.envs.sequential import SequentialEnv
from manyarms.experiment.settings import Resources
from manyarms.jobs.offline.journal import Journal
from manyarms.jobs.offline.judge import MAX_EPISODES, EnvJudge
from manyarms.jobs.offline.plan import POLICY_FILE, Plan, fit_of, warn_of_unlogged_actions
from manyarms.runs.saved import save
from manyarms.runtime.connection import connected
from manyarms.runtime.placement import check_capacity
from manyarms.runtime.progress import progress_bar
from manyarms.runtime.threads import limited_threads
from manyarms_models import checks
from manyarms_models.offline import Bandit, Hooks, Learner, OfflineSummary, Schedule, Trainee, digest

_RETRIES = 3


def offline_trainer(
    learner: Learner | Bandit,
    transitions: LogSource,
    env: str | Env | Callable[[], Env] | None = None,
    *,
    epochs: int = 5,
    updates_per_epoch: int = 1000,
    batch_size: int = 64,
    episodes: int = 10,
    confirm_episodes: int = 30,
    holdout: float = 0.3,
    gamma: float = 0.99,
    test_fn: Callable[[int, int], object] | None = None,
    save_fn: Callable[[Any], object] | None = None,
    stop_fn: Callable[[float], object] | None = None,
    reward_metric: Callable[[np.ndarray], Any] | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    log_every: int = 100,
    workers: int = 0,
    threads: int = 1,
    seed: int = 0,
    progress: bool = True,
) -> OfflineSummary:
    """Train a learner on a log, evaluate it before the first epoch and after each, and keep the best.

    Args:
        learner: Anything with `update(batch)`, which gives a loss or a dict of them, and `act(observations)`,
            which gives an action for each row. Or a linear bandit. It is trained in place.
        transitions: Whatever `read_transitions` takes or gives.
        env: A Gymnasium ID, an environment, or a function that makes one. Without it, policies are judged by
            fitted Q evaluation on held-out episodes.
        epochs: How many times to train and then evaluate.
        updates_per_epoch: Calls of `update` between two evaluations.
        batch_size: Transitions in each batch.
        episodes: Episodes of `env` in each evaluation.
        confirm_episodes: Fresh episodes on which the winner is evaluated again.
        holdout: Without `env`, the share of episodes held out, half to choose and half to confirm.
        gamma: Without `env`, the discount of the estimated returns.
        test_fn: Called with the epoch and the updates so far, before each evaluation.
        save_fn: Called with each new best policy, starting with that of epoch 0.
        stop_fn: Called with the best reward after each evaluation. True ends the training.
        reward_metric: Reduces returns, shaped (episodes, agents), to one for each episode.
        out: A new or empty folder for the best policy, the metrics, TensorBoard's events and a checkpoint.
            By default a new one under `runs/`.
        resume: If `out` holds a checkpoint, go on from it.
        log_every: Updates between two rows of metrics.
        workers: Ray actors that share each evaluation's episodes.
        threads: For torch and BLAS in this process. More help only a large network.
        seed: Seeds the batches, the episodes, and the global generators while the learner runs.
        progress: Show progress on standard error.

    Raises:
        ValueError: An argument or the log is wrong.
    """
    hooks = Hooks(test_fn, save_fn, stop_fn, reward_metric)
    schedule = Schedule(epochs, updates_per_epoch, batch_size, log_every, seed)
    for name, count in (("episodes", episodes), ("confirm_episodes", confirm_episodes)):
        checks.number(name, checks.whole_number(name, count, at_least=1), at_most=MAX_EPISODES)
    checks.whole_number("workers", workers, at_least=0)
    checks.whole_number("threads", threads, at_least=1)
    recipe = _recipe(env)
    fit = fit_of(recipe, learner)
    log = read_log(
        transitions, {}, recipe.step_limit if recipe else None, fit, one_step=isinstance(learner, Bandit)
    )
    schedule.require_room(log.observations.shape[1])
    plan = Plan.of(log, fit.actions or MAX_ACTIONS, schedule, recipe, holdout, gamma)
    trainee = plan.trainee(learner)
    _check_storage(trainee, resume=resume, saved_otherwise=save_fn is not None)
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the training to go on with.")
    if fit.actions:
        warn_of_unlogged_actions(log, fit.actions)
    defining = asdict(schedule) | {
        "learner": type(learner).__name__,
        "transitions": digest(log),
        "evaluation": [recipe.name, episodes] if recipe else [holdout, gamma],
    }

    with ExitStack() as stack:
        judge = None
        if recipe is not None:
            resources = Resources(workers, 1, 0, "cpu") if workers else None
            if resources:
                stack.enter_context(connected(None, workers))
                check_capacity(resources)
            judge = EnvJudge(recipe, seed, episodes, confirm_episodes, resources, retries=_RETRIES)
            stack.callback(judge.close)
        elif workers:
            warnings.warn("workers has no effect, since there is no env to play.", stacklevel=2)
        stack.enter_context(limited_threads(threads))
        journal = stack.enter_context(closing(Journal(None if out is None else Path(out), defining, resume)))

        def keep(policy: Any) -> None:
            if trainee.storable:
                save(trainee.product(policy), journal.folder / POLICY_FILE)
            if save_fn:
                save_fn(policy)

        training = plan.training(trainee, judge, replace(hooks, save_fn=keep))
        if journal.state is not None:
            training.set_state(journal.state)
            # The file may be of an evaluation after the checkpoint, which an env need not repeat.
            save(trainee.product(training.best_policy), journal.folder / POLICY_FILE)
        show = stack.enter_context(progress_bar("offline", "update", schedule.updates, enabled=progress))
        while training.ended_by is None:
            row = training.step()
            journal.append(row)
            if trainee.storable and ("epoch" in row or training.ended_by):
                journal.checkpoint(training.get_state())
            show(training.updates, training.status)
        return replace(training.summary(), folder=journal.folder)


def _recipe(env: str | Env | Callable[[], Env] | None) -> SequentialEnv | None:
    if env is None:
        return None
    if isinstance(env, str):
        return SequentialEnv.load(env, Path.cwd())
    if isinstance(env, gymnasium.Env):
        name = env.spec.id if env.spec else type(env.unwrapped).__name__
        return SequentialEnv.of(name, lambda: copy.deepcopy(env))
    if not callable(env):
        raise ValueError(f"env is {env!r}; give an ID, one gymnasium.Env, or a function that makes one.")
    return SequentialEnv.of("the environment", env)


def _check_storage(trainee: Trainee, *, resume: bool, saved_otherwise: bool) -> None:
    if trainee.storable:
        trainee.get_state()
    elif resume:
        raise ValueError("resume needs a learner with state_dict() and load_state_dict(state).")
    elif not saved_otherwise:
        warnings.warn(
            "The best policy is kept in memory only. To have it on disk, give a save_fn, or give the learner "
            "state_dict() and load_state_dict(state).",
            stacklevel=3,
        )
