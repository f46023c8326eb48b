"""The keys of a FedEx experiment."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from manyarms.core.settings import (
    MAX_WORKERS,
    Block,
    Count,
    FilePath,
    JobSettings,
    OneOrMany,
    block_of,
    locate,
)
from manyarms.core.yaml_files import read_yaml
from manyarms.errors import InputError, SettingError
from manyarms.federated.data.settings import FederationData
from manyarms.federated.hyperparameters import OPTIONS_OF, SampledArms, TrainSettings, varied_names
from manyarms.federated.user_code import UserCode
from manyarms_models.federated import FedExPolicy, SearchSpace
from manyarms_models.federated.aggregation import Aggregate, ServerOptimizer

_NO_SPACE: dict[str, Any] = {"arm0": {}}
_AUTO_EPOCHS = 3
_AUTO_OPTIMIZERS = ("layerwise", "adamw", "sgd")
_ADAPTIVE_SERVER_LR = {"adam": 0.01, "yogi": 0.01, "adagrad": 0.1}
NO_RANGES = (
    "it needs ranges to perturb values in; give some under train, such as lr: {loguniform: [0.001, 1]}."
)


class ModelSettings(Block):
    """A built-in model or the user's own, and its loss."""

    kind: Literal["linear", "mlp", "lstm"] | None = None
    """A built-in model. The default is `mlp`, or `lstm` for text and sequences of unequal length."""
    hidden: list[Count] | None = None
    """The widths of its hidden layers, `[64]` by default. Dropout follows each."""
    factory: str | None = None
    """`module:name` of a function that builds your own torch module."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of that function."""
    loss: str | None = None
    """`module:name` of your own loss."""

    @model_validator(mode="before")
    @classmethod
    def _default_hidden(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("factory") is not None or given.get("kind") == "linear":
            return given
        return given | {"hidden": [64]} if given.get("hidden") is None else given

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.factory is not None:
            self.forbid("kind", "hidden", because="the factory builds the model")
        else:
            self.forbid("options", because="only a factory takes options")
        if self.kind == "linear":
            self.forbid("hidden", because="a linear model has no hidden layers")
        return self


class PolicySettings(block_of(FedExPolicy)):  # type: ignore[misc]
    """The options of `FedExPolicy`, or with `psn` of `PFedExPolicy`, whose `lr` is `pi_lr` here."""

    psn: bool = False
    """Use pFedEx, which gives each client its own distribution."""
    pi_lr: float = Field(0.01, ge=0, le=1e3)
    """pFedEx's learning rate."""
    start_from: FilePath | None = None
    """A `policy.safetensors`, `*_fedex.yaml` or `*_pfedex.pt` over the same space, to begin from."""

    @model_validator(mode="after")
    def _options_of_this_policy(self) -> Self:
        if self.diff and self.ratio:
            raise SettingError("ratio", "diff and ratio are two ways to score a client; choose one.")
        self.warn_if_changed(
            *(("sched", "eta0") if self.psn else ("pi_lr",)), because=f"psn is {str(self.psn).lower()}"
        )
        return self


class ServerSettings(block_of(ServerOptimizer)):  # type: ignore[misc]
    """How the server applies the clients' mean update."""

    noise: float = Field(0.0, ge=0, le=1e30)
    """The standard deviation of Gaussian noise on the weights that clients receive. It gives no privacy."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_this_optimizer(cls, given: Any) -> Any:
        if not isinstance(given, dict) or (name := str(given.get("optimizer"))) not in _ADAPTIVE_SERVER_LR:
            return given
        return {"lr": _ADAPTIVE_SERVER_LR[name]} | ({"beta1": 0.0} if name == "adagrad" else {}) | given

    @model_validator(mode="after")
    def _options_of_this_optimizer(self) -> Self:
        if self.optimizer != "sgd" and self.momentum:
            raise SettingError("momentum", f"{self.optimizer} takes beta1 in its place.")
        unused = {"sgd": ("beta1", "beta2", "tau"), "adagrad": ("beta2",)}.get(self.optimizer, ())
        self.warn_if_changed(*unused, because=f"the server's optimizer is {self.optimizer}")
        return self


_SET_BY_AUTO = [
    ("train", "lr"),
    ("train", "schedule"),
    *(("server", name) for name in ServerSettings.model_fields if name != "noise"),
]


def is_tuned_by_hand(given: dict[str, Any]) -> bool:
    """Tell whether an experiment sets a rate, the server's step, or anything of the FedEx policy."""
    sets_rate = any(
        isinstance(given.get(block), dict) and name in given[block] for block, name in _SET_BY_AUTO
    )
    return sets_rate or any(given.get(key) for key in ("space", "arms", "perturb", "fedex"))


class EvaluationSettings(Block):
    """When and how the global model is measured."""

    every: Count | None = None
    """The rounds between evaluations; by default clients / (10 × `clients_per_round`), rounded up."""
    finetune: bool = False
    """Also let every client train a copy with its likeliest configuration, and measure that."""
    metric: str | None = None
    """`module:name` of a function of (output, y), to report beside the loss."""
    patience: Count | None = None
    """Stop after this many evaluations without a new best model."""
    select_by: Literal["validation_loss", "finetuned_validation_loss"] = "validation_loss"
    """The metric that selects the best model."""

    @model_validator(mode="after")
    def _measures_what_it_selects_by(self) -> Self:
        if self.select_by.startswith("finetuned") and not self.finetune:
            raise SettingError("select_by", f"{self.select_by} needs finetune: true.")
        return self


class AvailabilitySettings(Block):
    """How sampled clients fail to answer."""

    drop_out: float = Field(0.0, ge=0, lt=1)
    """The chance that a sampled client never answers."""
    deadline: float | None = Field(None, gt=0)
    """A client is late if it takes longer than this many times the round's median."""
    spread: float = Field(0.5, ge=0, le=10)
    """The σ of the two log-normal factors on a client's time: its device's, and the round's."""

    @model_validator(mode="after")
    def _speeds_matter(self) -> Self:
        if self.deadline is None:
            self.warn_if_changed("spread", because="there is no deadline")
        return self


class PrivacySettings(Block):
    """The budget of a run with client-level differential privacy."""

    epsilon: float = Field(ge=0.01, le=100)
    """The whole run's privacy budget, for each client."""
    delta: float = Field(gt=0, lt=1)
    """The chance that this bound fails. Keep it well under 1 / clients."""


class Perturbation(Block):
    """The arms around each trial of an outer search."""

    arms: int = Field(27, ge=1, le=10_000)
    """In an outer search, how many configurations each trial's space has."""
    eps: float = Field(0.1, ge=0, le=1)
    """How far those configurations lie from the trial's own, as a share of each range."""


class FedExSettings(JobSettings):
    """A whole FedEx experiment."""

    workers: int = Field(2, ge=0, le=MAX_WORKERS)
    """How many Ray actors simulate the clients. With 0, this process does."""
    data: FederationData
    tuner: Literal["fedex", "auto"] = "auto"
    """`fedex` by default if the experiment sets a space, a rate, `server` or (in a file) an optimiser."""
    rounds: Count = 60
    """How many rounds to train for."""
    clients_per_round: Count | None = None
    """By default 10; with `privacy`, a fifth of the clients, but from 400 to 2,000. At most all."""
    model: ModelSettings = ModelSettings()
    space: dict[str, Any] = Field(default_factory=_NO_SPACE.copy)
    """The hyperparameters that FedEx chooses among: a mapping, or the path of a YAML file."""
    arms: SampledArms | None = None
    perturb: Perturbation | None = None  # a search turns this into each trial's `space`
    train: TrainSettings = TrainSettings()
    fedex: PolicySettings = PolicySettings()
    server: ServerSettings = ServerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    availability: AvailabilitySettings = AvailabilitySettings()
    norm_guard: float | bool = 5.0
    """Drop an update whose norm exceeds this multiple of the round's median norm. `false` drops none."""
    aggregate: Aggregate = "mean"
    """How updates are combined. `trimmed_mean` leaves out each weight's top and bottom fifth."""
    personal: OneOrMany[str] = Field(default_factory=list)
    """Parameters that never leave a client: names of modules or parameters, which may hold `*`."""
    client: str | None = None
    """`module:Class` of your own client, which does the local training."""
    privacy: PrivacySettings | None = None
    send_frozen: bool = False
    """Send frozen weights to clients as if they were buffers. Runs begun by version 0.1 resume with this."""
    _objects: dict[str, Callable[..., Any]] = PrivateAttr(default_factory=dict)

    @property
    def code(self) -> UserCode:
        """Resolves the settings that name the user's code."""
        return UserCode(self.folder, self._objects)

    def with_objects(self, objects: dict[str, Callable[..., Any]]) -> Self:
        """Return a copy that uses these callables, keyed by setting, instead of importing them by name."""
        settings = self.model_copy()
        settings._objects = objects
        return settings

    @property
    def optimizers(self) -> list[str]:
        """The optimisers that `tuner: auto` may try: the named one, or all that fit the other settings."""
        if "optimizer" in self.train.model_fields_set or self.tuner != "auto":
            return [self.train.optimizer]
        if self.client is not None:  # the user's client may apply `lr` itself, as plain SGD
            return ["sgd"]
        # On scaled features, a perceptron ends about a point better with SGD, which also trains it faster.
        is_scaled = self.data.builtin or (self.data.table and self.data.standardize is not False)
        candidates = _AUTO_OPTIMIZERS[::-1] if is_scaled and not self.model.factory else _AUTO_OPTIMIZERS
        changed = self.train.model_dump(exclude_defaults=True).keys()
        special = (changed | varied_names(SearchSpace(self.search_space))) & set.union(*OPTIONS_OF.values())
        fitting = [name for name in candidates if special <= OPTIONS_OF[name]] or ["sgd"]
        return fitting[:1] if fitting[0] == "sgd" else fitting

    @property
    def search_space(self) -> dict[str, Any]:
        """What the policy chooses among: `space`, or the arms that the seed draws from their ranges."""
        return self.space if self.arms is None else self.arms.sample(self.seed)

    @property
    def space_key(self) -> str:
        """The setting that gave the space, to name in errors."""
        return "space" if self.arms is None else "arms"

    @property
    def client_defaults(self) -> TrainSettings:
        """`train`, with the tuner's own default for how long a client trains."""
        if self.tuner == "auto" and self.train.epochs is None and self.train.steps is None:
            return self.train.model_copy(update={"epochs": _AUTO_EPOCHS})
        return self.train

    def resolved(self) -> dict[str, Any]:
        """Return the settings without the defaults that `auto` overrides, which a reload would refuse."""
        values = super().resolved()
        for block, name in _SET_BY_AUTO if self.tuner == "auto" else ():
            del values[block][name]
        if self.tuner == "auto" and "optimizer" not in self.train.model_fields_set:
            del values["train"]["optimizer"]
        return values

    def loss_unit(self, target_scale: float) -> float:
        """Return the factor that puts squared errors in the target's units. It is 1 for the user's loss."""
        return 1.0 if self.model.loss else target_scale**2

    @model_validator(mode="before")
    @classmethod
    def _tuning_by_hand_means_fedex(cls, given: Any) -> Any:
        """Default to `tuner: fedex` if the experiment sets anything that `auto` would choose or ignore."""
        if given.get("tuner") is not None:
            return given
        names_optimizer = isinstance(given.get("train"), dict) and "optimizer" in given["train"]
        return given | {"tuner": "fedex" if names_optimizer or is_tuned_by_hand(given) else "auto"}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.perturb is not None:
            raise SettingError("perturb", NO_RANGES)
        if self.model.kind == "lstm" and (self.data.builtin or self.data.table):
            raise SettingError("model.kind", "lstm goes with a play or other sequences. Use linear or mlp.")
        if self.arms is not None and self.space != _NO_SPACE:
            raise SettingError("arms", "its ranges make the space; remove one of the two.")
        space = SearchSpace(self.search_space)
        if self.tuner == "auto":
            self._refuse_what_auto_overrides(space)
        self.train.require_effect(space, self.optimizers[0])
        if self.privacy is not None:
            self._refuse_what_privacy_cannot_cover(space)
        return self

    def _refuse_what_privacy_cannot_cover(self, space: SearchSpace) -> None:
        leaks = {
            self.space_key: (max(space.sizes) > 1, "FedEx learns from exact losses"),
            "aggregate": (self.aggregate != "mean", "the noise is calibrated to the mean"),
            "evaluation.patience": (self.evaluation.patience, "stopping early would reveal the exact losses"),
            "availability.deadline": (self.availability.deadline, "who is late depends on the other clients"),
        }
        for key, (is_set, reason) in leaks.items():
            if is_set:
                raise SettingError(key, f"it cannot go with privacy, because {reason}. Remove it.")
        self.warn_if_changed("norm_guard", because="a private run clips every update instead")

    def _refuse_what_auto_overrides(self, space: SearchSpace) -> None:
        advice = "Remove it, or use tuner: fedex."
        for block, name in _SET_BY_AUTO:
            if name in getattr(self, block).model_fields_set:
                what = "the clients' learning rate" if block == "train" else "the server's step"
                problem = f"tuner: auto sets {what}, and would override it."
                raise SettingError(f"{block}.{name}", f"{problem} {advice}")
        for name in sorted(varied_names(space) & {"lr", "optimizer"}):
            raise SettingError(
                self.space_key,
                f"it lists values for {name}, but tuner: auto chooses {name} itself "
                f"and would override them. {advice}",
            )

    @field_validator("space", mode="before")
    @classmethod
    def _inline_and_checked(cls, space: Any, info: ValidationInfo) -> Any:
        """Replace a file's name by its content, so that the run folder does not depend on the file."""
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
