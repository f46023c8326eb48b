"""The bundled bandit problems: synthetic ones, and a labelled table."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.bandits.linear import check_size
from manyarms_models.compiling import compiled
from manyarms_models.linear import cross_features
from manyarms_models.state import State

_MAX_CELLS = 2**24  # of one decision

_F = TypeVar("_F", bound=Callable[..., None])


class Rollout(NamedTuple):
    """Some steps of a bandit problem, with what every arm would earn.

    Attributes:
        observations: An array with a row for each step, or a dict of such arrays.
        rewards: Shaped (steps, arms).
        expected: The same without noise.
    """

    observations: Any
    rewards: np.ndarray
    expected: np.ndarray

    def outcomes(self, arms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards and the regrets of playing these arms."""
        steps = np.arange(len(arms))
        return self.rewards[steps, arms], self.expected.max(axis=1) - self.expected[steps, arms]


class BanditEnv(gymnasium.Env[Any, Any], ABC):
    """A Gymnasium bandit problem: each episode is one decision, and `step` reports its expected `regret`.

    A subclass implements `draw`.

    Args:
        observation_space: The space of what `draw` observes.
        arms: The number of actions.
        noise: The standard deviation of the normal noise on rewards.
    """

    action_space: gymnasium.spaces.Discrete

    def __init__(self, observation_space: gymnasium.Space[Any], arms: int, noise: float) -> None:
        self.observation_space = observation_space
        self.action_space = gymnasium.spaces.Discrete(arms)
        self._noise = noise
        self._observation: Any = None
        self._expected = np.zeros(arms)

    @abstractmethod
    def draw(self) -> tuple[Any, np.ndarray]:
        """Draw the next decision from `np_random`.

        Returns:
            The observation, and every arm's expected reward there.
        """

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._observation, self._expected = self.draw()
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        if not 0 <= action < len(self._expected):
            raise ValueError(f"Unknown arm {action!r}. The arms are 0 to {len(self._expected) - 1}.")
        expected = self._expected.tolist()
        reward = expected[action] + (self._noise * self.np_random.standard_normal() if self._noise else 0.0)
        return copy.copy(self._observation), reward, True, False, {"regret": max(expected) - expected[action]}

    def rollout(self, steps: int) -> Rollout:
        """Advance `steps` decisions at once, as calls of `step` and `reset` would, whatever the actions.

        Args:
            steps: How many decisions, from the current one on.

        Returns:
            Their observations and rewards.

        Raises:
            gymnasium.error.ResetNeeded: Before the first `reset`.
        """
        if self._observation is None:
            raise gymnasium.error.ResetNeeded("Call reset before rollout.")
        noise, drawn, drawn_expected = self._draw_many(steps)
        observations, self._observation = _shift(self._observation, drawn)
        expected, self._expected = _shift(self._expected, drawn_expected)
        return Rollout(observations, expected + self._noise * noise if self._noise else expected, expected)

    def _draw_many(self, steps: int) -> tuple[np.ndarray, Any, np.ndarray]:
        """Return each step's standard normal noise, (steps, 1), and the stacked results of `draw`."""
        draws = [(self.np_random.standard_normal(int(self._noise > 0)), *self.draw()) for _ in range(steps)]
        noise, observations, expected = zip(*draws, strict=True)
        space = self.observation_space
        return (
            np.array(noise),
            concatenate(space, observations, create_empty_array(space, steps)),
            np.array(expected),
        )

    def get_state(self) -> State:
        """Return the environment's current state.

        Returns:
            JSON values and numpy arrays, for `set_state`.
        """
        rng = self.np_random.bit_generator.state
        return {"rng": rng, "observation": self._observation, "expected": self._expected}

    def set_state(self, state: State) -> None:
        """Restore the environment to a saved state.

        Args:
            state: What `get_state` gave.
        """
        self.np_random.bit_generator.state = state["rng"]
        self._observation = state["observation"]
        self._expected = state["expected"]


def _shift(current: Any, drawn: Any) -> tuple[Any, Any]:
    """Put the current value before the drawn ones, and split off the last as the next current value."""
    if isinstance(drawn, dict):
        pairs = {key: _shift(current[key], drawn[key]) for key in drawn}
        return {key: pairs[key][0] for key in pairs}, {key: pairs[key][1] for key in pairs}
    return np.concatenate([current[None], drawn[:-1]]), drawn[-1].copy()


def _also_from_config(init: _F) -> _F:
    """Let a constructor also take its options as one mapping, which is how RLlib passes them."""

    @functools.wraps(init)
    def wrapper(self: BanditEnv, *args: Any, **options: Any) -> None:
        if len(args) == 1 and isinstance(args[0], Mapping):
            init(self, **{**args[0], **options})
        else:
            init(self, *args, **options)

    return cast(_F, wrapper)


