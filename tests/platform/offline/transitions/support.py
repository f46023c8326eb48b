import re

import numpy as np
import pytest
from hypothesis import strategies as st

from manyarms import InputError, read_transitions

EPISODES = st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4)


def make_log(episodes=((3, True), (2, False), (4, True)), features=2):
    """From each episode's length, and whether it reaches a terminal state."""
    rng = np.random.default_rng(len(episodes))
    seen = [rng.normal(size=(length + 1, features)).astype(np.float32) for length, _ in episodes]
    last = np.concatenate([np.arange(length) == length - 1 for length, _ in episodes])
    terminal = np.concatenate([[ending] * length for length, ending in episodes])
    return {
        "observations": np.concatenate([states[:-1] for states in seen]),
        "actions": rng.integers(3, size=len(last)),
        "rewards": rng.normal(size=len(last)).astype(np.float32),
        "next_observations": np.concatenate([states[1:] for states in seen]),
        "terminals": last & terminal,
        "timeouts": last & ~terminal,
    }


def without(log, *names):
    return {name: array for name, array in log.items() if name not in names}


def refused(source, message, **options):
    with pytest.raises(InputError, match=re.escape(message)):
        read_transitions(source, **options)


def endings(source, **options):
    log = read_transitions(source, **options)
    return np.flatnonzero(log.terminals).tolist(), np.flatnonzero(log.timeouts).tolist()
