"""Fitted Q evaluation by nearest neighbours, which knows where the log has nothing to say."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

_NEIGHBOURS = 8
_SAME_POINT = 1e-4  # a distance that is only rounding


@dataclass(frozen=True)
class Points:
    """State-action pairs. Distance is measured between `coordinates`, and only within one group."""

    coordinates: np.ndarray
    groups: np.ndarray
    """Such as the discrete action."""


class Neighbourhoods:
    """The logged rows near any point. Rows at one point form a cell, so that all repeats of a state count."""

    def __init__(self, rows: Points) -> None:
        table = np.column_stack([rows.groups, rows.coordinates])
        cells, self._cell_of_row, self._sizes = np.unique(
            table, axis=0, return_inverse=True, return_counts=True
        )
        self._cells = Points(cells[:, 1:], cells[:, 0].astype(np.int64))
        self._searches = {
            group: (members, NearestNeighbors().fit(self._cells.coordinates[members]))
            for group, members in _by_group(self._cells.groups)
        }
        place = self._cell_of_row, np.arange(len(table))
        self.cell_means = sparse.csr_array((1 / self._sizes[self._cell_of_row], place))
        """(cells, rows): takes a number for each row to its mean in each cell."""

    def nearest(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The distances and the numbers of each point's nearest cells. A missing one is infinitely far."""
        distances = np.full((len(points.groups), _NEIGHBOURS), np.inf)
        cells = np.zeros(distances.shape, np.int64)
        for group, asking in _by_group(points.groups):
            if group in self._searches:
                members, search = self._searches[group]
                count = min(_NEIGHBOURS, len(members))
                distances[asking, :count], found = search.kneighbors(points.coordinates[asking], count)
                cells[asking, :count] = members[found]
        return distances, cells

    def weights(self, points: Points, radius: float) -> sparse.csr_array:
        """(points, cells), by inverse squared distance. A point with no cell within `radius` has none."""
        distances, cells = self.nearest(points)
        weights = (distances <= radius + _SAME_POINT) * self._sizes[cells] / (distances + _SAME_POINT) ** 2
        totals = weights.sum(axis=1, keepdims=True)
        weights /= np.where(totals > 0, totals, 1)
        starts = np.arange(len(cells) + 1) * _NEIGHBOURS
        return sparse.csr_array((weights.ravel(), cells.ravel(), starts), (len(cells), len(self._sizes)))

    def noise(self, targets: np.ndarray, radius: float) -> np.ndarray:
        """The variance of each row's target, judged by how it differs from those of the rows around it."""
        distances, cells = self.nearest(self._cells)
        sizes = (distances <= radius + _SAME_POINT) * self._sizes[cells]
        rows = sizes.sum(axis=1)[self._cell_of_row]
        around = (sizes * (self.cell_means @ targets)[cells]).sum(axis=1)[self._cell_of_row] / rows
        return np.where(rows > 1, (targets - around) ** 2 * rows / np.maximum(rows - 1, 1), targets.var())


class FittedQ:
    """Q^π, by repeating the regression Q(s, a) ← r + γ Q(s′, π(s′)) (Le et al. 2019).

    The regression averages the nearest logged rows, so it neither diverges nor extrapolates (Gordon 1995).
    Where no row is near, the value is unknown, and is carried on as two bounds: the worst and the best that
    the log's rewards allow for the steps that are left.

    Args:
        neighbourhoods: Of the logged rows.
        rewards: Of each row.
        terminals: Of each row.
        points: (s′, π(s′)) for each row, and then (s, π(s)) for each start.
        radius: The distance beyond which a row says nothing of a point.
        reward_range: The lowest and the highest reward.
    """

    def __init__(
        self,
        neighbourhoods: Neighbourhoods,
        rewards: np.ndarray,
        terminals: np.ndarray,
        points: Points,
        radius: float,
        reward_range: np.ndarray,
    ) -> None:
        self._neighbourhoods = neighbourhoods
        self._rewards = rewards.astype(float)
        self._continues = ~terminals
        self._radius = radius
        self._reward_range = reward_range
        self._weights = neighbourhoods.weights(points, radius)
        self._uncovered = self._weights.sum(axis=1) == 0

    def bounds(self, horizons: np.ndarray, gamma: float) -> np.ndarray:
        """(starts, 2): the lowest and the highest return from each start, over its number of steps."""
        at_starts = np.zeros((len(horizons), 2))
        for steps, values in enumerate(self._backups(int(horizons.max()), gamma), 1):
            due = horizons == steps
            at_starts[due] = values[len(self._rewards) :][due]
        return at_starts

    def variance(self, horizon: int, gamma: float) -> float:
        """The sampling variance of the mean lower bound: each row's noise, by how often it is visited."""
        future = np.zeros((len(self._uncovered), 2))
        for future in self._backups(horizon - 1, gamma):  # noqa: B007 (the last one is wanted)
            pass
        noise = self._neighbourhoods.noise(self._targets(future, gamma)[:, 0], self._radius)
        visits = sum(gamma**step * rows for step, (rows, _) in enumerate(self._visits(horizon)))
        return float(np.square(visits) @ noise)

    def exits(self, horizon: int) -> np.ndarray:
        """For each step, the chance that the policy leaves the log's rows there."""
        return np.array([leaving for _, leaving in self._visits(horizon)])

    def _backups(self, horizon: int, gamma: float) -> Iterator[np.ndarray]:
        """The two bounds at every point with one step to go, with two, and so on."""
        values = np.zeros((len(self._uncovered), 2))
        steps_left = 0.0  # discounted
        for _ in range(horizon):
            steps_left = 1 + gamma * steps_left
            extremes = np.outer(self._reward_range, [1, steps_left])  # the episode may end at once, or go on
            values = self._weights @ (self._neighbourhoods.cell_means @ self._targets(values, gamma))
            values[self._uncovered] = extremes.min(), extremes.max()
            yield values

    def _targets(self, values: np.ndarray, gamma: float) -> np.ndarray:
        return self._rewards[:, None] + (gamma * self._continues)[:, None] * values[: len(self._rewards)]

    def _visits(self, horizon: int) -> Iterator[tuple[np.ndarray, float]]:
        """For each step, the chance of being at each row, and that of leaving the rows."""
        rows = len(self._rewards)
        chances = np.zeros(len(self._uncovered))
        chances[rows:] = 1 / (len(chances) - rows)
        to_cells = self._weights.T
        to_rows = self._neighbourhoods.cell_means.T
        for _ in range(horizon):
            at_rows = to_rows @ (to_cells @ chances)
            yield at_rows, float(chances[self._uncovered].sum())
            chances[:rows] = at_rows * self._continues
            chances[rows:] = 0


def _by_group(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    return zip(names.tolist(), np.split(order, starts[1:]), strict=True)
