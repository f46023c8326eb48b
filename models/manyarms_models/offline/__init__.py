"""Learning from logs: off-policy estimators."""

from manyarms_models.offline._estimators import ESTIMATORS, Estimate, Evidence
from manyarms_models.offline._reward_model import RewardModel, RewardSums

__all__ = ["ESTIMATORS", "Estimate", "Evidence", "RewardModel", "RewardSums"]
