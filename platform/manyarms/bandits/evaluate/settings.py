"""The keys of an evaluation."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, WrapValidator, model_validator

from manyarms.bandits.logs.files import find_files, fixed_folder, is_uri
from manyarms.bandits.settings import Alpha, TargetKind
from manyarms.core.bundle import local_path
from manyarms.core.paths import is_address, user_path, without_password
from manyarms.core.settings import Block, Count, FilePath, JobSettings, OneOrMany, locate
from manyarms.errors import SettingError
from manyarms_models.bandits.items import ItemBandit
from manyarms_models.bandits.kinds import KINDS, default_options, keywords
from manyarms_models.settings import Probability

_BANDIT_KEYS = ("alpha", "ridge", "forgetting", "epsilon", "bits", "ignore")
_MAX_TARGETS = 32


@dataclass(frozen=True, eq=False)
class InMemory:
    """Wraps a frame, function or policy passed to `manyarms.evaluate`, so that settings never copy it."""

    value: Any

    def __str__(self) -> str:
        return "<given from Python>"

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Address:
    """A `postgresql://` address. It prints, and is stored, without its password."""

    text: str = field(repr=False)

    def __str__(self) -> str:
        return without_password(self.text)


def _or_in_memory(given: Any, validate: Callable[[Any], Any]) -> Any:
    if isinstance(given, str) and given == str(InMemory(None)):
        raise ValueError(
            "it was an object in memory, which no run folder keeps. Call manyarms.evaluate again."
        )
    return given if isinstance(given, InMemory) else validate(given)


def _locations(given: Any, info: ValidationInfo) -> Any:
    """Make each path absolute, and record the files that it matches, for a grid to send to its trials."""
    if is_address(given):
        return Address(given)
    if isinstance(given, list) and any(map(is_address, given)):
        raise ValueError("a store is evaluated on its own. Give its address without a list.")
    if isinstance(given, list) and given and not any(isinstance(each, list) for each in given):
        return [_locations(each, info) for each in given]
    if not isinstance(given, str | Path):
        raise ValueError("it must be a path, a pattern, a URI, or a list of those. Put a number in quotes.")
    if is_uri(given):
        return given
    context = info.context or {}
    path = Path(os.path.normpath(context.get("folder", Path.cwd()) / user_path(given)))
    folder = path if local_path(path).is_dir() else fixed_folder(path)
    if local_path(path).is_file() or not local_path(folder).is_dir():
        return locate(path, info)
    here = local_path(folder) / path.relative_to(folder)
    try:
        files = [Path(file.path).relative_to(local_path(folder)) for file, _ in find_files([here])]
    except SettingError as error:
        raise ValueError(error.problem) from None
    context.get("files", set()).update(folder / file for file in files)
    return here


_AS_TEXT = PlainSerializer(lambda value: list(map(str, value)) if isinstance(value, list) else str(value))

if TYPE_CHECKING:
    Locations = Path | str | list[Path | str] | Address | InMemory
    SavedPolicy = Path | InMemory
    Function = str | InMemory
else:
    Locations = Annotated[Any, PlainValidator(_locations), WrapValidator(_or_in_memory), _AS_TEXT]
    SavedPolicy = Annotated[FilePath, WrapValidator(_or_in_memory), _AS_TEXT]
    Function = Annotated[str, WrapValidator(_or_in_memory), _AS_TEXT]


class LogSettings(Block):
    log: Locations
    """A file, a folder, a pattern, a URI or a list of those; or a store's path or `postgresql://` address."""
    format: Literal["table", "store", "cb", "cb_eval", "cb_adf", "dsjson"] | None = None
    """How to read the log. By default it is told from the content."""
    sheet: str | None = None
    """A workbook's sheet, if several hold a table."""
    arm: str | None = None
    """A table's column of arms, `arm` by default. In `cb_adf` and `dsjson`, the feature that names one."""
    reward: str | None = None
    """A table's column of rewards, `reward` by default."""
    propensity: str | None = None
    """A table's column of propensities, `propensity` by default, or one number for all rows, such as 1/34."""
    position: str | None = None
    """A table's column of slots, from 0 or 1 for the best."""
    cost: str | None = None
    """A table's column of what each decision cost. A store has its own costs."""
    unit: str | bool | None = None
    """The field of user ids. By default it is one named like `user_id`, and `false` uses none."""
    items: FilePath | None = None
    """A table of the items on offer in every row: a column named like `arm` or `id`, and their features."""
    context: OneOrMany[str] | None = None
    """The fields that were known before the decision. By default, those that the target needs."""
    categorical: OneOrMany[str] = Field(default_factory=list)
    """Fields of the context or the items that are categories, though they look like numbers or free text."""
    arms: Annotated[int, Field(ge=1, le=10_000)] | list[str] | None = None
    """All the arms, as a list or their number, if the log may lack some."""
    bandit: str | None = None
    """Which of a store's bandits to read, `default` by default."""
    rewards: Count | None = None
    """Read a store as it stood after this many outcomes. By default all so far are read."""

    @model_validator(mode="after")
    def _fields_are_distinct(self) -> Self:
        if self.context and len(set(self.context)) < len(self.context):
            raise SettingError("context", "a field is named twice.")
        return self


