"""The network that turns a client's code into its log-probabilities, and its optimiser.

It is a few small matrices, so numpy does its sums: the policy's actor then starts without torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax

Arrays = dict[str, np.ndarray]

CODE_WIDTH = 8
_TRUNK = {"trunk.0": (64, CODE_WIDTH), "trunk.1": (32, 64)}
_HIDDEN_WIDTH = 32
_WEIGHT_DECAY = 1e-5
_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


@dataclass
class Hypernetwork:
    """Two spectrally normalised layers with ReLU and no bias, and then one softmax head a factor."""

    weights: Arrays
    """`trunk.0`, `trunk.1`, and `head.J` and `bias.J` for each factor J."""
    left: Arrays
    right: Arrays
    """The estimates of each trunk layer's leading singular vectors."""

    @classmethod
    def random(cls, sizes: Sequence[int], rng: np.random.Generator) -> Self:
        def uniform(shape: tuple[int, ...], inputs: int) -> np.ndarray:
            return rng.uniform(-1, 1, shape) / math.sqrt(inputs)

        weights = {name: uniform(shape, shape[1]) for name, shape in _TRUNK.items()}
        for factor, size in enumerate(sizes):
            weights[f"head.{factor}"] = uniform((size, _HIDDEN_WIDTH), _HIDDEN_WIDTH)
            weights[f"bias.{factor}"] = uniform((size,), _HIDDEN_WIDTH)
        network = cls(weights, {name: _unit(rng.normal(size=shape[0])) for name, shape in _TRUNK.items()}, {})
        network.power_iteration()
        return network

    def power_iteration(self) -> None:
        for name in _TRUNK:
            self.right[name] = _unit(self.left[name] @ self.weights[name])
            self.left[name] = _unit(self.weights[name] @ self.right[name])

    def logits(self, codes: np.ndarray) -> list[np.ndarray]:
        """One (clients, choices) array a factor."""
        return self._heads(self._trunk(codes)[-1])

    def gradients(self, codes: np.ndarray, arms: np.ndarray, factors: np.ndarray) -> Arrays:
        """Of Σ factors[c, j] ln θⱼ(c)[arms[c, j]], over clients c and heads j."""
        layers = self._trunk(codes)
        gradients = {}
        upstream = np.zeros_like(layers[-1])
        for head, logits in enumerate(self._heads(layers[-1])):
            error = (np.eye(logits.shape[1])[arms[:, head]] - np.exp(logits)) * factors[:, head, None]
            gradients[f"head.{head}"] = error.T @ layers[-1]
            gradients[f"bias.{head}"] = error.sum(axis=0)
            upstream += error @ self.weights[f"head.{head}"]
        for depth, name in reversed(list(enumerate(_TRUNK))):
            error = upstream * (layers[depth + 1] > 0)
            norm = self._norm(name)
            normalised = self.weights[name] / norm
            gradient = error.T @ layers[depth]
            through_norm = (gradient * normalised).sum() * np.outer(self.left[name], self.right[name])
            gradients[name] = (gradient - through_norm) / norm
            upstream = error @ normalised
        return gradients

    def _norm(self, name: str) -> float:
        return float(self.left[name] @ self.weights[name] @ self.right[name]) or 1.0

    def _trunk(self, codes: np.ndarray) -> list[np.ndarray]:
        layers = [codes]
        for name in _TRUNK:
            layers.append(np.maximum(layers[-1] @ (self.weights[name].T / self._norm(name)), 0))
        return layers

    def _heads(self, hidden: np.ndarray) -> list[np.ndarray]:
        heads = range(sum(name.startswith("head") for name in self.weights))
        scores = (hidden @ self.weights[f"head.{j}"].T + self.weights[f"bias.{j}"] for j in heads)
        return [log_softmax(score, axis=1) for score in scores]


@dataclass
class Adam:
    """As torch defines it, with weight decay added to the gradient."""

    means: Arrays
    squares: Arrays
    steps: int = 0

    def step(self, weights: Arrays, gradients: Arrays, lr: float) -> None:
        self.steps += 1
        first, second = _BETAS
        for name, weight in weights.items():
            gradient = gradients[name] + _WEIGHT_DECAY * weight
            mean = self.means[name] = first * self.means.get(name, 0) + (1 - first) * gradient
            square = self.squares[name] = second * self.squares.get(name, 0) + (1 - second) * gradient**2
            spread = np.sqrt(square / (1 - second**self.steps)) + _EPSILON
            weights[name] = weight - lr * mean / (1 - first**self.steps) / spread


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
