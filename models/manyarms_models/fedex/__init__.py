"""FedEx: learning clients' hyperparameters while a federated model trains."""

from manyarms_models.fedex._base import Draw, FirstBaseline
from manyarms_models.fedex._personal import PFedExPolicy
from manyarms_models.fedex._perturbation import neighbours
from manyarms_models.fedex._policy import FedExPolicy
from manyarms_models.fedex._schedules import SCHEDULES, Schedule
from manyarms_models.fedex._space import Factor, SearchSpace

__all__ = [
    "SCHEDULES",
    "Draw",
    "Factor",
    "FedExPolicy",
    "FirstBaseline",
    "PFedExPolicy",
    "Schedule",
    "SearchSpace",
    "neighbours",
]
