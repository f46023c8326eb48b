"""Finding which files of a folder belong to which client, and reading them."""

import io
import os
import re
import socket
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from manyarms.errors import InputError, SettingError
from manyarms.tables.files import require_fit, whole_file
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table, find_name

KEY = "data.folder"
PARTS = ("train", "validation", "test")
_PART_NAMES = {part: part for part in PARTS} | {"val": "validation", "valid": "validation"}
_PART_WORDS = _PART_NAMES | {"training": "train", "testing": "test", "dev": "validation"}
_PART_IN_NAME = re.compile(rf"(?:^|[-_. ])({'|'.join(_PART_WORDS)})(?=$|[-_. ])", re.IGNORECASE)
_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet", ".pq", ".npz")
_NOT_DATA = (".", "~$", "__", "readme", "license", "licence")
_LAZY_FILES = 5000
_LAZY_BYTES = 2**26
_LEAF_FOLDERS = {"train": ("train", "all_data", "."), "validation": ("val", "validation"), "test": ("test",)}


@dataclass(frozen=True)
class ClientFiles:
    """Each client's files, which are all tables or all npz archives."""

    folder: Path
    names: list[str]
    files: list[tuple[tuple[str, str], ...]]
    """For each client, the part and the relative path of each of its files."""

    @classmethod
    def of(cls, folder: Path, version: int) -> Self:
        """Group the folder's files by client. In version 1, each top-level file is one client."""
        files = data_files(folder) if version > 1 else _listed(folder, _SUFFIXES)[0]
        if not files:
            raise SettingError(KEY, f"{folder} holds no CSV, TSV, xlsx, Parquet or npz file.")
        archives = [file for file in files if _suffix(file) == ".npz"]
        if 0 < len(archives) < len(files):
            raise SettingError(
                KEY, f"the folder mixes tables with archives such as {archives[0]}. Keep one kind."
            )
        clients: dict[str, tuple[tuple[str, str], ...]] = {}
        for file in files:
            name, part = _client_and_part(file) if version > 1 else (_stem(file), "train")
            for _, other in clients.get(name, ()):
                if _stem(other) == _stem(file):
                    raise SettingError(KEY, f"{other} and {file} are both client {name}. Keep one.")
            clients[name] = (*clients.get(name, ()), (part, file))
        for name, own in clients.items():
            if not name or all(part != "train" for part, _ in own):
                raise SettingError(
                    KEY,
                    f"{own[0][1]} is named as the {own[0][0]} part of a client, but "
                    f"{f'{name} has no file to train on' if name else 'the name does not say of which'}. "
                    "Name a client's files like ann_train.csv and ann_test.csv, or give it one file.",
                )
        return cls(folder, list(clients), list(clients.values()))

    @property
    def are_archives(self) -> bool:
        return _suffix(self.files[0][0][1]) == ".npz"

    def paths(self, client: int) -> Iterator[tuple[str, Path]]:
        """Yield the part and path of each of a client's files, and check that this machine has the file."""
        for part, file in self.files[client]:
            if not (path := self.folder / file).is_file():
                raise SettingError(
                    KEY,
                    f"{socket.gethostname()} has no {path}. Workers read a large folder themselves, so keep "
                    "it at one path on every node. With data.lazy: false, they are sent its rows.",
                )
            yield part, path

    def read_archives(self, client: int) -> dict[str, dict[str, np.ndarray]]:
        """Read a client's arrays, by part. A name such as `x_test` or `test_x` overrides its file's part."""
        parts: dict[str, dict[str, np.ndarray]] = {}
        for files_part, path in self.paths(client):
            for name, array in _read_npz(path).items():
                words = name.split("_")
                part = next((_PART_NAMES[word] for word in words if word in _PART_NAMES), files_part)
                field = "_".join(word for word in words if word not in _PART_NAMES) or name
                if parts.setdefault(part, {}).setdefault(field, array) is not array:
                    raise InputError(f"{path}: {self.names[client]} has two {part} arrays {field}. Keep one.")
        return parts

    def read_tables(
        self, clients: Sequence[int], sheet: str | None, columns: list[str], dropped: list[str]
    ) -> tuple[Table, list[dict[str, np.ndarray]], set[str]]:
        """Read these clients. Every file must have `columns`, and no others but those in `dropped`.

        Returns:
            One table, each client's row numbers in it by part, and the names in `dropped` that were found.
        """
        frames = []
        found: set[str] = set()
        numbers: list[dict[str, np.ndarray]] = []
        start = 0
        for client in clients:
            numbers.append({})
            for part, path in self.paths(client):
                table = read_table(path, sheet)
                unwanted = columns_named(table, dropped)
                found.update(unwanted)
                frames.append(self._cells(table, columns, list(unwanted.values())))
                earlier = numbers[-1].get(part, np.arange(0))
                numbers[-1][part] = np.concatenate([earlier, start + np.arange(len(table.cells))])
                start += len(table.cells)
        joined = replace(table, name=str(self.folder), cells=pd.concat(frames), decimal_comma=False)
        return joined, numbers, found

    def _cells(self, table: Table, names: list[str], dropped: list[str]) -> pd.DataFrame:
        own = [table.column(KEY, name) for name in names]
        for extra in table.cells.columns.difference([*own, *dropped])[:1]:
            advice = "Add it to every file, or name it in data.drop."
            raise InputError(
                f"{table.name}: it has a column {extra}, which {self.files[0][0][1]} lacks. {advice}"
            )
        cells = table.cells[own].set_axis(names, axis=1)
        if table.decimal_comma:  # the other files may use points
            pairs = zip(names, own, strict=True)
            numeric = [name for name, column in pairs if table.numbers(column) is not None]
            cells = cells.assign(**{name: cells[name].str.replace(",", ".") for name in numeric})
        file = os.path.relpath(table.name, self.folder)
        return cells.set_axis([f"{row} of {file}" for row in cells.index])


