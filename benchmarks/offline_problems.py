"""Environments, controllers and logs for the verdict's benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation

from benchmarks.offline_logs import balancing, joined, swinging
from experiments.offline_control import swing_up
from manyarms import Transitions
from manyarms.envs.sequential import Act, SequentialEnv
from manyarms.offline.environment import record
from manyarms_models.offline._transitions import episode_bounds

TORQUES = np.linspace(-2, 2, 5, dtype=np.float32)


class Offers(gymnasium.Env[Any, Any]):
    """One noisy decision on ten features, of which `signal` says how much two matter."""

    observation_space = spaces.Box(-np.inf, np.inf, (10,))
    action_space = spaces.Discrete(3)

    def __init__(self, signal: float) -> None:
        self.signal = signal

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=10).astype(np.float32)
        return self.x, {}

    def step(self, action: int) -> Any:
        mean = self.signal * (self.x[0], -self.x[0], self.x[1])[action]
        return self.x, mean + self.np_random.normal(), True, False, {}


class Stock(gymnasium.Env[Any, Any]):
    """Order 0 to 3 units a day against random demand, for 30 days. Stock that is left over costs money."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.units = int(self.np_random.integers(6))
        return np.float32([self.units]), {}

    def step(self, action: int) -> Any:
        held = min(10, self.units + action)
        sold = min(held, self.np_random.poisson(1.5))
        self.units = held - sold
        return np.float32([self.units]), 3 * sold - action - 0.4 * self.units, False, False, {}


class Loans(Offers):
    """A loan earns 1 if the features add up to more than 0, and otherwise loses 3."""

    action_space = spaces.Discrete(2)

    def step(self, action: int) -> Any:
        profit = (1 if self.x.sum() > 0 else -3) + 0.1 * self.np_random.normal()
        return self.x, action * profit, True, False, {}


class Debt(gymnasium.Env[Any, Any]):
    """Borrowing earns 1 at once. On the twentieth day, which ends the episode, each loan costs 2."""

    observation_space = spaces.Box(0, 20, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.day = 0
        self.loans = 0
        return np.zeros(2, np.float32), {}

    def step(self, action: int) -> Any:
        self.day += 1
        self.loans += action
        is_due = self.day == 20
        return np.float32([self.day, self.loans]), action - 2.0 * self.loans * is_due, is_due, False, {}


def cut_short(log: Transitions, share: float, seed: int) -> Transitions:
    """Cut that share of the episodes at a random step, as a logger that crashes does."""
    rng = np.random.default_rng(seed)
    lengths = np.diff(bounds := episode_bounds(log))
    limits = np.where(rng.random(len(lengths)) < share, rng.integers(1, lengths.max(), len(lengths)), lengths)
    left = np.repeat(bounds[:-1] + limits, lengths) - np.arange(len(log))
    return replace(log, timeouts=log.timeouts | ((left == 1) & ~log.terminals))[np.flatnonzero(left > 0)]


def five_torques() -> gymnasium.Env[Any, Any]:
    return TransformAction(gymnasium.make("Pendulum-v1"), lambda index: TORQUES[[index]], spaces.Discrete(5))


def distracted_cartpole() -> gymnasium.Env[Any, Any]:
    """With eight more features that are noise."""
    env = gymnasium.make("CartPole-v1")
    space = spaces.Box(-np.inf, np.inf, (12,))
    return TransformObservation(env, lambda seen: np.float32([*seen, *env.np_random.normal(size=8)]), space)


def nearest_torque(observations: np.ndarray) -> np.ndarray:
    return np.abs(swing_up(observations) - TORQUES).argmin(axis=1)


def crossing(observations: np.ndarray) -> np.ndarray:
    return np.array([0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0])[observations.argmax(axis=1)]


@dataclass(frozen=True)
class Problem:
    build: Callable[[], gymnasium.Env[Any, Any]]
    expert: Act
    logs: tuple[str, ...]
    step_limit: int | None = None
    episodes: int = 30
    """How many it takes to know a policy's mean return."""
    cut_share: float = 0.0
    """The share of the logged episodes that are cut short."""

    def env(self) -> SequentialEnv:
        return SequentialEnv.of("it", self.build, self.step_limit)

    def log(self, kind: str, seed: int, steps: int = 20_000) -> Transitions:
        """`random`; `expert`; `noisy`, the expert with 30% random steps; or `mixed`, of the first two."""
        if kind == "mixed":
            return joined(self.log("expert", seed, steps // 2), self.log("random", seed + 1, steps // 2))
        epsilon = {"random": 1.0, "noisy": 0.3, "expert": 0.0}[kind]
        return record(self.env(), steps, self.expert if epsilon < 1 else None, epsilon, seed)


def registered(name: str) -> Callable[[], gymnasium.Env[Any, Any]]:
    return lambda: gymnasium.make(name)


def offering(observations: np.ndarray) -> np.ndarray:
    return np.column_stack([observations[:, 0], -observations[:, 0], observations[:, 1]]).argmax(axis=1)


def borrowing(observations: np.ndarray) -> np.ndarray:
    return (observations[:, 0] % 4 > 0).astype(int)


ALL_LOGS = ("random", "mixed", "noisy", "expert")
PROBLEMS = {
    "CartPole": Problem(registered("CartPole-v1"), balancing, ALL_LOGS),
    "CartPole, 8 noise features": Problem(distracted_cartpole, lambda x: balancing(x[:, :4]), ("random",)),
    "Pendulum, five torques": Problem(five_torques, nearest_torque, ALL_LOGS),
    "Pendulum, continuous": Problem(registered("Pendulum-v1"), swing_up, ("random", "mixed", "expert")),
    "Acrobot": Problem(registered("Acrobot-v1"), swinging, ("mixed", "expert")),
    "MountainCar": Problem(registered("MountainCar-v0"), lambda x: 2 * (x[:, 1] >= 0), ("noisy",)),
    "FrozenLake": Problem(registered("FrozenLake-v1"), crossing, ("random", "noisy"), episodes=200),
    "Stock": Problem(Stock, lambda x: (3 - x[:, 0]).clip(0, 3).astype(int), ("random", "expert"), 30, 200),
    "Offers": Problem(lambda: Offers(0.5), offering, ("random", "noisy"), 1, 2000),
    "Offers, no signal": Problem(lambda: Offers(0), offering, ("random",), 1, 2000),
    "Loans, by a fixed rule": Problem(lambda: Loans(0), lambda x: (x.sum(1) > 0) * 1, ("expert",), 1, 2000),
    "CartPole, half cut": Problem(registered("CartPole-v1"), balancing, ("noisy",), cut_share=0.5),
    "Debt, half cut": Problem(Debt, borrowing, ("random",), 20, 2, cut_share=0.5),
    "Debt, nearly all cut": Problem(Debt, borrowing, ("random",), 20, 2, cut_share=0.98),
}
