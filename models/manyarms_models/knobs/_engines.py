"""The engines that need no Ray. One ranks candidates; the tuner takes the first new and allowed one."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from manyarms_models.knobs._space import KnobSpace
from manyarms_models.knobs._surrogate import MAX_LEVELS, Surrogate, capped_scores, gaussian_ranks
from manyarms_models.state import State

_LEADERS = 5
_MUTANTS = 300
_STRANGERS = 100
_WIDE = 2.5
_NARROW = 0.5


class History(NamedTuple):
    points: np.ndarray  # (trials, knobs), in the order told
    costs: np.ndarray
    """Lower is better, and NaN is a failure."""
    pending: np.ndarray


class Engine:
    """Random search: with no candidates of its own, the tuner draws some."""

    def __init__(self, space: KnobSpace, seed: int) -> None:
        self.space = space
        self.seed = seed

    def openings(self, count: int) -> np.ndarray:
        """The points to try before anything is known, if it has a plan for them."""
        return np.zeros((0, len(self.space.knobs)))

    def candidates(self, history: History, rng: np.random.Generator) -> Iterable[Iterable[float]]:
        return ()

    def get_state(self) -> State:
        """What cannot be worked out again from the history."""
        return {}

    def set_state(self, state: State) -> None:
        """Take what `get_state` gave."""


class SurrogateEngine(Engine):
    """An engine that looks for a high upper confidence bound, mean + 2.5 deviations.

    A long range always has an unexplored corner, so with one, every other trial refines the best instead.
    """

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._surrogate = Surrogate(space)
        self._width = _WIDE
        long = [knob.ordered and knob.size > MAX_LEVELS for knob in space.knobs]
        self._refines = any(long)
        self._scores = capped_scores if 2 * sum(long) > len(long) else gaussian_ranks

    def openings(self, count: int) -> np.ndarray:
        """A Latin hypercube, so that no knob's values are left out by bad luck."""
        rng = np.random.default_rng(self.seed)
        knobs = len(self.space.knobs)
        strata = rng.permuted(np.tile(np.arange(count)[:, None], knobs), axis=0)
        return self.space.at((strata + rng.random(strata.shape)) / count)

    def get_state(self) -> State:
        return {"parameters": self._surrogate.parameters}

    def set_state(self, state: State) -> None:
        self._surrogate.parameters = np.array(state["parameters"])

    def _fit(self, history: History) -> np.ndarray:
        """Gives the trials' points, the best first."""
        scores = self._scores(history.costs)
        self._width = _NARROW if self._refines and (len(scores) + len(history.pending)) % 2 else _WIDE
        self._surrogate.fit(history.points, scores, history.pending)
        return history.points[np.argsort(-scores, kind="stable")]

    def _bounds(self, points: np.ndarray) -> np.ndarray:
        mean, deviation = self._surrogate.predict(points)
        return mean + self._width * deviation


class BanditEngine(SurrogateEngine):
    """UCB over mutations of the best trials, and over random points."""

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        leaders = self._fit(history)[:_LEADERS]
        # Half of the mutants come from the very best.
        parents = leaders[rng.integers(len(leaders), size=_MUTANTS) * (rng.random(_MUTANTS) < 0.5)]
        points = np.vstack([self._mutated(parents, rng), self.space.random(_STRANGERS, rng)])
        return points[np.argsort(-self._bounds(points), kind="stable")]

    def _mutated(self, parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each changes one knob or a few: to any value, or if the knob is ordered, as often to a near one."""
        count, knobs = parents.shape
        changed = rng.random(parents.shape) < rng.choice([0, 1, 3], (count, 1)) / max(knobs, 3)
        changed[np.arange(count), rng.integers(knobs, size=count)] = True
        finest = np.array([max(0.01, 1 / knob.size) for knob in self.space.knobs])
        reach = np.maximum(finest, 10 ** rng.uniform(-2, -0.5, (count, 1)))
        near = self.space.positions(parents) + reach * rng.standard_normal(parents.shape)
        stays_near = (rng.random((count, 1)) < 0.5) & [
            knob.ordered and knob.size > 2 for knob in self.space.knobs
        ]
        return np.where(
            changed, self.space.at(np.where(stays_near, near, rng.random(parents.shape))), parents
        )
