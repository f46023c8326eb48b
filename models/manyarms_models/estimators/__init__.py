"""Estimators of a policy's value from logged decisions, and confidence intervals."""

from manyarms_models.estimators.moments import Estimate, Moments, user_buckets
from manyarms_models.estimators.off_policy import ESTIMATORS, Evidence, robust_terms
from manyarms_models.estimators.reward_model import RewardModel, RewardSums, random_projection

__all__ = [
    "ESTIMATORS",
    "Estimate",
    "Evidence",
    "Moments",
    "RewardModel",
    "RewardSums",
    "random_projection",
    "robust_terms",
    "user_buckets",
]
