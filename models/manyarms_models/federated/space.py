"""The configurations that a FedEx policy chooses among, and drawing them near a given one."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_ARM_KEY = re.compile(r"arm(\d+)")

Range = tuple[str, Sequence[Any]]
"""`uniform`, `loguniform` or `randint` with its bounds, or `choice` or `grid_search` with its options."""


@dataclass(frozen=True)
class Factor:
    """One dimension of a space, with a distribution of its own.

    Attributes:
        name: The hyperparameter, or `arm` in a flat space.
        labels: What each choice is called in reports.
        choices: The settings that each choice applies.
    """

    name: str
    labels: tuple[str, ...]
    choices: tuple[dict[str, Any], ...]


class SearchSpace:
    """The configurations that a policy chooses among, in either of two forms.

    *Factored*: `{"lr": [0.01, 0.1], "epochs": [1, 2]}`. Each name is a factor, in sorted order.
    *Flat*: `{"arm0": {"lr": 0.01}, "arm1": {"lr": 0.1}}`. One factor, its arms ordered by their number.

    Args:
        definition: The space, in one of those forms.

    Raises:
        ValueError: If it is empty, mixes the forms, or lists a value twice.
    """

    def __init__(self, definition: Mapping[str, Any]) -> None:
        if not isinstance(definition, Mapping) or not definition:
            raise ValueError("The space must map names to lists of values, or arm0, arm1, ... to settings.")
        self.definition: dict[str, Any] = _to_builtin(definition)
        flat = [bool(_ARM_KEY.fullmatch(name)) and isinstance(v, dict) for name, v in self.definition.items()]
        if all(flat):
            self.factors: tuple[Factor, ...] = (_flat_factor(self.definition),)
        elif any(flat):
            raise ValueError("The space mixes arms (arm0: {...}) with lists (lr: [...]); use one form.")
        else:
            self.factors = tuple(_factor(name, self.definition[name]) for name in sorted(self.definition))
        self.sizes = tuple(len(factor.choices) for factor in self.factors)

    @property
    def names(self) -> set[str]:
        """Every hyperparameter that some choice sets."""
        return {name for factor in self.factors for choice in factor.choices for name in choice}

    def config(self, arms: Sequence[int]) -> dict[str, Any]:
        """Look up a configuration.

        Args:
            arms: The index of each factor's choice.

        Returns:
            The hyperparameters, by name.
        """
        config: dict[str, Any] = {}
        for factor, arm in zip(self.factors, arms, strict=True):
            config |= factor.choices[arm]
        return {name: copy.deepcopy(v) if isinstance(v, list | dict) else v for name, v in config.items()}


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        if not all(isinstance(name, str) for name in value):
            raise ValueError(f"The names in a space must be text, but these are {list(value)}.")
        return {name: _to_builtin(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_to_builtin(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _factor(name: str, values: Any) -> Factor:
    if not isinstance(values, list) or not values:
        raise ValueError(f"{name} is {values!r}; it must be a list of one or more values to choose from.")
    labels = tuple(str(value) for value in values)
    for index, value in enumerate(values):
        if values.index(value) != index or labels.index(labels[index]) != index:
            raise ValueError(f"{name} lists {value!r} twice.")
    return Factor(name, labels, tuple({name: value} for value in values))


def _flat_factor(arms: dict[str, Any]) -> Factor:
    numbers = {name: int(name.removeprefix("arm")) for name in arms}
    if len(set(numbers.values())) < len(numbers):
        raise ValueError(f"Two of the arms {', '.join(arms)} have the same number.")
    names = tuple(sorted(arms, key=numbers.__getitem__))
    return Factor("arm", names, tuple(arms[name] for name in names))


def neighbours(
    centre: Mapping[str, Any], ranges: Mapping[str, Range], arms: int, eps: float, rng: np.random.Generator
) -> dict[str, dict[str, Any]]:
    """Build a flat space around one configuration, by local perturbation (Khodak et al. 2021).

    Args:
        centre: The first arm.
        ranges: For each hyperparameter to vary, the kind of its range, and its bounds or options.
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
        return float(min(max(moved, low), math.nextafter(high, low)))  # the upper bound is exclusive
    if all(type(option) in (int, float) for option in given):
        ordered = sorted(given)
        return ordered[_perturb_integer(ordered.index(value), 0, len(ordered) - 1, eps, rng)]
    others = [option for option in given if option != value]
    return others[rng.integers(len(others))] if others and rng.random() < eps else value


def _perturb_integer(value: int, low: int, high: int, eps: float, rng: np.random.Generator) -> int:
    reach = math.ceil(eps * (high - low))
    return min(max(value + int(rng.integers(-reach, reach + 1)), low), high)
