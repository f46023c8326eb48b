"""The clients' training hyperparameters, and the search spaces and ranges that vary them."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from manyarms.core.settings import Block, Count
from manyarms.errors import SettingError, did_you_mean
from manyarms.federated.streams import Stream
from manyarms_models.federated import SearchSpace

_FEDERATEDSCOPE_NAMES = {
    "train.optimizer.lr": "lr",
    "train.optimizer.momentum": "momentum",
    "train.optimizer.weight_decay": "weight_decay",
    "train.local_update_steps": "steps",
    "train.batch_or_epoch": "batch_or_epoch",
    "dataloader.batch_size": "batch_size",
    "model.dropout": "dropout",
    "fedprox.mu": "mu",
}
_ADAPTIVE_LR = 0.01  # adaptive optimisers move each weight by about the rate in every step
OPTIONS_OF = {
    "sgd": {"momentum"},
    "adam": {"beta1", "beta2"},
    "adamw": {"beta1", "beta2"},
    "layerwise": {"beta2"},
}
"""The hyperparameters that only some optimisers take."""
_LENGTHS = ("epochs", "steps")
_MAX_LENGTH = 100_000


class Hyperparameters(Block):
    """How one client trains in one round."""

    optimizer: Literal["sgd", "adam", "adamw", "layerwise"] = "sgd"
    """The clients' optimiser. `tuner: auto` chooses one unless it is named."""
    lr: float = Field(0.1, ge=0, le=1e30)
    """The learning rate; 0.01 by default for an optimiser other than SGD."""
    momentum: float = Field(0.0, ge=0, le=1)
    """SGD's momentum."""
    weight_decay: float = Field(0.0, ge=0, le=1e30)
    """As in torch's optimisers."""
    epochs: int | None = Field(None, ge=1, le=_MAX_LENGTH)
    """Passes over a client's rows in a round; by default 3 under `tuner: auto`, and otherwise 1."""
    steps: int | None = Field(None, ge=1, le=_MAX_LENGTH)
    """The number of local steps in a round, in place of `epochs`."""
    batch_or_epoch: Literal["batch", "epoch"] = "batch"
    """Whether `steps` counts batches or epochs."""
    batch_size: Count = 16
    """The rows in a batch."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """The rate for all of the model's dropout layers. By default the model keeps its own rates."""
    mu: float = Field(0.0, ge=0, le=1e30)
    """The strength of FedProx's pull towards the global model."""
    clip: float | None = Field(None, gt=0, le=1e30)
    """The maximum gradient norm, as in `clip_grad_norm_`."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Adam's decay of the mean gradient."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of the mean squared gradient, for all optimisers but SGD."""

    @model_validator(mode="after")
    def _default_adaptive_lr(self) -> Self:
        if self.optimizer != "sgd" and "lr" not in self.model_fields_set:
            vars(self)["lr"] = _ADAPTIVE_LR  # it must not count as set by the user
        return self

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both.")
        return self

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is the rate times the gradient, and nothing else."""
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay or self.mu or self.clip)

    def local_steps(self, rows: Any) -> Any:
        """Count the gradient steps of a client with `rows` training rows. `rows` may be an array."""
        if self.steps is not None and self.batch_or_epoch == "batch":
            return self.steps
        return (self.steps or self.epochs or 1) * -(-rows // self.batch_size)

    def varied(self, config: Mapping[str, Any]) -> "Hyperparameters":
        """Return a copy with a policy's choices in place of these values."""
        chosen = {_FEDERATEDSCOPE_NAMES.get(name, name): value for name, value in config.items()}
        kept = Hyperparameters.model_fields.keys() - (_LENGTHS if chosen.keys() & _LENGTHS else ())
        return Hyperparameters(**self.model_dump(include=kept) | chosen)


