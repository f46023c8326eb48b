"""Making a log by playing an environment."""

from contextlib import closing

import numpy as np

from manyarms.data.transitions.checking import Fit, require_memory
from manyarms.data.transitions.reading import read_log
from manyarms.envs.sequential import Act, SequentialEnv, episode_seeds
from manyarms.errors import InputError, SettingError
from manyarms_models.offline import Transitions
from manyarms_models.seeding import seeded_globals

_STREAM = 2  # evaluations play the first two


def record(env: SequentialEnv, steps: int, act: Act | None, epsilon: float, seed: int) -> Transitions:
    """`steps` steps of `act`, with a share `epsilon` of them at random; or all at random, without one."""
    require_memory("data.record.steps", steps, env.features)
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(5,)))
    actions = rng.integers(env.actions, size=steps)
    at_random = rng.random(steps) < (epsilon if act else 1)
    observations, following = (np.empty((steps, env.features), np.float32) for _ in range(2))
    rewards = np.empty(steps, np.float32)
    terminals = np.empty(steps, bool)
    timeouts = np.empty(steps, bool)
    with closing(env.make()) as playing, seeded_globals(seed):
        observation, _ = playing.reset(seed=episode_seeds(seed, _STREAM, 1)[0])
        for step in range(steps):
            observations[step] = observation
            if act and not at_random[step]:
                actions[step] = _action(act, observations[step], env.actions)
            observation, reward, terminals[step], timeouts[step], _ = playing.step(int(actions[step]))
            if np.asarray(reward).size != 1:
                raise SettingError(
                    "data.record", f"{env.name} gives several rewards a step, and a log has one."
                )
            following[step] = observation
            rewards[step] = np.asarray(reward).item()
            if terminals[step] or timeouts[step]:
                observation, _ = playing.reset()
    try:
        return read_log(
            Transitions(observations, actions, rewards, following, terminals, timeouts), {}, None, Fit()
        )
    except InputError as error:
        raise SettingError("env", f"in what {env.name} gave, {error}") from None


def _action(act: Act, observation: np.ndarray, actions: int) -> int:
    chosen = np.asarray(act(observation[None].copy()))
    if chosen.size != 1 or chosen.dtype.kind not in "biu" or not 0 <= chosen.item() < actions:
        raise SettingError(
            "data.record.policy",
            f"for one observation it gave {chosen!r}; it must give an action from 0 to {actions - 1}.",
        )
    return chosen.item()
