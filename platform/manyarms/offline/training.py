"""The training loop of `job: offline` and `offline_trainer`. Its state can be saved between any two steps."""

import logging
import math
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from manyarms.core.job import Job, Metrics
from manyarms.core.saved import save
from manyarms.envs.sequential import SequentialEnv
from manyarms.errors import SettingError
from manyarms.offline.environment import EnvEvaluator
from manyarms.offline.settings import TrainingSettings
from manyarms_models import offline
from manyarms_models.offline import (
    Batches,
    Evaluation,
    LearnerAdapter,
    LinearLearner,
    OfflineSummary,
    Policy,
    Transitions,
    adapted,
)
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import ActionSpace, Bounds
from manyarms_models.state import State

logger = logging.getLogger(__name__)

POLICY_FILE = "policy.safetensors"
_MAX_BATCH_VALUES = 10**8
_LOSS_WINDOW = 100

_S = TypeVar("_S", bound=TrainingSettings)


class Hooks(NamedTuple):
    """The functions that the loop calls, as `offline_trainer` describes them."""

    test_fn: Callable[[int, int], object] | None = None
    save_fn: Callable[[Any], object] | None = None
    stop_fn: Callable[[float], object] | None = None
    reward_metric: Callable[[np.ndarray], Any] | None = None


