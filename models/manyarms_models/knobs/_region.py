"""Sampling inside the region that linear constraints allow."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import linprog

from manyarms_models.knobs._knobs import Knob, Options, Range, magnitude
from manyarms_models.knobs._rules import Linear

_PROJECTION_SWEEPS = 30
_WALK_STEPS_PER_DIMENSION = 12
_DIGITS = 12
_TOLERANCE = 1e-9


class LinearRegion:
    """The polytope of the values that meet linear constraints.

    Points come in and go out as codes, a column for each of `knobs`. Inside, each value is scaled to run from
    0 to 1 over the part of its range that the constraints leave. Rounding to the knobs' steps can break a
    constraint now and then, so the caller still checks each point.

    Raises:
        ValueError: If no values meet the constraints.
    """

    def __init__(self, knobs: dict[str, Knob], constraints: Sequence[Linear]) -> None:
        self._axes = list(map(_Axis, knobs.values()))
        rows = np.array([[each.coefficients.get(name, 0.0) for name in knobs] for each in constraints])
        bounds = np.array([each.bound for each in constraints])
        self._low, high = np.array([[axis.low, axis.high] for axis in self._axes]).T
        strict = np.array([each.relation == "<" for each in constraints])
        bounds -= strict * _TOLERANCE * (np.abs(bounds) + np.abs(rows) @ np.abs(self._low) + 1e-3)
        equal = np.array([each.relation == "==" for each in constraints])
        self._rows = np.vstack([rows, -rows[equal]])
        self._bounds = np.append(bounds, -bounds[equal])

        self._width = high - self._low
        extremes = self._low + self._width * self._extremes()
        self._low = extremes.min(axis=0)
        self._width = np.ptp(extremes, axis=0)
        inside = self._scaled(extremes)
        self._centre = inside.mean(axis=0)
        faces, limits = self._faces()
        # A face that no point leaves is an equation, even if it was written as two inequalities.
        flat = (limits - inside @ faces.T).max(axis=0) < 1e-7
        fixed = np.eye(len(knobs))[self._width == 0]
        self._directions = null_space(np.vstack([faces[flat], fixed, np.zeros(len(knobs))]))
        self._walls = faces[~flat] @ self._directions
        self._room = limits[~flat] - faces[~flat] @ self._centre

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Tell for each point whether it meets the constraints, up to rounding."""
        values = self._values(points)
        return (values @ self._rows.T <= self._bounds + 1e-12 * np.abs(values) @ np.abs(self._rows.T)).all(
            axis=1
        )

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw points that are about uniform in the region, by hit-and-run (Smith 1984)."""
        offsets = np.zeros((count, self._directions.shape[1]))
        for _ in range(_WALK_STEPS_PER_DIMENSION * offsets.shape[1]):
            heading = rng.standard_normal(offsets.shape)
            speed = (heading @ self._walls.T) / np.maximum(self._room - offsets @ self._walls.T, 1e-15)
            offsets += heading * rng.uniform(1 / speed.min(axis=1), 1 / speed.max(axis=1))[:, None]
        return self._rounded(offsets)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Move points to nearby ones in the region, by alternating projections."""
        offsets = (self._scaled(self._values(points)) - self._centre) @ self._directions
        for _ in range(_PROJECTION_SWEEPS if offsets.size else 0):
            past = np.maximum(offsets @ self._walls.T - self._room, 0)
            worst = self._walls[past.argmax(axis=1)]
            offsets -= worst * (past.max(axis=1) / np.maximum(np.square(worst).sum(axis=1), 1e-15))[:, None]
        # Whatever is still outside is pulled towards the centre.
        return self._rounded(offsets / (offsets @ self._walls.T / self._room).max(axis=1, initial=1)[:, None])

    def _rounded(self, offsets: np.ndarray) -> np.ndarray:
        """Round one knob after another, each within the limits that leave the later ones a solution."""
        values = self._low + self._width * (self._centre + offsets @ self._directions.T)
        least = np.minimum(self._rows * self._low, self._rows * (self._low + self._width))
        spare = np.tile(self._bounds - least.sum(axis=1), (len(values), 1))
        codes = np.zeros_like(values)
        coarseness = np.abs(self._rows).max(axis=0) * [axis.step for axis in self._axes]
        for column in np.argsort(-coarseness, kind="stable"):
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
        """Return, for each face, a point of the region that is as far from it as any."""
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
    """Tell whether every value of a knob is a finite number, a size or a time."""
    if isinstance(knob, Options):
        return bool(np.isfinite(np.array(list(map(magnitude, knob.values)), float)).all())
    return isinstance(knob, Range)


class _Axis:
    """A numeric knob's values as floats."""

    def __init__(self, knob: Knob) -> None:
        self._listed = np.array(list(map(magnitude, knob.samples())), float)
        self._is_range = isinstance(knob, Range)
        self.low = self._listed.min()
        self.high = self._listed.max()
        self.step = (self.high - self.low) / max(knob.size - 1, 1)
        self._last = knob.size - 1

    def values(self, codes: np.ndarray) -> np.ndarray:
        if not self._is_range:
            return self._listed[codes.astype(int)]
        return codes if np.isinf(self._last) else self.low + codes * self.step

    def nearest(self, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the code of the nearest value between `low` and `high`."""
        values = np.clip(values, low, high)
        if not self._is_range:
            slack = _TOLERANCE * (self.high - self.low)
            outside = (self._listed < low[:, None] - slack) | (self._listed > high[:, None] + slack)
            return (np.abs(self._listed - values[:, None]) + outside * 2 * (self.high - self.low)).argmin(
                axis=1
            )
        if np.isinf(self._last):  # short decimals add up exactly
            decimals = _DIGITS - int(np.ceil(np.log10(max(abs(self.low), abs(self.high)))))
            return np.clip(values.round(decimals), self.low, self.high)
        steps, first, last = ((each - self.low) / (self.step or 1) for each in (values, low, high))
        return np.clip(np.clip(steps.round(), np.ceil(first - 1e-10), np.floor(last + 1e-10)), 0, self._last)
