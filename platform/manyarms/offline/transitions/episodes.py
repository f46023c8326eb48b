"""Working out where episodes end, and how, from whichever columns a log has."""

import warnings

import numpy as np
import pandas as pd

from manyarms.errors import InputError
from manyarms.offline.transitions.checking import Arrays
from manyarms.offline.transitions.pieces import FLAGS
from manyarms_models.offline import Transitions, bounds_of

_CHUNK_VALUES = 2**17
_MIN_SUSPICIOUS_ENDINGS = 3


def as_transitions(
    arrays: Arrays, where: str, step_limit: int | None, one_step: bool, file_starts: np.ndarray | None
) -> Transitions:
    """Turn every row into a transition.

    With `one_step`, a log without end flags ends an episode at every row. `file_starts` has the first row of
    each file after the first. If it is `None`, no truncation is inferred from file ends or a hidden step
    limit.
    """
    rows = len(arrays["actions"])
    one_step = one_step or step_limit == 1
    if "episode" in arrays:
        cut = _gather_episodes(arrays, where)
    elif any(flag in arrays for flag in FLAGS) or one_step:
        cut = np.zeros(rows, bool)
    else:
        raise InputError(
            f"{where}: nothing says where its episodes end. Add terminals and timeouts, or dones, or "
            "episode. If every decision stands alone, set max_episode_steps to 1."
        )
    if one_step and not any(flag in arrays for flag in FLAGS):
        arrays["terminals"] = np.ones(rows, bool)
    cut |= step_limit == 1
    terminals, ends = _endings(arrays, cut, where, None if one_step else step_limit, file_starts)
    following = arrays.get("next_observations")
    return Transitions(
        observations=arrays["observations"],
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        next_observations=_successors(arrays["observations"], ends) if following is None else following,
        terminals=terminals,
        timeouts=ends & ~terminals,
    )


def _gather_episodes(arrays: Arrays, where: str) -> np.ndarray:
    """Sort the rows into episodes in place, and mark each row whose successor is not the next row."""
    if not _in_order(arrays["episode"], arrays.get("step")):
        order = _order(pd.factorize(arrays["episode"])[0], arrays.get("step"))
        for role in arrays:
            arrays[role] = arrays[role][order]
    cut = _changes(arrays.pop("episode"))
    infers_next = "next_observations" not in arrays
    if "step" in arrays:
        cut[:-1] |= _broken_counts(arrays["step"], ~cut[:-1], where, infers_next=infers_next)
    elif infers_next and (flags := [arrays[flag] for flag in FLAGS if flag in arrays]):
        _require_ordered(np.logical_or.reduce(flags), cut, where)
    return cut


def _changes(names: np.ndarray) -> np.ndarray:
    """Mark the last row of each run of equal names."""
    return np.append(names[1:] != names[:-1], True)


def _in_order(names: np.ndarray, steps: np.ndarray | None) -> bool:
    """Tell whether the rows are sorted already, which takes far less memory than sorting them."""
    lasts = _changes(names)
    rising = steps is None or bool(((steps[1:] > steps[:-1]) | lasts[:-1]).all())
    return rising and len(pd.unique(names[lasts])) == lasts.sum()


def _order(episodes: np.ndarray, steps: np.ndarray | None) -> np.ndarray:
    if steps is not None:
        by_step = np.lexsort((steps, episodes))
        # Repeated steps mean that an episode id was reused, as when two files both count episodes from 0.
        if (_changes(steps[by_step]) | _changes(episodes[by_step])).all():
            return by_step
    return np.argsort(episodes, kind="stable")


def _require_ordered(flagged: np.ndarray, cut: np.ndarray, where: str) -> None:
    """Refuse a log that seems shuffled: most episodes have their only end flag before their last row."""
    once = np.diff(np.searchsorted(np.flatnonzero(flagged), bounds_of(cut))) == 1
    if 2 * (once & ~flagged[cut]).sum() > len(once):
        raise InputError(
            f"{where}: most episodes go on after the row that ends them, so the rows seem out of order. "
            "Sort them, or add step or next_observations."
        )


def _broken_counts(steps: np.ndarray, within: np.ndarray, where: str, *, infers_next: bool) -> np.ndarray:
    """Mark where the step count starts again or, if next observations are inferred, skips steps."""
    restarts = within & (steps[1:] <= steps[:-1])
    if not infers_next:
        return restarts
    for row in np.flatnonzero(restarts & (steps[1:] > steps.min()))[:1]:
        raise InputError(
            f"{where}: an episode has some step twice, and goes from step {steps[row]} to {steps[row + 1]}. "
            "Remove repeated rows, and give each episode a name of its own."
        )
    strides = np.diff(steps)
    counted = 2 * (within & (strides == 1)).sum() > within.sum()  # otherwise the steps are timestamps
    return restarts | (counted & (strides > 1))


