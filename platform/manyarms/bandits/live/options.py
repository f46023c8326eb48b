"""The settings that a store remembers."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from manyarms_models import checks

_MIN_WINDOW = 0.001


@dataclass(frozen=True)
class Options:
    """`LiveBandit` says what each means. Making one checks it."""

    window: float = 3600.0
    default_reward: float = 0.0
    combine: Literal["first", "sum"] = "first"
    reward_range: Sequence[float] = (-math.inf, math.inf)
    baseline_share: float = 0.0
    keep_days: float = math.inf

    def __post_init__(self) -> None:
        if _number_or_infinity("window", self.window) < _MIN_WINDOW:
            raise ValueError(
                f"window is {self.window!r}; give {_MIN_WINDOW} seconds or more, or math.inf for no end."
            )
        checks.number("default_reward", self.default_reward)
        checks.number("baseline_share", self.baseline_share, at_least=0, at_most=1)
        if _number_or_infinity("keep_days", self.keep_days) <= 0:
            raise ValueError(f"keep_days is {self.keep_days!r}; give more than 0, or math.inf to keep all.")
        if checks.one_of("combine", self.combine, ("first", "sum")) == "sum" and self.window == math.inf:
            raise ValueError("combine='sum' learns when the window ends, so the window cannot be endless.")
        ends = self.reward_range
        if not (isinstance(ends, list | tuple) and len(ends) == 2) or not (
            _number_or_infinity("reward_range", ends[0]) < _number_or_infinity("reward_range", ends[1])
        ):
            raise ValueError(f"reward_range is {ends!r}; give (lowest, highest).")

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> Self:
        stored = {field.name: settings[field.name] for field in fields(cls) if field.name in settings}
        if "reward_range" in stored:
            stored["reward_range"] = tuple(json.loads(stored["reward_range"]))
        return cls(**stored)

    def as_settings(self) -> dict[str, Any]:
        settings = {name: float(value) for name, value in vars(self).items() if name not in _NO_NUMBERS}
        return settings | {
            "combine": self.combine,
            "reward_range": json.dumps([*map(float, self.reward_range)]),
        }

    def updated(self, given: Mapping[str, Any]) -> Self:
        """With those of the values that are not `None`."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def require_default_within(self, limit: float) -> None:
        checks.number("default_reward", self.default_reward, at_least=-limit, at_most=limit)

    def checked_reward(self, value: Any, limit: float) -> float:
        low, high = self.reward_range
        if not low <= (reward := checks.as_reward(value, limit)) <= high:
            raise ValueError(f"The reward is {reward:g}; this store's reward_range is {low:g} to {high:g}.")
        return reward


_NO_NUMBERS = ("combine", "reward_range")


def _number_or_infinity(name: str, value: Any) -> float:
    return value if isinstance(value, float) and math.isinf(value) else checks.number(name, value)
