"""Saving learners and loading them back."""

import re
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from manyarms.core.paths import user_path
from manyarms.core.state_file import read_state, write_state
from manyarms.errors import InputError
from manyarms_models.bandits.kinds import class_paths

# The keys are written into files, so they never change. A class is imported when it is first needed.
# Bandits with fixed arms are in `manyarms_models.bandits.kinds`.
_LEARNERS = {
    "ParametricBandit": "manyarms_models.bandits.linear:ParametricBandit",
    "AutoFedPolicy": "manyarms_models.federated:AutoFedPolicy",
    "ItemBandit": "manyarms_models.bandits.items:ItemBandit",
    "FedExPolicy": "manyarms_models.federated:FedExPolicy",
    "PFedExPolicy": "manyarms_models.federated:PFedExPolicy",
    "KnobTuner": "manyarms_models.knobs:KnobTuner",
    "OfflinePolicy": "manyarms_models.offline:OfflinePolicy",
    "LearnerState": "manyarms_models.offline:LearnerState",
    "NeuralDictionary": "manyarms_models.episodic:NeuralDictionary",
    "NeuralDictionarySet": "manyarms_models.episodic:NeuralDictionarySet",
    "EpisodicPolicy": "manyarms_models.episodic:EpisodicPolicy",
}


def save(learner: Any, path: str | PathLike[str]) -> None:
    """Write a learner to one safetensors file. Nothing is pickled.

    Args:
        learner: A bandit, a policy, a tuner or a memory of this package.
        path: The file. One that is there is replaced atomically.

    Raises:
        ValueError: If objects of that class cannot be saved.
        OSError: If the file cannot be written. An earlier one is left whole.

    Examples:
        >>> import manyarms
        >>> manyarms.save(manyarms.DiscreteBandit(["a", "b"], features=2), "bandit.safetensors")
        >>> manyarms.load("bandit.safetensors").choose([0.5, 1.0]) in ("a", "b")
        True
    """
    write_state(user_path(path), stored_name(learner), learner.get_state())


def load(path: str | PathLike[str]) -> Any:
    """Read a learner that `save` or a run wrote.

    Args:
        path: The file. In a folder, the `.safetensors` file with the highest number at the end of its name.

    Returns:
        The learner, on the CPU. It continues exactly as the saved one would.

    Raises:
        InputError: If the file is missing or damaged, holds no learner, or is of a later release's format.
    """
    path = user_path(path)
    path = _latest(path) if path.is_dir() else path
    kind, state = read_state(path)
    return stored_class(kind, path).from_state(state)


def stored_name(learner: Any) -> str:
    """Return the name that files give a learner's class. A user's subclass is stored as its parent."""
    classes = class_paths() | _LEARNERS
    for base in type(learner).__mro__:
        if base.__name__ in classes and resolve_name(classes[base.__name__]) is base:
            return base.__name__
    raise ValueError(f"A {type(learner).__name__} cannot be saved; these can: {', '.join(classes)}.")


def stored_class(name: str, path: Path | str) -> Any:
    """Return the class for a name that was read from the file at `path`."""
    classes = class_paths() | _LEARNERS
    if name not in classes:
        raise InputError(f"{path}: it holds a {name}, not one of {', '.join(classes)}.")
    return resolve_name(classes[name])


def _latest(folder: Path) -> Path:
    matches = {file: re.search(r"[0-9]+$", file.stem) for file in sorted(folder.glob("*.safetensors"))}
    numbers = {file: int(match[0]) for file, match in matches.items() if match}
    if not numbers:
        fix = f"Name a file, such as {next(iter(matches))}." if matches else "Name a file."
        raise InputError(f"{folder}: it holds no numbered file, like memory-12.safetensors. {fix}")
    return max(numbers, key=numbers.__getitem__)