class Training(Job[_S]):
    """Evaluates before the first epoch and after each, and keeps the best policy.

    A subclass sets `learner` and `hooks` before `start`.

    Attributes:
        evaluator: It plays policies in the environment, or else in a simulator that is fitted to the log.
    """

    unit = "update"
    reward_metric_key = "reward_metric"
    learner: LearnerAdapter
    hooks: Hooks

    def __init__(
        self, settings: _S, log: Transitions, actions: ActionSpace, env: SequentialEnv | None
    ) -> None:
        super().__init__(settings)
        if settings.batch_size > (limit := _MAX_BATCH_VALUES // log.observations.shape[1]):
            raise SettingError(
                "batch_size", f"it is {settings.batch_size:,}; with these features the most is {limit:,}."
            )
        self.total = settings.epochs * settings.updates_per_epoch
        self.log = log
        self.actions = actions
        holdout = settings.evaluation.holdout
        self.evaluator = (
            EnvEvaluator(env, log, settings)
            if env
            else offline.HeldOutEvaluator(log, actions, holdout, settings.evaluation.gamma, settings.seed)
        )
        self._categories = env.categories if env else None
        self._ended_by: Any = None

    @property
    def finished(self) -> bool:
        return self._ended_by is not None

    def adapt(self, learner: Any) -> LearnerAdapter:
        """Wrap a learner for this log. Raise `ValueError` if it cannot be trained on it."""
        rows = self.evaluator.training_rows
        adapter = adapted(learner, self.log, rows, self._categories)
        if isinstance(learner, LinearLearner) and (drawn := self.total * self.settings.batch_size) < len(
            rows
        ):
            message = f"The bandit will see {drawn:,} of its {len(rows):,} rows. Raise epochs or batch_size."
            warnings.warn(message, stacklevel=1)
        return adapter

    def start(self, state: State | None) -> None:
        settings = self.settings
        self._batches = Batches(self.log, self.evaluator.training_rows, settings.batch_size, settings.seed)
        state = state or {}
        self.done = state.get("updates", 0)
        self._ended_by = state.get("ended_by")
        self._best_epoch: int = state.get("best_epoch", 0)
        self._evaluations = [Evaluation(**evaluation) for evaluation in state.get("evaluations", ())]
        self._recent = {name: deque(each, _LOSS_WINDOW) for name, each in state.get("recent", {}).items()}
        self._seconds = {"train": 0.0, "evaluation": 0.0} | state.get("seconds", {})
        if not state:
            return
        self.learner.set_state(state["learner"])
        # The file may hold a policy from after the checkpoint, whose evaluation the env may not reproduce.
        self._keep(self.learner.policy_from(state["best_policy"]))
        if self.evaluator.name == "simulator":
            # Re-estimate the best policy, so that later epochs are compared with it in the same simulator.
            reward, deviation = _mean_and_std(self._returns(self.best_policy, fresh=False))
            self._evaluations[self._best_epoch] = replace(self._best, reward=reward, reward_std=deviation)

    def step(self) -> Metrics:
        """Train up to the next multiple of `log_every`, or to the epoch's end and its evaluation."""
        settings = self.settings
        row = {}
        epoch_end = len(self._evaluations) * settings.updates_per_epoch
        if self.done < epoch_end:
            self._train(min(epoch_end, (self.done // settings.log_every + 1) * settings.log_every))
            row["losses"] = self._losses
        if self.done == epoch_end and not self.finished:
            row |= asdict(self._evaluate())
            stop_fn = self.hooks.stop_fn
            if stop_fn and math.isfinite(self._best.reward) and stop_fn(self._best.reward):
                self._ended_by = "stop_fn"
            elif self.done == self.total:
                self._ended_by = "epochs"
        best = self._best
        losses = "".join(f"{name} {loss:.3g}, " for name, loss in self._losses.items())
        self.status = f"{losses}best {best.reward:.4g} (epoch {best.epoch})"
        return {"update": self.done, **row, "best_reward": best.reward, "best_epoch": best.epoch}

    def summary(self) -> OfflineSummary:
        """Evaluate the best policy once more, on fresh episodes, and compare it with the log's."""
        returns = self._returns(self.best_policy, fresh=True)
        confirmed, confirmed_std = _mean_and_std(returns)
        with self._phase("evaluation", 6, 2):
            comparison = self.evaluator.compare(self.best_policy, returns)
        return OfflineSummary(
            policy=self.best_policy,
            best_reward=self._best.reward,
            best_reward_std=self._best.reward_std,
            best_epoch=self._best_epoch,
            confirmed_reward=confirmed,
            confirmed_reward_std=confirmed_std,
            evaluations=tuple(self._evaluations),
            evaluated_by=self.evaluator.name,
            updates=self.done,
            ended_by=self._ended_by,
            losses=self._losses,
            train_seconds=self._seconds["train"],
            evaluation_seconds=self._seconds["evaluation"],
            folder=self.folder,
            comparison=comparison,
        )

    def get_state(self) -> State | None:
        if not (self._evaluations and self.learner.storable):
            return None
        return {
            "learner": self.learner.get_state(),
            "best_policy": self.learner.artifact(self.best_policy).get_state(),
            "best_epoch": self._best_epoch,
            "updates": self.done,
            "ended_by": self._ended_by,
            "evaluations": [asdict(evaluation) for evaluation in self._evaluations],
            "recent": {name: list(recent) for name, recent in self._recent.items()},
            "seconds": dict(self._seconds),
        }

    def close(self) -> None:
        if isinstance(self.evaluator, EnvEvaluator):
            self.evaluator.close()

    @property
    def _losses(self) -> dict[str, float]:
        """Each loss's mean over the last 100 updates."""
        return {name: statistics.fmean(recent) for name, recent in self._recent.items()}

    @property
    def _best(self) -> Evaluation:
        return self._evaluations[self._best_epoch]

    def _train(self, until: int) -> None:
        with self._phase("train", 3, self.done):
            while self.done < until:
                losses = self.learner.update(batch := self._batches[self.done])
                self.done += 1
                if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
                    self._stop_diverged(f"{broken[0]} is {losses[broken[0]]}")
                    return
                for name, loss in losses.items():
                    self._recent.setdefault(name, deque(maxlen=_LOSS_WINDOW)).append(loss)
            if until % self.settings.updates_per_epoch == 0 and self.learner.has_diverged(batch):
                self._stop_diverged("the learner's values became NaN or infinite")

    def _stop_diverged(self, fault: str) -> None:
        self._ended_by = "nan_loss"
        warnings.warn(
            f"At update {self.done:,}, {fault}, so training stopped. "
            f"The best policy, of epoch {self._best_epoch}, is kept. Try a lower lr.",
            stacklevel=1,
        )

    def _evaluate(self) -> Evaluation:
        epoch = len(self._evaluations)
        if self.hooks.test_fn:
            self.hooks.test_fn(epoch, self.done)
        policy = self.learner.policy()
        evaluation = Evaluation(epoch, self.done, *_mean_and_std(self._returns(policy, fresh=False)))
        logger.info("Epoch %d: a mean return of %.4g", epoch, evaluation.reward)
        self._evaluations.append(evaluation)
        if epoch == 0 or _rank(evaluation.reward) > _rank(self._best.reward):
            self._best_epoch = epoch
            self._keep(policy)
            if self.hooks.save_fn:
                self.hooks.save_fn(policy)
        return evaluation

    def _keep(self, policy: Policy) -> None:
        self.best_policy = policy
        if self.learner.storable:
            save(self.learner.artifact(policy), self.folder / POLICY_FILE)

    def _returns(self, policy: Policy, *, fresh: bool) -> np.ndarray:
        with self._phase("evaluation", 6, int(fresh)):
            returns = self.evaluator.returns(policy, fresh=fresh)
        episodes = len(returns)
        metric = self.hooks.reward_metric
        if metric is None and returns.size != episodes:
            raise SettingError(
                self.reward_metric_key,
                f"the env rewards {returns.size // episodes} agents. Give a function that reduces an array "
                "(episodes, agents) to one number an episode.",
            )
        reduced = np.asarray(metric(returns.reshape(episodes, -1)), dtype=float) if metric else returns
        if reduced.size != episodes:
            raise SettingError(
                self.reward_metric_key, f"it gave the shape {reduced.shape}, not ({episodes},)."
            )
        return reduced.ravel()

    @contextmanager
    def _phase(self, name: str, *stream: int) -> Iterator[None]:
        """Time a block, and seed the global generators, so that dropout and the like repeat on resuming."""
        seed = np.random.SeedSequence(self.settings.seed, spawn_key=stream).generate_state(1)[0]
        began = time.perf_counter()
        with seeded_globals(int(seed), torch.device("cuda" if torch.cuda.is_initialized() else "cpu")):
            yield
        self._seconds[name] += time.perf_counter() - began


def action_space(log: Transitions, declared: ActionSpace | None) -> ActionSpace:
    """Return the declared action space, or else infer it from the log.

    Warn of actions that the log never shows, and of logged actions outside the range.
    """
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


def _mean_and_std(returns: np.ndarray) -> tuple[float, float]:
    if not np.isfinite(returns).all():
        warnings.warn("An evaluation's return is NaN or infinite, so it ranks last.", stacklevel=1)
        return math.nan, math.nan
    return float(returns.mean()), float(returns.std())


def _rank(reward: float) -> float:
    return -math.inf if math.isnan(reward) else reward
