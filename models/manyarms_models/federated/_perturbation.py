"""Local perturbation: arms that lie near one configuration (Khodak et al. 2021)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Range = tuple[str, Sequence[Any]]
"""`uniform`, `loguniform` or `randint` with its bounds, or `choice` or `grid_search` with its options."""


def neighbours(
    centre: Mapping[str, Any], ranges: Mapping[str, Range], arms: int, eps: float, rng: np.random.Generator
) -> dict[str, dict[str, Any]]:
    """Build a flat space around one configuration.

    Args:
        centre: The first arm.
        ranges: For each name to vary, the kind of its range, and its bounds or options.
        arms: How many arms there are in all.
        eps: The furthest that a value moves, as a share of its range.
        rng: Draws the moves.

    Returns:
        The arms, named `arm0`, `arm1` and so on.
    """
    configs = [{name: centre[name] for name in ranges}]
    configs += [
        {name: _perturb(centre[name], *ranges[name], eps, rng) for name in ranges} for _ in range(arms - 1)
    ]
    return {f"arm{number}": config for number, config in enumerate(configs)}


def _perturb(value: Any, kind: str, given: Sequence[Any], eps: float, rng: np.random.Generator) -> Any:
    if kind == "randint":
        return _perturb_integer(value, given[0], given[1] - 1, eps, rng)
    if kind in ("uniform", "loguniform"):
        low, high = given
        step = rng.uniform(-eps, eps)
        moved = value + step * (high - low) if kind == "uniform" else value * (high / low) ** step
        return float(min(max(moved, low), math.nextafter(high, low)))  # a range leaves out its top
    if all(type(option) in (int, float) for option in given):
        ordered = sorted(given)
        return ordered[_perturb_integer(ordered.index(value), 0, len(ordered) - 1, eps, rng)]
    others = [option for option in given if option != value]
    return others[rng.integers(len(others))] if others and rng.random() < eps else value


def _perturb_integer(value: int, low: int, high: int, eps: float, rng: np.random.Generator) -> int:
    reach = math.ceil(eps * (high - low))
    return min(max(value + int(rng.integers(-reach, reach + 1)), low), high)
