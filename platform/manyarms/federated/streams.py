"""Random streams. Each depends only on the seed and its purpose, so any process can reproduce it."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What a stream is for."""

    # Do not renumber these: resuming a stored run depends on them.
    SPLIT = 0
    COHORT = 1
    TRAINING = 2
    UNSEEN = 3
    NOISE = 4
    SPEED = 5
    ABSENCE = 6
    FINE_TUNING = 7
    NEIGHBOURS = 8
    ARMS = 9
    RANGE_TEST = 10

    def rng(self, seed: int, *key: int) -> np.random.Generator:
        """Return the generator for this purpose and key, such as a round and a client."""
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(self), *key)))
