"""The keys of an offline experiment."""

import operator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationInfo, model_validator

from manyarms.core.imports import Reference
from manyarms.core.settings import Block, Count, JobSettings, OneOrMany, Resources, block_of, locate
from manyarms.errors import SettingError
from manyarms.offline.transitions.reading import files_in
from manyarms_models.offline import IQL, BehaviourCloning, DiscreteBCQ, DiscreteCQL
from manyarms_models.settings import NonNegative, Positive, settings_of
from manyarms_models.spaces import MAX_ACTIONS

Kind = Literal["bc", "cql", "bcq", "iql", "ucb", "thompson", "greedy"]
Episodes = Annotated[int, Field(ge=1, le=10**6)]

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
    """The log's length."""
    policy: str | None = None
    """A `module:function` from a batch of observations to their actions. By default they are random."""
    epsilon: float = Field(0.0, ge=0, le=1)
    """The share of that policy's steps that are random."""
    seed: int = Field(0, ge=0)
    """The log's seed. It is separate from the run's, so that runs with different seeds share one log."""


class Columns(Block):
    observations: str | list[str] | None = None
    """A column or a list. By default `observations`, `observation`, `obs`, `states` or `state`."""
    actions: str | list[str] | None = None
    """A column or a list. By default `actions`, `action` or `act`."""
    rewards: str | None = None
    """The reward column. By default `rewards`, `reward` or `rew`."""
    next_observations: str | list[str] | None = None
    """By default a name like `next_obs`, `obs_next`, `new_obs` or `next_state`, or else the next row's."""
    terminals: str | None = None
    """The column that flags terminal states. By default `terminal(s)`, `terminated(s)` or `terminations`."""
    timeouts: str | None = None
    """The column that flags truncated episodes. By default `timeout(s)`, `truncated(s)` or `truncations`."""
    dones: str | None = None
    """The column that flags either a terminal state or a time-out. By default `dones` or `done`."""
    episode: str | None = None
    """The episode id column, to group interleaved rows. By default `episode`, `episode_id` or `eps_id`."""
    step: str | None = None
    """Whole numbers that order an episode's rows. By default `step`, `timestep` or `t`."""


class ActionRange(Block):
    low: OneOrMany[float]
    """The lower bound: a number, or a list with one for each dimension of the action."""
    high: OneOrMany[float]
    """The upper bound, in the same form as `low`."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if len(self.low) != len(self.high) or not self.low or any(map(operator.gt, self.low, self.high)):
            raise ValueError("give a low and a high for each of an action's values, with low at most high.")
        return self


_ActionCount = Annotated[int, Field(ge=1, le=MAX_ACTIONS)]
_ActionNames = Annotated[list[int | float | str], Field(min_length=1, max_length=MAX_ACTIONS)]


def _as_declared(given: Any) -> Any:
    """Validate `actions` as a count or as a list, whichever was given, so that errors name only that form."""
    if isinstance(given, list) and any(isinstance(name, bool) for name in given):
        raise ValueError("YAML reads this name as true or false. Put it in quotes.")
    form: Any = _ActionNames if isinstance(given, list) else _ActionCount | None
    return TypeAdapter(form).validate_python(given)


class OfflineData(Block):
    transitions: Annotated[Path, AfterValidator(_locate_log)] | None = None
    """The log: a file or a folder."""
    record: Recording | None = None
    """In place of `transitions`, make the log by playing `env`."""
    columns: Columns | None = None
    """The names of the log's arrays or columns, where they are unusual."""
    sheet: str | None = None
    """A workbook's sheet, if several hold a table."""
    actions: Annotated[int | list[int | float | str] | None, BeforeValidator(_as_declared)] = None
    """How many actions there are, or a list of their names. By default the env's, or else the log's."""
    action_range: ActionRange | None = None
    """With no env, the range of continuous actions. By default the log's lowest and highest."""
    max_episode_steps: Count | None = None
    """The step limit under which the log was made. By default `max_episode_steps`."""
    infer_cuts: bool = True
    """Detect episodes that were truncated without a flag in the log."""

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
    """The learner, `cql` by default. With no `algorithm` block, continuous actions get `iql`."""
    factory: str | None = None
    """In place of `kind`, the `module:name` of your own learner."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of the factory or the network."""
    network: str | None = None
    """The `module:name` of your own network."""
    standardize: bool = True
    """Scale a network's observations by the mean and deviation of the training rows."""
    alpha: NonNegative | None = None
    """For `cql`, the conservative term's weight, 1 by default. For a bandit, its exploration, 0.25."""
    reward_scale: Positive | None = 1.0
    """Multiplies rewards in training. `iql` by default divides them by their deviation."""
    ridge: Positive = 1.0
    """The strength of a bandit's prior."""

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
    """Episodes in each evaluation, from the same seeds every time."""
    confirm_episodes: Episodes = 30
    """Fresh episodes that the best policy plays at the end."""
    holdout: float = Field(0.3, gt=0, lt=1)
    """With no env, the share of episodes that is held out of training."""
    gamma: float = Field(0.99, ge=0, le=0.9999)
    """With no env, the discount of the estimates."""
    reward_metric: str | None = None
    """For several agents, a `module:function` from (episodes, agents) to one return an episode."""


class TrainingSettings(JobSettings):
    """The keys that are also keywords of `offline_trainer`."""

    worker_restarts: ClassVar[int] = 0
    """How often an evaluation replaces lost actors itself. At 0 the runner rolls back a step instead."""

    epochs: Count = 5
    """How many epochs to train. Each ends in an evaluation."""
    updates_per_epoch: Count = 1000
    """Gradient steps in an epoch."""
    batch_size: Count = 64
    """Rows in a batch. Batches are shuffled passes over the log."""
    log_every: Count = 100
    """Updates between rows of metrics."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """How policies are evaluated."""

    def own_code(self) -> Reference | None:
        """Return the reference to the user's learner, or else to their network."""
        return None


class OfflineSettings(TrainingSettings):
    data: OfflineData
    """The log."""
    env: str | None = None
    """A Gymnasium ID or `module:Class` to evaluate in. Without one, policies are evaluated on the log."""
    env_options: dict[str, Any] = Field(default_factory=dict)
    """The environment's keyword arguments."""
    max_episode_steps: Count | None = None
    """Replaces the environment's step limit."""
    algorithm: Algorithm = Algorithm()
    """The learner."""
    stop_reward: float | None = None
    """Stop once the best reward reaches this."""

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

    def own_code(self) -> Reference | None:
        key = "network" if self.algorithm.factory is None else "factory"
        text = None if self.algorithm.is_bandit else getattr(self.algorithm, key)
        return None if text is None else Reference(f"algorithm.{key}", text, self.folder)

    def resources(self) -> Resources | None:
        return super().resources() if self.env else None

    def worker_resources(self, workers: int) -> Resources:
        # A grid trial without workers also reserves its resources here. Actors only play episodes, on CPUs.
        resources = super().worker_resources(workers)
        if not self.workers:
            return resources
        learner_gpus = (self.gpus_per_worker or 1) if self.device == "cuda" else 0
        return replace(resources, device="cpu", driver_gpus=learner_gpus)
