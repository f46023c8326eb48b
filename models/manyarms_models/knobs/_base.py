"""The values that one knob can take.

Engines never see values, only *codes*: a value's index, or for a continuous range the number itself. A
*position* is where a code lies from 0 to 1, on the knob's own scale.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from manyarms_models.knobs._magnitude import magnitude

_MAX_THERMOMETER = 16
_RANGE_LENGTH = 2.0  # in feature space, where unrelated options are 1 apart: a range may have several hills
_HINT_REACH = 0.1  # of the span of a knob's values


class Knob(ABC):
    """The values of one knob.

    Attributes:
        size: How many values it has; infinite for a continuous range.
        ordered: Whether neighbouring values are alike.
    """

    size: float
    ordered = True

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
        """Place values on the knob's own scale.

        Args:
            codes: Their codes.

        Returns:
            Where each lies from 0 to 1.
        """

    @abstractmethod
    def codes(self, positions: np.ndarray) -> np.ndarray:
        """Look up values on the scale. Uniform positions give each part of it a fair share.

        Args:
            positions: From 0 to 1.

        Returns:
            The code at each.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return JSON values from which the knob can be built again."""

    def samples(self) -> list[Any]:
        """Return values that show every form that the knob's take: all its options, or a range's ends."""
        return [self.value(code) for code in self.codes(np.array([0.0, 1.0]))]

    def nearest(self, value: Any) -> float | None:
        """Place a value from another space.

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
            codes: Their codes.

        Returns:
            A row for each, such that rows are as far apart as the values.
        """
        if not self.ordered:
            return (codes[:, None] == np.arange(self.size)) * math.sqrt(0.5)
        if not 2 <= self.size <= _MAX_THERMOMETER:
            return self.positions(codes)[:, None] * _RANGE_LENGTH
        last = self.size - 1
        thermometer = (codes[:, None] > np.arange(last)) / math.sqrt(last)  # one level may differ sharply
        return np.column_stack([thermometer, codes / last]) * math.sqrt(0.5)
