"""Making a log by playing an environment."""

from contextlib import closing

import numpy as np

from manyarms.envs.sequential import Act, SequentialEnv, episode_seeds
from manyarms.errors import InputError, SettingError
from manyarms.offline.transitions.checking import require_memory
from manyarms.offline.transitions.pieces import Fit
from manyarms.offline.transitions.reading import read_log
from manyarms_models.offline import Transitions
from manyarms_models.seeding import seeded_globals
from manyarms_models.spaces import ActionSpace, Bounds, checked_actions

_STREAM = 2  # evaluations play the first two


def record(env: SequentialEnv, steps: int, act: Act | None, epsilon: float, seed: int) -> Transitions:
    """Play `act` for `steps` steps, a share `epsilon` of them at random. Without `act`, all are random."""
    space = env.actions
    continuous = isinstance(space, Bounds)
    require_memory(
        "data.record.steps", steps, env.features + (len(space.low) if isinstance(space, Bounds) else 0)
    )
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(5,)))
    actions = _random_actions(space, steps, rng, needed=act is None or epsilon > 0)
    at_random = rng.random(steps) < (epsilon if act else 1)
    observations, following = (np.empty((steps, env.features), np.float32) for _ in range(2))
    rewards = np.empty(steps, np.float32)
    terminals = np.empty(steps, bool)
    timeouts = np.empty(steps, bool)
    with closing(env.make()) as instance, seeded_globals(seed):
        observation, _ = instance.reset(seed=episode_seeds(seed, _STREAM, 1)[0])
        for step in range(steps):
            observations[step] = observation
            if act and not at_random[step]:
                actions[step] = _action(act, observations[step], space)
            action = actions[step].copy() if continuous else int(actions[step])
            observation, reward, terminals[step], timeouts[step], _ = instance.step(action)
            if np.asarray(reward).size != 1:
                raise SettingError(
                    "data.record", f"{env.name} gives several rewards a step, and a log has one."
                )
            following[step] = observation
            rewards[step] = np.asarray(reward).item()
            if terminals[step] or timeouts[step]:
                observation, _ = instance.reset()
    try:
        return read_log(
            Transitions(observations, actions, rewards, following, terminals, timeouts), {}, None, Fit()
        )
    except InputError as error:
        raise SettingError("env", f"in what {env.name} gave, {error}") from None


def _random_actions(space: ActionSpace, steps: int, rng: np.random.Generator, *, needed: bool) -> np.ndarray:
    if not isinstance(space, Bounds):
        return rng.integers(space, size=steps)
    if not needed:
        return np.zeros((steps, len(space.low)), np.float32)
    if not np.isfinite(space).all():
        raise SettingError("data.record", "unbounded actions cannot be drawn. Give a policy, and no epsilon.")
    return rng.uniform(*space, (steps, len(space.low))).astype(np.float32)


def _action(act: Act, observation: np.ndarray, space: ActionSpace) -> np.ndarray:
    chosen = np.asarray(act(observation[None].copy()))
    try:
        return checked_actions(chosen.reshape((1, -1) if isinstance(space, Bounds) else -1), 1, space)[0]
    except ValueError as error:
        raise SettingError("data.record.policy", str(error)) from None
