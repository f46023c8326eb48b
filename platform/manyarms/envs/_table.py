"""A labelled table played as a bandit."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from manyarms.envs._base import BanditEnv
from manyarms_models.state import State


class TableBanditEnv(BanditEnv):
    """Each row is a context, and the arm that names its label pays 1. Rows are reshuffled for every pass.

    Args:
        contexts: A row of features for each example, used as given.
        labels: Each row's best arm, from 0.
        shard: `(i, n)` plays every nth row from the ith, so that n copies with one seed share each pass.

    Raises:
        ValueError: If a context is not finite, or a label is no whole number from 0.
    """

    def __init__(self, contexts: ArrayLike, labels: ArrayLike, *, shard: tuple[int, int] = (0, 1)) -> None:
        self._contexts = np.asarray(contexts, dtype=np.float64)
        self._labels = np.asarray(labels)
        if self._contexts.ndim != 2 or not self._contexts.size or not np.isfinite(self._contexts).all():
            raise ValueError("contexts must be a 2-D array of finite numbers.")
        whole = self._labels.dtype.kind in "iu" and self._labels.shape == (len(self._contexts),)
        if not whole or self._labels.min() < 0:
            raise ValueError("labels must hold a whole number, 0 or more, for each row of contexts.")
        bound = max(1.0, self._contexts.max(), -self._contexts.min())
        space = spaces.Box(-bound, bound, self._contexts.shape[1:], np.float64)
        super().__init__(space, int(self._labels.max()) + 1, noise=0.0)
        self._first, self._stride = shard
        self._shuffle_seed: int | None = None
        self._position = self._first
        self._order_of_pass: tuple[int, np.ndarray] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._shuffle_seed = None
            self._position = self._first
            self._order_of_pass = None
        return super().reset(seed=seed, options=options)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        _, contexts, expected = self._draw_many(1)
        return contexts[0], expected[0]

    def _draw_many(self, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        parts = []
        left = steps
        while left:
            number, offset = divmod(self._position, len(self._labels))
            parts.append(self._order(number)[offset :: self._stride][:left])
            self._position += self._stride * len(parts[-1])
            left -= len(parts[-1])
        rows = np.concatenate(parts)
        expected = np.zeros((steps, len(self._expected)))
        expected[np.arange(steps), self._labels[rows]] = 1.0
        return np.zeros((steps, 1)), self._contexts.take(rows, axis=0), expected

    def _order(self, number: int) -> np.ndarray:
        """The rows of the pass with this number."""
        if self._shuffle_seed is None:
            self._shuffle_seed = int(self.np_random.integers(2**63))
        if self._order_of_pass is None or self._order_of_pass[0] != number:
            order = np.random.default_rng([self._shuffle_seed, number]).permutation(len(self._labels))
            self._order_of_pass = number, order
        return self._order_of_pass[1]

    def get_state(self) -> State:
        return super().get_state() | {"shuffle_seed": self._shuffle_seed, "position": self._position}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._shuffle_seed = state["shuffle_seed"]
        self._position = state["position"]
        self._order_of_pass = None
