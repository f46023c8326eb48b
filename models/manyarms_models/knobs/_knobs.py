"""The kinds of knob: options, ranges, and mixtures of the two.

Engines never see values, only *codes*: a value's index, or for a continuous range the number itself. A
*position* is where a code lies from 0 to 1, on the knob's own scale.
"""

import ast
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

import numpy as np

from manyarms_models import checks

_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(?:([kmgt])i?b?|b)?", re.IGNORECASE)
_TIME = re.compile(r"(\d+\.?\d*) ?(ns|us|ms|s|min|h)")
_SECONDS = {
    "ns": ("e-9", 1),
    "us": ("e-6", 1),
    "ms": ("e-3", 1),
    "s": ("", 1),
    "min": ("", 60),
    "h": ("", 3600),
}
_MAX_THERMOMETER = 16
# The thermometer code's share of the squared distance between a knob's ends; a linear feature has the rest.
_LEVEL_SHARE = 1 / 8
# A range's length in feature space, where unrelated options are 1 apart. A range may have several optima.
_RANGE_LENGTH = 2.0
_HINT_REACH = 0.1  # how far a hint may be from the nearest value, as a share of the knob's span
_LOG_RATIO = 1000
_MAX_VALUES = 2**53  # codes are floats


def magnitude(value: Any) -> float | None:
    """Read a number, a size or a time as configuration files write them.

    Args:
        value: Such as `4`, `"4"`, `"4k"` or `"20ms"`.

    Returns:
        The number, in bytes or seconds if it has a unit. `None` for any other value.

    Examples:
        >>> magnitude("4k"), magnitude("20ms"), magnitude("auto")
        (4096.0, 0.02, None)
    """
    if not isinstance(value, str):
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None
    if size := _SIZE.fullmatch(value.strip()):
        return float(size[1]) * 1024 ** " kmgt".index((size[2] or " ").lower())
    if time := _TIME.fullmatch(value.strip()):
        exponent, factor = _SECONDS[time[2]]  # append an exponent, since 9 * 1e-3 is not 0.009
        return float(time[1] + exponent) * factor
    return None


class Knob(ABC):
    """The values of one knob.

    Attributes:
        size: How many values it has; infinite for a continuous range.
        ordered: Whether neighbouring values are alike.
    """

    size: float
    ordered = True

    @property
    def is_dense(self) -> bool:
        """Whether it has so many ordered values that they count as a continuum."""
        return self.ordered and self.size > _MAX_THERMOMETER

    @abstractmethod
    def value(self, code: float) -> Any:
        """Decode a value.

        Args:
            code: One of the knob's codes.

        Returns:
            The value.
        """

    @abstractmethod
    def code(self, value: Any) -> float | None:
        """Encode a value.

        Args:
            value: Anything.

        Returns:
            Its code, or `None` if the knob has no such value.
        """

    @abstractmethod
    def positions(self, codes: np.ndarray) -> np.ndarray:
        """Convert codes to positions on the knob's own scale.

        Args:
            codes: The codes of some values.

        Returns:
            Where each lies from 0 to 1.
        """

    @abstractmethod
    def codes(self, positions: np.ndarray) -> np.ndarray:
        """Convert positions to codes. Uniform positions cover the knob's own scale evenly.

        Args:
            positions: From 0 to 1.

        Returns:
            The code at each position.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return JSON values from which the knob can be built again."""

    def samples(self) -> list[Any]:
        """Return example values that cover every type of value: all options, or the ends of a range."""
        return [self.value(code) for code in self.codes(np.array([0.0, 1.0]))]

    def nearest(self, value: Any) -> float | None:
        """Find the code nearest to a value from another space, such as a hint from an earlier search.

        Args:
            value: Anything.

        Returns:
            The code that stands for it, or `None` if no value of this knob is near.
        """
        if (code := self.code(value)) is not None or not self.ordered or (number := magnitude(value)) is None:
            return code
        codes = self.codes(np.linspace(0, 1, 257))
        numbers = np.array([magnitude(self.value(code)) for code in codes], float)
        gaps = np.abs(numbers - number)
        if np.isnan(gaps).all() or np.nanmin(gaps) > _HINT_REACH * (np.nanmax(numbers) - np.nanmin(numbers)):
            return None
        return float(codes[np.nanargmin(gaps)])

    def features(self, codes: np.ndarray) -> np.ndarray:
        """Embed values for the surrogate.

        Args:
            codes: The codes of the values.

        Returns:
            A row of features for each value. Similar values have nearby rows.
        """
        if not self.ordered:
            return (codes[:, None] == np.arange(self.size)) * math.sqrt(0.5)
        if not 2 <= self.size <= _MAX_THERMOMETER:
            return self.positions(codes)[:, None] * _RANGE_LENGTH
        last = self.size - 1
        # A thermometer code lets one level differ sharply from its neighbours.
        thermometer = (codes[:, None] > np.arange(last)) / math.sqrt(last)
        return np.column_stack(
            [thermometer * math.sqrt(_LEVEL_SHARE), codes / last * math.sqrt(1 - _LEVEL_SHARE)]
        )


