"""Sending the user's files and objects to workers on machines that do not have them."""

import pickle
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_local_copies: dict[Path, Path] = {}
_found: dict[str, Any] = {}
_received: dict[str, bytes] = {}


def local_path(path: Path) -> Path:
    """Map a path on the driver's machine to this machine's copy of that file or folder."""
    return _local_copies.get(path, path)


def driver_object(name: str, find: Callable[[], Any]) -> Any:
    """Return an object that is defined in the driver's script or notebook.

    The driver calls `find` for it. A worker returns the copy that came with its `FileBundle`.
    """
    if name in _received:
        return pickle.loads(_received[name])
    _found[name] = find()
    return _found[name]


@dataclass(frozen=True)
class FileBundle:
    """The contents of the user's files, and the pickled objects of `driver_object`."""

    files: dict[Path, bytes]
    objects: dict[str, bytes]
    working_directory: Path = field(default_factory=Path.cwd)

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "FileBundle":
        from ray import cloudpickle

        objects = dict(_received)
        for name, found in _found.items():
            with suppress(Exception):  # skip leftovers of other runs; a worker reports any it lacks
                objects[name] = cloudpickle.dumps(found)
        return cls({path: local_path(path).read_bytes() for path in paths}, objects)

    def install(self, scratch: Path) -> None:
        """Write copies of the files under `scratch`, unless this machine has the same files already."""
        _received.update(self.objects)
        if all(
            local_path(path).is_file() and local_path(path).read_bytes() == data
            for path, data in self.files.items()
        ):
            return
        root = Path(tempfile.mkdtemp(prefix="manyarms-", dir=scratch))
        for path, data in self.files.items():
            copy = root / path.relative_to(path.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            _local_copies.update(zip((path, *path.parents), (copy, *copy.parents), strict=False))
