"""Logged steps, and drawing batches from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self, TypeAlias

import numpy as np

ActionName: TypeAlias = str | int | float
"""An action as the log has it."""

_CHUNK_ROWS = 2**16


@dataclass(frozen=True, eq=False, repr=False)
class Transitions:
    """Steps, one a row: a whole log, episode after episode, or a batch drawn from one.

    The last step of each episode has exactly one of `terminals` and `timeouts` set. Only a terminal state has
    no future, so a learner bootstraps wherever `terminals` is false. A slice or an array of rows indexes all
    six arrays.

    Attributes:
        observations: float32, (rows, features).
        actions: int64, counted from 0. Continuous ones are float32, (rows, length).
        rewards: float32.
        next_observations: As `observations`.
        terminals: The episode ended here.
        timeouts: The episode was cut short here, by a step limit or by the end of the log.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray

    @property
    def continuous(self) -> bool:
        """Whether the actions are vectors of real numbers."""
        return np.ndim(self.actions) == 2 and np.asarray(self.actions).dtype.kind == "f"

    @property
    def action_names(self) -> tuple[ActionName, ...] | None:
        """If the log's actions are names, the name for which each number stands."""
        return None

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        if isinstance(rows, int | np.integer):
            raise TypeError(f"Transitions take a slice or an array of rows, such as [{rows}:{rows + 1}].")
        return replace(self, **{name: array[rows] for name, array in arrays_of(self).items()})

    def __repr__(self) -> str:
        return f"<Transitions: {described(self)}>"


@dataclass(frozen=True, eq=False, repr=False)
class NamedTransitions(Transitions):
    """Transitions whose actions were read as names.

    Attributes:
        action_names: The name for which each number in `actions` stands.
    """

    action_names: tuple[ActionName, ...] = ()


def arrays_of(log: Transitions) -> dict[str, np.ndarray]:
    return {field.name: getattr(log, field.name) for field in fields(Transitions)}


def episode_bounds(log: Transitions) -> np.ndarray:
    """Return the first row of each episode, and then the number of rows."""
    return bounds_of(log.terminals | log.timeouts)


def bounds_of(ends: np.ndarray) -> np.ndarray:
    """Find where episodes start.

    Args:
        ends: For each row, whether it is the last of its episode.

    Returns:
        The first row of each episode, and then the number of rows.
    """
    return np.concatenate([[0], np.flatnonzero(ends[:-1]) + 1, [len(ends)]])


def episode_returns(log: Transitions, gamma: float = 1.0) -> np.ndarray:
    """Sum each episode's rewards.

    Args:
        log: Whole episodes, in order.
        gamma: The discount.

    Returns:
        A return for each episode.
    """
    bounds = episode_bounds(log)
    ages = np.arange(len(log)) - np.repeat(bounds[:-1], np.diff(bounds))
    return np.add.reduceat(log.rewards * np.float64(gamma) ** ages, bounds[:-1])


def with_step_limit(log: Transitions) -> Transitions:
    """Mark the longest episodes as timed out if most episodes have that length, which implies a step limit.

    The state does not show the clock, so such an ending must not count as terminal.

    Args:
        log: Episodes, in order.

    Returns:
        A copy with those flags changed, or the log itself if there is no such length.
    """
    bounds = episode_bounds(log)
    lengths = np.diff(bounds)
    is_full = lengths == lengths.max()
    if lengths.max() == 1 or is_full[is_full | log.terminals[bounds[1:] - 1]].mean() <= 0.5:
        return log
    by_clock = np.zeros(len(log), bool)
    by_clock[bounds[1:][is_full] - 1] = True
    return replace(log, terminals=log.terminals & ~by_clock, timeouts=log.timeouts | by_clock)


def described(log: Transitions) -> str:
    """Describe a log.

    Args:
        log: The log.

    Returns:
        One line on its size and its episodes.
    """
    terminals = int(log.terminals.sum())
    timeouts = int(log.timeouts.sum())
    return (
        f"{len(log):,} transitions of {log.observations.shape[1]:,} features in {terminals + timeouts:,} "
        f"episodes, of which {timeouts:,} timed out"
    )


def digest(log: Transitions) -> str:
    """Fingerprint a log.

    Args:
        log: The log.

    Returns:
        The SHA-256 of its content, in hexadecimal.
    """
    hashed = hashlib.sha256(str(log.observations.shape).encode())
    hashed.update("\0".join(map(str, log.action_names or ())).encode())
    for array in arrays_of(log).values():
        hashed.update(np.ascontiguousarray(array).data)
    return hashed.hexdigest()


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation (1 for a constant column), without copying `x`."""
    mean = x.mean(axis=0, dtype=np.float64)
    starts = range(0, len(x), _CHUNK_ROWS)
    squares = sum(np.square(x[start : start + _CHUNK_ROWS] - mean).sum(axis=0) for start in starts)
    return mean, np.where(x.max(axis=0) > x.min(axis=0), np.sqrt(squares / len(x)), 1.0)


class Batches:
    """Batches from consecutive shuffled passes over some rows of a log.

    A batch depends only on the seed and the batch's number.
    """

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


def named(actions: np.ndarray, names: Sequence[ActionName]) -> np.ndarray:
    """Replace the indices of actions with their names.

    Args:
        actions: Indices into `names`.
        names: Texts, numbers or both.

    Returns:
        The names, as objects if texts and numbers are mixed.
    """
    is_mixed = len({isinstance(name, str) for name in names}) > 1
    return np.array(names, object if is_mixed else None)[actions]
