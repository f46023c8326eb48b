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


def _rosenbrock(z: np.ndarray) -> float:
    x = 2 * z + 1
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (x[:-1] - 1) ** 2)


def _ackley(z: np.ndarray) -> float:
    x = 15 * z
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.mean(np.cos(2 * np.pi * x)))


def _levy(z: np.ndarray) -> float:
    w = 1 + 5 * z
    middle = np.sum((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2))
    return np.sin(np.pi * w[0]) ** 2 + middle + (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)


def _styblinski_tang(z: np.ndarray) -> float:
    x = 8 * z - 2.903534
    return np.sum(x**4 - 16 * x**2 + 5 * x) / 2 + 39.166166 * len(x)


_SHAPES: dict[str, tuple[Callable[[np.ndarray], float], bool]] = {
    "rotated ellipsoid": (lambda z: np.logspace(0, 2, len(z)) @ z**2, True),
    "rotated Rosenbrock": (_rosenbrock, True),
    "rotated Ackley": (_ackley, True),
    "rotated Rastrigin": (lambda z: np.sum(100 * z**2 + 10 - 10 * np.cos(20 * np.pi * z)), True),
    "Levy": (_levy, False),
    "Styblinski-Tang": (_styblinski_tang, False),
}
"""Functions whose minimum is 0 at the origin, and whether each is rotated."""


def smooth(seed: int) -> list[Problem]:
    """Return problems of six continuous knobs. The seed draws each one's optimum and rotation."""
    rng = np.random.default_rng([seed, 2])
    knobs: dict[str, list[Any] | Range] = {f"x{n}": Range(0.0, 1.0) for n in range(6)}

    def moved(name: str, shape: Callable[[np.ndarray], float], rotated: bool) -> Problem:
        optimum = rng.uniform(0.15, 0.85, 6)
        rotation = np.linalg.qr(rng.standard_normal((6, 6)))[0] if rotated else np.eye(6)
        return function(name, lambda c: float(shape(rotation @ (list(c.values()) - optimum))), knobs, 0.0)

    offsets = np.vstack([np.zeros(6), rng.uniform(-0.5, 0.5, (7, 6))])
    heights = np.append(1.0, rng.uniform(0.4, 0.8, 7))
    widths = rng.uniform(2, 10, (8, 6))

    def peaks(z: np.ndarray) -> float:
        return 1 - np.max(heights * np.exp(-np.sum(widths * (z - offsets) ** 2, axis=1)))

    shapes = _SHAPES | {"eight rotated peaks": (peaks, True)}
    return [
        function("Hartmann", hartmann, knobs, -3.32237),
        *(moved(n, *shape) for n, shape in shapes.items()),
    ]


def others() -> list[Problem]:
    return [
        function("Branin", branin, {"x": Range(-5.0, 10.0), "y": Range(0.0, 15.0)}, 0.397887),
        twenty_knobs(),
    ]
