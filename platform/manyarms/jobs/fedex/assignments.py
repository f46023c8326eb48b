"""What a round asks of its clients, as arrays, so that the server does no work for each client."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from manyarms.jobs.fedex.hyperparameters import Hyperparameters
from manyarms.jobs.fedex.settings import FedExSettings
from manyarms_models.fedex import SearchSpace

_CACHED_CONFIGS = 4096


@dataclass(frozen=True)
class Assignments:
    """An entry for each client."""

    clients: np.ndarray
    arms: np.ndarray  # (clients, factors)
    steps: np.ndarray
    batch_sizes: np.ndarray
    lr: float | None = None
    """Replaces every client's rate."""
    lr_factor: float = 1.0

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """All of their clients, in order."""
        columns = zip(
            *((each.clients, each.arms, each.steps, each.batch_sizes) for each in parts), strict=True
        )
        clients, arms, steps, batch_sizes = map(np.concatenate, columns)
        return cls(clients, arms, steps, batch_sizes)

    def __len__(self) -> int:
        return len(self.clients)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(
            self,
            clients=self.clients[chosen],
            arms=self.arms[chosen],
            steps=self.steps[chosen],
            batch_sizes=self.batch_sizes[chosen],
        )

    def with_rate(self, lr: float | None = None, factor: float = 1.0) -> Self:
        """With each client's rate replaced by `lr`, or scaled by `factor`."""
        return replace(self, lr=lr, lr_factor=factor)


class Planner:
    """Turns arms into hyperparameters. The server and every worker have one.

    Args:
        settings: They give the space, and what it leaves alone.
        training_rows: How many each client has.
    """

    def __init__(self, settings: FedExSettings, training_rows: np.ndarray) -> None:
        space = SearchSpace(settings.search_space)
        defaults = settings.client_defaults
        self._training_rows = training_rows
        self._config = lru_cache(_CACHED_CONFIGS)(lambda arms: defaults.varied(space.config(arms)))

    def assign(self, clients: np.ndarray, arms: np.ndarray) -> Assignments:
        """Work out how long each client will train with its arms."""
        pairs = list(
            zip(
                map(self._config, map(tuple, arms.tolist())),
                self._training_rows[clients].tolist(),
                strict=True,
            )
        )
        steps = [config.local_steps(rows) for config, rows in pairs]
        batch_sizes = [min(config.batch_size, rows) for config, rows in pairs]
        return Assignments(clients, arms, np.array(steps, np.int64), np.array(batch_sizes, np.int64))

    def hyperparameters(self, assignments: Assignments) -> list[Hyperparameters]:
        """Each client's."""
        chosen = list(map(tuple, assignments.arms.tolist()))
        configs = {arms: self._config(arms) for arms in set(chosen)}
        lr = assignments.lr
        if lr is not None or assignments.lr_factor != 1:
            configs = {
                arms: each.model_copy(update={"lr": assignments.lr_factor * (each.lr if lr is None else lr)})
                for arms, each in configs.items()
            }
        return [configs[arms] for arms in chosen]
