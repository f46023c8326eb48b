"""The keys of a FedEx experiment."""

import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from manyarms.data.labelled import LabelledSettings
from manyarms.experiment.errors import InputError, SettingError
from manyarms.experiment.settings import Block, Count, JobSettings, locate
from manyarms.experiment.yaml_files import read_yaml
from manyarms.jobs.fedex.hyperparameters import Hyperparameters, varied_names
from manyarms_models.fedex import FirstBaseline, Schedule, SearchSpace


class FederationData(LabelledSettings):
    target: str | None = None
    client: str | None = None
    clients: Count | None = None
    dirichlet: float | None = Field(None, gt=0)
    test_fraction: float = Field(0.2, gt=0, lt=1)
    validation_fraction: float = Field(0.2, gt=0, lt=1)

    @model_validator(mode="after")
    def _one_source_and_split(self) -> Self:
        self.require_one_of("builtin", "table")
        if self.builtin is not None:
            self.forbid("label", "target", "client", because="built-in data has no columns to choose from")
        else:
            self.require_one_of("label", "target")
        if self.client is not None:
            self.forbid("clients", "dirichlet", because="the client column already splits the rows")
        return self


class ModelSettings(Block):
    kind: Literal["linear", "mlp"] | None = None
    hidden: list[Count] | None = None
    factory: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("factory") is not None:
            return given
        kind = given.get("kind") or "mlp"
        return (
            given
            | {"kind": kind}
            | ({"hidden": [64]} if kind == "mlp" and given.get("hidden") is None else {})
        )

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.factory is not None:
            self.forbid("kind", "hidden", because="the factory builds the model")
        else:
            self.forbid("options", because="only a factory takes options")
        if self.kind == "linear":
            self.forbid("hidden", because="a linear model has no hidden layers")
        return self


class PolicySettings(Block):
    sched: Schedule = "aggressive"
    eta0: float | None = Field(None, le=1e50)
    gamma: float = Field(0.0, ge=0, le=1)
    diff: bool = False
    cutoff: float = Field(0.0, ge=0)
    first_baseline: FirstBaseline = "round"


class FedExSettings(JobSettings):
    workers: int = Field(2, ge=0)
    data: FederationData
    rounds: Count = 60
    clients_per_round: Count | None = None
    model: ModelSettings = ModelSettings()
    space: dict[str, Any]
    train: Hyperparameters = Hyperparameters()
    fedex: PolicySettings = PolicySettings()
    norm_guard: float | bool = 5.0

    @field_validator("space", mode="before")
    @classmethod
    def _inline_and_checked(cls, space: Any, info: ValidationInfo) -> Any:
        """A file's content replaces its name, so that the run folder does not depend on the file."""
        if not isinstance(space, str | Path):
            varied_names(SearchSpace(space))
            return space
        file = locate(space, info)
        document = read_yaml(file)
        try:
            varied_names(SearchSpace(document.value))
        except ValueError as error:
            key = error.key if isinstance(error, SettingError) else None
            line = next(
                (f", line {line}" for path, line in document.lines.items() if ".".join(path) == key), ""
            )
            raise InputError(f"{file}{line}: {error}") from None
        return document.value

    @field_validator("norm_guard", mode="before")
    @classmethod
    def _factor_or_off(cls, guard: Any) -> Any:
        if guard in (None, False, "off", "no"):
            return False
        if guard is True or guard in ("on", "yes"):
            return cls.model_fields["norm_guard"].default
        if not isinstance(guard, int | float) or not 1 <= guard < math.inf:
            raise ValueError(f"it is {guard!r}; give a multiple of the median norm, 1 or more, or false.")
        return float(guard)
