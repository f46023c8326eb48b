"""What a round asks of its clients, as arrays, so that the server does no work for each client."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from manyarms.federated.hyperparameters import Hyperparameters
from manyarms.federated.settings import FedExSettings
from manyarms_models.federated import SearchSpace
from manyarms_models.federated.sampling import ArmSampler

_CACHED_CONFIGS = 4096


@dataclass(frozen=True)
class Assignments:
    """A row for each client. It is one array, since each array of a call adds to the cost of sending it."""

    table: np.ndarray  # (clients, 3 + factors): the client, its steps, its batch size and its arms
    lr: float | None = None
    """Replaces every client's rate."""
    lr_factor: float = 1.0
    sampler: ArmSampler | None = None
    """If set, the arms are still to be drawn from it. Until then they are the likeliest, as an estimate."""

    @property
    def clients(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def steps(self) -> np.ndarray:
        return self.table[:, 1]

    @property
    def batch_sizes(self) -> np.ndarray:
        return self.table[:, 2]

    @property
    def arms(self) -> np.ndarray:
        return self.table[:, 3:]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, table=self.table[chosen], sampler=self.sampler and self.sampler[chosen])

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
        configs = map(self._config, map(tuple, arms.tolist()))
        lengths = [
            (config.local_steps(rows), min(config.batch_size, rows))
            for config, rows in zip(configs, self._training_rows[clients].tolist(), strict=True)
        ]
        return Assignments(np.column_stack([clients, np.array(lengths, np.int64).reshape(-1, 2), arms]))

    def undrawn(self, sampler: ArmSampler) -> Assignments:
        """Leave the draws for later, and estimate every client's steps from the likeliest configuration."""
        likeliest = tuple(int(np.atleast_2d(theta).mean(axis=0).argmax()) for theta in sampler.theta)
        config = self._config(likeliest)
        sizes, size_of_client = np.unique(self._training_rows[sampler.clients], return_inverse=True)
        plans = [
            (config.local_steps(rows), min(config.batch_size, rows), *likeliest) for rows in sizes.tolist()
        ]
        return Assignments(
            np.column_stack([sampler.clients, np.array(plans)[size_of_client]]), sampler=sampler
        )

    def drawn(self, assignments: Assignments) -> Assignments:
        """With the arms that were still to be drawn."""
        if assignments.sampler is None:
            return assignments
        drawn = self.assign(assignments.clients, assignments.sampler.draw())
        return drawn.with_rate(assignments.lr, assignments.lr_factor)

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
