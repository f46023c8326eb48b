"""Logs that are stored as arrays: npz, HDF5 and Minari datasets."""

import io
import json
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from manyarms.core.text import read_bytes
from manyarms.errors import InputError
from manyarms.offline.transitions.checking import require_memory
from manyarms.offline.transitions.pieces import Naming, Piece, Role, Rows, find_roles, reporting_damage
from manyarms_models.extras import optional
from manyarms_models.spaces import MAX_FEATURES, OneHot

_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, tokenize.TokenError)

_HDF5_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_MAX_METADATA_BYTES = 2**28

Space = dict[str, Any]
"""A Gymnasium space as Minari serialises it. It is empty where the dataset does not say."""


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


def dataset_files(files: Sequence[Path], folder: Path) -> list[Path]:
    """Return those of a folder's files that make up its Minari dataset, if it has one."""
    roots = sorted({root for file in files if (root := _root_of(file))})
    if len(roots) > 1:
        raise InputError(f"{folder} holds {len(roots)} Minari datasets. Name one, such as {roots[0].parent}.")
    return [file for file in files if roots and (_root_of(file) or file.name == _METADATA)]


def is_minari(file: Path) -> bool:
    return _root_of(file) is not None and file.is_file()


def minari_pieces(files: Sequence[Path], naming: Naming, *, whole: bool) -> Iterator[Piece]:
    """Yield a piece for each episode. With `whole`, check that no episode's file is missing."""
    files = [file for file in files if file.name != _METADATA]
    metadata = _metadata((_root_of(files[0]) or files[0].parent) / _METADATA)
    if files[0].suffix not in (".arrow", ".parquet"):
        yield from _hdf5_episodes(files[0], metadata, naming)
        return
    if whole and isinstance(total := metadata.get("total_episodes"), int) and total > len(files):
        raise InputError(f"{files[0].parents[1]}: it should hold {total:,} episodes, and has {len(files):,}.")
    spaces = _spaces(metadata, files[0])
    for file in files:
        yield _arrow_episode(file, spaces, naming)


def _root_of(file: Path) -> Path | None:
    """Return the folder with the dataset's metadata, if this file holds Minari steps."""
    if file.name == _HDF5_FILE:
        return file.parent
    is_part = re.fullmatch(r"part-\d+\.(arrow|parquet)", file.name) and file.parent.name.isdecimal()
    return file.parent.parent if is_part and file.with_name(_METADATA).is_file() else None


