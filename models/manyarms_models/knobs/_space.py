"""All of a system's knobs, and which of their combinations are allowed."""

import graphlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from manyarms_models.knobs._knobs import Knob, Options, Range
from manyarms_models.knobs._rules import Rule

if TYPE_CHECKING:
    from manyarms_models.knobs._region import LinearRegion

Config: TypeAlias = dict[str, Any]
"""A value for each active knob, by name."""

Point: TypeAlias = tuple[float, ...]
"""A code for each knob."""

_MAX_DRAWS = 20_000
_MAX_LISTED = 1_000_000


class SpaceExhausted(Exception):
    """Every allowed configuration has been asked for."""


class KnobSpace:
    """Converts between configurations and *points*, which hold a code for each knob.

    Args:
        knobs: By name, a list of values, `Options` or a `Range`.
        constraints: Conditions that every configuration meets.
        only_if: By knob, the condition under which it is active. It may name other conditional knobs.

    Raises:
        ValueError: If a knob has no values, a condition cannot be read, or conditions form a cycle.
    """

    def __init__(
        self,
        knobs: Mapping[str, Knob | Iterable[Any]],
        constraints: str | Sequence[str] = (),
        only_if: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(knobs, Mapping) or not knobs or not all(isinstance(name, str) for name in knobs):
            raise ValueError("knobs must map one name or more to a list of values or a Range.")
        self.names = list(knobs)
        self.knobs = [_knob(name, given) for name, given in knobs.items()]
        constraints = [constraints] if isinstance(constraints, str) else constraints
        self.constraints = [Rule(text, self.names) for text in constraints]
        self.only_if = {name: Rule(text, self.names) for name, text in (only_if or {}).items()}
        if unknown := self.only_if.keys() - set(self.names):
            raise ValueError(f"only_if names {min(unknown)}, which is not a knob.")
        needs = {name: sorted(rule.names) for name, rule in self.only_if.items()}
        try:  # each condition comes after those of the knobs that it names
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise ValueError(
                f"The conditions in only_if depend on each other in a circle: {' → '.join(error.args[1])}."
            ) from None
        self.only_if = {name: self.only_if[name] for name in order if name in needs}
        for name, knob in zip(self.names, self.knobs, strict=True):
            if isinstance(knob, Options):
                for rule in (*self.constraints, *self.only_if.values()):
                    rule.require_numbers(name, knob.values)
        self.size = math.prod(float(knob.size) for knob in self.knobs)
        self.is_dense = np.array([knob.is_dense for knob in self.knobs])
        self._resting = tuple(float(knob.codes(np.zeros(1))[0]) for knob in self.knobs)
        self._linear_rules = [rule for rule in self.constraints if rule.linear]
        self._regions: dict[tuple[int, ...], LinearRegion | None] = {}
        """The feasible region for each set of linear rules. Which rules apply depends on the active knobs."""
        always = self._applying(set(self.only_if))
        self._regions[always] = self._region(always)

    def config(self, point: Iterable[float]) -> Config:
        """Return a point's configuration. Knobs that are not active are left out."""
        codes = zip(self.names, self.knobs, point, strict=True)
        return self.active({name: knob.value(code) for name, knob, code in codes})

    def active(self, config: Mapping[str, Any]) -> Config:
        """Return the configuration without the knobs whose `only_if` does not hold."""
        inactive = self._inactive(config)
        return {name: value for name, value in config.items() if name not in inactive}

    def point(self, config: Mapping[str, Any]) -> Point:
        """Find the one point that stands for a configuration.

        Args:
            config: A value for each active knob. Values of inactive knobs are ignored.

        Returns:
            A code for each knob.

        Raises:
            ValueError: If the configuration is not in the space.
        """
        if not isinstance(config, Mapping) or config.keys() - set(self.names):
            raise ValueError(
                f"A configuration maps {', '.join(self.names)} to values, but this is {config!r}."
            )
        codes = self._codes(config, lambda knob, value: knob.code(value))
        for name, code in codes.items():
            if code is None:
                raise ValueError(
                    f"{name} is {config.get(name, 'missing')!r}, which is not one of its values."
                )
        return tuple(map(float, codes.values()))

    def nearest(self, config: Mapping[str, Any]) -> Point | None:
        """Return the nearest point to a configuration from another space, or `None` if there is none.

        The point may lie past the end of a range.
        """
        codes = self._codes(config, lambda knob, value: knob.nearest(value)).values()
        return None if None in codes else tuple(map(float, codes))

    def allows(self, config: Mapping[str, Any]) -> bool:
        """Return whether every constraint holds. A constraint that names an inactive knob is skipped."""
        return all(rule.holds(config) for rule in self.constraints if rule.names <= config.keys())

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the points at positions from 0 to 1, both as (rows, knobs)."""
        return np.column_stack(
            [knob.codes(column) for knob, column in zip(self.knobs, positions.T, strict=True)]
        )

    def positions(self, points: np.ndarray) -> np.ndarray:
        """Return the positions of points, both as (rows, knobs)."""
        return np.column_stack(
            [knob.positions(column) for knob, column in zip(self.knobs, points.T, strict=True)]
        )

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw points that meet the linear constraints. They may break nonlinear constraints."""
        return self.redrawn(self.at(rng.random((count, len(self.knobs)))), rng)

    def redrawn(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the points, with new random values wherever they break a linear constraint."""
        return self._repaired(points, lambda region, outside: region.sample(len(outside), rng))

    def projected(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the points, each moved no further than the linear constraints require."""
        return self._repaired(points, lambda region, outside: region.project(outside, rng))

    def anything(self, rng: np.random.Generator) -> Iterator[Iterable[float]]:
        """Yield random points and then, if the space is small enough, every point in it."""
        for _ in range(int(min(_MAX_DRAWS, 4 * self.size)) // 64 + 1):
            yield from self.random(64, rng)
        if self.size <= _MAX_LISTED:
            yield from itertools.product(*(rng.permutation(int(knob.size)) for knob in self.knobs))

    def describe(self) -> dict[str, Any]:
        """Return the constructor's arguments as JSON values."""
        return {
            "knobs": {name: knob.describe() for name, knob in zip(self.names, self.knobs, strict=True)},
            "constraints": [rule.text for rule in self.constraints],
            "only_if": {name: rule.text for name, rule in self.only_if.items()},
        }

    def _applying(self, inactive: set[str]) -> tuple[int, ...]:
        return tuple(n for n, rule in enumerate(self._linear_rules) if rule.names.isdisjoint(inactive))

    def _region(self, rules: tuple[int, ...]) -> "LinearRegion | None":
        """Return the region that these linear rules allow. Raise `ValueError` if it is empty."""
        if not rules:
            return None
        from manyarms_models.knobs._region import LinearRegion, is_numeric  # it loads scipy.optimize

        knobs = dict(zip(self.names, self.knobs, strict=True))
        parts = [part for number in rules for part in self._linear_rules[number].linear]
        parts = [part for part in parts if all(is_numeric(knobs[name]) for name in part.coefficients)]
        return LinearRegion(knobs, parts) if parts else None

    def _repaired(
        self, points: np.ndarray, repair: Callable[["LinearRegion", np.ndarray], np.ndarray]
    ) -> np.ndarray:
        if not self._linear_rules:
            return points
        points = points.astype(float)
        for rules, rows in self._rows_by_rules(points).items():
            if rules not in self._regions:
                self._regions[rules] = None
                # An empty region is no error here, since other sets of active knobs may be feasible.
                with suppress(ValueError):
                    self._regions[rules] = self._region(rules)
            if region := self._regions[rules]:
                outside = np.array(rows, int)[~region.contains(points[np.ix_(rows, region.columns)])]
                cells = np.ix_(outside, region.columns)
                points[cells] = repair(region, points[cells])
        return points

    def _rows_by_rules(self, points: np.ndarray) -> dict[tuple[int, ...], list[int]]:
        """Group points by the linear rules that apply to them."""
        if all(rule.names.isdisjoint(self.only_if) for rule in self._linear_rules):
            return {self._applying(set()): list(range(len(points)))}
        groups = defaultdict(list)
        for row, point in enumerate(points):
            groups[self._applying(self.names - self.config(point).keys())].append(row)
        return groups

    def _inactive(self, config: Mapping[str, Any]) -> set[str]:
        active = dict(config)
        inactive = set()
        for name, rule in self.only_if.items():
            if not rule.holds(active):
                active.pop(name, None)
                inactive.add(name)
        return inactive

    def _codes(self, config: Mapping[str, Any], find: Callable[[Knob, Any], float | None]) -> dict[str, Any]:
        """Encode a configuration. An unknown value gives `None`, and an inactive knob a constant."""
        inactive = self._inactive(config)
        return {
            name: resting if name in inactive else find(knob, config[name]) if name in config else None
            for name, knob, resting in zip(self.names, self.knobs, self._resting, strict=True)
        }


def _knob(name: str, given: Knob | Iterable[Any]) -> Knob:
    try:
        if isinstance(given, range) and given and given.step > 0:
            return Range(given[0], given[-1], given.step)
        return given if isinstance(given, Knob) else Options(given)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
