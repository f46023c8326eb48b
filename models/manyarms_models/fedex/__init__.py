"""FedEx: learning clients' hyperparameters while a federated model trains."""

from manyarms_models.fedex._policy import Draw, FedExPolicy, FirstBaseline
from manyarms_models.fedex._schedules import SCHEDULES, Schedule
from manyarms_models.fedex._space import Factor, SearchSpace

__all__ = ["SCHEDULES", "Draw", "Factor", "FedExPolicy", "FirstBaseline", "Schedule", "SearchSpace"]
