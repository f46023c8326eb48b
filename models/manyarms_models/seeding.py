"""Seeding the global generators that users' code draws from, and putting them back afterwards."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from numpy.random import mtrand

CPU = torch.device("cpu")


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, numpy and torch."""
    random.seed(seed)
    mtrand.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed % 2**63)


def state_of_globals() -> object:
    """Return a value that changes whenever one of the global generators is drawn from."""
    return random.getstate(), repr(mtrand.get_state(legacy=False)), torch.get_rng_state().tolist()


@contextmanager
def seeded_globals(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators within the block, and put them back as they were afterwards."""
    pythons = random.getstate()
    numpys = mtrand.get_bit_generator()
    numpys_state = mtrand.get_state(legacy=False)
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_globals(seed, device)
            yield
    finally:
        random.setstate(pythons)
        mtrand.set_bit_generator(numpys)
        mtrand.set_state(numpys_state)
