"""Learning from logs: the offline training loop, its learners, and off-policy estimators."""

from manyarms_models.offline._bandits import Bandit, BanditLearner, require_one_step
from manyarms_models.offline._bcq import DiscreteBCQ
from manyarms_models.offline._cloning import BehaviourCloning
from manyarms_models.offline._cql import DiscreteCQL
from manyarms_models.offline._fqe import HeldOutJudge
from manyarms_models.offline._loop import Hooks, Judge, OfflineSummary, Schedule, Training
from manyarms_models.offline._neural import NeuralLearner, checked_widths
from manyarms_models.offline._policy import OfflinePolicy
from manyarms_models.offline._trainee import Learner, LearnerState, Policy, Trainee, actions_of
from manyarms_models.offline._transitions import (
    Transitions,
    bounds_of,
    described,
    digest,
    episode_returns,
)
from manyarms_models.ope import ESTIMATORS, Estimate, Evidence, RewardModel, RewardSums

__all__ = [
    "ESTIMATORS",
    "Bandit",
    "BanditLearner",
    "BehaviourCloning",
    "DiscreteBCQ",
    "DiscreteCQL",
    "Estimate",
    "Evidence",
    "HeldOutJudge",
    "Hooks",
    "Judge",
    "Learner",
    "LearnerState",
    "NeuralLearner",
    "OfflinePolicy",
    "OfflineSummary",
    "Policy",
    "RewardModel",
    "RewardSums",
    "Schedule",
    "Trainee",
    "Training",
    "Transitions",
    "actions_of",
    "bounds_of",
    "checked_widths",
    "described",
    "digest",
    "episode_returns",
    "require_one_step",
]
