"""The `data` block of a FedEx experiment."""

from typing import Any, Self

from pydantic import Field, model_validator

from manyarms.data.labelled import LabelledSettings
from manyarms.experiment.settings import Count, FilePath

_COLUMNS = ("label", "target", "client")
_TABLE_KEYS = (*_COLUMNS, "drop", "categorical", "standardize", "clients", "dirichlet")


class FederationData(LabelledSettings):
    target: str | None = None
    client: str | None = None
    clients: Count | None = None
    dirichlet: float | None = Field(None, gt=0)
    play: FilePath | None = None
    window: Count | None = None
    min_characters: Count | None = None
    factory: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    test_fraction: float = Field(0.2, gt=0, lt=1)
    validation_fraction: float = Field(0.2, gt=0, lt=1)
    unseen_clients: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _one_source_and_split(self) -> Self:
        self.require_one_of("builtin", "table", "play", "factory")
        if self.play is None:
            self.forbid("window", "min_characters", because="only a play takes it")
        if self.factory is None:
            self.forbid("options", because="only a factory takes options")
        if self.builtin is not None:
            self.forbid(*_COLUMNS, because="built-in data has no columns to choose from")
        elif self.table is not None:
            self.require_one_of("label", "target")
        else:
            self.forbid(*_TABLE_KEYS, because="only a table takes it")
        if self.client is not None:
            self.forbid("clients", "dirichlet", because="the client column already splits the rows")
        return self
