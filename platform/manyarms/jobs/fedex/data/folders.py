"""A federation from a folder with a file for each client: all tables, or all npz archives."""

import io
import tokenize
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from manyarms.data.files import require_fit, whole_file
from manyarms.data.labelled import Labelled
from manyarms.data.reader import read_table
from manyarms.data.tables import Table
from manyarms.errors import InputError, SettingError
from manyarms.jobs.fedex.data.clients import PARTS, from_clients
from manyarms.jobs.fedex.data.federation import Federation
from manyarms.jobs.fedex.data.settings import FederationData, client_files
from manyarms.jobs.fedex.data.tables import from_labelled

_KEY = "data.folder"
_PART_NAMES = {part: part for part in PARTS} | {"val": "validation", "valid": "validation"}


def from_folder(data: FederationData, seed: int) -> Federation:
    """A client is named after its file."""
    assert data.folder is not None
    files: dict[str, Path] = {}
    for path in client_files(data.folder):
        name = Path(path.name.removesuffix(".gz")).stem
        if files.setdefault(name, path) != path:
            raise SettingError(_KEY, f"{files[name].name} and {path.name} are both client {name}. Keep one.")
    archives = [path for path in files.values() if path.suffix.lower() == ".npz"]
    if not files:
        raise SettingError(_KEY, f"{data.folder} holds no CSV, TSV, xlsx, Parquet or npz file.")
    if len(archives) == len(files):
        data.forbid("sheet", "categorical", "standardize", because="only tables take it")
        clients = {name: _read_npz(path) for name, path in files.items()}
        return from_clients(clients, data, seed, key=_KEY, source=data.folder.name)
    if archives:
        raise SettingError(_KEY, f"it mixes tables with archives such as {archives[0].name}. Keep one kind.")
    if data.label is None and data.target is None:
        raise SettingError("data", "name the column to predict, as label or as target.")
    tables = [read_table(path, data.sheet) for path in files.values()]
    owners = np.repeat(np.arange(len(tables)), [len(table.cells) for table in tables])
    roles = {"label": data.label, "target": data.target}
    labelled = Labelled.load(data, roles, _joined(tables, data.folder))
    return from_labelled(labelled, data, seed, (owners, list(files)))


def _joined(tables: list[Table], folder: Path) -> Table:
    """One table with the first one's columns. Each row's number says which file it is from."""
    names = list(tables[0].cells.columns)
    frames = []
    for table in tables:
        own = [table.column(_KEY, name) for name in names]
        for extra in table.cells.columns.difference(own)[:1]:
            raise InputError(f"{table.name}: it has a column {extra}, which {tables[0].name} lacks.")
        cells = table.cells[own].set_axis(names, axis=1)
        if table.decimal_comma:  # the other files may use points
            numeric = [
                name for name, column in zip(names, own, strict=True) if table.numbers(column) is not None
            ]
            cells = cells.assign(**{name: cells[name].str.replace(",", ".") for name in numeric})
        frames.append(cells.set_axis([f"{row} of {Path(table.name).name}" for row in cells.index]))
    return replace(tables[0], name=str(folder), cells=pd.concat(frames), decimal_comma=False)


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