def _endings(
    arrays: Arrays, cut: np.ndarray, where: str, step_limit: int | None, file_starts: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Mark the terminal rows, and all the rows that end an episode."""
    ends = np.logical_or.reduce([cut, *(arrays[flag] for flag in FLAGS if flag in arrays)])
    ends[-1] = True
    infer_cuts = file_starts is not None
    if file_starts is not None and not cut.any():
        ends[_restarts(arrays, ends, file_starts) - 1] = True
    if "next_observations" in arrays:
        jumps = _jumps(arrays, ends, where)
        is_shuffled = infer_cuts and 2 * jumps.sum() > (~ends).sum()
        if ("timeouts" not in arrays or is_shuffled) and not cut.any():
            ends |= jumps
    elif step_limit and "timeouts" not in arrays and "dones" not in arrays and not cut.any():
        ends |= _at_the_limit(ends, step_limit)
    if "terminals" in arrays:
        return arrays["terminals"], ends
    if "dones" not in arrays:
        warnings.warn(
            f"{where} has neither terminals nor dones, so every episode counts as timed out.", stacklevel=1
        )
        return np.zeros_like(ends), ends
    if "timeouts" in arrays:
        return arrays["dones"] & ~arrays["timeouts"], ends
    return _terminals_among(arrays["dones"], arrays.get("step"), ends, where, step_limit, infer_cuts), ends


def _restarts(arrays: Arrays, ends: np.ndarray, file_starts: np.ndarray) -> np.ndarray:
    """Return the first row of each file that starts a new episode although the last had not ended."""
    rows = file_starts[~ends[file_starts - 1]]
    observations = arrays["observations"]
    if "next_observations" in arrays:
        return rows[~_same(arrays["next_observations"][rows - 1], observations[rows])]
    if not len(rows):
        return rows
    # Without next observations, infer a restart if the files begin near episodes' initial observations more
    # often than chance would explain.
    known = observations[bounds_of(ends)[:-1]]
    reach = np.ptp(known, axis=0) * (0.5 + 2 / len(known))
    middle = (known.min(axis=0) + known.max(axis=0)) / 2
    sample = observations[np.random.default_rng(0).integers(len(observations), size=1000)]
    usual, first = ((np.abs(each - middle) <= reach).all(axis=1) for each in (sample, observations[rows]))
    return rows[first] if first.mean() > 0.75 and usual.mean() ** first.sum() < 0.06 else rows[:0]


def _same(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return np.isclose(expected, actual, rtol=1e-4, atol=1e-6).all(axis=1)


def _jumps(arrays: Arrays, ends: np.ndarray, where: str) -> np.ndarray:
    """Mark the rows that end no episode, but whose next observation is not the next row's observation."""
    found = np.zeros_like(ends)
    expected = arrays["next_observations"][:-1]
    actual = arrays["observations"][1:]
    size = max(1, _CHUNK_VALUES // actual.shape[1])
    for start in range(0, len(actual), size):
        block = slice(start, start + size)
        if not np.array_equal(expected[block], actual[block]):
            found[:-1][block] = ~_same(expected[block], actual[block])
    found &= ~ends
    if 2 * found.sum() > (~ends).sum():
        warnings.warn(
            f"{where}: most rows do not lead to the next, so they are shuffled or interleaved. Training "
            "needs no order, but the log's own return, evaluation with no env, and telling dones apart do. "
            "Add episode and step.",
            stacklevel=1,
        )
    return found


def _at_the_limit(ends: np.ndarray, step_limit: int) -> np.ndarray:
    """Mark the rows at which an episode with no flag reaches the step limit."""
    found = np.zeros_like(ends)
    bounds = bounds_of(ends)
    for long in np.flatnonzero(np.diff(bounds) > step_limit):
        found[bounds[long] + step_limit - 1 : bounds[long + 1] : step_limit] = True
    return found


def _terminals_among(
    dones: np.ndarray,
    steps: np.ndarray | None,
    ends: np.ndarray,
    where: str,
    step_limit: int | None,
    infer_cuts: bool,
) -> np.ndarray:
    """Mark the `dones` that are terminal. An episode that is done at the step limit has timed out."""
    bounds = bounds_of(ends)
    lengths = np.diff(bounds)
    lasts = bounds[1:] - 1
    # Step numbers give the true lengths even if an episode's first rows are missing.
    if steps is not None and np.ptp(steps) + 1 == step_limit:
        lengths = steps[lasts] - steps.min() + 1
    longest = int(lengths.max())
    if step_limit and longest > step_limit:
        raise InputError(
            f"{where}: the episode that ends in transition {lasts[lengths.argmax()]} has {longest:,} steps, "
            f"over the limit of {step_limit:,} that would tell its time-outs from its terminals. "
            "Set max_episode_steps to the limit under which it was logged."
        )
    alike = int((dones[lasts] & (lengths == longest)).sum())
    shorter = lengths[dones[lasts] & (lengths < longest)]
    # Many episodes of exactly the greatest length indicate a step limit.
    is_pile = longest > 1 and alike >= max(
        _MIN_SUSPICIOUS_ENDINGS, 0.02 * len(lengths), (shorter == longest - 1).sum() + 1
    )
    if infer_cuts and is_pile and (step_limit or len(shorter)):
        step_limit = longest
    terminals = dones.copy()
    terminals[lasts[lengths == step_limit]] = False
    return terminals


def _successors(observations: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Infer next observations. An episode's last step has none, so it keeps its own observation."""
    following = np.empty_like(observations)
    following[:-1] = observations[1:]
    np.copyto(following, observations, where=ends[:, None])
    return following
