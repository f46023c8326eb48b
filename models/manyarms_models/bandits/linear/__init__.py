"""Online ridge regression and the linear bandits built on it."""

from typing import TYPE_CHECKING

import lazy_loader

from manyarms_models.bandits.arms import Arm, as_labels, checked_names
from manyarms_models.bandits.exploration import best_of_each
from manyarms_models.bandits.features import Encoding, FieldSurvey, as_text, plain_value
from manyarms_models.bandits.linear._bandit import KINDS, Kind
from manyarms_models.bandits.linear._discrete import DiscreteBandit
from manyarms_models.bandits.linear._parametric import ParametricBandit
from manyarms_models.bandits.linear._ridge import check_size, runner_stream
from manyarms_models.bandits.linear._spaces import BanditShape, cross_features
from manyarms_models.checks import LARGEST, as_floats, as_reward

if TYPE_CHECKING:
    from manyarms_models.bandits.linear._regression import OnlineLinearRegression

__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"_regression": ["OnlineLinearRegression"]})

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
