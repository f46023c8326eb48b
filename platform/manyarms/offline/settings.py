"""The keys of an offline experiment."""

import operator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationInfo, model_validator

from manyarms.core.settings import Block, Count, JobSettings, OneOrMany, Resources, block_of, locate
from manyarms.errors import SettingError
from manyarms.offline.training import MAX_EPISODES
from manyarms.offline.transitions.reading import files_in
from manyarms_models.offline import IQL, BehaviourCloning, DiscreteBCQ, DiscreteCQL
from manyarms_models.settings import NonNegative, Positive, settings_of
from manyarms_models.spaces import MAX_ACTIONS

Kind = Literal["bc", "cql", "bcq", "iql", "ucb", "thompson", "greedy"]
Episodes = Annotated[int, Field(ge=1, le=MAX_EPISODES)]

NEURAL: dict[str | None, type] = {"cql": DiscreteCQL, "bcq": DiscreteBCQ, "iql": IQL, "bc": BehaviourCloning}
_KEYS_BY_KIND: dict[str | None, tuple[str, ...]] = {
    **{kind: (*settings_of(learner), "standardize") for kind, learner in NEURAL.items()},
    "ucb": ("alpha", "ridge"),
    "thompson": ("alpha", "ridge"),
    "greedy": ("ridge",),
    None: (),
}
_DEFAULTS_BY_KIND: dict[str, dict[str, Any]] = {
    "cql": {"alpha": settings_of(DiscreteCQL)["alpha"].default},
    "iql": {"reward_scale": settings_of(IQL)["reward_scale"].default},
    "ucb": {"alpha": 0.25},
    "thompson": {"alpha": 0.25},
}


def _locate_log(path: Path, info: ValidationInfo) -> Path:
    """Locate a log. For a folder, mark its files to be sent to the workers."""
    located = locate(path, info)
    files = (info.context or {}).get("files", set())
    if located.is_dir():
        files.discard(located)
        files.update(files_in(located))
    return located


class Recording(Block):
    steps: Count = 20_000
    policy: str | None = None
    epsilon: float = Field(0.0, ge=0, le=1)
    seed: int = Field(0, ge=0)


class Columns(Block):
    observations: str | list[str] | None = None
    actions: str | list[str] | None = None
    rewards: str | None = None
    next_observations: str | list[str] | None = None
    terminals: str | None = None
    timeouts: str | None = None
    dones: str | None = None
    episode: str | None = None
    step: str | None = None


class ActionRange(Block):
    low: OneOrMany[float]
    high: OneOrMany[float]

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if len(self.low) != len(self.high) or not self.low or any(map(operator.gt, self.low, self.high)):
            raise ValueError("give a low and a high for each of an action's values, with low at most high.")
        return self


_ActionCount = Annotated[int, Field(ge=1, le=MAX_ACTIONS)]
_ActionNames = Annotated[list[int | float | str], Field(min_length=1, max_length=MAX_ACTIONS)]


def _as_declared(given: Any) -> Any:
    """Validate only the form that was meant, so that an error speaks of no other."""
    if isinstance(given, list) and any(isinstance(name, bool) for name in given):
        raise ValueError("YAML reads this name as true or false. Put it in quotes.")
    form: Any = _ActionNames if isinstance(given, list) else _ActionCount | None
    return TypeAdapter(form).validate_python(given)


class OfflineData(Block):
    transitions: Annotated[Path, AfterValidator(_locate_log)] | None = None
    record: Recording | None = None
    columns: Columns | None = None
    sheet: str | None = None
    actions: Annotated[int | list[int | float | str] | None, BeforeValidator(_as_declared)] = None
    action_range: ActionRange | None = None
    max_episode_steps: Count | None = None
    infer_cuts: bool = True

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.require_one_of("transitions", "record")
        if self.action_range is not None:
            self.forbid("actions", because="action_range makes the actions continuous")
        if self.record is not None:
            self.forbid(
                "columns",
                "sheet",
                "max_episode_steps",
                because="it describes a file, and this log is recorded",
            )
        return self


class Algorithm(block_of(*NEURAL.values(), without=("network", "alpha", "reward_scale"))):  # type: ignore[misc]
    """The learner. Beside these keys it has those of the neural learners' constructors."""

    kind: Kind | None = None
    factory: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    network: str | None = None
    standardize: bool = True
    alpha: NonNegative | None = None
    reward_scale: Positive | None = 1.0
    ridge: Positive = 1.0

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("factory") is not None:
            return given
        kind = "cql" if given.get("kind") is None else given["kind"]
        return _DEFAULTS_BY_KIND.get(str(kind), {}) | given | {"kind": kind}

    @model_validator(mode="after")
    def _one_learner(self) -> Self:
        self.require_one_of("kind", "factory")
        if self.network is not None and "network" in _KEYS_BY_KIND[self.kind]:
            self.warn_if_changed("hidden", because="the network is your own")
        elif self.kind is not None:
            self.forbid("options", because="only a factory or a network takes options")
        unused = {key for keys in _KEYS_BY_KIND.values() for key in keys} - set(_KEYS_BY_KIND[self.kind])
        because = f"{self.kind} does not use it" if self.kind else "a factory is given only its options"
        self.warn_if_changed(*unused, because=because)
        return self

    @property
    def is_bandit(self) -> bool:
        return self.kind in ("ucb", "thompson", "greedy")

    @property
    def needs_continuous(self) -> bool | None:
        """Whether the learner needs continuous actions, or `None` if it takes either kind."""
        return None if self.kind in ("bc", None) else self.kind == "iql"

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments for this kind's constructor."""
        keys = set(_KEYS_BY_KIND[self.kind]) - {"standardize", "network"}
        return self.model_dump(include=keys, exclude_none=True)


class EvaluationSettings(Block):
    episodes: Episodes = 10
    confirm_episodes: Episodes = 30
    holdout: float = Field(0.3, gt=0, lt=1)
    gamma: float = Field(0.99, ge=0, le=0.9999)
    reward_metric: str | None = None


class OfflineSettings(JobSettings):
    data: OfflineData
    env: str | None = None
    env_options: dict[str, Any] = Field(default_factory=dict)
    max_episode_steps: Count | None = None
    algorithm: Algorithm = Algorithm()
    epochs: Count = 5
    updates_per_epoch: Count = 1000
    batch_size: Count = 64
    log_every: Count = 100
    evaluation: EvaluationSettings = EvaluationSettings()
    stop_reward: float | None = None

    @model_validator(mode="after")
    def _env_where_needed(self) -> Self:
        if self.env is not None:
            if self.data.action_range is not None:
                raise SettingError("data.action_range", "the env says what the actions are; remove it.")
            self.evaluation.warn_if_changed("holdout", "gamma", because="policies are played in the env")
            return self
        if self.data.record is not None:
            raise SettingError("data.record", "it plays the environment, so name one in env.")
        self.forbid("env_options", because="there is no env")
        self.evaluation.warn_if_changed("episodes", "confirm_episodes", because="there is no env to play")
        self.warn_if_changed("workers", because="actors only play episodes, and there is no env")
        return self

    def resources(self) -> Resources | None:
        return super().resources() if self.env else None

    def worker_resources(self, workers: int) -> Resources:
        # A grid's trial without workers asks for its own place this way. Actors only play, on the CPU.
        resources = super().worker_resources(workers)
        if not self.workers:
            return resources
        learner_gpus = (self.gpus_per_worker or 1) if self.device == "cuda" else 0
        return replace(resources, device="cpu", driver_gpus=learner_gpus)
