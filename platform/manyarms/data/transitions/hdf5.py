"""HDF5, in D4RL's layout of flat arrays or Minari's of a group for each episode."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.data.transitions.checking import DISCRETE_ONLY
from manyarms.data.transitions.pieces import Naming, Piece, Role, Rows, find_roles, reporting_damage
from manyarms.errors import InputError
from manyarms.experiment.text import read_bytes
from manyarms_models.extras import optional

MINARI_FILE = "main_data.hdf5"
MINARI_METADATA = "metadata.json"


def hdf5_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    h5py = optional("h5py", f"Reading {path}")
    with reporting_damage(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        episodes = [name for name in file if re.fullmatch(r"episode_\d+", name)]
        if not episodes:
            names = find_roles(list(file), naming, str(path))
            yield Piece(
                str(path), {role: _array(h5py, file, name, path) for role, name in names.items()}, names
            )
            return
        _check_minari_spaces(path.with_name(MINARI_METADATA))
        for number, name in enumerate(sorted(episodes, key=lambda name: (len(name), name))):
            yield _episode(h5py, _member(h5py, file, name, path), number, naming, path)


@dataclass(frozen=True)
class _Stretch:
    """Some rows of a dataset."""

    dataset: Any
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: int = 0

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reporting_damage(self.path, "HDF5"):
            return self.dataset[self.first + rows.start : self.first + min(rows.stop, self.shape[0])]


def _episode(h5py: Any, group: Any, number: int, naming: Naming, path: Path) -> Piece:
    where = f"{path}, {group.name[1:]}"
    names = find_roles(list(group) if isinstance(group, h5py.Group) else [], naming, where)
    found = {role: _array(h5py, group, name, path) for role, name in names.items()}
    seen = found["observations"]
    steps = (found["actions"].shape or (0,))[0]
    if seen.shape[:1] != (steps + 1,):
        raise InputError(
            f"{where}: observations has the shape {seen.shape}, beside {steps:,} actions. "
            "A Minari episode has one more observation than it has actions."
        )
    shape = (steps, *seen.shape[1:])
    arrays: dict[Role, Rows] = {
        **found,
        "observations": _Stretch(seen.dataset, path, shape, seen.dtype),
        "next_observations": _Stretch(seen.dataset, path, shape, seen.dtype, first=1),
        "episode": np.broadcast_to(np.int64(number), (steps,)),
    }
    return Piece(
        where, arrays, names | {"next_observations": "the next of observations", "episode": "episode"}
    )


def _member(h5py: Any, group: Any, name: str, path: Path) -> Any:
    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise InputError(f"{path}: {name} is a link, which could lead to any file. Store the data itself.")
    return group[name]


def _array(h5py: Any, group: Any, name: str, path: Path) -> _Stretch:
    dataset = _member(h5py, group, name, path)
    if not isinstance(dataset, h5py.Dataset):
        raise InputError(
            f"{path}: {dataset.name[1:]} is a group, as a Dict or Tuple space gives. Flatten it."
        )
    if dataset.external or dataset.is_virtual:
        raise InputError(
            f"{path}: {name} is kept in other files, which are never read. Store the data itself."
        )
    return _Stretch(dataset, path, dataset.shape or (), dataset.dtype)


def _check_minari_spaces(path: Path) -> None:
    """The arrays alone cannot tell a numbered state from a measurement. The metadata is not required."""
    if not path.is_file():
        return
    try:
        metadata = json.loads(read_bytes(path))
        seen, actions = (json.loads(metadata[f"{key}_space"])["type"] for key in ("observation", "action"))
    except (ValueError, KeyError, TypeError, RecursionError):
        return
    if actions != "Discrete":
        raise InputError(f"{path}: the actions are a {actions} space. {DISCRETE_ONLY}")
    if seen not in ("Box", "MultiBinary"):
        raise InputError(
            f"{path}: the observations are a {seen} space, and they must be vectors. Flatten them."
        )
