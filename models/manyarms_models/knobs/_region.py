"""Sampling inside the region that linear constraints allow."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import linprog

from manyarms_models.knobs._knobs import Chain, Knob, Range, RangeWithOptions
from manyarms_models.knobs._rules import Linear, as_number

_PROJECTION_SWEEPS = 30
_WALK_STEPS_PER_DIMENSION = 12
_DIGITS = 12
_TOLERANCE = 1e-9


class LinearRegion:
    """The polytope of the values that meet linear constraints.

    Points come in and go out as codes, a column for each knob that is constrained. Inside, each value is
    scaled to run from 0 to 1 over the part of its range that the constraints leave. Rounding to the knobs'
    steps can break a constraint now and then, so the caller still checks each point.

    Attributes:
        columns: The indices of the constrained knobs among `knobs`.

    Raises:
        ValueError: If no values meet the constraints.
    """

    def __init__(self, knobs: dict[str, Knob], constraints: Sequence[Linear]) -> None:
        bound = {name for each in constraints for name in each.coefficients}
        self.columns = [column for column, name in enumerate(knobs) if name in bound]
        knobs = {name: knob for name, knob in knobs.items() if name in bound}
        self._axes = list(map(_Axis, knobs.values()))
        rows = np.array([[each.coefficients.get(name, 0.0) for name in knobs] for each in constraints])
        bounds = np.array([each.bound for each in constraints])
        self._low, high = np.array([[axis.low, axis.high] for axis in self._axes]).T
        strict = np.array([each.relation == "<" for each in constraints])
        self._width = high - self._low
        size = np.abs(bounds) + np.abs(rows) @ np.abs(self._low) + 1e-3
        bounds -= strict * _TOLERANCE * np.minimum(size, np.abs(rows) @ self._width)
        equal = np.array([each.relation == "==" for each in constraints])
        self._rows = np.vstack([rows, -rows[equal]])
        self._bounds = np.append(bounds, -bounds[equal])

        extremes = self._low + self._width * self._extremes()
        self._low = extremes.min(axis=0)
        self._width = np.ptp(extremes, axis=0)
        inside = self._scaled(extremes)
        self._centre = inside.mean(axis=0)
        faces, limits = self._faces()
        # A constraint that is tight everywhere in the region is an equality, even if it was written as two
        # inequalities.
        flat = (limits - inside @ faces.T).max(axis=0) < 1e-7
        fixed = np.eye(len(knobs))[self._width == 0]
        self._directions = null_space(np.vstack([faces[flat], fixed, np.zeros(len(knobs))]))
        self._walls = faces[~flat] @ self._directions
        self._room = limits[~flat] - faces[~flat] @ self._centre

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Tell for each point whether it meets the constraints, up to rounding."""
        values = self._values(points)
        rounding = 1e-12 * np.abs(values) @ np.abs(self._rows.T)
        return (values @ self._rows.T <= self._bounds + rounding).all(axis=1)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw points that are about uniform in the region, by hit-and-run (Smith 1984)."""
        offsets = np.zeros((count, self._directions.shape[1]))
        for _ in range(_WALK_STEPS_PER_DIMENSION * offsets.shape[1]):
            heading = rng.standard_normal(offsets.shape)
            speed = (heading @ self._walls.T) / np.maximum(self._room - offsets @ self._walls.T, 1e-15)
            offsets += heading * rng.uniform(1 / speed.min(axis=1), 1 / speed.max(axis=1))[:, None]
        return self._rounded(offsets, rng)

    def project(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move points to nearby ones in the region, by alternating projections."""
        offsets = np.nan_to_num(self._scaled(self._values(points)) - self._centre) @ self._directions
        for _ in range(_PROJECTION_SWEEPS if offsets.size else 0):
            past = np.maximum(offsets @ self._walls.T - self._room, 0)
            worst = self._walls[past.argmax(axis=1)]
            offsets -= worst * (past.max(axis=1) / np.maximum(np.square(worst).sum(axis=1), 1e-15))[:, None]
        # Whatever is still outside is pulled towards the centre.
        offsets /= (offsets @ self._walls.T / self._room).max(axis=1, initial=1)[:, None]
        return self._rounded(offsets, rng)

    def _rounded(self, offsets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Round to the knobs' steps one knob at a time, so that the later knobs still have a solution.

        Rounding is stochastic. Otherwise, if only a few of many switches may be on, all would round to off.
        """
        steps = np.array([axis.step for axis in self._axes])
        values = self._low + self._width * (self._centre + offsets @ self._directions.T)
        values += steps * rng.uniform(-0.5, 0.5, values.shape)
        least = np.minimum(self._rows * self._low, self._rows * (self._low + self._width))
        spare = np.tile(self._bounds - least.sum(axis=1), (len(values), 1))
        codes = np.zeros_like(values)
        coarseness = np.abs(self._rows).max(axis=0) * steps
        has_range = np.array([axis.range is not None for axis in self._axes])
        for column in np.lexsort([rng.random(len(steps)), -coarseness, has_range]):
            factors = self._rows[:, column]
            spare += least[:, column]
            high = (spare[:, factors > 0] / factors[factors > 0]).min(axis=1, initial=np.inf)
            low = (spare[:, factors < 0] / factors[factors < 0]).max(axis=1, initial=-np.inf)
            codes[:, column] = self._axes[column].nearest(values[:, column], low, high)
            spare -= np.outer(self._axes[column].values(codes[:, column]), factors)
        return codes

    def _faces(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the constraints and ranges as `faces @ scaled <= limits`, with rows of length 1."""
        rows = self._rows * self._width
        lengths = np.maximum(np.linalg.norm(rows, axis=1), 1e-300)
        varies = rows.any(axis=1)
        box = np.eye(len(self._axes))
        limits = (self._bounds - self._rows @ self._low)[varies] / lengths[varies]
        return (
            np.vstack([rows[varies] / lengths[varies, None], box, -box]),
            np.concatenate([limits, np.ones(len(box)), np.zeros(len(box))]),
        )

    def _extremes(self) -> np.ndarray:
        """Return, for each face of the polytope, a point of the region that is farthest from that face."""
        faces, limits = self._faces()
        solutions = [linprog(face, faces, limits).x for face in faces]
        if any(solution is None for solution in solutions):
            raise ValueError("no configuration was found that meets all the constraints.")
        return np.array(solutions)

    def _values(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([axis.values(codes) for axis, codes in zip(self._axes, points.T, strict=True)])

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return (values - self._low) / np.where(self._width > 0, self._width, 1)


def is_numeric(knob: Knob) -> bool:
    """Tell whether a knob has numbers, sizes or times among its values, and none of them is infinite."""
    numbers = _sampled_numbers(knob)
    return not (isinstance(knob, Chain) or np.isnan(numbers).all() or np.isinf(numbers).any())


def _sampled_numbers(knob: Knob) -> np.ndarray:
    return np.array([as_number(value) for value in knob.samples()], float)


class _Axis:
    """A numeric knob's listed values and its range, as floats. `auto` and the like are NaN."""

    def __init__(self, knob: Knob) -> None:
        self._codes = np.array(list(map(knob.code, knob.samples())), float)
        self._listed = _sampled_numbers(knob)
        numbers = knob.numbers if isinstance(knob, RangeWithOptions) else knob
        self.range = numbers if isinstance(numbers, Range) else None
        self.low = np.nanmin(self._listed)
        self.high = np.nanmax(self._listed)
        gaps = np.diff(np.unique(self._listed))
        self.step = (self.range.step or 0) if self.range else np.nanmin(gaps, initial=self.high - self.low)

    def values(self, codes: np.ndarray) -> np.ndarray:
        if self.range is None:
            return self._listed[codes.astype(int)]
        is_listed = codes[:, None] == self._codes
        in_range = self.range.low + codes * self.step if self.step else codes
        return np.where(is_listed.any(axis=1), self._listed[is_listed.argmax(axis=1)], in_range)

    def nearest(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the code of the nearest value between `low` and `high`."""
        values = np.clip(values, low, high)
        codes = np.tile(self._codes, (len(values), 1))
        if self.range is not None:
            codes = np.column_stack([self._nearest_in(self.range, values, low, high), codes])
        numbers = self.values(codes.ravel()).reshape(codes.shape)
        span = self.high - self.low
        outside = (numbers < low[:, None] - _TOLERANCE * span) | (numbers > high[:, None] + _TOLERANCE * span)
        best = np.nanargmin(np.abs(numbers - values[:, None]) + outside * 2 * span, axis=1)
        return codes[np.arange(len(codes)), best]

    def _nearest_in(
        self, numbers: Range, values: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        if not self.step:  # round to a few decimals, so that sums of values are exact
            decimals = _DIGITS - int(np.ceil(np.log10(max(abs(numbers.low), abs(numbers.high)))))
            return np.clip(values.round(decimals), numbers.low, numbers.high)
        steps, first, last = ((each - numbers.low) / self.step for each in (values, low, high))
        return np.clip(
            np.clip(steps.round(), np.ceil(first - 1e-10), np.floor(last + 1e-10)), 0, numbers.size - 1
        )
