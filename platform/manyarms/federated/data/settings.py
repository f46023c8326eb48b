"""The `data` block of a FedEx experiment."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from manyarms.core.settings import Count, FilePath, locate
from manyarms.federated.data.folders import data_files, leaf_files, reads_lazily
from manyarms.tables.labelled import LabelledSettings


class FederationData(LabelledSettings):
    """One source of rows, and how they are split among and within the clients."""

    target: str | None = None
    """The column or field to regress, in place of `label`."""
    client: str | None = None
    """The column that names each row's client."""
    clients: Count | None = None
    """The number of clients to split a table among (30 by default), or that a `factory` makes one by one."""
    dirichlet: float | None = Field(None, gt=0)
    """Split each class among the clients in Dirichlet proportions. A smaller value gives more skew."""
    play: FilePath | None = None
    """A play's text, with a client for each speaker."""
    window: Count | None = None
    """For a play: the characters in a row, 40 by default."""
    min_characters: Count | None = None
    """For a play: the fewest characters that make a speaker a client, 2,000 by default."""
    lazy: bool | None = None  # before `folder`, whose validator reads it
    """Let workers read a `folder` themselves. That is the default from 5,000 files or 64 MiB."""
    folder: Path | None = None
    """A folder of tables or npz archives, with a file or a subfolder for each client."""
    leaf: Path | None = None
    """A folder of LEAF's JSON files."""
    factory: str | None = None
    """`module:name` of a function that returns the clients' datasets."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of that function."""
    collator: str | None = None
    """`module:name` of a function from a list of a factory's rows to a batch."""
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The share of each client's rows that is held out for the test."""
    validation_fraction: float = Field(0.2, gt=0, lt=1)
    """The share of each client's other rows that it validates on."""
    unseen_clients: int = Field(0, ge=0)
    """How many clients, drawn at random, never train the global model."""
    version: Literal[1, 2] = 2
    """Version 1 reads and splits the rows as manyarms 0.1 did, so that its runs can be resumed."""

    @field_validator("folder", "leaf")
    @classmethod
    def _locate_with_its_files(cls, given: Path | None, info: ValidationInfo) -> Path | None:
        """Locate the folder, and register its files rather than the folder for sending to a grid's trials."""
        if given is None:
            return None
        noted = (info.context or {}).get("files", set())
        folder = locate(given, info)
        noted.discard(folder)
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder.")
        if info.field_name == "leaf":
            noted.update(*leaf_files(folder).values())
        elif not reads_lazily(folder, info.data.get("lazy")):
            noted.update(folder / file for file in data_files(folder))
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
            self.forbid("options", "collator", because="only a factory takes it")
        if self.builtin is not None:
            self.forbid("label", "target", "client", because="built-in data has no columns to choose from")
        elif self.table is not None or self.label is not None:
            self.require_one_of("label", "target")
        if self.builtin is None and self.table is None:
            dealing = ("client", "dirichlet") if self.factory else ("client", "clients", "dirichlet")
            self.forbid(*dealing, because="this data already comes split by client")
            if self.folder is None:
                self.forbid("categorical", "numeric", "standardize", because="only a table takes it")
        if self.play is not None or self.leaf is not None:
            self.forbid("label", "target", "drop", because="this data has no columns to choose from")
        if self.client is not None:
            self.forbid("clients", "dirichlet", because="the client column already splits the rows")
        return self