class Options(Knob):
    """A list of values. Numbers, and sizes or times such as `4k` and `20ms`, are ordered by magnitude.

    Args:
        values: Any objects. To be saved, they must be literals: numbers, text, `None`, lists, tuples, dicts.
        ordered: True keeps the list's own order, as in low, medium, high. False takes all as unrelated.

    Raises:
        ValueError: If there are no values, or one is there twice.

    Examples:
        >>> Options(["1M", "4k", "128k"]).values
        ['4k', '128k', '1M']
    """

    def __init__(self, values: Iterable[Any], *, ordered: bool | None = None) -> None:
        if isinstance(values, str | set | dict) or not isinstance(values, Iterable):
            raise ValueError(f"Options are a list of values, or a Range, not {values!r}.")
        self.values = list(map(plain, values))
        if not self.values:
            raise ValueError("There must be one option or more.")
        if all(magnitude(value) is not None for value in self.values) and ordered is None:
            self.values.sort(key=lambda value: magnitude(value) or 0.0)
            ordered = True
        self.size = len(self.values)
        self.ordered = bool(ordered)
        self._index()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._index()  # the key of an object is its repr, which may hold its memory address

    def _index(self) -> None:
        self._codes: dict[Any, int] = {}
        for code, value in enumerate(self.values):
            if self._codes.setdefault(_key(value), code) != code:
                raise ValueError(f"The option {value!r} is there twice.")

    def value(self, code: float) -> Any:
        return self.values[int(code)]

    def code(self, value: Any) -> float | None:
        return self._codes.get(_key(plain(value)))

    def positions(self, codes: np.ndarray) -> np.ndarray:
        return (codes + 0.5) / self.size

    def codes(self, positions: np.ndarray) -> np.ndarray:
        return np.clip(np.floor(positions * self.size), 0, self.size - 1)

    def describe(self) -> dict[str, Any]:
        if all(map(_is_json, self.values)) or not all(map(_is_literal, self.values)):
            return {"values": self.values, "ordered": self.ordered}
        # Unlike JSON, this keeps a tuple a tuple.
        return {"literals": list(map(repr, self.values)), "ordered": self.ordered}

    def samples(self) -> list[Any]:
        return list(self.values)


