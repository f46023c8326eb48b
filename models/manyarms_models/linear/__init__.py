"""Online ridge regression and the linear bandits built on it."""

from manyarms_models.linear._bandit import KINDS, Kind
from manyarms_models.linear._discrete import Arm, DiscreteBandit
from manyarms_models.linear._inputs import cross_features
from manyarms_models.linear._parametric import ParametricBandit
from manyarms_models.linear._regression import OnlineLinearRegression, check_size

__all__ = [
    "KINDS",
    "Arm",
    "DiscreteBandit",
    "Kind",
    "OnlineLinearRegression",
    "ParametricBandit",
    "check_size",
    "cross_features",
]
