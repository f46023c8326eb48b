"""What the job and `offline_trainer` both settle before they train."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from manyarms.data.transitions.checking import Fit
from manyarms.envs.sequential import SequentialEnv
from manyarms_models.linear import DiscreteBandit
from manyarms_models.offline import (
    Bandit,
    BanditLearner,
    HeldOutJudge,
    Hooks,
    Judge,
    NeuralLearner,
    Schedule,
    Trainee,
    Training,
    Transitions,
    episode_returns,
)

POLICY_FILE = "policy.safetensors"


@dataclass(frozen=True)
class Plan:
    log: Transitions
    actions: int
    schedule: Schedule
    held_out: HeldOutJudge | None
    """The judge, where there is no environment."""

    @classmethod
    def of(
        cls,
        log: Transitions,
        actions: int,
        schedule: Schedule,
        env: SequentialEnv | None,
        holdout: float,
        gamma: float,
    ) -> Self:
        return cls(
            log, actions, schedule, None if env else HeldOutJudge(log, actions, holdout, gamma, schedule.seed)
        )

    @property
    def training_rows(self) -> np.ndarray:
        return self.held_out.training_rows if self.held_out else np.arange(len(self.log))

    def training_log(self) -> Transitions:
        return self.log[self.training_rows] if self.held_out else self.log

    def logged_reward(self) -> float:
        return self.held_out.logged_reward() if self.held_out else float(episode_returns(self.log).mean())

    def trainee(self, learner: Any) -> Trainee:
        if isinstance(learner, Bandit):
            rows = len(self.training_rows)
            drawn = self.schedule.updates * self.schedule.batch_size
            learner = BanditLearner(learner, self.log, rows)
            if drawn < rows:
                message = f"The bandit will see {drawn:,} of its {rows:,} rows. Raise epochs or batch_size."
                warnings.warn(message, stacklevel=1)
        return Trainee.of(learner)

    def training(self, trainee: Trainee, played: Judge | None, hooks: Hooks) -> Training:
        judge = self.held_out or played
        assert judge is not None
        return Training(trainee, self.log, self.training_rows, judge, self.schedule, hooks)


def warn_of_unlogged_actions(log: Transitions, actions: int) -> None:
    """Usually they are counted from 1. Nothing is learnt of action 0 then, and a policy may still take it."""
    if len(absent := np.flatnonzero(np.bincount(log.actions, minlength=actions) == 0)):
        warnings.warn(
            f"The log never shows {len(absent):,} of the {actions:,} actions, such as {absent[0]}, and a "
            "policy may still take them. Actions are counted from 0.",
            stacklevel=1,
        )


def fit_of(env: SequentialEnv | None, learner: Any) -> Fit:
    """What a log must fit: the environment, or else a learner of ours, which must itself fit the former."""
    if isinstance(learner, NeuralLearner):
        own = Fit("the learner", learner.features, learner.actions)
    elif isinstance(learner, DiscreteBandit):
        own = Fit("the bandit", learner.features, len(learner.arms))
    else:
        own = Fit()
    if env is None:
        return own
    if own.owner and (own.features, own.actions) != (env.features, env.actions):
        raise ValueError(
            f"{own.owner} has {own.features} features and {own.actions} actions, but {env.name} has "
            f"{env.features} and {env.actions}."
        )
    return Fit(env.name, env.features, env.actions)
