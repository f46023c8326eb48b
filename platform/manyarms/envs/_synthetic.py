"""Generated problems whose regret is known exactly."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium import spaces

from manyarms.envs._base import BanditEnv
from manyarms_models import checks
from manyarms_models.linear import check_size, cross_features

_F = TypeVar("_F", bound=Callable[..., None])


def _also_from_config(init: _F) -> _F:
    """RLlib passes an environment its options as one mapping."""

    @functools.wraps(init)
    def wrapper(self: BanditEnv, *args: Any, **options: Any) -> None:
        if len(args) == 1 and isinstance(args[0], Mapping):
            init(self, **{**args[0], **options})
        else:
            init(self, *args, **options)

    return cast(_F, wrapper)


class LinearBanditEnv(BanditEnv):
    """Contexts lie on the unit sphere, and arm k pays xᵀθₖ plus noise. `problem` seeds θ ~ N(0, I)."""

    @_also_from_config
    def __init__(self, arms: int = 10, features: int = 8, noise: float = 0.1, problem: int = 0) -> None:
        shape = (
            checks.whole_number("arms", arms, at_least=1),
            checks.whole_number("features", features, at_least=1),
        )
        check_size(*shape)
        super().__init__(_unit_box(features), arms, checks.number("noise", noise, at_least=0))
        self.theta = _hidden_weights(problem, shape)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        context = _on_sphere(self.np_random, self.theta.shape[1])
        return context, self.theta @ context


class ParametricBanditEnv(BanditEnv):
    """Fresh candidates on the unit sphere for each decision, which pay xᵀθ plus noise for one hidden θ.

    With `user_features` there is a `user` too, and x is the `cross_features` of the two.
    """

    @_also_from_config
    def __init__(
        self,
        candidates: int = 20,
        features: int = 8,
        user_features: int = 0,
        noise: float = 0.1,
        problem: int = 0,
    ) -> None:
        self._items = (
            checks.whole_number("candidates", candidates, at_least=1),
            checks.whole_number("features", features, at_least=1),
        )
        self._user_features = checks.whole_number("user_features", user_features, at_least=0)
        parts: dict[str, spaces.Space[np.ndarray]] = {"item": _unit_box(*self._items)}
        if user_features:
            parts["user"] = _unit_box(user_features)
        super().__init__(spaces.Dict(parts), candidates, checks.number("noise", noise, at_least=0))
        self.theta = _hidden_weights(problem, (features + user_features + user_features * features,))

    def draw(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        item = _on_sphere(self.np_random, *self._items)
        if not self._user_features:
            return {"item": item}, item @ self.theta
        user = _on_sphere(self.np_random, self._user_features)
        return {"item": item, "user": user}, cross_features(item, user) @ self.theta


class WheelBanditEnv(BanditEnv):
    """The wheel of Riquelme et al. 2018, which punishes too little exploration and is not linear.

    Contexts are uniform in the unit disc. Arm 0 always pays `safe` and arms 1 to 4 pay `low`, except that
    beyond the radius `delta` the arm of the context's quadrant pays `high`. `bias` appends a constant 1.
    """

    @_also_from_config
    def __init__(
        self,
        delta: float = 0.5,
        safe: float = 1.2,
        low: float = 1.0,
        high: float = 50.0,
        noise: float = 0.01,
        bias: bool = True,
    ) -> None:
        if bias not in (True, False):
            raise ValueError(f"bias is {bias!r}; it must be true or false.")
        self._width = 3 if bias else 2
        super().__init__(_unit_box(self._width), 5, checks.number("noise", noise, at_least=0))
        self._delta = checks.number("delta", delta, at_least=0, at_most=1)
        self._inside = np.array([checks.number("safe", safe)] + 4 * [checks.number("low", low)])
        self._high = checks.number("high", high)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        area, turn = self.np_random.random(2)
        radius = math.sqrt(area)
        angle = 2 * math.pi * turn
        expected = self._inside.copy()
        if radius > self._delta:
            expected[1 + int(4 * turn)] = self._high
        return np.array([radius * math.cos(angle), radius * math.sin(angle), 1.0][: self._width]), expected


def _unit_box(*shape: int) -> spaces.Box:
    return spaces.Box(-1.0, 1.0, shape, np.float64)


def _on_sphere(rng: np.random.Generator, *shape: int) -> np.ndarray:
    points = rng.standard_normal(shape)
    return points / np.sqrt((points * points).sum(axis=-1, keepdims=True))


def _hidden_weights(problem: int, shape: tuple[int, ...]) -> np.ndarray:
    # The spawn key keeps θ apart from the contexts of a reset with the same seed.
    stream = np.random.SeedSequence(checks.whole_number("problem", problem, at_least=0), spawn_key=(1,))
    return np.random.default_rng(stream).standard_normal(shape)
