"""The keys of an evaluation."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from manyarms.bandits.settings import Alpha, TargetKind
from manyarms.core.settings import Block, Count, FilePath, JobSettings, OneOrMany
from manyarms.errors import SettingError
from manyarms_models.bandits.items import ItemBandit
from manyarms_models.bandits.kinds import KINDS, default_options, keywords

_BANDIT_KEYS = ("alpha", "ridge", "forgetting", "epsilon", "bits", "ignore")


class LogSettings(Block):
    log: FilePath
    format: Literal["table", "store", "cb", "cb_eval", "cb_adf", "dsjson"] | None = None
    sheet: str | None = None
    arm: str | None = None
    reward: str | None = None
    propensity: str | None = None
    position: str | None = None
    items: FilePath | None = None
    context: OneOrMany[str] | None = None
    categorical: OneOrMany[str] = Field(default_factory=list)
    arms: Annotated[int, Field(ge=1, le=10_000)] | list[str] | None = None
    rewards: Count | None = None


class TargetSettings(Block):
    kind: TargetKind | None = None
    saved: FilePath | None = None
    arm: str | None = None
    probabilities: dict[str, Annotated[float, Field(ge=0, le=1)]] | None = None
    alpha: Alpha | None = None
    ridge: float | None = Field(None, gt=0)
    forgetting: float | None = Field(None, gt=0, le=1)
    epsilon: float | None = Field(None, ge=0, le=1)
    bits: int | None = Field(None, ge=8, le=26)
    ignore: OneOrMany[str] | None = None
    batch: Count | None = None
    replay: bool | None = None

    @property
    def is_fitted(self) -> bool:
        return self.kind in KINDS or self.kind == "items"

    def options(self) -> dict[str, Any]:
        """A fitted bandit's keyword arguments: those of these keys that its kind takes, or its defaults."""
        defaults = default_options(self.kind) if self.kind in KINDS else {}
        if self.kind == "items":
            defaults = keywords(ItemBandit) | {"ignore": []}
        given = self.model_dump(exclude_none=True)
        return {key: given.get(key, defaults[key]) for key in _BANDIT_KEYS if key in defaults}

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        self.require_one_of("kind", "saved")
        if not self.is_fitted:
            self.forbid(
                *_BANDIT_KEYS,
                "batch",
                "replay",
                because="only a policy that is fitted from the log takes this",
            )
        else:  # a grid may cross the kinds with these keys, so they are no error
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
    target: TargetSettings
    holdout: float = Field(0.3, gt=0, lt=1)
    folds: int = Field(5, ge=2, le=20)
    clip: float | None = Field(None, ge=1)
    confidence: float = Field(0.95, ge=0.5, lt=1)
