"""An online forest of extremely randomised trees (Geurts et al. 2006) for each arm.

Trees cut the raw features, so they need no standardisation. They are grown in full, and regularised when they
are read, by hierarchical shrinkage (Agarwal et al. 2022).
"""

from collections.abc import Sequence

import numpy as np

from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.auto import _trees
from manyarms_models.bandits.auto._part import Part
from manyarms_models.bandits.auto._rows import TREES, Rows
from manyarms_models.state import State

_SCREENING_TREES = 12


class Forest(Part):
    """All arms' trees, in one pool of nodes.

    Each tree is rebuilt when its arm's rows have grown by half, from as many of the latest as will stay in
    `Rows` until the next time. The trees take turns, so no call rebuilds many.

    Attributes:
        nodes: The pool.
        pool: `_trees.USED`, `_trees.FREE` and the state of the random stream.
        roots: Each tree's root, (arms, trees), or -1 before the first row.
        due: The number of rows at which each tree is next rebuilt.
    """

    stored = ("pool", "roots", "due")

    def __init__(self, arms: int, seed: int) -> None:
        self.nodes = np.zeros(0, _trees.NODE)
        self.pool = np.array([0, -1, np.random.default_rng([seed, 1]).integers(2**63)])
        self.roots = np.zeros((0, TREES), np.int64)
        self.due = np.zeros((0, TREES))
        self.resize([], arms)

    def screen(self, x: np.ndarray, prior: float, out: np.ndarray, column: int) -> None:
        """Write every arm's fine and coarse reading of a few trees to this column of `out` and the next."""
        _trees.predict(self.nodes, self.roots, _SCREENING_TREES, x, prior, out, column)

    def predict(self, arm: int, x: np.ndarray, prior: float, out: np.ndarray, column: int) -> None:
        """The same for one arm, from all its trees. `out` has one row."""
        _trees.predict(self.nodes, self.roots[arm : arm + 1], TREES, x, prior, out, column)

    def add(self, arm: int, rows: Rows, min_scatter: float) -> None:
        """Learn the arm's latest row. A leaf splits once its rewards' squared error is over `min_scatter`."""
        data = (rows.x, rows.rewards, rows.weights, rows.links)
        done = 0
        while True:
            done = _trees.add_row(
                self.nodes,
                self.pool,
                self.roots[arm],
                self.due[arm],
                *data,
                rows.seen,
                rows.capacity,
                min_scatter,
                done,
            )
            if done == TREES:
                return
            self._make_room(rows)

    def revise(self, arm: int, rows: Rows, slot: int, reward: float, min_scatter: float) -> None:
        """Give the row in this slot another reward, in `rows` and in every tree that holds it."""
        change = reward - rows.rewards[slot]
        rows.rewards[slot] = reward
        data = (rows.x, rows.rewards, rows.weights, rows.links)
        done = 0
        while True:
            done = _trees.revise_row(
                self.nodes, self.pool, self.roots[arm], *data, slot, change, min_scatter, done
            )
            if done == TREES:
                return
            self._make_room(rows)

    def _make_room(self, rows: Rows) -> None:
        room = np.zeros(len(self.nodes) // 2 + 2 * len(rows) + 256, _trees.NODE)
        self.nodes = np.concatenate([self.nodes.view(np.uint8), room.view(np.uint8)]).view(_trees.NODE)

    def discount(self, factor: float) -> None:
        if factor < 1:
            self.nodes["weight"] *= factor
            self.nodes["scatter"] *= factor

    def resize(self, kept: Sequence[int], added: int) -> None:
        if len(kept) < len(self.roots):
            for root in np.delete(self.roots, list(kept), axis=0).ravel().tolist():
                _trees.release(self.nodes, self.pool, root)
        staggered = _trees.GROWTH ** (np.arange(TREES) / TREES - 1)
        self.roots = restacked(self.roots, kept, np.full((added, TREES), -1))
        self.due = restacked(self.due, kept, np.tile(staggered, (added, 1)))

    def get_state(self) -> State:
        return super().get_state() | {"nodes": self.nodes[: self.pool[_trees.USED]].view(np.uint8).copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.nodes = np.array(state["nodes"]).view(_trees.NODE)
