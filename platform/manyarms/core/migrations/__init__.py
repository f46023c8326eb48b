"""Numbered migrations of the state file. No other code knows what an earlier version looked like.

A file is migrated in memory as it is read. It stays as it is on disk until it is next saved, which is atomic.
"""

import importlib

from manyarms_models.state import State

FORMAT = 2
"""The version that is written. Each version N after the first has a package `vN` here with an `upgrade`."""


def migrated(kind: str, state: State, version: int) -> State:
    """Bring a state of that format version up to `FORMAT`. `state` may be changed in place."""
    for later in range(version + 1, FORMAT + 1):
        state = importlib.import_module(f"{__name__}.v{later}").upgrade(kind, state)
    return state
