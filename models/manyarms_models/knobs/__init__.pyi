from ._engines import pareto_indices
from ._env import KnobEnv
from ._knobs import Chain, Knob, Options, Range, magnitude, plain
from ._space import Config, KnobSpace, SpaceExhausted
from ._surrogate import Surrogate
from ._tuner import EngineName, Goal, KnobTuner

__all__ = [
    "Chain",
    "Config",
    "EngineName",
    "Goal",
    "Knob",
    "KnobEnv",
    "KnobSpace",
    "KnobTuner",
    "Options",
    "Range",
    "SpaceExhausted",
    "Surrogate",
    "magnitude",
    "pareto_indices",
    "plain",
]
