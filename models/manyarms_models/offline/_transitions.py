"""Logged steps, and drawing batches from them."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """Steps, one a row: a whole log, episode after episode, or a batch drawn from one.

    The last step of each episode has exactly one of the two flags. Only a terminal state has no future, so a
    learner bootstraps wherever `terminals` is false.
    """

    observations: np.ndarray
    """float32, (rows, features)."""
    actions: np.ndarray
    """int64, counted from 0."""
    rewards: np.ndarray
    """float32."""
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    """The episode was cut short here, by a step limit or by the end of the log."""

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        if isinstance(rows, int | np.integer):
            raise TypeError(f"Transitions take a slice or an array of rows, such as [{rows}:{rows + 1}].")
        return type(self)(*(array[rows] for array in vars(self).values()))

    def __repr__(self) -> str:
        return f"<Transitions: {described(self)}>"


def episode_bounds(log: Transitions) -> np.ndarray:
    """The first row of each episode, and then the number of rows."""
    return bounds_of(log.terminals | log.timeouts)


def bounds_of(ends: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.flatnonzero(ends[:-1]) + 1, [len(ends)]])


def episode_returns(log: Transitions, gamma: float = 1.0) -> np.ndarray:
    bounds = episode_bounds(log)
    ages = np.arange(len(log)) - np.repeat(bounds[:-1], np.diff(bounds))
    return np.add.reduceat(log.rewards * np.float64(gamma) ** ages, bounds[:-1])


def described(log: Transitions) -> str:
    terminals = int(log.terminals.sum())
    timeouts = int(log.timeouts.sum())
    return (
        f"{len(log):,} transitions of {log.observations.shape[1]:,} features in {terminals + timeouts:,} "
        f"episodes, of which {timeouts:,} timed out"
    )


def digest(log: Transitions) -> str:
    hashed = hashlib.sha256(str(log.observations.shape).encode())
    for array in vars(log).values():
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()


class Batches:
    """Shuffled passes over some rows of a log, end to end. The seed and its number decide a batch."""

    def __init__(self, log: Transitions, rows: np.ndarray, size: int, seed: int) -> None:
        self._log = log
        self._rows = rows
        self._size = size
        self._seed = seed
        self._pass = -1
        self._order = rows

    def __getitem__(self, number: int) -> Transitions:
        position = number * self._size
        end = (number + 1) * self._size
        parts = []
        while position < end:
            this_pass, start = divmod(position, len(self._rows))
            parts.append(self._shuffled(this_pass)[start : start + end - position])
            position += len(parts[-1])
        return self._log[np.concatenate(parts)]

    def _shuffled(self, this_pass: int) -> np.ndarray:
        if this_pass != self._pass:
            rng = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(2, this_pass)))
            self._pass = this_pass
            self._order = rng.permutation(self._rows)
        return self._order
