"""Working out where episodes end, and how, from whichever columns a log has."""

import warnings

import numpy as np
import pandas as pd

from manyarms.data.transitions.checking import Arrays
from manyarms.data.transitions.pieces import FLAGS
from manyarms.experiment.errors import InputError
from manyarms_models.offline import Transitions, bounds_of

_ROWS_AT_ONCE = 2**14
_FEWEST_SUSPICIOUS_ENDINGS = 3


def as_transitions(arrays: Arrays, where: str, step_limit: int | None, one_step: bool) -> Transitions:
    """Every row becomes a transition. With `one_step`, a log that marks no endings ends at every row."""
    rows = len(arrays["actions"])
    if "episode" in arrays:
        cut = _gather_episodes(arrays)
    elif any(flag in arrays for flag in FLAGS):
        cut = np.zeros(rows, bool)
    elif one_step:
        cut = arrays["terminals"] = np.ones(rows, bool)
    else:
        raise InputError(
            f"{where}: nothing says where its episodes end. Add terminals and timeouts, or dones, or "
            "episode. If every decision stands alone, terminals is true in every row."
        )
    terminals, ends = _endings(arrays, cut, where, step_limit)
    following = arrays.get("next_observations")
    return Transitions(
        observations=arrays["observations"],
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        next_observations=_successors(arrays["observations"], ends) if following is None else following,
        terminals=terminals,
        timeouts=ends & ~terminals,
    )


def _gather_episodes(arrays: Arrays) -> np.ndarray:
    """Bring each episode's rows together and in order, and give the rows after which another begins."""
    episodes, steps = pd.factorize(arrays.pop("episode"))[0], arrays.pop("step", None)
    order = None if (np.diff(episodes) >= 0).all() else np.argsort(episodes, kind="stable")
    if steps is not None and (order is not None or ((np.diff(steps) <= 0) & (np.diff(episodes) == 0)).any()):
        by_step = np.lexsort((steps, episodes))
        # Steps that repeat mean that a name was used again, as by two files that both count from 0.
        if not ((np.diff(steps[by_step]) == 0) & (np.diff(episodes[by_step]) == 0)).any():
            order = by_step
    if order is not None:
        episodes, steps = episodes[order], None if steps is None else steps[order]
        for role in arrays:
            arrays[role] = arrays[role][order]
    restarts = False if steps is None else np.diff(steps) <= 0
    return np.append((np.diff(episodes) != 0) | restarts, True)


def _endings(
    arrays: Arrays, cut: np.ndarray, where: str, step_limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The terminal rows, and all the rows that end an episode."""
    ends = np.logical_or.reduce([cut, *(arrays[flag] for flag in FLAGS if flag in arrays)])
    ends[-1] = True
    if "terminals" in arrays:
        if "timeouts" not in arrays and "dones" not in arrays and not cut.any():
            ends |= _unmarked_ends(arrays, ends, step_limit)
        return arrays["terminals"], ends
    if "dones" not in arrays:
        warnings.warn(
            f"{where} has neither terminals nor dones, so every episode counts as timed out.", stacklevel=1
        )
        return np.zeros_like(ends), ends
    if "timeouts" in arrays:
        return arrays["dones"] & ~arrays["timeouts"], ends
    return _terminals_among(arrays["dones"], ends, where, step_limit), ends


def _unmarked_ends(arrays: Arrays, ends: np.ndarray, step_limit: int | None) -> np.ndarray:
    """The time-outs of a log that marks only terminals: where its observations jump, or else at the limit."""
    found = np.zeros_like(ends)
    if "next_observations" in arrays:
        expected, actual = arrays["next_observations"][:-1], arrays["observations"][1:]
        for start in range(0, len(actual), _ROWS_AT_ONCE):
            block = slice(start, start + _ROWS_AT_ONCE)
            found[:-1][block] = ~np.isclose(expected[block], actual[block], rtol=1e-4, atol=1e-6).all(axis=1)
    elif step_limit:
        bounds = bounds_of(ends)
        for long in np.flatnonzero(np.diff(bounds) > step_limit):
            found[bounds[long] + step_limit - 1 : bounds[long + 1] : step_limit] = True
    return found


def _terminals_among(dones: np.ndarray, ends: np.ndarray, where: str, step_limit: int | None) -> np.ndarray:
    """An episode that is done at the step limit has timed out."""
    bounds = bounds_of(ends)
    lengths, lasts = np.diff(bounds), bounds[1:] - 1
    longest = int(lengths.max())
    if step_limit and longest > step_limit:
        raise InputError(
            f"{where}: the episode that ends in transition {lasts[lengths.argmax()]} has {longest:,} steps, "
            f"over the limit of {step_limit:,} that would tell its time-outs from its terminals. "
            "Set max_episode_steps to the limit under which it was logged."
        )
    alike = int((dones[lasts] & (lengths == longest)).sum())
    if 1 < longest != step_limit and alike >= _FEWEST_SUSPICIOUS_ENDINGS:
        warnings.warn(
            f"{where} has only dones, and {alike:,} episodes end after exactly {longest:,} steps. They "
            f"count as terminal. If they timed out, set the log's max_episode_steps to {longest}.",
            stacklevel=1,
        )
    terminals = dones.copy()
    terminals[lasts[lengths == step_limit]] = False
    return terminals


def _successors(observations: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Nothing shows what followed an episode's last step, so that step's own observation stands in."""
    following = np.empty_like(observations)
    following[:-1] = observations[1:]
    np.copyto(following, observations, where=ends[:, None])
    return following
