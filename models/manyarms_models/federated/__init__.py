"""Tuning clients' hyperparameters during one federated run: `AutoFedPolicy`, FedEx and pFedEx."""

from manyarms_models.federated.auto import AutoFedPolicy, Decision
from manyarms_models.federated.fedex import Draw, FedExPolicy
from manyarms_models.federated.pfedex import PFedExPolicy, restore_policy
from manyarms_models.federated.range_test import RangeTest
from manyarms_models.federated.space import Factor, SearchSpace

__all__ = [
    "AutoFedPolicy",
    "Decision",
    "Draw",
    "Factor",
    "FedExPolicy",
    "PFedExPolicy",
    "RangeTest",
    "SearchSpace",
    "restore_policy",
]
