"""Seeding the global generators that users' code draws from, and putting them back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

CPU = torch.device("cpu")


@contextmanager
def seeded_torch(seed: int, device: torch.device = CPU) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        seed_torch(seed, device)
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed % 2**63)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Python's, numpy's and torch's."""
    pythons, numpys = random.getstate(), get_bit_generator()
    random.seed(seed)
    set_bit_generator(np.random.MT19937(seed))
    try:
        with seeded_torch(seed):
            yield
    finally:
        random.setstate(pythons)
        set_bit_generator(numpys)