def columns_named(table: Table, names: list[str]) -> dict[str, str]:
    """Find the table's column for each of these names that it has, whatever the letter case and spacing."""
    return {name: column for name in names if (column := find_name(name, list(table.cells)))}


def data_files(folder: Path) -> list[str]:
    """List the clients' files, relative to the folder: those at its top, or else those in its subfolders.

    They are strings, because `Path` objects for a million clients would take hundreds of megabytes.
    """
    top, subfolders = _listed(folder, _SUFFIXES)
    inner = {name: files for name in subfolders if (files := list(_files_under(folder, name)))}
    parts = [file for name, files in inner.items() if name.lower() in _PART_WORDS for file in files]
    others = [name for name in inner if name.lower() not in _PART_WORDS]
    if len(top) > len(others):
        return top + parts
    if top:
        raise SettingError(
            KEY,
            f"the folder has both files, such as {top[0]}, and subfolders with files, such as {others[0]}. "
            "Move whichever are not clients elsewhere.",
        )
    return [file for files in inner.values() for file in files]


def reads_lazily(folder: Path, asked: bool | None) -> bool:
    """Decide whether each worker reads its own files: as `asked`, or by default if the folder is large."""
    if asked is not None:
        return asked
    files = data_files(folder)
    return len(files) >= _LAZY_FILES or sum((folder / file).stat().st_size for file in files) >= _LAZY_BYTES


def leaf_files(folder: Path) -> dict[str, list[Path]]:
    """List the JSON files of each part that has any. LEAF keeps the parts in its subfolder `data`."""
    root = folder / "data" if (folder / "data").is_dir() and not (folder / "train").is_dir() else folder
    found: dict[str, list[Path]] = {}
    for part, names in _LEAF_FOLDERS.items():
        for name in names:
            if (root / name).is_dir() and (files := _listed(root / name, (".json",))[0]):
                found.setdefault(part, [root / name / file for file in files])
    return found


def _client_and_part(file: str) -> tuple[str, str]:
    """Return the client and the part (train, validation or test) that a file's path names.

    Examples are `ann.csv`, `ann_test.csv`, `ann/data.csv`, `ann/test.csv` and `test/ann.csv`.
    """
    path = _stem(file).split("/")
    part = "train"
    names = []
    for name in path:
        if marks := list(_PART_IN_NAME.finditer(name)):
            part = _PART_WORDS[marks[-1][1].lower()]
            name = (name[: marks[-1].start()] + name[marks[-1].end() :]).strip("-_. ")
        names.append(name)
    return next(filter(None, names), ""), part


def _listed(folder: Path, suffixes: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """List the names of a folder's files of these types, and of its subfolders."""
    with os.scandir(folder) as entries:
        kept = [(each.name, each.is_dir()) for each in entries if not each.name.lower().startswith(_NOT_DATA)]
    files = sorted(name for name, is_folder in kept if not is_folder and _suffix(name) in suffixes)
    return files, sorted(name for name, is_folder in kept if is_folder)


def _files_under(folder: Path, name: str) -> Iterator[str]:
    if (folder / name / "experiment.yaml").exists() or name.count("/") > 3:  # a run, or a loop of links
        return
    files, subfolders = _listed(folder / name, _SUFFIXES)
    yield from (f"{name}/{file}" for file in files)
    for subfolder in subfolders:
        yield from _files_under(folder, f"{name}/{subfolder}")


def _stem(file: str) -> str:
    return file.removesuffix(".gz").rpartition(".")[0]


def _suffix(file: str) -> str:
    return Path(file.lower().removesuffix(".gz")).suffix


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    content = whole_file(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as members:
            require_fit(sum(member.file_size for member in members.infolist()), path)
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return dict(archive)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, MemoryError, ValueError) as error:
        advice = "Save arrays of numbers with numpy.savez(file, x=..., y=...)."
        raise InputError(f"{path}: this is no archive of plain arrays ({error}). {advice}") from None