class _GaussianEnv(BanditEnv):
    """A problem whose decisions are made from standard normal numbers, `_normals` of them for each."""

    _normals: int

    @abstractmethod
    def _problem(self, normals: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return the observation and the expected rewards of one decision, or of a batch."""

    def draw(self) -> tuple[Any, np.ndarray]:
        return self._problem(self.np_random.standard_normal(self._normals))

    def _draw_many(self, steps: int) -> tuple[np.ndarray, Any, np.ndarray]:
        noisy = int(self._noise > 0)
        draws = self.np_random.standard_normal((steps, noisy + self._normals))
        return draws[:, :noisy], *self._problem(draws[:, noisy:])


class LinearBanditEnv(_GaussianEnv):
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
        self._normals = features

    def _problem(self, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        context = _on_sphere(normals)
        return context, (self.theta @ context[..., None])[..., 0]


class ParametricBanditEnv(_GaussianEnv):
    """A linear bandit with new candidates x on the unit sphere for each decision, paying xᵀθ plus noise.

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
        checks.whole_number("candidates", candidates, at_least=1)
        checks.whole_number("features", features, at_least=1)
        self._items = candidates, features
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
        self._normals = candidates * features + user_features

    def _problem(self, normals: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        split = math.prod(self._items)
        item = _on_sphere(normals[..., :split].reshape(*normals.shape[:-1], *self._items))
        if not self._user_features:
            return {"item": item}, item @ self.theta
        user = _on_sphere(normals[..., split:])
        return {"item": item, "user": user}, cross_features(item, user) @ self.theta


class WheelBanditEnv(BanditEnv):
    """The wheel bandit (Riquelme et al. 2018), a nonlinear problem that punishes too little exploration.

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
    """Draw a normal and two uniforms for each step, interleaved, which no single numpy call can do."""
    draws = np.zeros((steps, 3))
    for step in range(steps):
        if noisy:
            draws[step, 0] = rng.standard_normal()
        draws[step, 1] = rng.random()
        draws[step, 2] = rng.random()
    return draws


def _unit_box(*shape: int) -> spaces.Box:
    return spaces.Box(-1.0, 1.0, shape, np.float64)


def _on_sphere(points: np.ndarray) -> np.ndarray:
    return points / np.sqrt((points * points).sum(axis=-1, keepdims=True))


def _hidden_weights(problem: int, shape: tuple[int, ...]) -> np.ndarray:
    # The spawn key keeps θ apart from the contexts of a reset with the same seed.
    stream = np.random.SeedSequence(checks.whole_number("problem", problem, at_least=0), spawn_key=(1,))
    return np.random.default_rng(stream).standard_normal(shape)


class TableBanditEnv(BanditEnv):
    """Each row is a context, and the arm that names its label pays 1. Rows are reshuffled for every pass.

    Args:
        contexts: A row of features for each example, used as given.
        labels: Each row's best arm, from 0.
        shard: `(i, n)` plays every nth row from the ith, so that n copies with one seed share each pass.

    Raises:
        ValueError: If a context is not finite, or a label is no whole number from 0.
    """

    def __init__(self, contexts: ArrayLike, labels: ArrayLike, *, shard: tuple[int, int] = (0, 1)) -> None:
        self._contexts = np.asarray(contexts, dtype=np.float64)
        self._labels = np.asarray(labels)
        if self._contexts.ndim != 2 or not self._contexts.size or not np.isfinite(self._contexts).all():
            raise ValueError("contexts must be a 2-D array of finite numbers.")
        whole = self._labels.dtype.kind in "iu" and self._labels.shape == (len(self._contexts),)
        if not whole or self._labels.min() < 0:
            raise ValueError("labels must hold a whole number, 0 or more, for each row of contexts.")
        bound = max(1.0, self._contexts.max(), -self._contexts.min())
        space = spaces.Box(-bound, bound, self._contexts.shape[1:], np.float64)
        super().__init__(space, int(self._labels.max()) + 1, noise=0.0)
        self._first, self._stride = shard
        self._shuffle_seed: int | None = None
        self._position = self._first
        self._order_of_pass: tuple[int, np.ndarray] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._shuffle_seed = None
            self._position = self._first
            self._order_of_pass = None
        return super().reset(seed=seed, options=options)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        _, contexts, expected = self._draw_many(1)
        return contexts[0], expected[0]

    def _draw_many(self, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = []
        left = steps
        while left:
            number, offset = divmod(self._position, len(self._labels))
            parts.append(self._order(number)[offset :: self._stride][:left])
            self._position += self._stride * len(parts[-1])
            left -= len(parts[-1])
        rows = np.concatenate(parts)
        expected = np.zeros((steps, len(self._expected)))
        expected[np.arange(steps), self._labels[rows]] = 1.0
        return np.zeros((steps, 1)), self._contexts.take(rows, axis=0), expected

    def _order(self, number: int) -> np.ndarray:
        """Return the order of the rows in the pass with this number."""
        if self._shuffle_seed is None:
            self._shuffle_seed = int(self.np_random.integers(2**63))
        if self._order_of_pass is None or self._order_of_pass[0] != number:
            order = np.random.default_rng([self._shuffle_seed, number]).permutation(len(self._labels))
            self._order_of_pass = number, order
        return self._order_of_pass[1]

    def get_state(self) -> State:
        return super().get_state() | {"shuffle_seed": self._shuffle_seed, "position": self._position}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._shuffle_seed = state["shuffle_seed"]
        self._position = state["position"]
        self._order_of_pass = None
