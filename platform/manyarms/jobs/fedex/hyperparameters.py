"""How a client trains, and the names under which a space may vary it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from manyarms.errors import SettingError, did_you_mean
from manyarms.experiment.settings import Block, Count
from manyarms_models.fedex import SearchSpace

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
_LENGTHS = ("epochs", "steps")
_LONGEST = 100_000


class Hyperparameters(Block):
    lr: float = Field(0.1, ge=0, le=1e30)
    momentum: float = Field(0.0, ge=0, le=1)
    weight_decay: float = Field(0.0, ge=0, le=1e30)
    epochs: int | None = Field(None, ge=1, le=_LONGEST)
    steps: int | None = Field(None, ge=1, le=_LONGEST)
    batch_or_epoch: Literal["batch", "epoch"] = "batch"
    """What `steps` counts."""
    batch_size: Count = 16
    dropout: float | None = Field(None, ge=0, lt=1)
    mu: float = Field(0.0, ge=0, le=1e30)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both.")
        return self

    def length(self, rows: int) -> int:
        """The gradient steps of a client with so many training rows."""
        if self.steps is not None and self.batch_or_epoch == "batch":
            return self.steps
        return (self.steps or self.epochs or 1) * -(-rows // self.batch_size)

    def require_effect(self, space: SearchSpace) -> None:
        """Refuse a value that the space would replace for every client."""
        for factor in space.factors:
            always = set.intersection(*({_slot(name) for name in choice} for choice in factor.choices))
            for name in self.model_dump(exclude_defaults=True):
                if _slot(name) in always:
                    raise SettingError(f"train.{name}", "the space always sets this; remove one of the two.")

    def varied(self, config: Mapping[str, Any]) -> "Hyperparameters":
        """With a policy's choices in place of these values."""
        chosen = {_FEDERATEDSCOPE_NAMES.get(name, name): value for name, value in config.items()}
        replaced = set(_LENGTHS) if chosen.keys() & _LENGTHS else set()
        return Hyperparameters(**self.model_dump(exclude=replaced) | chosen)


def varied_names(space: SearchSpace) -> set[str]:
    """Which hyperparameters a space sets. Any name or value that a client could not use is an error."""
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
