"""Arms' names."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypeAlias

Arm: TypeAlias = int | str


def checked_names(arms: Iterable[Any]) -> tuple[Arm, ...]:
    """Check the names of a bandit's arms.

    Args:
        arms: Texts or whole numbers, in order.

    Returns:
        The names, as Python's own types.

    Raises:
        ValueError: If a name is of another type or stands twice, or the names have no order.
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
        rows: How many there must be.

    Returns:
        An arm for each row.

    Raises:
        ValueError: If there are more or fewer.
    """
    labels = arms.tolist() if hasattr(arms, "tolist") else arms
    if not isinstance(labels, list | tuple | range):
        labels = [labels]
    if len(labels) != rows:
        raise ValueError(f"{len(labels)} arm(s) were given; give one for each of the {rows} row(s) of x.")
    return list(labels)
