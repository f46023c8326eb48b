"""Saving learners and loading them back."""

import re
from os import PathLike
from pathlib import Path
from typing import Any

from manyarms.errors import InputError
from manyarms.runs.store import read_state, write_state
from manyarms_models.episodic import EpisodicBandit, EpisodicPolicy, NeuralDictionary, NeuralDictionarySet
from manyarms_models.fedex import FedExPolicy, PFedExPolicy
from manyarms_models.knobs import KnobTuner
from manyarms_models.linear import DiscreteBandit, ParametricBandit
from manyarms_models.offline import LearnerState, OfflinePolicy

# The keys are written into files, so they never change.
_LEARNERS: dict[str, Any] = {
    "DiscreteBandit": DiscreteBandit,
    "ParametricBandit": ParametricBandit,
    "FedExPolicy": FedExPolicy,
    "PFedExPolicy": PFedExPolicy,
    "KnobTuner": KnobTuner,
    "OfflinePolicy": OfflinePolicy,
    "LearnerState": LearnerState,
    "NeuralDictionary": NeuralDictionary,
    "NeuralDictionarySet": NeuralDictionarySet,
    "EpisodicBandit": EpisodicBandit,
    "EpisodicPolicy": EpisodicPolicy,
}


def save(learner: object, path: str | PathLike[str]) -> None:
    """Write a learner to one file, replacing any that is there atomically."""
    for kind, learner_type in _LEARNERS.items():
        if isinstance(learner, learner_type):
            return write_state(Path(path), kind, learner.get_state())
    raise ValueError(f"A {type(learner).__name__} cannot be saved; these can: {', '.join(_LEARNERS)}.")


def load(path: str | PathLike[str]) -> Any:
    """The learner that `save` or a run wrote, on the CPU. It goes on exactly as the saved one would.

    In a folder, that is the `.safetensors` file with the highest number at the end of its name.
    """
    path = _latest(Path(path)) if Path(path).is_dir() else Path(path)
    kind, state = read_state(path)
    if kind not in _LEARNERS:
        raise InputError(f"{path}: it holds a {kind}, not one of {', '.join(_LEARNERS)}.")
    return _LEARNERS[kind].from_state(state)


def _latest(folder: Path) -> Path:
    matches = {file: re.search(r"[0-9]+$", file.stem) for file in sorted(folder.glob("*.safetensors"))}
    numbers = {file: int(match[0]) for file, match in matches.items() if match}
    if not numbers:
        fix = f"Name a file, such as {next(iter(matches))}." if matches else "Name a file."
        raise InputError(f"{folder}: it holds no numbered file, like memory-12.safetensors. {fix}")
    return max(numbers, key=numbers.__getitem__)
