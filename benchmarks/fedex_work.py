"""The federation and the model on which manyarms and Flower are timed. It imports neither."""

import numpy as np
from torch import nn

CLASSES = 10
LR = 0.05
BATCH_SIZE = 10


def clients(count: int, features: int) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Each has 25 to 75 rows to train on, and a quarter as many each to validate and to test on."""
    rng = np.random.default_rng(0)
    rule = rng.standard_normal((features, CLASSES))

    def rows(number: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.standard_normal((number, features), np.float32)
        return x, (x @ rule).argmax(axis=1)

    sizes = rng.integers(25, 76, count)
    return [{"train": rows(n), "validation": rows(n // 4), "test": rows(n // 4)} for n in sizes]


def network(features: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))
