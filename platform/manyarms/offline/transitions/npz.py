"""numpy's archives, read as streams so that a converted array is never in memory twice."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from manyarms.errors import InputError
from manyarms.offline.transitions.pieces import Naming, Piece, find_roles, reporting_damage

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
