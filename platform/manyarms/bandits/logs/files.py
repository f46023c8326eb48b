"""The files of a log: finding them from a path, a folder, a pattern or a URI, and noticing their changes."""

import copy
import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from manyarms.bandits.logs.log import Log
from manyarms.core.read_cache import file_stamp
from manyarms.errors import InputError, SettingError
from manyarms.tables.files import File, FilePart, container_at, digest, open_parquet, split_text, text_blocks
from manyarms.tables.tables import natural_order

BYTES_OF_A_ROW = 32
_COMPARED_BYTES = 2**16
_SECRET = re.compile(r"(?i)://[^/@]*:.*@|[?&][\w-]*(password|secret|token|sig)[\w-]*=")
_from_uri = pyarrow.fs.FileSystem.from_uri


def is_uri(location: object) -> bool:
    """Tell whether a location is the URI of something other than a local file."""
    return isinstance(location, str) and bool(re.match(r"(?i)(?!file:)[a-z][\w+.-]+://", location))


def fixed_folder(pattern: Path | PurePosixPath) -> Any:
    """Return the part of a path before its first wildcard."""
    return next(path for path in (pattern, *pattern.parents) if not glob.has_magic(str(path)))


def find_files(locations: Sequence[Path | str]) -> list[tuple[FilePart, dict[str, str]]]:
    """List the files that some paths, folders, patterns or URIs name.

    Within a folder or a pattern the order is that of the names, with numbers by value. Empty files, and
    those whose name starts with a dot or an underscore, are left out there.

    Returns:
        Each file, with the values that folders named `column=value` give to all its rows.
    """
    found = [_matches(location) for location in locations]
    root = os.path.commonpath([str(folder).lstrip("/") for folder, _ in found])
    files = [file for _, own in found for file in own]
    for name, count in Counter(map(str, files)).items():
        if count > 1:
            raise SettingError("data.log", f"it names {name} twice, so its rows would count twice.")
    return [(file, _partition(file.path.lstrip("/").removeprefix(root))) for file in files]


def _matches(location: Path | str) -> tuple[Path | PurePosixPath, list[FilePart]]:
    if (
        isinstance(location, Path)
        and not location.is_dir()
        and (location.exists() or not glob.has_magic(str(location)))
    ):
        return location.parent, [FilePart.of(location)]
    from fsspec.implementations.arrow import ArrowFSWrapper

    remote = isinstance(location, str)
    if remote and _SECRET.search(str(location)):
        raise SettingError(
            "data.log", "the URI holds a secret, which the run would store. Use the environment."
        )
    try:
        system, path = _from_uri(location) if remote else (None, str(location))
        lister = ArrowFSWrapper(system or pyarrow.fs.LocalFileSystem(), skip_instance_cache=True)
        is_literal = lister.exists(path)
        folder = PurePosixPath(path) if is_literal else fixed_folder(PurePosixPath(path))
        infos: dict[str, Any] = {}
        for match in [path] if is_literal else lister.glob(path):
            infos |= lister.find(match, detail=True) if lister.isdir(match) else {match: lister.info(match)}
    except (pa.ArrowException, OSError) as error:
        raise SettingError("data.log", f"{location} cannot be listed: {error}") from None
    if any("/_delta_log/" in name for name in infos):
        raise SettingError(
            "data.log", f"{location} is a Delta table, whose files keep deleted rows. Read it into a frame."
        )
    folder = folder.parent if path in infos else folder
    scheme = f"{str(location).partition('://')[0]}://" if remote else ""
    files = [
        FilePart(scheme + name, name, system)
        for name in sorted(infos, key=natural_order)
        if infos[name]["size"] and not re.search(r"(^|/)[._]", name.removeprefix(str(folder)))
    ]
    if not files:
        raise SettingError("data.log", f"there is no file at {location}.")
    return folder, files


def _partition(path: str) -> dict[str, str]:
    pairs = [folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder]
    return {unquote(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


class FileLog(Log):
    """A log in one file, which another program may be appending to, or in a part of that file.

    Attributes:
        size: The file's length when the log was opened. What is appended later is not read.
    """

    path: FilePart
    splits_at_blank_lines = False

    def __init__(self, path: File) -> None:
        super().__init__(FilePart.of(path))
        self._stamp = self._read_stamp()
        self.size = self._stamp[1] if self._stamp else 0
        self._digest = self._start_digest = ""

    def fingerprint(self) -> str:
        if not self._digest:
            # A remote file is known by its size and time, which spares a download.
            self._digest = repr(self._stamp) if self.path.filesystem else digest(self.path, self.size)
            self._start_digest = self._read_start_digest()
        return self._digest

    def has_changed(self, *, thorough: bool) -> bool:
        stamp = self._read_stamp()
        if stamp is None or self._stamp is None or stamp == self._stamp or self.path.filesystem:
            return stamp != self._stamp
        inode, size, _ = self._stamp
        keeps_growing = size != self.size and stamp[0] == inode and stamp[1] > size
        if keeps_growing and not thorough:
            return False
        self._stamp = stamp
        return digest(self.path, self.size) != self._digest

    def is_reachable(self) -> bool:
        """Tell whether this machine has the file that the driver opened."""
        if self.path.filesystem or self.path.content is not None:
            return True
        stamp = self._read_stamp()
        return stamp is not None and stamp[1] >= self.size and self._read_start_digest() == self._start_digest

    def split(self, size: int) -> list[Log]:
        container = container_at(self.path)
        parts = [self.path]
        if container == "text":
            parts = split_text(self.path, self.size, size, at_blank_lines=self.splits_at_blank_lines)
        elif container == "parquet":
            with open_parquet(self.path) as parquet:
                parts = parquet.split(size // BYTES_OF_A_ROW)
        return list(map(self.with_part, parts))

    def with_part(self, part: FilePart) -> Self:
        log = copy.copy(self)
        log.path = part
        return log

    def place(self, number: int) -> str:
        if self.path.start and container_at(self.path) == "text":  # a part counts from its own first line
            before = replace(self.path, start=0, stop=self.path.start)
            number += sum(block.count(b"\n") for block in text_blocks(before))
        return super().place(number)

    def _read_start_digest(self) -> str:
        return "" if self.path.filesystem else digest(self.path, min(self.size, _COMPARED_BYTES))

    def _read_stamp(self) -> tuple[int, int, int] | None:
        if self.path.filesystem is None:
            return file_stamp(Path(self.path.path))
        try:
            info = self.path.filesystem.get_file_info(self.path.path)
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read: {error}") from None
        return None if info.size is None else (0, info.size, info.mtime_ns)
