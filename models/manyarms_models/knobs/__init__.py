"""Tuning a system's knobs in few trials."""

from manyarms_models.knobs._engines import Engine, History
from manyarms_models.knobs._env import KnobEnv
from manyarms_models.knobs._knobs import Chain, Knob, Options, Range, magnitude
from manyarms_models.knobs._space import Config, KnobSpace, SpaceExhausted
from manyarms_models.knobs._surrogate import Surrogate, gaussian_ranks
from manyarms_models.knobs._tuner import EngineName, Goal, KnobTuner

__all__ = [
    "Chain",
    "Config",
    "Engine",
    "EngineName",
    "Goal",
    "History",
    "Knob",
    "KnobEnv",
    "KnobSpace",
    "KnobTuner",
    "Options",
    "Range",
    "SpaceExhausted",
    "Surrogate",
    "gaussian_ranks",
    "magnitude",
]
