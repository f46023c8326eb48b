"""What the knob engines are measured on: tables of real systems' measurements, and test functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manyarms_models.knobs import Config, KnobSpace, Range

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


def function(
    name: str, cost: Callable[[Config], float], knobs: dict[str, list[Any] | Range], optimum: float
) -> Problem:
    space = KnobSpace(knobs)
    costs = [cost(space.config(point)) for point in space.random(2000, np.random.default_rng(0))]
    return Problem(name, knobs, cost, optimum, float(np.median(costs)))


def twenty_knobs(seed: int = 0) -> Problem:
    """A system in which every knob matters: each one's distance from its best value multiplies the cost."""
    rng = np.random.default_rng(seed)
    kinds: list[list[Any] | Range] = [Range(0.0, 1.0), list(range(32)), [1, 2, 4, 8, 16, 32], list("abcd")]
    knobs = {f"knob{n}": kinds[n % 4] for n in range(20)}
    space = KnobSpace(knobs)
    best = space.positions(space.random(1, rng))[0]
    weights = rng.uniform(0.5, 1.5, 20)
    ordered = [knob.ordered for knob in space.knobs]

    def cost(config: Config) -> float:
        gaps = space.positions(np.array([space.point(config)]))[0] - best
        return float(np.prod(1 + weights * np.where(ordered, gaps**2, 0.15 * (gaps != 0))))

    return function("twenty knobs", cost, knobs, 1.0)


def functions() -> list[Problem]:
    return [
        function("Branin", branin, {"x": Range(-5.0, 10.0), "y": Range(0.0, 15.0)}, 0.397887),
        function("Hartmann", hartmann, {f"x{n}": Range(0.0, 1.0) for n in range(6)}, -3.32237),
        twenty_knobs(),
    ]
