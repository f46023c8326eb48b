"""Tuning clients' hyperparameters while a federated model trains: FedEx, pFedEx and the one-run tuner."""

from manyarms_models.fedex._auto import AutoFedPolicy
from manyarms_models.fedex._base import Draw, FirstBaseline
from manyarms_models.fedex._guard import ClientReport, Reports, within_norm
from manyarms_models.fedex._personal import PFedExPolicy, restore_policy
from manyarms_models.fedex._perturbation import neighbours
from manyarms_models.fedex._policy import FedExPolicy
from manyarms_models.fedex._schedules import SCHEDULES, Schedule
from manyarms_models.fedex._space import Factor, SearchSpace
from manyarms_models.fedex.lr_range import RangeTest
from manyarms_models.fedex.rate_tuner import Decision

__all__ = [
    "SCHEDULES",
    "AutoFedPolicy",
    "ClientReport",
    "Decision",
    "Draw",
    "Factor",
    "FedExPolicy",
    "FirstBaseline",
    "PFedExPolicy",
    "RangeTest",
    "Reports",
    "Schedule",
    "SearchSpace",
    "neighbours",
    "restore_policy",
    "within_norm",
]
