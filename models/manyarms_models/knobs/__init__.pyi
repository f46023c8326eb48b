from ._engines import Engine, History, pareto_indices
from ._env import KnobEnv
from ._knobs import Chain, Knob, Options, Range, magnitude, plain
from ._space import Config, KnobSpace, SpaceExhausted
from ._surrogate import Surrogate, gaussian_ranks
from ._tuner import EngineName, Goal, KnobTuner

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
    "pareto_indices",
    "plain",
]
