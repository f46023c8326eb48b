"""Off-policy evaluation: estimators of a policy's value from logged decisions, and their intervals."""

from manyarms_models.estimators._estimators import ESTIMATORS, Estimate, Evidence
from manyarms_models.estimators._reward_model import RewardModel, RewardSums

__all__ = ["ESTIMATORS", "Estimate", "Evidence", "RewardModel", "RewardSums"]
