"""The values that one knob can take.

Engines never see values, only *codes*: a value's index, or for a continuous range the number itself. A
*position* is where a code lies from 0 to 1, on the knob's own scale.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np

from manyarms_models import checks

_WIDE = 1000
_MAX_VALUES = 2**53  # codes are floats
_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(?:([kmgt])i?b?|b)?", re.IGNORECASE)
_TIME = re.compile(r"(\d+\.?\d*) ?(ns|us|ms|s|min|h)")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}


def magnitude(value: Any) -> float | None:
    """The number in `4`, `"4"`, `"4k"` (4,096) or `"20ms"` (0.02). `None` for anything else."""
    if isinstance(value, str):
        if size := _SIZE.fullmatch(value.strip()):
            return float(size[1]) * 1024 ** " kmgt".index((size[2] or " ").lower())
        time = _TIME.fullmatch(value.strip())
        return float(time[1]) * _SECONDS[time[2]] if time else None
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None


class Knob(ABC):
    size: float
    """How many values it has; infinite for a continuous range."""
    ordered = True

    @abstractmethod
    def value(self, code: float) -> Any: ...

    @abstractmethod
    def code(self, value: Any) -> float | None:
        """`None` if it has no such value."""

    @abstractmethod
    def positions(self, codes: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def codes(self, positions: np.ndarray) -> np.ndarray:
        """Uniform positions give each part of the scale its fair share."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON values from which `described` builds it again."""

    def samples(self) -> list[Any]:
        """Values that show every form that the knob's values take: all its options, or a range's ends."""
        return [self.value(code) for code in self.codes(np.array([0.0, 1.0]))]


class Options(Knob):
    """A list of values. Numbers, and sizes or times such as `4k` and `20ms`, are ordered by magnitude.

    Args:
        ordered: True keeps the list's own order, as in low, medium, high. False takes all as unrelated.
    """

    def __init__(self, values: Iterable[Any], *, ordered: bool | None = None) -> None:
        if isinstance(values, str | set | dict) or not isinstance(values, Iterable):
            raise ValueError(f"Options are a list of values, or a Range, not {values!r}.")
        self.values = [value.item() if isinstance(value, np.generic) else value for value in values]
        if not self.values:
            raise ValueError("There must be one option or more.")
        if all(magnitude(value) is not None for value in self.values) and ordered is None:
            self.values.sort(key=lambda value: magnitude(value) or 0.0)
            ordered = True
        self.size = len(self.values)
        self.ordered = bool(ordered)
        self._codes: dict[Any, int] = {}
        for code, value in enumerate(self.values):
            if self._codes.setdefault(_key(value), code) != code:
                raise ValueError(f"The option {value!r} is there twice.")

    def value(self, code: float) -> Any:
        return self.values[int(code)]

    def code(self, value: Any) -> float | None:
        return self._codes.get(_key(value))

    def positions(self, codes: np.ndarray) -> np.ndarray:
        return (codes + 0.5) / self.size

    def codes(self, positions: np.ndarray) -> np.ndarray:
        return np.clip(np.floor(positions * self.size), 0, self.size - 1)

    def describe(self) -> dict[str, Any]:
        return {"values": self.values, "ordered": self.ordered}

    def samples(self) -> list[Any]:
        return list(self.values)