def _metadata(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    with reporting_damage(path, "JSON"):
        return dict(json.loads(read_bytes(path, _MAX_METADATA_BYTES)))


def _spaces(metadata: dict[str, Any], path: Path) -> dict[Role, Space]:
    keys: dict[Role, str] = {"observations": "observation_space", "actions": "action_space"}
    with reporting_damage(path, "Minari"):
        return {role: dict(json.loads(metadata.get(key, "{}"))) for role, key in keys.items()}


def _hdf5_episodes(path: Path, metadata: dict[str, Any], naming: Naming) -> Iterator[Piece]:
    with opened(path) as file:
        spaces = _spaces(dict(file.attrs) | metadata, path)  # Minari 0.4 kept them in the file
        episodes = [name for name in file if re.fullmatch(r"episode_\d+", name)]
        for number, name in enumerate(sorted(episodes, key=lambda name: (len(name), name))):
            where = f"{path}, {name}"
            group = _Group(checked_member(file, name, path), path)
            names = find_roles(group.keys(), naming, where)
            columns = {
                role: _Columns.of(group[key], spaces.get(role, {}), path) for role, key in names.items()
            }
            yield _episode(where, number, columns, names)


def _arrow_episode(path: Path, spaces: dict[Role, Space], naming: Naming) -> Piece:
    """Read an Arrow episode, whose last row has the final observation and pads the other columns."""
    import pyarrow as pa
    import pyarrow.dataset

    with reporting_damage(path, "Minari", pa.ArrowException):
        dataset = pa.dataset.dataset(path, format=path.suffix[1:])
        names = find_roles(dataset.schema.names, naming, str(path))
        wanted = list(names.values())
        width = sum(_arrow_width(dataset.schema.field(name).type) for name in wanted)
        require_memory(str(path), dataset.count_rows(), width)
        table = dataset.to_table(columns=wanted, use_threads=False)
        columns = {
            role: _Columns.of(_from_arrow(table[name].combine_chunks()), spaces.get(role, {}), path)
            for role, name in names.items()
        }
    steps = max(0, table.num_rows - 1)
    unpadded = {role: replace(each, rows=steps) for role, each in columns.items() if role != "observations"}
    return _episode(str(path), int(path.parent.name), columns | unpadded, names)


def _episode(where: str, number: int, columns: dict[Role, "_Columns"], names: dict[Role, str]) -> Piece:
    seen = columns["observations"]
    actions = columns["actions"]
    steps = actions.rows
    if seen.rows != steps + 1:
        raise InputError(
            f"{where}: observations has the shape {seen.shape}, beside {steps:,} actions. "
            "A Minari episode has one more observation than it has actions."
        )
    kinds = {space.get("type") for _, space in actions.leaves}
    if kinds - {"Box", None} and (kinds != {"Discrete"} or len(actions.leaves) > 1):
        raise InputError(f"{where}: the actions must be one Discrete space, or Box spaces.")
    arrays: dict[Role, Rows] = {
        **columns,
        "observations": replace(seen, rows=steps),
        "next_observations": replace(seen, rows=steps, first=1),
        "episode": np.broadcast_to(np.int64(number), (steps,)),
    }
    names = names | {"next_observations": "the next of observations", "episode": "episode"}
    continuous = None if None in kinds else kinds == {"Box"}
    return Piece(where, arrays, names, continuous=continuous, categories=seen.categories())


@dataclass(frozen=True)
class _Group:
    """An HDF5 group as a mapping that follows no link."""

    group: Any
    path: Path

    def keys(self) -> list[str]:
        return list(self.group) if hasattr(self.group, "keys") else []

    def __getitem__(self, name: str) -> Any:
        member = checked_member(self.group, name, self.path)
        return _Group(member, self.path) if hasattr(member, "keys") else checked_dataset(member, self.path)


@dataclass(frozen=True)
class _Columns:
    """The leaves of a space, end to end, in the order of `gymnasium.spaces.flatten`."""

    leaves: list[tuple[Any, Space]]
    path: Path
    rows: int
    first: int = 0

    @classmethod
    def of(cls, stored: Any, space: Space, path: Path) -> "_Columns":
        leaves = list(_leaves(stored, space))
        if len({array.shape[:1] for array, _ in leaves}) != 1 or not leaves[0][0].shape:
            raise InputError(f"{path}: every part of a space needs one row for each step.")
        for array, leaf in leaves:
            if array.dtype.kind not in "biuf" and not _is_jpeg(array, leaf):
                kind = leaf.get("type", "stored")
                raise InputError(f"{path}: a {kind} space holds no numbers. Write the dataset without it.")
        return cls(leaves, path, leaves[0][0].shape[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, sum(_width(*leaf) for leaf in self.leaves)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*(np.uint8 if _is_jpeg(*leaf) else leaf[0].dtype for leaf in self.leaves))

    def __getitem__(self, rows: slice) -> np.ndarray:
        wanted = slice(self.first + rows.start, self.first + min(rows.stop, self.rows))
        with reporting_damage(self.path, "Minari"):
            parts = [
                _decoded(array[wanted], space) if _is_jpeg(array, space) else array[wanted]
                for array, space in self.leaves
            ]
        return np.hstack([part.reshape(len(part), -1) for part in parts])

    def categories(self) -> OneHot | None:
        if self.shape[1] > MAX_FEATURES or not any("Discrete" in s.get("type", "") for _, s in self.leaves):
            return None
        counts = []
        starts = []
        with reporting_damage(self.path, "Minari", OverflowError):
            for array, space in self.leaves:
                own = space["n"] if space.get("type") == "Discrete" else space.get("nvec", 0)
                counts.append(np.broadcast_to(np.ravel(own), _width(array, space)))
                starts.append(np.broadcast_to(np.ravel(space.get("start", 0)), _width(array, space)))
            return OneHot(np.concatenate(counts).astype(np.int64), np.concatenate(starts).astype(np.int64))


def _leaves(stored: Any, space: Space) -> Iterator[tuple[Any, Space]]:
    if not hasattr(stored, "keys"):
        yield stored, space
        return
    keys = sorted(stored.keys())
    if all(key.removeprefix("_index_").isdecimal() for key in keys):  # a Tuple's
        keys.sort(key=len)
    subspaces = space.get("subspaces") or [{}] * len(keys)
    pairs = subspaces.items() if isinstance(subspaces, dict) else zip(keys, subspaces, strict=True)
    for key, subspace in pairs:
        yield from _leaves(stored[key], dict(subspace))


def _is_jpeg(array: Any, space: Space) -> bool:
    """Tell from the shapes whether images are stored as JPEG, since older datasets have no flag for it."""
    shape = space.get("shape", ())
    is_image = space.get("dtype") == "uint8" and len(shape) > 1
    return (
        is_image
        and len(array.shape) <= 2
        and (array.dtype.kind == "O" or array.shape[1:] != (math.prod(shape),))
    )


def _width(array: Any, space: Space) -> int:
    return math.prod(space["shape"] if _is_jpeg(array, space) else array.shape[1:])


def _decoded(frames: np.ndarray, space: Space) -> np.ndarray:
    from PIL import Image

    images = [Image.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) for frame in frames]
    if any([image.height, image.width] != space["shape"][:2] for image in images):
        raise ValueError("an image is not of its space's size")
    return np.array(images).reshape(len(images), *space["shape"])


def _arrow_width(kind: Any) -> int:
    parts = sum(_arrow_width(kind.field(index).type) for index in range(kind.num_fields))
    return max(1, parts * getattr(kind, "list_size", 1))


def _from_arrow(column: Any) -> Any:
    """Convert an Arrow column: a struct to a dict, and fixed-size lists to rows."""
    import pyarrow as pa

    if isinstance(column, pa.StructArray):
        return {field.name: _from_arrow(column.field(field.name)) for field in column.type}
    if isinstance(column, pa.FixedSizeListArray):
        return _from_arrow(column.flatten()).reshape(len(column), column.type.list_size)
    return column.to_numpy(zero_copy_only=False)
