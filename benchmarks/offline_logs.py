"""The logs on which the offline benchmarks run: the given files, or ones recorded in the same way."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.offline_control import swing_up
from manyarms import Transitions, read_transitions
from manyarms.envs.sequential import SequentialEnv
from manyarms.offline.environment import record

CARTPOLE = "CartPole-v1"
PENDULUM = "Pendulum-v1"


def environment(name: str) -> SequentialEnv:
    return SequentialEnv.load(name, Path.cwd())


def balancing(observations: np.ndarray) -> np.ndarray:
    return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)


def swinging(observations: np.ndarray) -> np.ndarray:
    return 2 * (observations[:, 5] > 0)


def half_expert(name: str, expert: Callable[[np.ndarray], np.ndarray], epsilon: float) -> Transitions:
    env = environment(name)
    return joined(*(record(env, 10_000, act, epsilon, seed) for seed, act in enumerate((expert, None))))


def joined(*logs: Transitions) -> Transitions:
    return Transitions(**{key: np.concatenate([vars(log)[key] for log in logs]) for key in vars(logs[0])})


def cartpole_logs(folder: Path | None) -> dict[str, Transitions]:
    if folder is not None:
        return {name: read_transitions(folder / f"cartpole_{name}.npz") for name in ("mixed", "random")}
    return {
        "mixed": half_expert(CARTPOLE, balancing, 0),
        "random": record(environment(CARTPOLE), 20_000, None, 0, seed=2),
    }


def pendulum_log(folder: Path | None) -> Transitions:
    if folder is not None:
        return read_transitions(folder / "pendulum_mixed.npz")
    env = environment(PENDULUM)
    return joined(record(env, 10_000, swing_up, 0.1, seed=0), record(env, 20_000, None, 0, seed=1))
