"""All of a system's knobs, and which of their combinations are allowed."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from manyarms_models.knobs._knobs import Knob, Options, Range
from manyarms_models.knobs._rules import Rule

Config: TypeAlias = dict[str, Any]
Point: TypeAlias = tuple[float, ...]
"""A code for each knob."""

_MAX_DRAWS = 20_000
_MAX_LISTED = 1_000_000


class SpaceExhausted(Exception):
    """Every allowed configuration has been asked for."""


class KnobSpace:
    def __init__(
        self,
        knobs: Mapping[str, Knob | Iterable[Any]],
        constraints: Sequence[str] = (),
        only_if: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(knobs, Mapping) or not knobs or not all(isinstance(name, str) for name in knobs):
            raise ValueError("knobs must map one name or more to a list of values or a Range.")
        self.names = list(knobs)
        self.knobs = [_knob(name, given) for name, given in knobs.items()]
        constraints = [constraints] if isinstance(constraints, str) else constraints
        self.constraints = [Rule(text, self.names) for text in constraints]
        self.only_if = {name: Rule(text, self.names) for name, text in (only_if or {}).items()}
        for name, rule in self.only_if.items():
            if name not in self.names or rule.names & self.only_if.keys():
                raise ValueError(
                    f"only_if: {name} must be a knob, and depend on knobs that are always active."
                )
        for name, knob in zip(self.names, self.knobs, strict=True):
            if isinstance(knob, Options):
                for rule in (*self.constraints, *self.only_if.values()):
                    rule.require_numbers(name, knob.values)
        self.size = math.prod(float(knob.size) for knob in self.knobs)
        self._resting = tuple(float(knob.codes(np.zeros(1))[0]) for knob in self.knobs)

    def config(self, point: Iterable[float]) -> Config:
        """Knobs that are not active are left out."""
        values = {
            name: knob.value(code) for name, knob, code in zip(self.names, self.knobs, point, strict=True)
        }
        return {
            name: v
            for name, v in values.items()
            if name not in self.only_if or self.only_if[name].holds(values)
        }

    def point(self, config: Mapping[str, Any]) -> Point:
        """The one point that stands for this configuration."""
        if not isinstance(config, Mapping) or config.keys() - set(self.names):
            raise ValueError(
                f"A configuration maps {', '.join(self.names)} to values, but this is {config!r}."
            )
        always = config.keys() >= set(self.names) - self.only_if.keys()
        codes = []
        for name, knob, resting in zip(self.names, self.knobs, self._resting, strict=True):
            if always and name in self.only_if and not self.only_if[name].holds(config):
                codes.append(resting)
            elif name not in config or (code := knob.code(config[name])) is None:
                raise ValueError(
                    f"{name} is {config.get(name, 'missing')!r}, which is not one of its values."
                )
            else:
                codes.append(float(code))
        return tuple(codes)

    def allows(self, config: Mapping[str, Any]) -> bool:
        """A constraint on a knob that is not active does not apply."""
        return all(rule.holds(config) for rule in self.constraints if rule.names <= config.keys())

    def at(self, positions: np.ndarray) -> np.ndarray:
        """(rows, knobs) positions as codes."""
        return np.column_stack(
            [knob.codes(column) for knob, column in zip(self.knobs, positions.T, strict=True)]
        )

    def positions(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [knob.positions(column) for knob, column in zip(self.knobs, points.T, strict=True)]
        )

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.at(rng.random((count, len(self.knobs))))

    def anything(self, rng: np.random.Generator) -> Iterator[Iterable[float]]:
        """Random points and then, in a space small enough, all of them."""
        for _ in range(int(min(_MAX_DRAWS, 4 * self.size)) // 16 + 1):
            yield from self.random(16, rng)
        if self.size <= _MAX_LISTED:
            yield from itertools.product(*(rng.permutation(int(knob.size)) for knob in self.knobs))

    def describe(self) -> dict[str, Any]:
        return {
            "knobs": {name: knob.describe() for name, knob in zip(self.names, self.knobs, strict=True)},
            "constraints": [rule.text for rule in self.constraints],
            "only_if": {name: rule.text for name, rule in self.only_if.items()},
        }


def _knob(name: str, given: Knob | Iterable[Any]) -> Knob:
    try:
        if isinstance(given, range) and given and given.step > 0:
            return Range(given[0], given[-1], given.step)
        return given if isinstance(given, Knob) else Options(given)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
