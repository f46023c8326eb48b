"""The global model, and the server's optimiser."""

import numpy as np

from manyarms.jobs.fedex.settings import ServerSettings
from manyarms.jobs.fedex.streams import Stream
from manyarms_models.state import State


class Server:
    """v ← β v + (x − x̄), then x ← x − α ρ^⌊t / p⌋ v, where x̄ is the mean of the clients' models.

    Buffers, such as batch norm's variances, are plainly averaged: a longer step could make them negative.
    """

    def __init__(self, settings: ServerSettings, seed: int, trainable: int, state: State) -> None:
        self._settings = settings
        self._seed = seed
        self._trainable = trainable
        self.weights: np.ndarray = state["weights"]
        self._velocity: np.ndarray | float = state.get("velocity", 0.0)
        self._noise: np.ndarray | float = 0.0

    def broadcast(self, round_index: int) -> np.ndarray:
        """The weights that this round's clients receive."""
        if not self._settings.noise:
            return self.weights
        self._noise = Stream.NOISE.rng(self._seed, round_index).normal(
            0, self._settings.noise, self._trainable
        )
        return self.weights + np.pad(self._noise, (0, len(self.weights) - self._trainable))

    def step(self, update: np.ndarray | None, round_index: int) -> None:
        """`update` is the clients' mean change to what they received. With none, the model stays as it is."""
        if update is None:
            return
        settings = self._settings
        trainable = self._trainable
        velocity = settings.momentum * self._velocity - (update[:trainable] + self._noise)
        rate = settings.lr * settings.decay ** (round_index // settings.decay_every)
        self.weights = self.weights + np.concatenate([-rate * velocity, update[trainable:]])
        self._velocity = velocity if settings.momentum else 0.0

    def get_state(self) -> State:
        return {"weights": self.weights, "velocity": self._velocity}