class TargetSettings(Block):
    kind: TargetKind | None = None
    """`uniform`, `constant` or `fixed`; or the kind of bandit to fit from the log, such as `auto`."""
    saved: SavedPolicy | None = None
    """A file from `manyarms.save`. The bandit is judged as it is, and learns nothing."""
    column: str | None = None
    """A table's column with the target's probability of choosing the logged arm."""
    function: Function | None = None
    """`module:name` of a function from a DataFrame of contexts to each arm's probability."""
    arm: str | None = None
    """The arm that `kind: constant` always chooses."""
    probabilities: dict[str, Probability] | None = None
    """Each arm's share, for `kind: fixed`."""
    alpha: Alpha | None = None
    """The width of a fitted bandit's exploration bonus. By default it is the kind's own."""
    ridge: float | None = Field(None, gt=0)
    """A fitted bandit's ridge penalty. By default it is the kind's own."""
    forgetting: float | None = Field(None, gt=0, le=1)
    """How much of its past a fitted bandit keeps at each reward. By default it is the kind's own."""
    epsilon: float | None = Field(None, ge=0, le=1)
    """A fitted bandit's share of uniform choices. Keep some, or its own log cannot judge other policies."""
    bits: int | None = Field(None, ge=8, le=26)
    """For `kind: items`, the size of the hash table as a power of two. By default it is the store's own."""
    ignore: OneOrMany[str] | None = None
    """For `kind: items`, the fields to leave out. By default they are the store's own."""
    batch: Count | None = None
    """The rows between a fitted bandit's updates. By default a thousandth of the log, and at most 1,000."""
    replay: bool | None = None
    """While a fitted bandit is scored, it learns a row only if it would have chosen that arm itself."""

    @property
    def is_fitted(self) -> bool:
        return self.kind in KINDS or self.kind == "items"

    def options(self) -> dict[str, Any]:
        """Return a fitted bandit's keyword arguments: the keys that its kind takes, or their defaults."""
        defaults = default_options(self.kind) if self.kind in KINDS else {}
        if self.kind == "items":
            defaults = keywords(ItemBandit) | {"ignore": []}
        given = self.model_dump(exclude_none=True)
        return {key: given.get(key, defaults[key]) for key in _BANDIT_KEYS if key in defaults}

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        self.require_one_of("kind", "saved", "column", "function")
        if not self.is_fitted:
            self.forbid(
                *_BANDIT_KEYS,
                "batch",
                "replay",
                because="only a policy that is fitted from the log takes this",
            )
        else:  # only warn, because a grid may combine every kind with these keys
            self.warn_if_changed(
                *set(_BANDIT_KEYS) - self.options().keys(), because=f"target.kind is {self.kind}"
            )
        if self.kind == "items" and self.replay:
            raise SettingError("replay", "kind: items always learns every row; remove it.")
        for kind, key in (("constant", "arm"), ("fixed", "probabilities")):
            if self.kind != kind:
                self.forbid(key, because=f"only kind: {kind} takes this")
            elif getattr(self, key) is None:
                raise SettingError(key, f"it is missing, and kind: {kind} needs it.")
        if self.kind == "fixed" and abs((total := math.fsum((self.probabilities or {}).values())) - 1) > 1e-3:
            raise SettingError("probabilities", f"they add up to {total:.6g}; make that 1.")
        return self


class EvaluateSettings(JobSettings):
    data: LogSettings
    """The log of decisions, and how to read it."""
    target: TargetSettings | None = None
    """The policy to judge."""
    targets: dict[str, TargetSettings] | None = Field(None, min_length=1, max_length=_MAX_TARGETS)
    """Several policies to compare in one pass, as a list or by name, in place of `target`."""
    holdout: float = Field(0.3, gt=0, lt=1)
    """The share of rows, at the end of the log, that judge a fitted policy and a grid's winner."""
    folds: int = Field(5, ge=2, le=20)
    """The number of folds for cross-fitting the reward model."""
    clip: float | None = Field(None, ge=1)
    """Importance weights above this count as this, which trades variance for bias."""
    confidence: float = Field(0.95, ge=0.5, lt=1)
    """The confidence level of every interval."""

    @property
    def named_targets(self) -> dict[str, TargetSettings]:
        return {"target": self.target} if self.target else self.targets or {}

    @model_validator(mode="before")
    @classmethod
    def _name_a_list_of_targets(cls, given: Any) -> Any:
        """Turn a list of targets into a dict by name.

        A target is named after its column, function, arm or kind. If those names clash, all are numbered.
        """
        for key in ("target", "targets") if isinstance(given, dict) else ():
            if isinstance(targets := given.get(key), list) and not given.keys() >= {"target", "targets"}:
                names = [_default_name(target) for target in targets]
                if len(set(names) - {""}) < len(names):
                    names = list(map(str, range(1, len(names) + 1)))
                others = {name: value for name, value in given.items() if name != key}
                return others | {"targets": dict(zip(names, targets, strict=True))}
        return given

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        self.require_one_of("target", "targets")
        return self

    def defining_values(self) -> dict[str, Any]:
        """Return the settings that identify the run.

        The log and saved policies are left out because they are compared by content, and `workers` because it
        may change on resuming.
        """
        blank = {"saved": None, "function": None}
        functions = {
            name: str(target.function) for name, target in self.named_targets.items() if target.function
        }
        plain = {
            "workers": 0,
            "data": self.data.model_copy(update={"log": None}),
            "target": self.target and self.target.model_copy(update=blank),
            "targets": self.targets
            and {name: each.model_copy(update=blank) for name, each in self.targets.items()},
        }
        return JobSettings.defining_values(self.model_copy(update=plain)) | {"target.function": functions}


def _default_name(target: Any) -> str:
    values = (
        [target.get(key) for key in ("column", "function", "arm", "kind")] if isinstance(target, dict) else []
    )
    name = next((value for value in values if value is not None), "")
    return getattr(name.value, "__name__", "") if isinstance(name, InMemory) else str(name)
