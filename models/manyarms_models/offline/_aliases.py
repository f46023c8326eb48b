"""The names under which some classes were first released."""

from manyarms_models.estimators import ESTIMATORS, Estimate, Evidence, RewardModel, RewardSums
from manyarms_models.offline._bandits import LinearLearner
from manyarms_models.offline._held_out import HeldOutEvaluator
from manyarms_models.offline._learner import LearnerAdapter
from manyarms_models.offline._loop import Evaluator

Bandit = LinearLearner
Judge = Evaluator
HeldOutJudge = HeldOutEvaluator
Trainee = LearnerAdapter

__all__ = [
    "ESTIMATORS",
    "Bandit",
    "Estimate",
    "Evidence",
    "HeldOutJudge",
    "Judge",
    "RewardModel",
    "RewardSums",
    "Trainee",
]
