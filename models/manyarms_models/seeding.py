"""Seeding the global generators that users' code draws from, and putting them back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

CPU = torch.device("cpu")


def seed_globals(seed: int, device: torch.device) -> None:
    """Python's, numpy's and torch's."""
    random.seed(seed)
    set_bit_generator(np.random.PCG64(seed))
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed % 2**63)


@contextmanager
def seeded_globals(seed: int, device: torch.device = CPU) -> Iterator[None]:
    pythons = random.getstate()
    numpys = get_bit_generator()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_globals(seed, device)
            yield
    finally:
        random.setstate(pythons)
        set_bit_generator(numpys)
