"""Online ridge regression and the linear bandits built on it."""

from typing import TYPE_CHECKING

import lazy_loader

from manyarms_models.bandits.linear._bandit import KINDS, DiscreteBandit, Kind
from manyarms_models.bandits.linear._parametric import ParametricBandit
from manyarms_models.bandits.linear._posterior import check_size, runner_stream

if TYPE_CHECKING:
    from manyarms_models.bandits.linear._regression import OnlineLinearRegression

__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"_regression": ["OnlineLinearRegression"]})

__all__ = [
    "KINDS",
    "DiscreteBandit",
    "Kind",
    "OnlineLinearRegression",
    "ParametricBandit",
    "check_size",
    "runner_stream",
]