class Range(Knob):
    """The numbers from `low` to `high`, both included. They are never listed in memory.

    Args:
        low: The first value.
        high: The last value, or with a step, the limit.
        step: The distance between values. By default 1 if both bounds are integers, and otherwise the range
            is continuous.
        log: Whether to search on a log scale. By default true if `high` is 1,000 times `low` (or the step) or
            more.

    Raises:
        ValueError: If `high` is under `low`, the step is not above 0, or a log scale has neither a positive
            `low` nor a step.

    Examples:
        >>> Range(0.0, 1.0, 0.25).size
        5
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
        self.size = math.inf if step is None else (exact(high) - exact(low)) // exact(step) + 1
        if _MAX_VALUES < self.size < math.inf:
            raise ValueError(f"The range has {self.size:.3g} values; give a step that leaves 2^53 or fewer.")
        # On a log scale, a stepped range that starts at 0 or below is shifted to start at one step.
        self._first = low if low > 0 else step
        self.log = bool(self._first and low >= 0 and high >= _LOG_RATIO * self._first) if log is None else log
        if self.log and not self._first:
            raise ValueError(f"low is {low!r}; on a log scale it must be above 0, unless there is a step.")
        # A stepped value owns the interval up to the next one.
        self._span = float(high - low if step is None else self.size * step)

    def value(self, code: float) -> float:
        if self.step is None:
            return float(code)
        if self._whole:
            return self.low + int(code) * self.step
        return float(exact(self.low) + int(code) * exact(self.step))

    def code(self, value: Any) -> float | None:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not self.low <= float(value) <= self.high
        ):
            return None
        if self.step is None:
            return float(value)
        index = round((exact(value) - exact(self.low)) / exact(self.step))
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

    def nearest(self, value: Any) -> float | None:
        if (number := magnitude(value)) is None:
            return None
        with np.errstate(all="ignore"):  # a log scale has no place for 0
            code = number if self.step is None else float(np.round((number - self.low) / self.step))
            # Accept a value up to twice the scale's length beyond either end.
            return code if -2 < self.positions(np.array([code]))[0] < 3 else None

    def with_options(self, options: Iterable[Any]) -> Knob:
        """Add special values beside the range, such as -1 for off, or `"auto"`.

        Args:
            options: The values. None of them is taken to be near a number of the range.

        Returns:
            A knob with the values of both.

        Raises:
            ValueError: If there are no options, or one is there twice.
        """
        given = Options(options, ordered=False).values
        special = [value for value in given if self.step is None or self.code(value) is None]
        return RangeWithOptions(self, Options(special, ordered=False)) if special else self


class RangeWithOptions(Knob):
    """A range followed by special values. Each special value is sampled like an eighth of the range."""

    def __init__(self, numbers: Range, special: Options) -> None:
        self.numbers = numbers
        self._special = special
        self.size = numbers.size + special.size
        self._share = min(numbers.size, 8) / (min(numbers.size, 8) + special.size)
        indices = np.arange(special.size)
        # The codes of a continuous range are its numbers, so the special values' codes lie above them all.
        self._codes = numbers.size + indices if numbers.step else (abs(numbers.high) + 1) * (2 + indices)

    def value(self, code: float) -> Any:
        if code < self._codes[0]:
            return self.numbers.value(code)
        return self._special.values[self._codes.searchsorted(code)]

    def code(self, value: Any) -> float | None:
        index = self._special.code(value)
        return self.numbers.code(value) if index is None else float(self._codes[int(index)])

    def positions(self, codes: np.ndarray) -> np.ndarray:
        special = self._share + (1 - self._share) * self._special.positions(self._codes.searchsorted(codes))
        return np.where(codes < self._codes[0], self._share * self.numbers.positions(codes), special)

    def codes(self, positions: np.ndarray) -> np.ndarray:
        indices = self._special.codes((positions - self._share) / (1 - self._share)).astype(int)
        numbers = self.numbers.codes(positions / self._share)
        return np.where(positions < self._share, numbers, self._codes[indices])

    @property
    def is_dense(self) -> bool:
        return False  # the special values lie on no smooth curve

    def describe(self) -> dict[str, Any]:
        return {"range": self.numbers.describe(), "options": self._special.describe()}

    def samples(self) -> list[Any]:
        return self.numbers.samples() + self._special.samples()

    def nearest(self, value: Any) -> float | None:
        if self._special.code(value) is not None:
            return self.code(value)
        code = self.numbers.nearest(value)
        return code if code is not None and 0 <= self.numbers.positions(np.array([code]))[0] <= 1 else None

    def features(self, codes: np.ndarray) -> np.ndarray:
        middle = self.numbers.codes(np.array([0.5]))
        numbers = self.numbers.features(np.where(codes < self._codes[0], codes, middle))
        return np.hstack([numbers, codes[:, None] == self._codes])


class Chain(Knob):
    """Several stepped ranges joined into one knob. A range with few values is sampled less often.

    Args:
        parts: Ranges that do not overlap.
    """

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
    """Rebuild a knob from what its `describe` returned."""
    if "range" in description:
        special: Any = described(description["options"])
        return RangeWithOptions(Range(**description["range"]), special)
    if "literals" in description:
        return Options(map(ast.literal_eval, description["literals"]), ordered=description["ordered"])
    if "parts" in description:
        return Chain([Range(**part) for part in description["parts"]])
    return Options(**description) if "values" in description else Range(**description)


def plain(value: Any) -> Any:
    """Replace numpy's numbers and arrays with Python's, at any depth.

    Args:
        value: Anything.

    Returns:
        An equal value that JSON and YAML can write.
    """
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def exact(number: Any) -> Fraction:
    """Convert a number to the exact fraction of its decimal form, so that steps of 0.1 do not drift."""
    return Fraction(str(number))


def _key(value: Any) -> Any:
    """Return an option's dictionary key. True differs from 1, NaN equals itself, and lists are allowed."""
    return value if magnitude(value) is not None and value == value else repr(value)


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return (
        all(map(_is_json, value)) if isinstance(value, list) else isinstance(value, str | int | float | None)
    )


def _is_literal(value: Any) -> bool:
    try:
        return repr(ast.literal_eval(repr(value))) == repr(value)
    except (ValueError, SyntaxError):
        return False
