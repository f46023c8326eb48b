"""The settings that every job takes, and the pieces from which a job builds its own."""

import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from manyarms.core.bundle import local_path
from manyarms.core.paths import user_path
from manyarms.errors import SettingError, as_setting_error
from manyarms_models.settings import Count as Count
from manyarms_models.settings import settings_of

if TYPE_CHECKING:
    import torch

_T = TypeVar("_T")

MAX_WORKERS = 10_000
NODE_WAIT_SECONDS = 1800  # a new machine installs torch before it joins
FREE_ON_RESUME = ("checkpoint_seconds", "device", "gpus_per_worker", "node_wait_seconds")
"""The settings that may change between a run's start and its resumption."""


class Block(BaseModel):
    """A mapping in an experiment file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _an_empty_block_is_left_out(cls, given: Any) -> Any:
        """Give an empty block its defaults. YAML reads one as null when all its lines are commented out."""
        if not isinstance(given, dict):
            return given
        optional = {
            name
            for name, field in cls.model_fields.items()
            if isinstance(field.default, Block) or field.default_factory in (list, dict)
        }
        return {key: value for key, value in given.items() if value is not None or key not in optional}

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError(f"{str(value).lower()} is not a value that this setting takes.")
        return value

    def require_one_of(self, *keys: str) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) != 1:
            found = f"has {' and '.join(given)}" if given else "has none"
            raise ValueError(f"give exactly one of {', '.join(keys)}; it {found}.")

    def forbid(self, *keys: str, because: str) -> None:
        for key in keys:
            if getattr(self, key) not in (None, [], {}):
                raise SettingError(key, f"{because}; remove it.")

    def warn_if_changed(self, *keys: str, because: str) -> None:
        for key in self.model_dump(include=set(keys), exclude_defaults=True):
            warnings.warn(f"{key} has no effect, since {because}.", stacklevel=1)


def block_of(*learners: type, without: Collection[str] = ()) -> Any:
    """Make a `Block`, to inherit from, whose keys are the settings of these learners' constructors.

    Where learners share a setting, the first gives its type and default.
    """
    fields: dict[str, Any] = {}
    for learner in learners:
        for name, parameter in settings_of(learner).items():
            if name not in without:
                default = ... if parameter.default is parameter.empty else parameter.default
                fields.setdefault(name, (parameter.annotation, default))
    arguments = "\n".join(learner.__doc__ or "" for learner in learners)  # the manual's reference reads it
    return create_model("LearnerSettings", __base__=Block, __doc__=arguments, **fields)


def locate(path: Path | str, info: ValidationInfo) -> Path:
    """Make a path absolute, starting from the experiment's folder, and record it for the workers."""
    context = info.context or {}
    # Links stay unresolved, since a machine that was sent the file knows it only by this name.
    located = Path(os.path.normpath(context.get("folder", Path.cwd()) / user_path(path)))
    context.get("files", set()).add(located)
    return local_path(located)


def _as_local(given: Any) -> Any:
    return user_path(given) if isinstance(given, str) else given


FilePath = Annotated[Path, BeforeValidator(_as_local), AfterValidator(locate)]
OneOrMany = Annotated[list[_T], BeforeValidator(lambda given: given if isinstance(given, list) else [given])]


@dataclass(frozen=True)
class Resources:
    """The number and size of the Ray actors that a job starts. Actors that take no CPU are not counted."""

    workers: int
    cpus_each: float
    gpus_each: float | None
    """The GPUs of each worker. `None` divides the cluster's GPUs among them, if `device` can use GPUs."""
    device: Literal["auto", "cpu", "cuda"]
    driver_gpus: float = 0
    """The GPUs that the job's own process uses, apart from its workers'.

    A grid reserves them for the trial.
    """
    wait_seconds: float = NODE_WAIT_SECONDS
    """How long to wait for nodes from the autoscaler."""


class JobSettings(Block):
    """The keys that every job takes, and what they ask of Ray."""

    job: str
    """The kind of job: `bandit`, `fedex`, `knobs`, `evaluate`, `offline` or `episodic`."""
    seed: int = Field(0, ge=0)
    """Seeds every random choice."""
    workers: int = Field(0, ge=0, le=MAX_WORKERS)
    """How many Ray actors do the work. With 0, it is done in this process."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute. `auto` takes a GPU for FedEx's clients, and never for a bandit."""
    cpus_per_worker: float = Field(1, ge=0.01, le=4096)
    """The CPUs that Ray reserves for each worker, and the threads that it computes with."""
    gpus_per_worker: float | None = Field(None, ge=0)
    """The GPUs of each worker, which may be a fraction. By default the cluster's are shared evenly."""
    node_wait_seconds: float = Field(NODE_WAIT_SECONDS, ge=0)
    """How long to wait for nodes from the autoscaler."""
    checkpoint_seconds: float = Field(10, ge=0)
    """The time between checkpoints. With 0, one follows every metrics row."""
    folder: Path = Field(default_factory=Path.cwd)
    """Where relative paths start, and where `module:name` is looked for first. By default the file's."""

    @field_validator("cpus_per_worker", "gpus_per_worker")
    @classmethod
    def _ray_can_grant(cls, amount: float | None) -> float | None:
        if amount is not None and amount > 1 and amount % 1:
            raise ValueError(f"{amount} is neither a fraction of one nor a whole number, as Ray requires.")
        return amount

    def resources(self) -> Resources | None:
        """Return the Ray resources that the job needs, or `None` if it runs without Ray."""
        return self.worker_resources(self.workers) if self.workers else None

    def worker_resources(self, workers: int) -> Resources:
        """Return the resources for `workers` workers.

        In a grid, a job without workers counts as one worker.
        """
        return Resources(
            workers,
            self.cpus_per_worker,
            self.gpus_per_worker,
            self.device,
            wait_seconds=self.node_wait_seconds,
        )

    def device_here(self) -> "torch.device":
        """Resolve `device` in this process. A GPU that is missing or broken raises `SettingError`.

        Call it only where the work runs. A job's constructor also runs on the head, which may have no GPU.
        """
        from manyarms_models.devices import resolve_device  # knob tuning starts without torch

        with as_setting_error("device"):
            return resolve_device(self.device)

    def resolved(self) -> dict[str, Any]:
        """Return the settings as an experiment that repeats the run from any folder."""
        return self.model_dump(mode="json", exclude_none=True)

    def defining_values(self) -> dict[str, Any]:
        """Return the settings that decide the result, by dotted key. Paths are left out: files may move."""
        flat: dict[str, Any] = {}
        pending = [item for item in self if item[0] not in FREE_ON_RESUME]
        while pending:
            key, value = pending.pop(0)
            # A free-form mapping stays whole, so that a key added to it counts as a change.
            if isinstance(value, Block):
                pending += [(f"{key}.{name}", inner) for name, inner in value]
            elif not isinstance(value, Path):
                flat[key] = to_jsonable_python(value)
        return flat
