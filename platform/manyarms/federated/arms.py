"""The `arms` block: a flat space drawn from ranges, within one run."""

from typing import Any, Self

from pydantic import Field, model_validator

from manyarms.core.settings import Block
from manyarms.errors import SettingError
from manyarms.federated.hyperparameters import is_integer, varied_names
from manyarms.federated.streams import Stream
from manyarms_models.federated import SearchSpace


class SampledArms(Block):
    """`count` configurations. Each name has a list of options, or `{range: [low, high], log: false}`."""

    count: int = Field(27, ge=1, le=10_000)
    ranges: dict[str, Any] = Field(min_length=1)

    @model_validator(mode="after")
    def _usable_ranges(self) -> Self:
        extremes = {name: _extremes(name, given) for name, given in self.ranges.items()}
        try:
            varied_names(SearchSpace(extremes))
        except SettingError as error:
            raise SettingError(f"ranges.{error.key}", error.problem) from None
        return self

    def sample(self, seed: int) -> dict[str, dict[str, Any]]:
        """A Latin hypercube: each range is cut into `count` strata, and each stratum goes to one arm."""
        rng = Stream.ARMS.rng(seed)
        arms: list[dict[str, Any]] = [{} for _ in range(self.count)]
        for name in sorted(self.ranges):
            quantiles = (rng.permutation(self.count) + rng.random(self.count)) / self.count
            for arm, quantile in zip(arms, quantiles.tolist(), strict=True):
                arm[name] = _value_at(quantile, name, self.ranges[name])
        return {f"arm{number}": arm for number, arm in enumerate(arms)}


def _extremes(name: str, given: Any) -> list[Any]:
    """The options, or a range's bounds."""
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
    top = high + 1 if is_integer(name) else high  # so that rounding down can give `high`
    value = low * (top / low) ** quantile if given.get("log") else low + quantile * (top - low)
    return int(min(value, high)) if is_integer(name) else float(min(value, high))
