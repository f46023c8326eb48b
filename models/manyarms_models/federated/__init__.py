"""Tuning clients' hyperparameters while a federated model trains: FedEx, pFedEx and the one-run tuner."""

from manyarms_models.federated._auto import AutoFedPolicy
from manyarms_models.federated._base import Draw, FirstBaseline
from manyarms_models.federated._guard import ClientReport, Reports, within_norm
from manyarms_models.federated._personal import PFedExPolicy, restore_policy
from manyarms_models.federated._perturbation import neighbours
from manyarms_models.federated._policy import FedExPolicy
from manyarms_models.federated._schedules import SCHEDULES, Schedule
from manyarms_models.federated._space import Factor, SearchSpace
from manyarms_models.federated.lr_range import RangeTest
from manyarms_models.federated.rate_tuner import Decision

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
