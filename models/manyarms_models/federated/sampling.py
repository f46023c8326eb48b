"""Drawing many clients' configurations at once, in a process that does not hold the policy."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from manyarms_models.federated._base import Policy, choose, draw_generator


@dataclass(frozen=True)
class ArmSampler:
    """One round's probabilities for some clients. Each gets the arms that the policy's `sample` gives it."""

    clients: np.ndarray
    theta: list[np.ndarray]
    """One array a factor: (choices,), or a row for each of `clients`."""
    seed: int
    round_index: int
    stopped: bool

    @classmethod
    def of(cls, policy: Policy, clients: np.ndarray) -> Self:
        """For the policy's next round."""
        return cls(clients, _rows(policy.theta, clients), policy.seed, policy.rounds, policy.stopped)

    def __getitem__(self, places: np.ndarray | slice) -> Self:
        return replace(self, clients=self.clients[places], theta=_rows(self.theta, places))

    def draw(self) -> np.ndarray:
        """The arms, as (clients, factors)."""
        likeliest = [np.broadcast_to(theta.argmax(axis=-1), len(self.clients)) for theta in self.theta]
        arms = np.column_stack(likeliest)
        if self.stopped or all(theta.shape[-1] == 1 for theta in self.theta):
            return arms
        uniforms = np.empty(arms.shape)
        for row, client in zip(uniforms, self.clients.tolist(), strict=True):
            draw_generator(self.seed, self.round_index, (1, client)).random(out=row)
        for factor, theta in enumerate(self.theta):
            arms[:, factor] = choose(theta, uniforms[:, factor])
        return arms


def _rows(thetas: list[np.ndarray], rows: np.ndarray | slice) -> list[np.ndarray]:
    return [theta if theta.ndim == 1 else theta[rows] for theta in thetas]
