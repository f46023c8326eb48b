"""The `data` block of a FedEx experiment."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from manyarms.core.settings import Count, FilePath, locate
from manyarms.tables.labelled import LabelledSettings

_CLIENT_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet", ".pq", ".npz")
_NOT_DATA = (".", "~$", "readme", "license", "licence")
_LAZY_FILES = 5000
_LAZY_BYTES = 2**26
_LEAF_FOLDERS = {"train": ("train", "all_data", "."), "validation": ("val", "validation"), "test": ("test",)}


class FederationData(LabelledSettings):
    """One source of rows, and how they are split among and within the clients."""

    target: str | None = None
    client: str | None = None
    clients: Count | None = None
    dirichlet: float | None = Field(None, gt=0)
    play: FilePath | None = None
    window: Count | None = None
    min_characters: Count | None = None
    lazy: bool | None = None  # before `folder`, whose validator reads it
    folder: Path | None = None
    leaf: Path | None = None
    factory: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    test_fraction: float = Field(0.2, gt=0, lt=1)
    validation_fraction: float = Field(0.2, gt=0, lt=1)
    unseen_clients: int = Field(0, ge=0)

    @field_validator("folder", "leaf")
    @classmethod
    def _locate_with_its_files(cls, given: Path | None, info: ValidationInfo) -> Path | None:
        """A grid sends its trials the files that validation notes, so note these in the folder's place."""
        if given is None:
            return None
        noted = (info.context or {}).get("files", set())
        folder = locate(given, info)
        noted.discard(folder)
        if not folder.is_dir():
            raise ValueError(f"{folder} is no folder.")
        if info.field_name == "leaf":
            noted.update(*leaf_files(folder).values())
        elif not reads_lazily(folder, files := client_files(folder), info.data.get("lazy")):
            noted.update(folder / file for file in files)
        return folder

    @model_validator(mode="after")
    def _a_sheet_is_of_a_table(self) -> Self:
        if self.table is None and self.folder is None:
            self.forbid("sheet", because="only a table takes it")
        return self

    @model_validator(mode="after")
    def _one_source_and_split(self) -> Self:
        self.require_one_of("builtin", "table", "play", "folder", "leaf", "factory")
        if self.play is None:
            self.forbid("window", "min_characters", because="only a play takes it")
        if self.folder is None:
            self.forbid("lazy", because="only a folder takes it. A factory is lazy if data.clients is given")
        if self.factory is None:
            self.forbid("options", because="only a factory takes options")
        if self.builtin is not None:
            self.forbid("label", "target", "client", because="built-in data has no columns to choose from")
        elif self.table is not None or self.label is not None:
            self.require_one_of("label", "target")
        if self.builtin is None and self.table is None:
            dealing = ("client", "dirichlet") if self.factory else ("client", "clients", "dirichlet")
            self.forbid(*dealing, because="this data already comes split by client")
            if self.folder is None:
                self.forbid("categorical", "standardize", because="only a table takes it")
        if self.play is not None or self.leaf is not None:
            self.forbid("label", "target", "drop", because="this data has no columns to choose from")
        if self.client is not None:
            self.forbid("clients", "dirichlet", because="the client column already splits the rows")
        return self


def client_files(folder: Path) -> list[str]:
    """The names of the tables and archives in a folder, in order."""
    return [file for file in _data_files(folder) if _suffix(file) in _CLIENT_SUFFIXES]


def reads_lazily(folder: Path, files: list[str], asked: bool | None) -> bool:
    """Whether each worker reads the files that it needs. Unless `asked`, that is so for a large folder."""
    if asked is not None:
        return asked
    return len(files) >= _LAZY_FILES or sum((folder / file).stat().st_size for file in files) >= _LAZY_BYTES


def leaf_files(folder: Path) -> dict[str, list[Path]]:
    """The JSON files of each part that has any. LEAF keeps a data set's parts in its subfolder `data`."""
    root = folder / "data" if (folder / "data").is_dir() and not (folder / "train").is_dir() else folder
    found: dict[str, list[Path]] = {}
    for part, names in _LEAF_FOLDERS.items():
        for name in names:
            if files := [root / name / file for file in _data_files(root / name) if _suffix(file) == ".json"]:
                found.setdefault(part, files)
    return found


def _data_files(folder: Path) -> list[str]:
    """Names, since the paths of a million clients would take hundreds of megabytes."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return sorted(
            each.name for each in entries if each.is_file() and not each.name.lower().startswith(_NOT_DATA)
        )


def _suffix(file: str) -> str:
    return Path(file.lower().removesuffix(".gz")).suffix
