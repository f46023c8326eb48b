"""What the knob engines are measured on: tables of real systems' measurements, and two test functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms_models.knobs import Config, Range

MAXIMISED = {"storm_rollingsort"}
_HARTMANN_HEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_HARTMANN_WIDTHS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_HARTMANN_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


@dataclass(frozen=True)
class Problem:
    name: str
    knobs: dict[str, list[Any] | Range]
    cost: Callable[[Config], float | None]
    """Lower is better, and `None` is a failed trial."""
    optimum: float
    median: float

    def regret(self, config: Config) -> float:
        """0 at the optimum, and 100 at the median configuration."""
        cost = self.cost(config)
        return 100.0 if cost is None else 100 * (cost - self.optimum) / (self.median - self.optimum)

    def with_inert_knobs(self, count: int) -> "Problem":
        kinds: list[list[Any]] = [[0, 1], [1, 2, 4, 8, 16], ["a", "b", "c"]]
        return replace(self, knobs=self.knobs | {f"inert{n}": kinds[n % 3] for n in range(count)})


def table(path: Path) -> Problem:
    rows = pd.read_csv(path)
    names = list(rows.columns[:-1])
    sign = -1 if path.stem in MAXIMISED else 1
    costs = (sign * rows.groupby(names)[rows.columns[-1]].mean()).to_dict()

    def cost(config: Config) -> float | None:
        if config.get("journal_mode") == "off":  # MongoDB then has no commit interval
            config = config | {"journalcommitinterval": 1}
        return costs.get(tuple(config[name] for name in names))

    knobs = {name: sorted(rows[name].unique().tolist()) for name in names}
    return Problem(path.stem, knobs, cost, min(costs.values()), float(np.median(list(costs.values()))))


def branin(config: Config) -> float:
    x, y = config.values()
    return (
        (y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6) ** 2
        + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x)
        + 10
    )


def hartmann(config: Config) -> float:
    distances = (_HARTMANN_WIDTHS * (list(config.values()) - _HARTMANN_CENTRES) ** 2).sum(axis=1)
    return float(-_HARTMANN_HEIGHTS @ np.exp(-distances))


def function(cost: Callable[[Config], float], bounds: list[tuple[float, float]], optimum: float) -> Problem:
    names = [f"x{n}" for n in range(len(bounds))]
    points = np.random.default_rng(0).uniform(*np.transpose(bounds), (2000, len(bounds)))
    median = float(np.median([cost(dict(zip(names, point, strict=True))) for point in points]))
    knobs = {name: Range(*bound) for name, bound in zip(names, bounds, strict=True)}
    return Problem(cost.__name__, knobs, cost, optimum, median)


def functions() -> list[Problem]:
    return [
        function(branin, [(-5.0, 10.0), (0.0, 15.0)], 0.397887),
        function(hartmann, [(0.0, 1.0)] * 6, -3.32237),
    ]
