"""The global model, and the server's optimiser."""

import numpy as np

from manyarms.federated.settings import ServerSettings
from manyarms.federated.streams import Stream
from manyarms_models.state import State


class Server:
    """Steps by Δ, the clients' mean change, with the rate α ρ^⌊t / p⌋ in round t.

    `sgd` does v ← β v − Δ and x ← x − rate · v. The others are Algorithm 2 of Reddi et al. 2021:
    m ← β₁ m + (1 − β₁) Δ and x ← x + rate · m / (√v + τ), where v follows Δ² and begins at τ².

    Buffers, such as batch norm's variances, are plainly averaged: a longer step could make them negative.
    """

    def __init__(self, settings: ServerSettings, trainable: int, state: State) -> None:
        self._settings = settings
        self._trainable = trainable
        self.weights: np.ndarray = state["weights"]
        self._velocity: np.ndarray | float = state.get("velocity", 0.0)
        self._second_moment: np.ndarray | float = state.get("second_moment", settings.tau**2)

    def step(self, update: np.ndarray | None, round_index: int) -> None:
        """With no update, the model stays as it is."""
        if update is None:
            return
        settings = self._settings
        delta = update[: self._trainable]
        direction = self._sgd(delta) if settings.optimizer == "sgd" else self._adaptive(delta)
        rate = settings.lr * settings.decay ** (round_index // settings.decay_every)
        self.weights = self.weights + np.concatenate([rate * direction, update[self._trainable :]])

    def get_state(self) -> State:
        return {"weights": self.weights, "velocity": self._velocity, "second_moment": self._second_moment}

    def _sgd(self, delta: np.ndarray) -> np.ndarray:
        velocity = self._settings.momentum * self._velocity - delta
        self._velocity = velocity if self._settings.momentum else 0.0
        return -velocity

    def _adaptive(self, delta: np.ndarray) -> np.ndarray:
        settings = self._settings
        square = np.square(delta)
        previous = self._second_moment
        self._velocity = settings.beta1 * self._velocity + (1 - settings.beta1) * delta
        if settings.optimizer == "adagrad":
            self._second_moment = previous + square
        elif settings.optimizer == "yogi":
            self._second_moment = previous - (1 - settings.beta2) * square * np.sign(previous - square)
        else:
            self._second_moment = settings.beta2 * previous + (1 - settings.beta2) * square
        return self._velocity / (np.sqrt(self._second_moment) + settings.tau)


def broadcast_noise(deviation: float, seed: int, round_index: int, trainable: int, length: int) -> np.ndarray:
    """What is added to the weights that this round's clients receive. Buffers get none."""
    return np.pad(
        Stream.NOISE.rng(seed, round_index).normal(0, deviation, trainable), (0, length - trainable)
    )
