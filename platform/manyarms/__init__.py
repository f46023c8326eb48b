"""Try something, measure it, and learn what to try next."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manyarms.api import check, report, restore, resume, run, trainable
    from manyarms.data.transitions.reading import read_transitions
    from manyarms.errors import InputError, RunError
    from manyarms.grids.searcher import KnobSearcher
    from manyarms.interop.federatedscope import export_federatedscope, import_federatedscope
    from manyarms.jobs.knobs.atune.pipe import atune_optimizer
    from manyarms.jobs.offline.trainer import offline_trainer
    from manyarms.live.bandit import LiveBandit
    from manyarms.runs.saved import load, save
    from manyarms_models.episodic import EpisodicBandit, NeuralDictionary, NeuralDictionarySet
    from manyarms_models.fedex import FedExPolicy, PFedExPolicy
    from manyarms_models.knobs import KnobEnv, KnobTuner, Options, Range, SpaceExhausted
    from manyarms_models.linear import DiscreteBandit, OnlineLinearRegression, ParametricBandit
    from manyarms_models.offline import (
        BehaviourCloning,
        DiscreteBCQ,
        DiscreteCQL,
        OfflinePolicy,
        OfflineSummary,
        Transitions,
    )

__all__ = [
    "BehaviourCloning",
    "DiscreteBCQ",
    "DiscreteBandit",
    "DiscreteCQL",
    "EpisodicBandit",
    "FedExPolicy",
    "InputError",
    "KnobEnv",
    "KnobSearcher",
    "KnobTuner",
    "LiveBandit",
    "NeuralDictionary",
    "NeuralDictionarySet",
    "OfflinePolicy",
    "OfflineSummary",
    "OnlineLinearRegression",
    "Options",
    "PFedExPolicy",
    "ParametricBandit",
    "Range",
    "RunError",
    "SpaceExhausted",
    "Transitions",
    "atune_optimizer",
    "check",
    "export_federatedscope",
    "import_federatedscope",
    "load",
    "offline_trainer",
    "read_transitions",
    "report",
    "restore",
    "resume",
    "run",
    "save",
    "trainable",
]

# Names load on first use, so that the command line starts without torch or Ray.
_HOMES = {
    "manyarms.api": ("check", "report", "restore", "resume", "run", "trainable"),
    "manyarms.data.transitions.reading": ("read_transitions",),
    "manyarms.errors": ("InputError", "RunError"),
    "manyarms.jobs.knobs.atune.pipe": ("atune_optimizer",),
    "manyarms.jobs.offline.trainer": ("offline_trainer",),
    "manyarms.live.bandit": ("LiveBandit",),
    "manyarms.interop.federatedscope": ("export_federatedscope", "import_federatedscope"),
    "manyarms.runs.saved": ("load", "save"),
    "manyarms.grids.searcher": ("KnobSearcher",),
    "manyarms_models.episodic": ("EpisodicBandit", "NeuralDictionary", "NeuralDictionarySet"),
    "manyarms_models.fedex": ("FedExPolicy", "PFedExPolicy"),
    "manyarms_models.knobs": ("KnobEnv", "KnobTuner", "Options", "Range", "SpaceExhausted"),
    "manyarms_models.linear": ("DiscreteBandit", "OnlineLinearRegression", "ParametricBandit"),
    "manyarms_models.offline": (
        "BehaviourCloning",
        "DiscreteBCQ",
        "DiscreteCQL",
        "OfflinePolicy",
        "OfflineSummary",
        "Transitions",
    ),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("manyarms")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'manyarms' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
