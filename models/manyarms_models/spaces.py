"""Action spaces and categorical observations, as plain arrays."""

from typing import NamedTuple, TypeAlias

import numpy as np

from manyarms_models import checks

MAX_ACTIONS = 100_000
MAX_FEATURES = 10**6


class Bounds(NamedTuple):
    """The range of a continuous action, as two vectors of its length."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, actions: np.ndarray) -> "Bounds":
        """Return the smallest bounds that contain these actions, given one in each row."""
        return cls(actions.min(axis=0), actions.max(axis=0))

    def closed_by(self, actions: np.ndarray) -> "Bounds":
        """Replace each infinite bound with the range of `actions`."""
        return Bounds(*np.where(np.isfinite(self), self, Bounds.of(actions.clip(*self))))


ActionSpace: TypeAlias = int | Bounds
"""The number of discrete actions, or the range of continuous ones."""


def describe_actions(space: ActionSpace) -> str:
    """Describe an action space in a few words, such as "3 actions"."""
    if isinstance(space, Bounds):
        return f"continuous actions of length {len(space.low):,}"
    return f"{space:,} actions"


def checked_actions(chosen: np.ndarray, observations: int, space: ActionSpace) -> np.ndarray:
    """Check the actions that a policy's `act` returned. Continuous actions are clipped to their range."""
    if not isinstance(space, Bounds):
        return checks.actions(chosen, observations, space)
    width = len(space.low)
    if chosen.shape == (observations,):
        chosen = chosen[:, None]
    if chosen.shape != (observations, width) or chosen.dtype.kind not in "iuf" or np.isnan(chosen).any():
        raise ValueError(
            f"For {observations} observations act gave {chosen!r}. It must give {width} number(s) for each."
        )
    return chosen.clip(*space).astype(np.float32)


class OneHot(NamedTuple):
    """Expands the columns of an observation that are categories, as `gymnasium.spaces.flatten` does."""

    counts: np.ndarray
    """Each column's number of categories, or 0 for a measurement, which is kept."""
    starts: np.ndarray
    """The number of each column's first category."""

    @property
    def features(self) -> int:
        """The length of an expanded observation."""
        return int(np.maximum(self.counts, 1).sum())

    def unknown(self, rows: np.ndarray) -> np.ndarray:
        """Mark the values that are not among their column's categories."""
        codes = rows - self.starts
        return (self.counts > 0) & ~((codes >= 0) & (codes < self.counts) & (codes == np.trunc(codes)))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """One-hot encode (rows, columns) as float32 (rows, features). No value may be `unknown`."""
        widths = np.maximum(self.counts, 1)
        is_category = self.counts > 0
        places = np.cumsum(widths) - widths + np.where(is_category, rows - self.starts, 0).astype(np.int64)
        encoded = np.zeros((len(rows), self.features), np.float32)
        np.put_along_axis(encoded, places, np.where(is_category, 1, rows), axis=1)
        return encoded

    def expand(self, observations: object) -> np.ndarray:
        """Encode one observation or a batch, unless it is one-hot already or has another length.

        Raises:
            ValueError: If a value is not among its column's categories.
        """
        x = checks.as_floats("observations", observations)
        columns = len(self.counts)
        is_encoded = x.shape[-1:] == (self.features,) and (
            x.ndim > 1 or columns > 1 or x.sum() == x.max() == 1
        )
        if columns == 1 and x.ndim < 2 and not is_encoded:  # a state's number, or a list of them
            x = x[..., None]
        if is_encoded or x.shape[-1:] != (columns,):
            return x
        rows = x.reshape(-1, columns)
        if (unknown := rows[self.unknown(rows)]).size:
            raise ValueError(
                f"observations holds {unknown[0]:g}, which is none of the environment's categories."
            )
        return self.encode(rows).reshape(*x.shape[:-1], self.features)
