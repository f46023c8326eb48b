"""`offline_trainer`: the job's loop, for a learner and hooks that are Python objects."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from pydantic import Field, ValidationError

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.files import as_write_error
from manyarms.core.folder import RunFolder, new_folder
from manyarms.core.job import Metrics, Result
from manyarms.core.paths import user_path
from manyarms.core.settings import Resources
from manyarms.distributed.local import after_last_step
from manyarms.envs.making import Env
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import InputError
from manyarms.offline.environment import fit_of_env
from manyarms.offline.settings import TrainingSettings
from manyarms.offline.training import Hooks, Training, action_space
from manyarms.offline.transitions.pieces import Fit
from manyarms.offline.transitions.reading import LogSource, read_log, with_names
from manyarms_models import checks
from manyarms_models.bandits.linear import DiscreteBandit
from manyarms_models.offline import (
    Learner,
    LearnerAdapter,
    LinearLearner,
    NeuralLearner,
    OfflineSummary,
    digest,
)
from manyarms_models.spaces import MAX_ACTIONS, describe_actions


class TrainerSettings(TrainingSettings):
    worker_restarts = 3  # the runner cannot roll back a learner that has no state
    job: str = "offline"
    checkpoint_seconds: float = math.inf  # it is saved at each evaluation
    defining: dict[str, Any] = Field(default_factory=dict)
    """The values that must match for a checkpoint to belong to this training."""

    def resources(self) -> Resources | None:
        return Resources(self.workers, 1, 0, "cpu") if self.workers else None

    def defining_values(self) -> dict[str, Any]:
        return self.defining


class TrainerJob(Training[TrainerSettings]):
    def step(self) -> Metrics:
        row = super().step()
        self.wants_checkpoint = "epoch" in row
        return row

    def result(self) -> Result:
        """Return nothing, since the caller takes `summary()`, which holds the policy itself."""
        return {}


@contextmanager
def trainer_folder(out: Path | None, defining: dict[str, Any], *, resume: bool) -> Iterator[RunFolder]:
    """Lock a folder that is empty, or that holds a checkpoint of the same training."""
    if out and out.is_file():
        raise InputError(f"{out} is a file. Choose a new folder.")
    with as_write_error(out or Path("runs")):
        folder = RunFolder((out or new_folder("offline")).resolve())
        folder.path.mkdir(parents=True, exist_ok=True)
    if any(folder.path.iterdir()) and not (resume and folder.checkpoint.exists()):
        remedy = "it has no checkpoint to resume" if resume else "resume=True continues the training there"
        raise InputError(f"{out} already holds something. Choose a new folder; {remedy}.")
    if folder.experiment.exists():
        raise InputError(f"{folder.path} is an experiment's run. Continue it with manyarms.resume.")
    with folder.locked():
        if folder.checkpoint.exists():
            Checkpoint.read(folder.checkpoint).require_same(defining, "", folder.path)
        yield folder


def offline_trainer(
    learner: Learner | LinearLearner,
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
        transitions: A `Transitions`, or any source that `read_transitions` accepts.
        env: A Gymnasium ID, an environment, or a function that makes one. Without it, policies are
            played in a simulator that is fitted to the log, and tested on held-out episodes.
        epochs: How many times to train and then evaluate.
        updates_per_epoch: Calls of `update` between two evaluations.
        batch_size: Transitions in each batch.
        episodes: Episodes of `env` in each evaluation.
        confirm_episodes: Fresh episodes on which the winner is evaluated again.
        holdout: Without `env`, the share of episodes held out: half to select the best policy, half to test
            it.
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
        threads: The CPU threads for torch and BLAS in this process. More help only a large network.
        seed: Seeds the batches, the episodes, and the global generators while the learner runs.
        progress: Show progress on standard error.

    Returns:
        The best policy, its scores, and the verdict on it against the policy that made the log.

    Raises:
        ValueError: An argument or the log is wrong.

    Examples:
        >>> import manyarms
        >>> price = np.random.default_rng(0).integers(2, size=400)
        >>> log = {"obs": np.ones((400, 1)), "action": price, "reward": price, "terminal": np.ones(400)}
        >>> learner = manyarms.DiscreteCQL(actions=2, features=1, seed=0)
        >>> offline_trainer(learner, log, epochs=1, updates_per_epoch=100, progress=False).verdict
        'better'
    """
    hooks = Hooks(test_fn, save_fn, stop_fn, reward_metric)
    for name, hook in hooks._asdict().items():
        if hook is not None and not callable(hook):
            raise ValueError(f"{name} is {hook!r}; it must be a function.")
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the training to go on with.")
    if workers and env is None:
        warnings.warn("workers has no effect, since there is no env to play.", stacklevel=2)
    factory = _env_factory(env)
    evaluation = {"episodes": episodes, "confirm_episodes": confirm_episodes}
    settings = _checked_settings(
        epochs=epochs,
        updates_per_epoch=updates_per_epoch,
        batch_size=batch_size,
        log_every=log_every,
        seed=checks.whole_number("seed", seed, at_least=0),
        workers=workers if factory else 0,
        cpus_per_worker=checks.whole_number("threads", threads, at_least=1),
        evaluation=evaluation if factory else evaluation | {"holdout": holdout, "gamma": gamma},
    )
    fit = _fit(factory, learner)
    step_limit = factory.step_limit if factory else None
    log = read_log(transitions, {}, step_limit, fit, one_step=isinstance(learner, LinearLearner))
    if (
        log.action_names
        and isinstance(learner, DiscreteBandit)
        and learner.arms != tuple(range(len(learner.arms)))
    ):
        log = read_log(log, {}, step_limit, with_names(fit, learner.arms))
    defining = settings.model_dump(include={"epochs", "updates_per_epoch", "batch_size", "log_every", "seed"})
    defining |= {
        "learner": type(learner).__name__,
        "transitions": digest(log),
        "evaluation": [factory.name, episodes] if factory else [holdout, gamma],
    }
    actions = action_space(log, fit.actions) if fit.actions is not None or log.continuous else MAX_ACTIONS
    job = TrainerJob(settings.model_copy(update={"defining": defining}), log, actions, factory)
    job.learner = job.adapt(learner)
    job.hooks = hooks
    _check_storage(job.learner, resume=resume, saved_otherwise=save_fn is not None)
    with (
        trainer_folder(None if out is None else user_path(out), defining, resume=resume) as folder,
        after_last_step(job, folder, address=None, progress=progress),
    ):
        return job.summary()


