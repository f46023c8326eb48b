"""Linear bandits as RLlib models and algorithms."""

from manyarms_models.linear import OnlineLinearRegression
from manyarms_models.rllib._algorithms import (
    LinearBandit,
    LinearBanditConfig,
    LinTS,
    LinTSConfig,
    LinUCB,
    LinUCBConfig,
)
from manyarms_models.rllib._models import (
    DiscreteLinearModel,
    DiscreteLinearModelThompsonSampling,
    DiscreteLinearModelUCB,
    ParametricLinearModel,
    ParametricLinearModelThompsonSampling,
    ParametricLinearModelUCB,
)

__all__ = [
    "DiscreteLinearModel",
    "DiscreteLinearModelThompsonSampling",
    "DiscreteLinearModelUCB",
    "LinTS",
    "LinTSConfig",
    "LinUCB",
    "LinUCBConfig",
    "LinearBandit",
    "LinearBanditConfig",
    "OnlineLinearRegression",
    "ParametricLinearModel",
    "ParametricLinearModelThompsonSampling",
    "ParametricLinearModelUCB",
]
