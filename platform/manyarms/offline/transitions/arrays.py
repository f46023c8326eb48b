"""Logs that are stored as arrays: npz, HDF5 and Minari datasets."""

import io
import json
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from manyarms.core.text import read_bytes
from manyarms.errors import InputError
from manyarms.offline.transitions.checking import require_memory
from manyarms.offline.transitions.pieces import Naming, Piece, Role, find_roles, reporting_damage
from manyarms.tables.tables import natural_order
from manyarms_models.extras import optional
from manyarms_models.spaces import OneHot

_HDF5_FILE = "main_data.hdf5"
_METADATA = "metadata.json"
_MAX_METADATA_BYTES = 2**28

Space = dict[str, Any]
"""A Gymnasium space as Minari serialises it. It is empty where the dataset does not say."""


def npz_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    with reporting_damage(path), zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
        if not members:
            raise InputError(
                f"{path}: this archive holds no arrays. Save the log as npz, CSV, xlsx or Parquet."
            )
        names = find_roles(members, naming, str(path))
        arrays = {
            role: _NpyStream(
                stack.enter_context(archive.open(members[name])), members[name].file_size, path, name
            )
            for role, name in names.items()
        }
        yield Piece(str(path), arrays, names)


class _NpyStream:
    """An array in an npz archive. It is read once, in consecutive slices, since the archive cannot seek."""

    def __init__(self, stream: IO[bytes], size: int, path: Path, name: str) -> None:
        self._stream = stream
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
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
        if not self._by_column:
            return self._read((len(range(self.shape[0])[rows]), *self.shape[1:]))
        whole = self._read(self.shape[::-1]).T if self._whole is None else self._whole
        self._whole = whole if rows.stop < self.shape[0] else None
        return whole[rows]

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        content = self._stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(content, self.dtype).reshape(shape)


def hdf5_pieces(path: Path, naming: Naming) -> Iterator[Piece]:
    """Read D4RL's flat arrays, or Minari's group for each episode."""
    h5py = optional("h5py", f"Reading {path}")

    def member(group: Any, name: str) -> Any:
        """Return a dataset or a group, unless it leads to another file."""
        if isinstance(group.get(name, getlink=True), h5py.SoftLink | h5py.ExternalLink):
            raise InputError(
                f"{path}: {name} is a link, which could lead to any file. Store the data itself."
            )
        if isinstance(found := group[name], h5py.Dataset) and (found.external or found.is_virtual):
            raise InputError(
                f"{path}: {name} is kept in other files, which are never read. Store the data itself."
            )
        return found

    def nested(group: Any, name: str) -> Any:
        found = member(group, name)
        return {key: nested(found, key) for key in found} if isinstance(found, h5py.Group) else found

    with reporting_damage(path), h5py.File(path, "r", locking=False) as file:
        episodes = sorted((name for name in file if re.fullmatch(r"episode_\d+", name)), key=natural_order)
        if not episodes:
            names = find_roles(list(file), naming, str(path))
            arrays = {role: member(file, name) for role, name in names.items()}
            for name in (names[role] for role in arrays if not isinstance(arrays[role], h5py.Dataset)):
                raise InputError(f"{path}: {name} is a group, as a Dict or Tuple space gives. Flatten it.")
            yield Piece(str(path), arrays, names)
        spaces = (
            _spaces(dict(file.attrs) | _metadata(path.parent)) if episodes else {}
        )  # Minari 0.4 kept them in the file
        for number, name in enumerate(episodes):
            group = member(file, name)
            names = find_roles(list(group), naming, where := f"{path}, {name}")
            stored = {role: nested(group, key) for role, key in names.items()}
            yield _episode(where, number, stored, names, spaces)


def dataset_files(files: Sequence[Path], folder: Path) -> list[Path]:
    """Return the files that make up the folder's Minari dataset, or an empty list if it has none."""
    roots = sorted({root for file in files if (root := _root_of(file))})
    if len(roots) > 1:
        raise InputError(f"{folder} holds {len(roots)} Minari datasets. Name one, such as {roots[0].parent}.")
    return [file for file in files if roots and (_root_of(file) or file.name == _METADATA)]


def is_minari(file: Path) -> bool:
    return _root_of(file) is not None and file.is_file()


def minari_pieces(files: Sequence[Path], naming: Naming, *, whole: bool) -> Iterator[Piece]:
    """Yield a piece for each episode. With `whole`, check that no episode's file is missing."""
    import pyarrow.dataset

    files = [file for file in files if file.name != _METADATA]
    if files[0].name == _HDF5_FILE:
        yield from hdf5_pieces(files[0], naming)
        return
    root = files[0].parents[1]
    with reporting_damage(root / _METADATA):
        spaces = _spaces(metadata := _metadata(root))
    if whole and isinstance(total := metadata.get("total_episodes"), int) and total > len(files):
        raise InputError(f"{root}: it should hold {total:,} episodes, and has {len(files):,}.")
    for path in files:
        with reporting_damage(path):
            dataset = pyarrow.dataset.dataset(path, format=path.suffix[1:])
            names = find_roles(dataset.schema.names, naming, str(path))
            width = sum(_arrow_width(dataset.schema.field(name).type) for name in names.values())
            require_memory(str(path), dataset.count_rows(), width)
            table = dataset.to_table(columns=list(names.values()), use_threads=False)
            steps = table[:-1]  # the last row has the final observation, and only pads the other columns
            stored = {
                role: _from_arrow((table if role == "observations" else steps)[name].combine_chunks())
                for role, name in names.items()
            }
            yield _episode(str(path), int(path.parent.name), stored, names, spaces)