def _checked_settings(**keywords: Any) -> TrainerSettings:
    try:
        return TrainerSettings(**keywords)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "it must").rstrip(".")
        raise ValueError(f"{error['loc'][-1]} is {error['input']!r}; {rule}.") from None


def _fit(env: SequentialEnv | None, learner: Any) -> Fit:
    """Return what the environment, or else a built-in learner, expects of the log. The two must agree."""
    if isinstance(learner, NeuralLearner):
        own = Fit("the learner", learner.features, learner.action_space)
    elif isinstance(learner, DiscreteBandit):
        own = Fit("the bandit", learner.features, len(learner.arms))
    else:
        return fit_of_env(env) if env else Fit()
    if env is None:
        return own
    assert own.actions is not None
    shapes = (own.features, own.actions), (env.features, env.actions)
    sizes = [f"{features} features and {describe_actions(actions)}" for features, actions in shapes]
    if sizes[0] != sizes[1]:
        raise ValueError(f"{own.owner} has {sizes[0]}, but {env.name} has {sizes[1]}.")
    return fit_of_env(env)


def _env_factory(env: str | Env | Callable[[], Env] | None) -> SequentialEnv | None:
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


def _check_storage(learner: LearnerAdapter, *, resume: bool, saved_otherwise: bool) -> None:
    if learner.storable:
        learner.get_state()
    elif resume:
        raise ValueError("resume needs a learner with state_dict() and load_state_dict(state).")
    elif not saved_otherwise:
        warnings.warn(
            "The best policy is kept in memory only. To have it on disk, give a save_fn, or give the learner "
            "state_dict() and load_state_dict(state).",
            stacklevel=3,
        )
