"""Linear bandits as RLlib models and algorithms."""

from manyarms_models.bandits.linear import OnlineLinearRegression
from manyarms_models.rllib._algorithms import (
    LinearBandit,
    LinearBanditConfig,
    LinTS,
    LinTSConfig,
    LinUCB,
    LinUCBConfig,
    load_bandit,
)
from manyarms_models.rllib._learner import LinearBanditLearner
from manyarms_models.rllib._models import (
    DiscreteLinearModel,
    DiscreteLinearModelThompsonSampling,
    DiscreteLinearModelUCB,
    ParametricLinearModel,
    ParametricLinearModelThompsonSampling,
    ParametricLinearModelUCB,
)
from manyarms_models.rllib._module import LinearBanditModule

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
    "LinearBanditLearner",
    "LinearBanditModule",
    "OnlineLinearRegression",
    "ParametricLinearModel",
    "ParametricLinearModelThompsonSampling",
    "ParametricLinearModelUCB",
    "load_bandit",
]