class RateSchedule(Block):
    """A factor on every client's learning rate, which changes from round to round."""

    kind: Literal["constant", "linear", "cosine", "step"] = "constant"
    """How the factor on every client's rate falls after the warm-up."""
    warmup: int = Field(0, ge=0, le=10**15)
    """The rounds over which that factor first rises linearly to 1."""
    final: float = Field(0.0, ge=0, le=1)
    """For `linear` and `cosine`: the factor that the round after the last would have."""
    decay: float = Field(0.99, gt=0, le=1)
    """For `step`: what the factor is multiplied by."""
    every: Count = 1
    """For `step`: the rounds between those multiplications."""

    @model_validator(mode="before")
    @classmethod
    def _kind_alone(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _options_of_this_kind(self) -> Self:
        if self.kind != "step":
            self.warn_if_changed("decay", "every", because="the schedule's kind is not step")
        if self.kind not in ("linear", "cosine"):
            self.warn_if_changed("final", because="the schedule's kind is neither linear nor cosine")
        return self

    @property
    def is_flat(self) -> bool:
        """Whether the factor is always 1."""
        return self.kind == "constant" and not self.warmup

    def factor(self, round_index: int, rounds: int) -> float:
        """Return the factor of a round, counted from 0. The decay begins where the warm-up ends."""
        if round_index < self.warmup:
            return (round_index + 1) / (self.warmup + 1)
        elapsed = round_index - self.warmup
        progress = elapsed / (rounds - self.warmup)
        match self.kind:
            case "linear":
                return self.final + (1 - self.final) * (1 - progress)
            case "cosine":
                return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2
            case "step":
                return self.decay ** (elapsed // self.every)
        return 1.0


class TrainSettings(Hyperparameters):
    """The `train` block: the hyperparameters that the space does not vary, and the rate schedule."""

    schedule: RateSchedule = RateSchedule()

    def require_effect(self, space: SearchSpace, optimizer: str) -> None:
        """Refuse a value that the space would replace for every client, or that its optimiser ignores."""
        changed = set(self.model_dump(exclude_defaults=True))
        if self.optimizer != "sgd" and self.lr == _ADAPTIVE_LR:
            changed.remove("lr")
        for factor in space.factors:
            always = set.intersection(*({_slot(name) for name in choice} for choice in factor.choices))
            for name in sorted(changed):
                if _slot(name) in always:
                    raise SettingError(f"train.{name}", "the space always sets this; remove one of the two.")
        varied = varied_names(space)
        if "optimizer" not in varied:
            for name in sorted({"momentum", "beta1", "beta2"} - OPTIONS_OF[optimizer]):
                if name in changed | varied:
                    key = f"train.{name}" if name in changed else "space"
                    advice = "SGD has momentum, Adam and AdamW have beta1 and beta2, and layerwise has beta2."
                    raise SettingError(key, f"{optimizer} takes no {name}. {advice}")


class SampledArms(Block):
    """The `arms` block. Each name has a list of options, or `{range: [low, high], log: false}`."""

    count: int = Field(27, ge=1, le=10_000)
    """In place of `space`: how many configurations to draw."""
    ranges: dict[str, Any] = Field(min_length=1)
    """For each hyperparameter, a list of options or `{range: [low, high], log: false}`."""

    @model_validator(mode="after")
    def _usable_ranges(self) -> Self:
        extremes = {name: _extremes(name, given) for name, given in self.ranges.items()}
        try:
            varied_names(SearchSpace(extremes))
        except SettingError as error:
            raise SettingError(f"ranges.{error.key}", error.problem) from None
        return self

    def sample(self, seed: int) -> dict[str, dict[str, Any]]:
        """Draw a Latin hypercube: each range is cut into `count` strata, and each stratum goes to one arm."""
        rng = Stream.ARMS.rng(seed)
        arms: list[dict[str, Any]] = [{} for _ in range(self.count)]
        for name in sorted(self.ranges):
            quantiles = (rng.permutation(self.count) + rng.random(self.count)) / self.count
            for arm, quantile in zip(arms, quantiles.tolist(), strict=True):
                arm[name] = _value_at(quantile, name, self.ranges[name])
        return {f"arm{number}": arm for number, arm in enumerate(arms)}


def varied_names(space: SearchSpace) -> set[str]:
    """List the hyperparameters that a space sets, and refuse any name or value that a client cannot use."""
    owners: dict[str, str] = {}
    for factor in space.factors:
        for label, choice in zip(factor.labels, factor.choices, strict=True):
            for name, value in choice.items():
                key = name if name == factor.name else f"{label}.{name}"
                _check(key, name, value)
                slot = _slot(name)
                rival = next((other for other in choice if other != name and _slot(other) == slot), None)
                if rival or owners.setdefault(slot, factor.name) != factor.name:
                    raise SettingError(key, f"{rival or owners[slot]} sets the same thing; keep one of them.")
    return set(owners)


def sets_length(choice: Mapping[str, Any]) -> bool:
    """Tell whether a space's choice affects how long a client trains."""
    return any(_slot(name) in ("epochs", "batch_or_epoch", "batch_size") for name in choice)


def _slot(name: str) -> str:
    known = _FEDERATEDSCOPE_NAMES.get(name, name)
    return "epochs" if known in _LENGTHS else known


def _check(key: str, name: str, value: Any) -> None:
    known = _FEDERATEDSCOPE_NAMES.get(name, name)
    if known not in Hyperparameters.model_fields:
        options = [*Hyperparameters.model_fields, *(_FEDERATEDSCOPE_NAMES if "." in name else ())]
        raise SettingError(key, f"clients have no such hyperparameter. {did_you_mean(name, options)}")
    try:
        Hyperparameters.model_validate({known: value}, strict=isinstance(value, str))
    except ValidationError as invalid:
        advice = invalid.errors()[0]["msg"].replace("Input should", "it must").removeprefix("Value error, ")
        raise SettingError(key, f"{value!r} cannot be used; {advice.rstrip('.')}.") from None


def _extremes(name: str, given: Any) -> list[Any]:
    """Return the options, or a range's bounds."""
    if isinstance(given, list):
        return given
    key = f"ranges.{name}"
    if (
        not isinstance(given, dict)
        or given.keys() - {"log"} != {"range"}
        or given.get("log") not in (None, 0, 1)
    ):
        raise SettingError(key, "give a list of options, or {range: [low, high]} with perhaps log: true.")
    match given["range"]:
        case [int() | float() as low, int() | float() as high] if low < high:
            if given.get("log") and low <= 0:
                raise SettingError(key, "a range on the log scale must lie above 0.")
            return [low, high]
    raise SettingError(key, "range takes two numbers, [low, high], with low under high.")


def _value_at(quantile: float, name: str, given: Any) -> Any:
    if isinstance(given, list):
        return given[int(quantile * len(given))]
    low, high = given["range"]
    is_integer = _slot(name) in ("epochs", "batch_size")
    top = high + 1 if is_integer else high  # so that rounding down can give `high`
    value = low * (top / low) ** quantile if given.get("log") else low + quantile * (top - low)
    return int(min(value, high)) if is_integer else float(min(value, high))
