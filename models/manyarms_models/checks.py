"""Checks on scalar arguments. Each returns the value in plain form or raises `ValueError`."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

LARGEST = 1e50
"""Inputs beyond this are refused, so that their products stay finite."""


def whole_number(name: str, value: object, *, at_least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(f"{name} is {value!r}; it must be a whole number, {at_least} or more.")
    return int(value)


def number(name: str, value: object, *, at_least: float = -math.inf, at_most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; it must be a finite number.")
    if float(value) < at_least:
        raise ValueError(f"{name} is {value!r}; it must be {at_least:g} or more.")
    if float(value) > at_most:
        raise ValueError(f"{name} is {value!r}; it must be at most {at_most:g}.")
    return float(value)


def one_of(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(options)}.")
    return value


def seed_or_entropy(seed: object) -> int:
    """The seed given, or a fresh one for `None`."""
    if seed is None:
        return int(np.random.default_rng().integers(2**63))
    return whole_number("seed", seed, at_least=0)


def actions(chosen: np.ndarray, observations: int, count: int) -> np.ndarray:
    """What a policy's `act` gave for so many observations, where there are `count` actions."""
    whole = chosen.shape == (observations,) and chosen.dtype.kind in "iub"
    if not whole or chosen.min() < 0 or chosen.max() >= count:
        raise ValueError(
            f"For {observations} observations act gave {chosen!r}. "
            f"It must give a whole number from 0 to {count - 1} for each."
        )
    return chosen
