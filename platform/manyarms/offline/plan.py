"""What the job and `offline_trainer` both settle before they train."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from manyarms.envs.sequential import SequentialEnv
from manyarms.offline.transitions.pieces import Fit
from manyarms_models import offline
from manyarms_models.offline import (
    BanditLearner,
    LearnerAdapter,
    LinearLearner,
    Schedule,
    Transitions,
    episode_returns,
)
from manyarms_models.spaces import ActionSpace, Bounds


@dataclass(frozen=True)
class Plan:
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
        return self.held_out.logged_reward() if self.held_out else float(episode_returns(self.log).mean())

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
    """What the log shows, where nothing is declared. It warns of a misfit that training can live with."""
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
