"""The keys of a bandit experiment."""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from manyarms.data.labelled import LabelledSettings
from manyarms.experiment.errors import SettingError
from manyarms.experiment.settings import Block, Count, JobSettings
from manyarms_models.linear import Kind


class BanditData(LabelledSettings):
    env: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    bias: bool | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.require_one_of("builtin", "table", "env")
        if self.env is not None:
            table_keys = ("label", "drop", "categorical", "standardize", "bias")
            self.forbid(*table_keys, because="an environment's observations are used as given")
            return self
        self.forbid("options", because="only an env takes options")
        if self.builtin is not None:
            self.forbid("label", because="built-in data has its own label")
        elif self.label is None:
            raise SettingError("label", "it is missing; name the column that holds each row's best arm.")
        return self


class PolicySettings(Block):
    kind: Kind = "ucb"
    alpha: float = Field(0.25, ge=0)
    ridge: float = Field(1.0, gt=0)


class BanditSettings(JobSettings):
    data: BanditData
    steps: Count | None = None
    policy: PolicySettings = PolicySettings()
    engine: Literal["native", "rllib"] = "native"
    batch: Count = 1
    sync_every: Count = 1000
    log_every: Count | None = None
    baseline: bool = True

    @model_validator(mode="after")
    def _engine_can_play(self) -> Self:
        if self.engine == "rllib" and self.policy.kind == "random":
            raise SettingError("policy.kind", "RLlib has no random bandit; use engine: native.")
        return self

    @property
    def steps_between_syncs(self) -> int:
        """The decisions, of all workers together, after which every worker has learnt every reward."""
        return max(1, self.workers) * self._own_steps_between_syncs

    @property
    def feedback_delay(self) -> float:
        """How many earlier decisions' rewards a decision cannot use yet, on average, with workers in step."""
        others = (self.steps_between_syncs - self._own_steps_between_syncs) / 2
        return others + (self.batch - 1) / 2

    @property
    def _own_steps_between_syncs(self) -> int:
        apart = self.engine == "native" and self.workers > 1
        return self.batch * math.ceil(self.sync_every / self.batch) if apart else self.batch
