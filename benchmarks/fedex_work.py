"""The federations and the models on which manyarms, Flower and pfl are timed. It imports none of them."""

import math

import numpy as np
from torch import nn

CLASSES = 10
CLIENTS = 100
LR = 0.05
BATCH_SIZE = 10
INPUT_SHAPES = {"64-64-10": (64,), "784-200-10": (784,), "small CNN": (1, 8, 8)}


def clients(count: int, model: str) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Each has 25 to 75 rows to train on, and a quarter as many each to validate and to test on."""
    shape = INPUT_SHAPES[model]
    rng = np.random.default_rng(0)
    rule = rng.standard_normal((math.prod(shape), CLASSES))

    def rows(number: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.standard_normal((number, len(rule)), np.float32)
        return x.reshape(number, *shape), (x @ rule).argmax(axis=1)

    sizes = rng.integers(25, 76, count)
    return [{"train": rows(n), "validation": rows(n // 4), "test": rows(n // 4)} for n in sizes]


def client(client: int) -> tuple[np.ndarray, np.ndarray]:
    """One of any number, with 50 rows of 64 features."""
    x = np.random.default_rng(client).random((50, 64), np.float32)
    return x, x[:, :CLASSES].argmax(axis=1)


def network(model: str) -> nn.Module:
    if model == "small CNN":
        convolution = (nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(128, CLASSES))
    features, hidden, _ = map(int, model.split("-"))
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))
