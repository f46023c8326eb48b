"""The keys of a bandit experiment."""

import math
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from manyarms.bandits.settings import BanditKind
from manyarms.core.settings import Count, JobSettings, Resources, block_of
from manyarms.errors import SettingError
from manyarms.tables.labelled import LabelledSettings
from manyarms_models.bandits.items import ItemBandit
from manyarms_models.bandits.kinds import KINDS, default_options
from manyarms_models.bandits.knn import EpisodicBandit
from manyarms_models.bandits.linear import DiscreteBandit
from manyarms_models.settings import NonNegative


class BanditData(LabelledSettings):
    """What the bandit plays: a table, where the arm that names a row's label pays 1, or an environment."""

    env: str | None = None
    """In place of a table: a Gymnasium ID, `module:ID` or `module:Class`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The environment's keyword arguments."""
    bias: bool | None = None
    """Whether to append a constant 1 to a table's features, which is the default."""
    costs: dict[str, NonNegative] = Field(default_factory=dict)
    """What each arm costs, by name. An environment may give a `cost` in each step's info instead."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.require_one_of("builtin", "table", "env")
        if self.env is not None:
            table_keys = ("label", "drop", "categorical", "numeric", "standardize", "bias")
            self.forbid(*table_keys, because="an environment's observations are used as given")
            return self
        self.forbid("options", because="only an env takes options")
        if self.builtin is not None:
            self.forbid("label", because="built-in data has its own label")
        elif self.label is None:
            raise SettingError("label", "it is missing; name the column that holds each row's best arm.")
        return self


_LEARNERS = block_of(
    DiscreteBandit, EpisodicBandit, ItemBandit, without=("kind", "ignore", "categorical", "text", "revenue")
)
_FIXED_ALPHA = 0.25  # RLlib's bandits need a number


class PolicySettings(_LEARNERS):  # type: ignore[misc, valid-type]
    """The options of every kind. A kind takes those of its constructor, with the defaults there."""

    kind: BanditKind = "auto"
    """The learner. A key that `auto` lacks, `engine: rllib` or `device: cuda` makes `ucb` the default."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict) or str(given.get("kind")) not in (*KINDS, "items"):
            return given
        defaults = default_options(given["kind"])
        return {key: defaults[key] for key in defaults.keys() & cls.model_fields.keys()} | given

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        # Only warn, because a grid may combine every kind with these keys.
        unused = type(self).model_fields.keys() - {"kind", *self.options()}
        if self.alpha == _FIXED_ALPHA:  # earlier runs wrote this value into their files for every kind
            unused -= {"alpha"}
        self.warn_if_changed(*unused, because=f"policy.kind is {self.kind}")
        return self

    def options(self) -> dict[str, Any]:
        """Return the bandit's keyword arguments."""
        return self.model_dump(include=set(default_options(self.kind)))


class BanditSettings(JobSettings):
    """The keys of `job: bandit`."""

    data: BanditData
    """The table or the environment to play."""
    steps: Count | None = None
    """The number of decisions: by default a table's rows, or 10,000. A table is reshuffled for each pass."""
    policy: PolicySettings = PolicySettings()
    """The bandit and its settings."""
    engine: Literal["native", "rllib"] = "native"
    """What plays it. RLlib has only `ucb`, `thompson` and `greedy`, and its `alpha` defaults to 0.25."""
    batch: Count = 1
    """How many decisions each worker makes between updates."""
    sync_every: Count = 1000
    """With several native workers, how many decisions each makes between merges."""
    log_every: Count | None = None
    """The steps in a row of metrics: by default about a hundredth of `steps`, and at most 20,000."""
    baseline: bool = True
    """Whether a random policy also plays, on a second copy of the environment."""

    @model_validator(mode="before")
    @classmethod
    def _default_learner(cls, given: Any) -> Any:
        """Choose `auto`, unless the experiment asks for something that only a linear bandit has."""
        if not isinstance(given, dict) or not isinstance(policy := given.get("policy") or {}, dict):
            return given
        uses_rllib = given.get("engine") == "rllib"
        other_keys = policy.keys() - default_options("auto").keys()
        is_linear = uses_rllib or given.get("device") == "cuda" or other_keys
        defaults = {"kind": "ucb" if is_linear else "auto"} | ({"alpha": _FIXED_ALPHA} if uses_rllib else {})
        return given | {"policy": defaults | policy}

    @model_validator(mode="after")
    def _engine_can_play(self) -> Self:
        policy = self.policy
        if policy.budget is not None and self.data.env is None and not self.data.costs:
            raise SettingError("policy.budget", "it needs each arm's cost, in data.costs.")
        if self.engine != "rllib":
            return self
        if policy.kind not in ("ucb", "thompson", "greedy"):
            raise SettingError("policy.kind", f"RLlib has no {policy.kind} bandit; use engine: native.")
        for key in policy.model_dump(include={"epsilon", "forgetting", "budget"}, exclude_defaults=True):
            raise SettingError(
                f"policy.{key}", "RLlib's bandits do not have this setting; use engine: native."
            )
        if policy.alpha == "auto":
            raise SettingError("policy.alpha", "RLlib's bandits need a number; or use engine: native.")
        return self

    @property
    def steps_between_syncs(self) -> int:
        """The decisions, of all workers together, after which every worker has learnt every reward."""
        return max(1, self.workers) * self._own_steps_between_syncs

    @property
    def feedback_delay(self) -> float:
        """The mean number of earlier rewards that a decision cannot use yet, if the workers keep in step."""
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
        # One decision is far too little work for a GPU, so `auto` means the CPU.
        resources = super().worker_resources(workers)
        return replace(resources, device="cpu") if resources.device == "auto" else resources
