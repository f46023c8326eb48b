"""Generated problems whose regret is known exactly."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium import spaces

from manyarms.envs._base import BanditEnv
from manyarms_models import checks
from manyarms_models.bandits.linear import check_size, cross_features
from manyarms_models.compiling import compiled

_MAX_CELLS = 2**24  # of one decision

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
    """Contexts lie on the unit sphere, and arm k pays xᵀθₖ plus noise.

    Args:
        arms: The number of actions.
        features: The length of a context.
        noise: The standard deviation of the noise.
        problem: Seeds θ ~ N(0, I).

    Raises:
        ValueError: If an argument is out of range.
    """

    @_also_from_config
    def __init__(self, arms: int = 10, features: int = 8, noise: float = 0.1, problem: int = 0) -> None:
        shape = (
            checks.whole_number("arms", arms, at_least=1),
            checks.whole_number("features", features, at_least=1),
        )
        check_size(*shape)
        if arms * features > _MAX_CELLS:
            raise ValueError(f"arms × features is {arms * features:,}; it may be at most {_MAX_CELLS:,}.")
        super().__init__(_unit_box(features), arms, checks.number("noise", noise, at_least=0))
        self.theta = _hidden_weights(problem, shape)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        return self._problem(self.np_random.standard_normal(self.theta.shape[1:]))

    def _draw_many(self, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        noise, normals = _normals(self.np_random, steps, self.theta.shape[1], noisy=self._noise > 0)
        return noise, *self._problem(normals)

    def _problem(self, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        context = _on_sphere(normals)
        return context, (self.theta @ context[..., None])[..., 0]


class ParametricBanditEnv(BanditEnv):
    """Fresh candidates on the unit sphere for each decision, which pay xᵀθ plus noise for one hidden θ.

    Args:
        candidates: The number of actions.
        features: The length of a candidate's vector.
        user_features: If above 0 there is a `user` too, and x is the `cross_features` of the two.
        noise: The standard deviation of the noise.
        problem: Seeds θ ~ N(0, I).

    Raises:
        ValueError: If an argument is out of range.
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
        width = features + user_features + user_features * features
        check_size(1, width)
        if candidates * width > _MAX_CELLS:
            raise ValueError(
                f"{candidates:,} candidates with {width:,} features are too many; "
                f"candidates × features may be at most {_MAX_CELLS:,}."
            )
        parts: dict[str, spaces.Space[np.ndarray]] = {"item": _unit_box(*self._items)}
        if user_features:
            parts["user"] = _unit_box(user_features)
        super().__init__(spaces.Dict(parts), candidates, checks.number("noise", noise, at_least=0))
        self.theta = _hidden_weights(problem, (width,))

    def draw(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return self._problem(self.np_random.standard_normal(math.prod(self._items) + self._user_features))

    def _draw_many(self, steps: int) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
        width = math.prod(self._items) + self._user_features
        noise, normals = _normals(self.np_random, steps, width, noisy=self._noise > 0)
        return noise, *self._problem(normals)

    def _problem(self, normals: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        split = math.prod(self._items)
        item = _on_sphere(normals[..., :split].reshape(*normals.shape[:-1], *self._items))
        if not self._user_features:
            return {"item": item}, item @ self.theta
        user = _on_sphere(normals[..., split:])
        return {"item": item, "user": user}, cross_features(item, user) @ self.theta


class WheelBanditEnv(BanditEnv):
    """The wheel of Riquelme et al. 2018, which punishes too little exploration and is not linear.

    Contexts are uniform in the unit disc.

    Args:
        delta: The radius beyond which the arm of the context's quadrant pays `high`.
        safe: What arm 0 always pays.
        low: What arms 1 to 4 pay otherwise.
        high: The large reward.
        noise: The standard deviation of the noise.
        bias: Append a constant 1 to the context.

    Raises:
        ValueError: If an argument is out of range.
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
        contexts, expected = self._problem(self.np_random.random((1, 2)))
        return contexts[0], expected[0]

    def _draw_many(self, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        draws = _normal_and_two_uniforms(self.np_random, steps, self._noise > 0)
        return draws[:, :1], *self._problem(draws[:, 1:])

    def _problem(self, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        radius = np.sqrt(uniforms[:, 0])
        turn = uniforms[:, 1]
        contexts = np.ones((len(uniforms), self._width))
        contexts[:, 0] = radius * np.cos(2 * math.pi * turn)
        contexts[:, 1] = radius * np.sin(2 * math.pi * turn)
        pays_high = (radius > self._delta)[:, None] & (np.arange(-1, 4) == np.floor(4 * turn)[:, None])
        return contexts, np.where(pays_high, self._high, self._inside)


@compiled
def _normal_and_two_uniforms(rng: np.random.Generator, steps: int, noisy: bool) -> np.ndarray:
    """numpy cannot interleave two distributions in one call."""
    draws = np.zeros((steps, 3))
    for step in range(steps):
        if noisy:
            draws[step, 0] = rng.standard_normal()
        draws[step, 1] = rng.random()
        draws[step, 2] = rng.random()
    return draws


def _normals(
    rng: np.random.Generator, steps: int, width: int, *, noisy: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each step's noise, if there is any, and the numbers that are drawn after it."""
    draws = rng.standard_normal((steps, noisy + width))
    return draws[:, :-width], draws[:, -width:]


def _unit_box(*shape: int) -> spaces.Box:
    return spaces.Box(-1.0, 1.0, shape, np.float64)


def _on_sphere(points: np.ndarray) -> np.ndarray:
    return points / np.sqrt((points * points).sum(axis=-1, keepdims=True))


def _hidden_weights(problem: int, shape: tuple[int, ...]) -> np.ndarray:
    # The spawn key keeps θ apart from the contexts of a reset with the same seed.
    stream = np.random.SeedSequence(checks.whole_number("problem", problem, at_least=0), spawn_key=(1,))
    return np.random.default_rng(stream).standard_normal(shape)
