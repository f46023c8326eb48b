"""The files of a folder that has one for each client, and reading them."""

import io
import socket
import tokenize
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from manyarms.errors import InputError, SettingError
from manyarms.federated.data.clients import PARTS
from manyarms.federated.data.settings import client_files
from manyarms.tables.files import require_fit, whole_file
from manyarms.tables.reader import read_table
from manyarms.tables.tables import Table

KEY = "data.folder"
_PART_NAMES = {part: part for part in PARTS} | {"val": "validation", "valid": "validation"}


@dataclass(frozen=True)
class ClientFiles:
    """All tables, or all npz archives. Clients are numbered in the order of their files' names."""

    folder: Path
    files: list[str]
    names: list[str]
    are_archives: bool

    @classmethod
    def of(cls, folder: Path) -> Self:
        """A client is named after its file."""
        files: dict[str, str] = {}
        for file in client_files(folder):
            name = file.removesuffix(".gz").rpartition(".")[0]
            if files.setdefault(name, file) != file:
                raise SettingError(KEY, f"{files[name]} and {file} are both client {name}. Keep one.")
        if not files:
            raise SettingError(KEY, f"{folder} holds no CSV, TSV, xlsx, Parquet or npz file.")
        archives = [file for file in files.values() if file.lower().endswith(".npz")]
        if 0 < len(archives) < len(files):
            raise SettingError(KEY, f"it mixes tables with archives such as {archives[0]}. Keep one kind.")
        return cls(folder, list(files.values()), list(files), bool(archives))

    def path(self, client: int) -> Path:
        """Raises `SettingError` if this machine lacks the file, as a worker's may."""
        if not (path := self.folder / self.files[client]).is_file():
            raise SettingError(
                KEY,
                f"{socket.gethostname()} has no {path}. Workers read a large folder themselves, so keep it "
                "at one path on every node. With data.lazy: false, they are sent its rows.",
            )
        return path

    def read_archive(self, client: int) -> dict[str, dict[str, np.ndarray]]:
        """A client's arrays, by part."""
        return _read_npz(self.path(client))

    def read_tables(
        self, clients: Iterable[int], sheet: str | None, columns: list[str] | None = None
    ) -> tuple[Table, list[int]]:
        """These clients' rows as one table, and how many each has. A row's number names its file.

        Every file must have `columns`, by default the first one's, and no others.
        """
        tables = [read_table(self.path(client), sheet) for client in clients]
        cells = pd.concat([self._cells(table, columns or list(tables[0].cells.columns)) for table in tables])
        joined = replace(tables[0], name=str(self.folder), cells=cells, decimal_comma=False)
        return joined, [len(table.cells) for table in tables]

    def _cells(self, table: Table, names: list[str]) -> pd.DataFrame:
        own = [table.column(KEY, name) for name in names]
        for extra in table.cells.columns.difference(own)[:1]:
            raise InputError(f"{table.name}: it has a column {extra}, which {self.path(0)} lacks.")
        cells = table.cells[own].set_axis(names, axis=1)
        if table.decimal_comma:  # the other files may use points
            numeric = [
                name for name, column in zip(names, own, strict=True) if table.numbers(column) is not None
            ]
            cells = cells.assign(**{name: cells[name].str.replace(",", ".") for name in numeric})
        file = Path(table.name).name
        return cells.set_axis([f"{row} of {file}" for row in cells.index])


def _read_npz(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Its arrays by part. A name such as `x_test` or `test_x` says the part; any other is for training."""
    parts: dict[str, dict[str, np.ndarray]] = {}
    content = whole_file(path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as members:
            require_fit(sum(member.file_size for member in members.infolist()), path)
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            for name in archive.files:
                words = name.split("_")
                part = next((_PART_NAMES[word] for word in words if word in _PART_NAMES), "train")
                field = "_".join(word for word in words if word not in _PART_NAMES)
                parts.setdefault(part, {})[field or name] = archive[name]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, MemoryError, ValueError) as error:
        advice = "Save arrays of numbers with numpy.savez(file, x=..., y=...)."
        raise InputError(f"{path}: this is no archive of plain arrays ({error}). {advice}") from None
    return parts
