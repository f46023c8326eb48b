"""Find the rows of a log that a saved policy was trained on. Scoring those would overestimate it."""

import zlib
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from manyarms.bandits.logs.log import Batch, Fields, Log
from manyarms_models.bandits.base import Policy

if TYPE_CHECKING:
    from manyarms.bandits.evaluate.scan import LogSummary

_WINDOW = 64
_LANDMARKS_PER_BATCH = 16
_MAX_LANDMARKS = 256
_BASE = 0x9E3779B97F4A7C15


def landmarks_of(batch: Batch) -> list[tuple[int, int]]:
    """Pick some windows of 64 consecutive rows ("landmarks"), and return each one's first row and hash.

    A policy that is fitted from the log stores its landmarks in `trained_on`. They identify its training rows
    even after the log has grown, lost its oldest rows, or changed its format.
    """
    if len(batch) < _WINDOW:
        return []
    rows = np.unique(np.linspace(0, len(batch) - _WINDOW, _LANDMARKS_PER_BATCH).astype(int))
    hashes = _row_hashes(batch, rows[:, None] + np.arange(_WINDOW)) @ _powers(_BASE, _WINDOW)
    return list(zip(rows.tolist(), hashes.tolist(), strict=True))


def thinned(landmarks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return landmarks[::-1][:: len(landmarks) // _MAX_LANDMARKS + 1]


def rows_trained_on(policy: Policy, log: Log, summary: "LogSummary", fields: Fields) -> int:
    """Estimate how many rows at the start of the log must be skipped to avoid the policy's training data."""
    if not policy.learnt:
        return 0
    outcomes = Fields(by_place=fields.by_place)
    ends = (
        _end_by_landmarks(policy, summary, outcomes)
        or _end_by_descent(policy, getattr(log, "bandit", None), summary.rows)
        or _end_by_counts(policy, summary, outcomes)
    )
    return min(ends, summary.rows)


def _end_by_landmarks(policy: Policy, summary: "LogSummary", fields: Fields) -> int:
    """Find where the policy's training rows end in the log, by matching hashes of short runs of rows.

    A match needs two landmarks that each occur once in the log and are shifted by the same number of rows.
    """
    if not policy.trained_on:
        return 0
    known = {hashed: row for row, hashed in policy.trained_on["landmarks"]}
    wanted = np.array(list(known), np.uint64)
    counts = Counter[int]()
    shifts: dict[int, int] = {}
    for piece in summary.pieces:
        for start, batch in piece.batches(fields, piece.start, piece.stop):
            hashes = _window_hashes(batch)
            rows = np.flatnonzero(pd.Index(hashes).isin(wanted))
            counts.update(found := hashes[rows].tolist())
            shifts |= {
                hashed: start + row - known[hashed] for hashed, row in zip(found, rows.tolist(), strict=True)
            }
    votes = Counter(shift for hashed, shift in shifts.items() if counts[hashed] == 1)
    return max((shift + policy.trained_on["rows"] for shift, count in votes.items() if count > 1), default=0)


def _end_by_descent(policy: Policy, running: Policy | None, rows: int) -> int:
    """Find where the training rows end, if the policy is an earlier snapshot of the store's bandit."""
    if running is None or policy.learnt > max(running.learnt, rows):
        return 0
    streams = [each.rng.bit_generator.state["state"]["inc"] for each in (policy, running)]
    settings = [each.arguments() | {"arms": None} for each in (policy, running)]
    if streams[0] != streams[1] or settings[0] != settings[1]:
        return 0
    return max(0, policy.learnt - max(0, running.learnt - rows))


def _end_by_counts(policy: Policy, summary: "LogSummary", fields: Fields) -> int:
    """Find where the training rows end, if the policy's count for each arm matches the log's start."""
    if (arms := policy.candidates) is None or not hasattr(policy, "pulls"):
        return policy.learnt * (policy.learnt == summary.rows)
    left = Counter(
        {summary.places.get(str(arm["id"])): n for arm, n in zip(arms, policy.pulls.tolist(), strict=True)}
    )
    end = int(left.total())
    if (
        end > summary.rows
        or left[None]
        or any(left[place] > count for place, count in enumerate(summary.shown))
    ):
        return 0
    for piece in summary.pieces:
        for start, batch in piece.batches(fields, 0, end):
            counts = np.bincount(batch.arms[: end - start], minlength=len(batch.names))
            for name, count in zip(batch.names, counts.tolist(), strict=True):
                left[summary.places.get(str(name))] -= count
    return 0 if any(left.values()) else end


def _row_hashes(batch: Batch, rows: np.ndarray | slice) -> np.ndarray:
    """Hash each row's arm, reward and propensity, as float32 so that a format's rounding does not matter."""
    names = np.array(
        [zlib.crc32(str(name).removesuffix(".0").encode(errors="replace")) for name in batch.names], np.uint64
    )
    rewards, propensities = (
        (values[rows] + 0.0).astype(np.float32).view(np.uint32).astype(np.uint64)
        for values in (batch.rewards, batch.propensities)
    )
    mixed = ((rewards << np.uint64(32)) + propensities) * np.uint64(_BASE) + names[batch.arms[rows]]
    return pd.util.hash_array(mixed.ravel()).reshape(mixed.shape)


def _window_hashes(batch: Batch) -> np.ndarray:
    """Return the polynomial hash of the 64 rows from each row on, in arithmetic modulo 2⁶⁴."""
    sums = np.append(np.uint64(0), np.cumsum(_row_hashes(batch, slice(None)) * _powers(_BASE, len(batch))))
    windows = sums[_WINDOW:] - sums[:-_WINDOW]
    return windows * _powers(pow(_BASE, -1, 2**64), len(windows))


def _powers(base: int, count: int) -> np.ndarray:
    return np.append(np.uint64(1), np.full(count, base, np.uint64)).cumprod()[:count]