def _root_of(file: Path) -> Path | None:
    """Return the folder with the dataset's metadata, if this file holds Minari steps."""
    if file.name == _HDF5_FILE:
        return file.parent
    is_part = re.fullmatch(r"part-\d+\.(arrow|parquet)", file.name) and file.parent.name.isdecimal()
    return file.parent.parent if is_part and file.with_name(_METADATA).is_file() else None


def _metadata(root: Path) -> dict[str, Any]:
    path = root / _METADATA
    with reporting_damage(path):
        return dict(json.loads(read_bytes(path, _MAX_METADATA_BYTES))) if path.is_file() else {}


def _spaces(metadata: dict[str, Any]) -> dict[Role, Space]:
    keys: dict[Role, str] = {"observations": "observation_space", "actions": "action_space"}
    return {role: dict(json.loads(metadata.get(key, "{}"))) for role, key in keys.items()}


def _episode(
    where: str, number: int, stored: dict[Role, Any], names: dict[Role, str], spaces: dict[Role, Space]
) -> Piece:
    """Read a Minari episode. `stored` has each role's array, or nested dicts of them."""
    leaves = {role: list(_leaves(each, spaces.get(role, {}))) for role, each in stored.items()}
    arrays = {role: _flattened(each, where) for role, each in leaves.items()}
    seen = arrays["observations"]
    steps = len(arrays["actions"])
    if len(seen) != steps + 1:
        raise InputError(
            f"{where}: observations has the shape {seen.shape}, beside {steps:,} actions. "
            "A Minari episode has one more observation than it has actions."
        )
    kinds = {space.get("type") for _, space in leaves["actions"]}
    if kinds - {"Box", None} and (kinds != {"Discrete"} or len(leaves["actions"]) > 1):
        raise InputError(f"{where}: the actions must be one Discrete space, or Box spaces.")
    arrays |= {"observations": seen[:-1], "next_observations": seen[1:], "episode": np.full(steps, number)}
    names = names | {"next_observations": "the next of observations", "episode": "episode"}
    continuous = None if None in kinds else kinds == {"Box"}
    return Piece(where, arrays, names, continuous=continuous, categories=_categories(leaves["observations"]))


def _flattened(leaves: list[tuple[Any, Space]], where: str) -> np.ndarray:
    """Join the parts of a space side by side, in the order of `gymnasium.spaces.flatten`."""
    if len({array.shape[:1] for array, _ in leaves}) != 1 or not leaves[0][0].shape:
        raise InputError(f"{where}: every part of a space needs one row for each step.")
    rows = leaves[0][0].shape[0]
    require_memory(where, rows, sum(_width(*leaf) for leaf in leaves))
    parts = []
    for array, space in leaves:
        values = _decoded(array[:], space) if _is_jpeg(array, space) else array[:]
        if values.dtype.kind not in "biuf":
            kind = space.get("type", "stored")
            raise InputError(f"{where}: a {kind} space holds no numbers. Write the dataset without it.")
        parts.append(values.reshape(rows, _width(array, space)))
    return np.hstack(parts)


def _categories(leaves: list[tuple[Any, Space]]) -> OneHot | None:
    if not any("Discrete" in space.get("type", "") for _, space in leaves):
        return None
    counts = []
    starts = []
    for array, space in leaves:
        own = space["n"] if space.get("type") == "Discrete" else space.get("nvec", 0)
        counts.append(np.broadcast_to(np.ravel(own), _width(array, space)))
        starts.append(np.broadcast_to(np.ravel(space.get("start", 0)), _width(array, space)))
    return OneHot(np.concatenate(counts).astype(np.int64), np.concatenate(starts).astype(np.int64))


def _leaves(stored: Any, space: Space) -> Iterator[tuple[Any, Space]]:
    if not isinstance(stored, dict):
        yield stored, space
        return
    keys = sorted(stored)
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
    is_raw = len(array.shape) > 2 or (array.dtype.kind != "O" and array.shape[1:] == (math.prod(shape),))
    return is_image and not is_raw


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
    if isinstance(column, pa.StructArray):
        return {field.name: _from_arrow(column.field(field.name)) for field in column.type}
    if isinstance(column, pa.FixedSizeListArray):
        return _from_arrow(column.flatten()).reshape(len(column), column.type.list_size)
    return column.to_numpy(zero_copy_only=False)
