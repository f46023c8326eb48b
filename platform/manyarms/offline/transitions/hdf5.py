"""HDF5 files, and D4RL's layout of flat arrays in them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manyarms.errors import InputError
from manyarms.offline.transitions.pieces import Naming, Piece, find_roles, reporting_damage
from manyarms_models.extras import optional


def _h5py(path: Path) -> Any:
    return optional("h5py", f"Reading {path}")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    h5py = _h5py(path)
    with reporting_damage(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        yield file


def has_episode_groups(path: Path) -> bool:
    """Whether it is laid out as Minari's are."""
    with opened(path) as file:
        return any(re.fullmatch(r"episode_\d+", name) for name in file)


def hdf5_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    with opened(path) as file:
        names = find_roles(list(file), naming, str(path))
        arrays = {
            role: checked_dataset(checked_member(file, name, path), path) for role, name in names.items()
        }
        yield Piece(str(path), arrays, names)


@dataclass(frozen=True)
class _Dataset:
    dataset: Any
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reporting_damage(self.path, "HDF5"):
            return self.dataset[rows]


def checked_member(group: Any, name: str, path: Path) -> Any:
    h5py = _h5py(path)
    if isinstance(group.get(name, getlink=True), h5py.SoftLink | h5py.ExternalLink):
        raise InputError(f"{path}: {name} is a link, which could lead to any file. Store the data itself.")
    return group[name]


def checked_dataset(member: Any, path: Path) -> _Dataset:
    h5py = _h5py(path)
    name = member.name[1:]
    if not isinstance(member, h5py.Dataset):
        raise InputError(f"{path}: {name} is a group, as a Dict or Tuple space gives. Flatten it.")
    if member.external or member.is_virtual:
        raise InputError(
            f"{path}: {name} is kept in other files, which are never read. Store the data itself."
        )
    return _Dataset(member, path, member.shape or (), member.dtype)
