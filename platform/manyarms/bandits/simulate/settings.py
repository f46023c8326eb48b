"""The keys of a bandit experiment."""

import math
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from manyarms.bandits.settings import Alpha, BanditKind
from manyarms.core.settings import Block, Count, JobSettings, Resources
from manyarms.errors import SettingError
from manyarms.tables.labelled import LabelledSettings
from manyarms_models.bandits.kinds import KINDS, bandit_class, default_options
from manyarms_models.bandits.vectors import Additive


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
    """The options of every kind. A kind takes those of its constructor, with the defaults there."""

    kind: BanditKind = "ucb"
    alpha: Alpha = 0.25
    ridge: float = Field(1.0, gt=0)
    epsilon: float = Field(0.0, ge=0, le=1)
    forgetting: float = Field(1.0, gt=0, le=1)
    neighbours: Count = 50
    capacity: Count = 50_000

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict) or str(given.get("kind")) not in KINDS:
            return given
        defaults = default_options(given["kind"])
        return {key: defaults[key] for key in defaults.keys() & cls.model_fields.keys()} | given

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        # A grid may cross the kinds with these keys, so they are no error.
        unused = type(self).model_fields.keys() - {"kind", *self.options()}
        self.warn_if_changed(*unused, because=f"policy.kind is {self.kind}")
        return self

    def options(self) -> dict[str, Any]:
        """The bandit's keyword arguments."""
        return self.model_dump(include=set(default_options(self.kind)))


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
        policy = self.policy
        forgets = policy.options().get("forgetting", 1) < 1
        if self.engine == "rllib":
            if policy.kind not in ("ucb", "thompson", "greedy"):
                raise SettingError("policy.kind", f"RLlib has no {policy.kind} bandit; use engine: native.")
            if policy.epsilon or forgets:
                key = "policy.forgetting" if forgets else "policy.epsilon"
                raise SettingError(key, "RLlib's bandits do not have it; use engine: native.")
            if policy.alpha == "auto":
                raise SettingError("policy.alpha", "RLlib's bandits need a number; or use engine: native.")
        if self.workers > 1 and forgets and issubclass(bandit_class(policy.kind), Additive):
            raise SettingError("policy.forgetting", "workers that forget cannot be merged; use at most one.")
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

    def resources(self) -> Resources | None:
        needs_ray = self.workers or self.engine == "rllib"
        return self.worker_resources(self.workers) if needs_ray else None

    def worker_resources(self, workers: int) -> Resources:
        # One decision is far too little work for a GPU, so `auto` leaves it alone.
        resources = super().worker_resources(workers)
        return replace(resources, device="cpu") if resources.device == "auto" else resources
