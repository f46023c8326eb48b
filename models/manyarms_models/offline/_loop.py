"""The offline training loop. Its state can be saved between any two steps."""

import logging
import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch

from manyarms_models import checks
from manyarms_models.offline._learner import LearnerAdapter, Policy
from manyarms_models.offline._transitions import Batches, Transitions
from manyarms_models.offline._verdict import Comparison
from manyarms_models.seeding import seeded_globals
from manyarms_models.state import State

_MAX_BATCH_VALUES = 10**8
logger = logging.getLogger(__name__)

Ending = Literal["epochs", "stop_fn", "nan_loss"]

_LOSS_WINDOW = 100
_NOT_COMPARED = Comparison("undecided", "No comparison was made.")


@dataclass(frozen=True)
class Schedule:
    """How long to train.

    Args:
        epochs: How many times to train and then evaluate.
        updates_per_epoch: Updates between two evaluations.
        batch_size: Rows in each update.
        log_every: Updates between two rows of metrics.
        seed: Seeds the batches and the global generators.

    Raises:
        ValueError: If one is not a whole number in range.
    """

    epochs: int
    updates_per_epoch: int
    batch_size: int
    log_every: int
    seed: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checks.whole_number(name, value, at_least=0 if name == "seed" else 1)

    @property
    def updates(self) -> int:
        """The updates of all epochs."""
        return self.epochs * self.updates_per_epoch

    def require_room(self, features: int) -> None:
        """Check the size of a batch before one is drawn.

        Args:
            features: The length of an observation.

        Raises:
            ValueError: If a batch would hold over 10⁸ values.
        """
        if self.batch_size > (limit := _MAX_BATCH_VALUES // features):
            raise ValueError(f"batch_size is {self.batch_size:,}; with these features the most is {limit:,}.")


@dataclass(frozen=True)
class Hooks:
    """Functions that the loop calls.

    Args:
        test_fn: With the epoch and the updates so far, before each evaluation.
        save_fn: With each new best policy.
        stop_fn: With the best reward, after each evaluation. True ends the training.
        reward_metric: Reduces returns, shaped (episodes, agents), to one for each episode.

    Raises:
        ValueError: If one cannot be called.
    """

    test_fn: Callable[[int, int], object] | None = None
    save_fn: Callable[[Any], object] | None = None
    stop_fn: Callable[[float], object] | None = None
    reward_metric: Callable[[np.ndarray], Any] | None = None

    def __post_init__(self) -> None:
        for name, hook in vars(self).items():
            if hook is not None and not callable(hook):
                raise ValueError(f"{name} is {hook!r}; it must be a function.")


class Evaluator(Protocol):
    """Measures policies, in an environment or on held-out episodes."""

    @property
    def name(self) -> Literal["env", "simulator"]:
        """What `evaluated_by` reports."""

    def returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        """Measure a policy.

        Args:
            policy: The policy.
            fresh: Use episodes that play no part in any choice.

        Returns:
            A return for each episode, or an array (episodes, agents).
        """

    def compare(self, policy: Policy, returns: np.ndarray) -> Comparison:
        """Compare a policy with the one that made the log.

        Args:
            policy: The policy.
            returns: Its return in each fresh episode.

        Returns:
            The verdict and its evidence.
        """


@dataclass(frozen=True)
class Evaluation:
    """The mean and the deviation of a policy's returns, after `update` updates."""

    epoch: int
    update: int
    reward: float
    reward_std: float


@dataclass(frozen=True)
class OfflineSummary:
    """How a training ended.

    Attributes:
        policy: The best: an `OfflinePolicy`, or a copy of your own learner as it then stood.
        best_reward: The highest mean return of any evaluation. A maximum of noisy means is biased upwards.
        best_reward_std: The deviation of that evaluation's episodes.
        best_epoch: Its epoch.
        confirmed_reward: The best policy's mean on fresh episodes. With no environment it is only a
            cautious estimate: go by `verdict`.
        confirmed_reward_std: The deviation of those episodes.
        evaluations: Each epoch's.
        evaluated_by: `env`, or `simulator` with no environment.
        updates: How many were made.
        ended_by: `epochs`, `stop_fn` or `nan_loss`.
        losses: The means of the last 100 updates.
        train_seconds: The time spent in updates.
        evaluation_seconds: The time spent in evaluations.
        folder: Where the best policy and the metrics are.
        comparison: The verdict, with its reason and its interval.
    """

    policy: Any
    best_reward: float
    best_reward_std: float
    best_epoch: int
    confirmed_reward: float
    confirmed_reward_std: float
    evaluations: tuple[Evaluation, ...]
    evaluated_by: Literal["env", "simulator"]
    updates: int
    ended_by: Ending
    losses: dict[str, float]
    train_seconds: float
    evaluation_seconds: float
    folder: Path | None = None
    comparison: Comparison = _NOT_COMPARED

    @property
    def verdict(self) -> str:
        """`better`, `worse` or `undecided`, against the policy that made the log."""
        return self.comparison.verdict

    @property
    def updates_per_second(self) -> float:
        """The speed of training, without the evaluations."""
        return self.updates / self.train_seconds if self.updates else 0.0


class Training:
    """The training loop. It evaluates before the first epoch and after each, and keeps the best policy.

    Args:
        learner: What to train.
        log: The log.
        rows: Those of its rows that batches are drawn from.
        evaluator: What measures each policy.
        schedule: How long to train.
        hooks: The caller's functions.
    """

    def __init__(
        self,
        learner: LearnerAdapter,
        log: Transitions,
        rows: np.ndarray,
        evaluator: Evaluator,
        schedule: Schedule,
        hooks: Hooks,
    ) -> None:
        self._learner = learner
        self._evaluator = evaluator
        self._schedule = schedule
        self._hooks = hooks
        self._batches = Batches(log, rows, schedule.batch_size, schedule.seed)
        self._device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        self.updates = 0
        self.ended_by: Ending | None = None
        self.best_policy: Any = None
        self._evaluations: list[Evaluation] = []
        self._best_epoch = 0
        self._recent: dict[str, deque[float]] = {}
        self._seconds = {"train": 0.0, "evaluation": 0.0}

    @property
    def losses(self) -> dict[str, float]:
        """The means of the last 100 updates."""
        return {name: statistics.fmean(recent) for name, recent in self._recent.items()}

    @property
    def best(self) -> Evaluation:
        """The best evaluation so far."""
        return self._evaluations[self._best_epoch]

    @property
    def status(self) -> str:
        """One line for a progress bar."""
        losses = "".join(f"{name} {loss:.3g}, " for name, loss in self.losses.items())
        return f"{losses}best {self.best.reward:.4g} (epoch {self.best.epoch})" if self._evaluations else ""

    def step(self) -> dict[str, Any]:
        """Work up to the next multiple of `log_every`, or to the epoch's end.

        Returns:
            A row of metrics.
        """
        schedule = self._schedule
        row = {}
        epoch_end = len(self._evaluations) * schedule.updates_per_epoch
        if self.updates < epoch_end:
            self._train(min(epoch_end, (self.updates // schedule.log_every + 1) * schedule.log_every))
            row["losses"] = self.losses
        if self.updates == epoch_end and self.ended_by is None:
            evaluation = self._evaluate()
            row |= asdict(evaluation)
            if (
                self._hooks.stop_fn
                and math.isfinite(self.best.reward)
                and self._hooks.stop_fn(self.best.reward)
            ):
                self.ended_by = "stop_fn"
            elif evaluation.epoch == schedule.epochs:
                self.ended_by = "epochs"
        return {"update": self.updates, **row, "best_reward": self.best.reward, "best_epoch": self.best.epoch}

    def summary(self) -> OfflineSummary:
        """Evaluate the best policy once more, on fresh episodes, and compare it with the log's.

        Returns:
            How the training ended.
        """
        assert self.ended_by is not None
        returns = self._returns(self.best_policy, fresh=True)
        confirmed, confirmed_std = _mean_and_std(returns)
        with self._timing("evaluation"), self._seeded(6, 2):
            comparison = self._evaluator.compare(self.best_policy, returns)
        return OfflineSummary(
            policy=self.best_policy,
            best_reward=self.best.reward,
            best_reward_std=self.best.reward_std,
            best_epoch=self.best.epoch,
            confirmed_reward=confirmed,
            confirmed_reward_std=confirmed_std,
            evaluations=tuple(self._evaluations),
            evaluated_by=self._evaluator.name,
            updates=self.updates,
            ended_by=self.ended_by,
            losses=self.losses,
            train_seconds=self._seconds["train"],
            evaluation_seconds=self._seconds["evaluation"],
            comparison=comparison,
        )

    def get_state(self) -> State | None:
        """Take a snapshot.

        Returns:
            JSON values and arrays, or `None` before the first evaluation.
        """
        if not self._evaluations:
            return None
        return {
            "learner": self._learner.get_state(),
            "best_policy": self._learner.artifact(self.best_policy).get_state(),
            "best_epoch": self._best_epoch,
            "updates": self.updates,
            "ended_by": self.ended_by,
            "evaluations": [asdict(evaluation) for evaluation in self._evaluations],
            "recent": {name: list(recent) for name, recent in self._recent.items()},
            "seconds": dict(self._seconds),
        }

    def set_state(self, state: State) -> None:
        """Go on from a snapshot.

        Args:
            state: What `get_state` gave.
        """
        self._learner.set_state(state["learner"])
        self.best_policy = self._learner.policy_from(state["best_policy"])
        self._best_epoch = state["best_epoch"]
        self.updates = state["updates"]
        self.ended_by = state["ended_by"]
        self._evaluations = [Evaluation(**evaluation) for evaluation in state["evaluations"]]
        self._recent = {name: deque(recent, _LOSS_WINDOW) for name, recent in state["recent"].items()}
        self._seconds = dict(state["seconds"])
        if self._evaluator.name == "simulator":
            # Later epochs must compete with an estimate from the same simulator, whichever release wrote it.
            reward, deviation = _mean_and_std(self._returns(self.best_policy, fresh=False))
            self._evaluations[self._best_epoch] = replace(self.best, reward=reward, reward_std=deviation)

    def _train(self, until: int) -> None:
        with self._timing("train"), self._seeded(3, self.updates):
            while self.updates < until:
                losses = self._learner.update(batch := self._batches[self.updates])
                self.updates += 1
                if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
                    self._stop_diverged(f"{broken[0]} is {losses[broken[0]]}")
                    return
                for name, loss in losses.items():
                    self._recent.setdefault(name, deque(maxlen=_LOSS_WINDOW)).append(loss)
            if until % self._schedule.updates_per_epoch == 0 and self._learner.has_diverged(batch):
                self._stop_diverged("the learner's values became NaN or infinite")

    def _stop_diverged(self, fault: str) -> None:
        self.ended_by = "nan_loss"
        warnings.warn(
            f"At update {self.updates:,}, {fault}, so training stopped. "
            f"The best policy, of epoch {self.best.epoch}, is kept. Try a lower lr.",
            stacklevel=1,
        )

    def _evaluate(self) -> Evaluation:
        epoch = len(self._evaluations)
        if self._hooks.test_fn:
            self._hooks.test_fn(epoch, self.updates)
        policy = self._learner.policy()
        evaluation = Evaluation(epoch, self.updates, *_mean_and_std(self._returns(policy, fresh=False)))
        logger.info("Epoch %d: a mean return of %.4g", epoch, evaluation.reward)
        self._evaluations.append(evaluation)
        if epoch == 0 or _rank(evaluation.reward) > _rank(self.best.reward):
            self._best_epoch = epoch
            self.best_policy = policy
            if self._hooks.save_fn:
                self._hooks.save_fn(policy)
        return evaluation

    def _returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        with self._timing("evaluation"), self._seeded(6, int(fresh)):
            returns = self._evaluator.returns(policy, fresh=fresh)
        episodes = len(returns)
        metric = self._hooks.reward_metric
        if metric is None and returns.size != episodes:
            raise ValueError(
                f"Each episode has {returns.size // episodes} agents' rewards. Give a reward_metric that "
                "reduces an array (episodes, agents) to one number an episode."
            )
        reduced = np.asarray(metric(returns.reshape(episodes, -1)), dtype=float) if metric else returns
        if reduced.size != episodes:
            raise ValueError(f"reward_metric gave the shape {reduced.shape}; it must give ({episodes},).")
        return reduced.ravel()

    def _seeded(self, *stream: int) -> AbstractContextManager[None]:
        """Seed the global generators, so that dropout and the like repeat after a resume."""
        key = np.random.SeedSequence(self._schedule.seed, spawn_key=stream)
        return seeded_globals(int(key.generate_state(1)[0]), self._device)

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - began


def _mean_and_std(returns: np.ndarray) -> tuple[float, float]:
    if not np.isfinite(returns).all():
        warnings.warn("An evaluation's return is NaN or infinite, so it ranks last.", stacklevel=1)
        return math.nan, math.nan
    return float(returns.mean()), float(returns.std())


def _rank(reward: float) -> float:
    return -math.inf if math.isnan(reward) else reward