class Range(Knob):
    """The numbers from `low` to `high`, both included. They are never listed in memory.

    Args:
        step: The distance between values. By default 1 if both bounds are integers, and otherwise none.
        log: Search each decade alike. By default, if `high` is 1,000 times `low` (or the step) or more.
    """

    def __init__(
        self, low: float, high: float, step: float | None = None, *, log: bool | None = None
    ) -> None:
        checks.number("high", high, at_least=checks.number("low", low))
        self._whole = all(isinstance(number, Integral) for number in (low, high, step or 1))
        if step is None and (self._whole or low == high):
            step = 1
        if step is not None and checks.number("step", step) <= 0:
            raise ValueError(f"step is {step!r}; it must be above 0.")
        number = int if self._whole else float
        self.low = number(low)
        self.high = number(high)
        self.step = step and number(step)
        self.size = math.inf if step is None else (_exact(high) - _exact(low)) // _exact(step) + 1
        if _MAX_VALUES < self.size < math.inf:
            raise ValueError(f"The range has {self.size:.3g} values; give a step that leaves 2^53 or fewer.")
        # On a log scale, a stepped range that starts at 0 or below is shifted to start at one step.
        self._first = low if low > 0 else step
        self.log = bool(self._first and low >= 0 and high >= _WIDE * self._first) if log is None else log
        if self.log and not self._first:
            raise ValueError(f"low is {low!r}; on a log scale it must be above 0, unless there is a step.")
        # A stepped value owns the stretch up to the next one.
        self._span = float(high - low if step is None else self.size * step)

    def value(self, code: float) -> float:
        if self.step is None:
            return float(code)
        exact = _exact(self.low) + int(code) * _exact(self.step)
        return int(exact) if self._whole else float(exact)

    def code(self, value: Any) -> float | None:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not self.low <= float(value) <= self.high
        ):
            return None
        if self.step is None:
            return float(value)
        index = round((_exact(value) - _exact(self.low)) / _exact(self.step))
        return index if index < self.size and self.value(index) == value else None

    def positions(self, codes: np.ndarray) -> np.ndarray:
        offsets = codes - self.low if self.step is None else (codes + 0.5) * self.step
        if self.log and self._first:
            return np.log1p(offsets / self._first) / math.log1p(self._span / self._first)
        return offsets / self._span

    def codes(self, positions: np.ndarray) -> np.ndarray:
        offsets = np.clip(positions, 0, 1) * self._span
        if self.log and self._first:
            offsets = np.expm1(np.clip(positions, 0, 1) * math.log1p(self._span / self._first)) * self._first
        if self.step is None:
            return np.clip(self.low + offsets, self.low, self.high)
        return np.minimum(np.floor(offsets / self.step), self.size - 1)

    def describe(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "step": self.step, "log": self.log}


class Chain(Knob):
    """Stepped ranges end to end, such as a sentinel and then a span. A short one gets less of the scale."""

    def __init__(self, parts: Sequence[Range]) -> None:
        self.parts = sorted(parts, key=lambda part: part.low)
        self._starts = np.cumsum([0, *(part.size for part in self.parts)])
        shares = np.cumsum([0, *(min(part.size, 8) for part in self.parts)])
        self._edges = shares / shares[-1]
        self.size = int(self._starts[-1])

    def value(self, code: float) -> float:
        part = self._starts.searchsorted(code, side="right") - 1
        return self.parts[part].value(code - self._starts[part])

    def code(self, value: Any) -> float | None:
        found = ((start, part.code(value)) for start, part in zip(self._starts, self.parts, strict=False))
        return next((float(start + code) for start, code in found if code is not None), None)

    def positions(self, codes: np.ndarray) -> np.ndarray:
        positions = np.zeros(len(codes))
        for part, start, edge, width in zip(
            self.parts, self._starts, self._edges, np.diff(self._edges), strict=False
        ):
            own = codes >= start
            positions[own] = edge + width * part.positions(codes[own] - start)
        return positions

    def codes(self, positions: np.ndarray) -> np.ndarray:
        codes = np.zeros(len(positions))
        for part, start, edge, width in zip(
            self.parts, self._starts, self._edges, np.diff(self._edges), strict=False
        ):
            own = positions >= edge
            codes[own] = start + part.codes((positions[own] - edge) / width)
        return codes

    def describe(self) -> dict[str, Any]:
        return {"parts": [part.describe() for part in self.parts]}


def described(description: dict[str, Any]) -> Knob:
    if "parts" in description:
        return Chain([Range(**part) for part in description["parts"]])
    return Options(**description) if "values" in description else Range(**description)


def _exact(number: Any) -> Fraction:
    """0.1 as one tenth, so that steps do not drift."""
    return Fraction(str(number))


def _key(value: Any) -> Any:
    """True is not 1 here, and a list can be an option."""
    return value if magnitude(value) is not None else repr(value)
