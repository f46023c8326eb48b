"""Online ridge regression and the linear bandits built on it."""

from manyarms_models.checks import LARGEST
from manyarms_models.features import Encoding, FieldSurvey, as_text, plain_value
from manyarms_models.linear._bandit import KINDS, Kind, best_of_each
from manyarms_models.linear._discrete import Arm, DiscreteBandit, allowed_mask, checked_names
from manyarms_models.linear._inputs import as_floats, as_labels, as_reward, cross_features
from manyarms_models.linear._parametric import ParametricBandit
from manyarms_models.linear._regression import OnlineLinearRegression, check_size, runner_stream
from manyarms_models.linear._spaces import BanditShape

__all__ = [
    "KINDS",
    "LARGEST",
    "Arm",
    "BanditShape",
    "DiscreteBandit",
    "Encoding",
    "FieldSurvey",
    "Kind",
    "OnlineLinearRegression",
    "ParametricBandit",
    "allowed_mask",
    "as_floats",
    "as_labels",
    "as_reward",
    "as_text",
    "best_of_each",
    "check_size",
    "checked_names",
    "cross_features",
    "plain_value",
    "runner_stream",
]
