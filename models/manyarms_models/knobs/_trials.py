"""A tuner's trials as arrays, to which adding one takes constant time."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from manyarms_models.knobs._space import Point


class TrialTable:
    """Columns as in `History`. They are read-only, and a later trial does not change one that was handed out.

    Attributes:
        tried: The points of the exact trials. The others are hints, moved here from another space.
        best: The row of the lowest cost among the exact trials within their bounds.
    """

    def __init__(self, knobs: int) -> None:
        widths = {"points": knobs, "costs": 1, "exact": 1, "excess": 0, "metrics": 0}
        self._buffers = {name: np.zeros((0, width)) for name, width in widths.items()}
        self._count = 0
        self.tried: set[Point] = set()
        self.best: int | None = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Only `points` and `costs` need be there."""
        count, knobs = arrays["points"].shape
        nothing = np.zeros((count, 0))
        columns = {"excess": nothing, "metrics": nothing, "exact": np.ones(count, bool), **arrays}
        table = cls(knobs)
        lists = (columns[name].tolist() for name in ("points", "costs", "excess", "metrics", "exact"))
        for point, cost, excess, metrics, exact in zip(*lists, strict=True):
            table.append(tuple(point), cost, excess, metrics, exact=exact)
        return table

    @property
    def points(self) -> np.ndarray:
        return self._column("points")

    @property
    def costs(self) -> np.ndarray:
        return self._column("costs")[:, 0]

    @property
    def exact(self) -> np.ndarray:
        return self._column("exact")[:, 0] == 1

    @property
    def excess(self) -> np.ndarray:
        return self._column("excess")

    @property
    def metrics(self) -> np.ndarray:
        return self._column("metrics")

    def append(
        self, point: Point, cost: float, excess: Sequence[float], metrics: Sequence[float], *, exact: bool
    ) -> None:
        """Figures that a trial lacks, and another has, are NaN."""
        row = {"points": point, "costs": [cost], "exact": [exact], "excess": excess, "metrics": metrics}
        for name, values in row.items():
            buffer = self._buffers[name]
            more_rows = self._count + 1 if self._count == len(buffer) else 0
            more_columns = max(0, len(values) - buffer.shape[1])
            if more_rows or more_columns:
                buffer = np.pad(buffer, ((0, more_rows), (0, more_columns)), constant_values=np.nan)
                self._buffers[name] = buffer
            buffer[self._count, : len(values)] = values
        if exact:
            self.tried.add(point)
            lowest = np.inf if self.best is None else self.costs[self.best]
            if cost < lowest and not any(each > 0 for each in excess):
                self.best = self._count
        self._count += 1

    def _column(self, name: str) -> np.ndarray:
        view = self._buffers[name][: self._count]
        view.flags.writeable = False
        return view
