"""Files of named arrays: numpy's archives, which are read as streams, and HDF5."""

import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from manyarms.errors import InputError
from manyarms.offline.transitions.pieces import Naming, Piece, find_roles, reporting_damage
from manyarms_models.extras import optional

_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, tokenize.TokenError)


def npz_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    with ExitStack() as stack:
        with reporting_damage(path, "npz", *_DAMAGE):
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
            if not members:
                raise InputError(
                    f"{path}: this archive holds no arrays. Save the log as npz, CSV, xlsx or Parquet."
                )
            names = find_roles(members, naming, str(path))
            arrays = {
                role: _Member(
                    stack.enter_context(archive.open(members[name])), members[name].file_size, path, name
                )
                for role, name in names.items()
            }
        yield Piece(str(path), arrays, names)


class _Member:
    def __init__(self, stream: IO[bytes], size: int, path: Path, name: str) -> None:
        self._stream = stream
        self._path = path
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        self.shape, self._by_column, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise InputError(
                f"{path}: {name} holds Python objects, which numpy stores as a pickle, and loading one "
                "can run any code. Save it as an array of numbers, with rows of equal length."
            )
        declared = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape, default=0) < 0 or declared != size - stream.tell():
            raise ValueError(f"{name} does not hold the shape {self.shape} that it declares")
        self._whole: np.ndarray | None = None

    def __getitem__(self, rows: slice) -> np.ndarray:
        count = len(range(self.shape[0])[rows])
        if not self._by_column:
            return self._read((count, *self.shape[1:]))
        whole = self._read(self.shape[::-1]).T if self._whole is None else self._whole
        self._whole = whole if rows.stop < self.shape[0] else None
        return whole[rows]

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        with reporting_damage(self._path, "npz", *_DAMAGE):
            content = self._stream.read(math.prod(shape) * self.dtype.itemsize)
            return np.frombuffer(content, self.dtype).reshape(shape)


def _h5py(path: Path) -> Any:
    return optional("h5py", f"Reading {path}")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    h5py = _h5py(path)
    with reporting_damage(path, "HDF5"), h5py.File(path, "r", locking=False) as file:
        yield file


def has_episode_groups(path: Path) -> bool:
    """Tell whether an HDF5 file has a group for each episode, as Minari's do."""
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
