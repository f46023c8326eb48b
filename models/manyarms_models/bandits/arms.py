"""Helpers for the names of arms, and for arrays that have a row for each arm."""

import itertools
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

Arm: TypeAlias = int | str

_MAX_COMBINATIONS = 100_000


def checked_names(arms: Iterable[Any]) -> tuple[Arm, ...]:
    """Check the names of a bandit's arms.

    Args:
        arms: Texts or whole numbers, in order.

    Returns:
        The names, as Python's own types.

    Raises:
        ValueError: If a name is of another type or occurs twice, or the names have no order.
    """
    if isinstance(arms, str | set | frozenset):
        raise ValueError(f"arms is {arms!r}; give their number, or a list of their names.")
    names: dict[Arm, None] = {}
    for name in arms:
        if isinstance(name, bool) or not isinstance(name, str | Integral):
            raise ValueError(f"The arm {name!r} needs a name that is text or a whole number.")
        if name in names:
            raise ValueError(f"The arm {name!r} is named twice.")
        names[str(name) if isinstance(name, str) else int(name)] = None
    return tuple(names)


def as_labels(arms: Any, rows: int) -> list[Any]:
    """Convert the arms of a batch to plain Python values.

    Args:
        arms: A list, array, Series or tensor, or a single arm.
        rows: The number of rows in the batch.

    Returns:
        An arm for each row.

    Raises:
        ValueError: If the number of arms differs from `rows`.
    """
    labels = arms.tolist() if hasattr(arms, "tolist") else arms
    if not isinstance(labels, list | tuple | range):
        labels = [labels]
    if len(labels) != rows:
        raise ValueError(f"{len(labels)} arm(s) were given; give one for each of the {rows} row(s) of x.")
    return list(labels)


def count_combinations(sizes: Iterable[int]) -> int:
    """Count the arms of a multi-part action, one per combination. Raise `ValueError` if too many."""
    if (count := math.prod(sizes)) > _MAX_COMBINATIONS:
        raise ValueError(
            f"The action space has {count:,} combinations, and each would be an arm. "
            f"There may be at most {_MAX_COMBINATIONS:,}."
        )
    return count


def combination_names(ranges: Iterable[range]) -> list[Arm]:
    """Name each combination by its numbers, joined by commas. The last number changes fastest."""
    combinations = itertools.product(*ranges)
    return [numbers[0] if len(numbers) == 1 else ",".join(map(str, numbers)) for numbers in combinations]


def restacked(stack: np.ndarray, kept: Sequence[int], added: np.ndarray) -> np.ndarray:
    """Return the `kept` rows of an array with a row for each arm, and then the `added` rows.

    The result is a view of an array with spare rows, which later calls fill. So adding arms one at a time
    copies each only a few times. Spare rows take no memory until they are written.
    """
    count = len(kept) + len(added)
    storage = stack.base
    has_room = (
        isinstance(storage, np.ndarray) and storage.shape[1:] == stack.shape[1:] and len(storage) >= count
    )
    if storage is None or not has_room or kept != range(len(stack)):
        storage = np.zeros((2 * count if len(added) else count, *stack.shape[1:]), stack.dtype)
        stack.take(kept, axis=0, out=storage[: len(kept)], mode="clip")  # the default mode copies twice
    storage[len(kept) : count] = added
    return storage[:count]
