"""The search engines that need no Ray, and their acquisition functions.

An engine ranks candidates, and the tuner takes the first that is new and allowed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, stdtrit

from manyarms_models.knobs._space import KnobSpace
from manyarms_models.knobs._surrogate import Surrogate, capped_scores, gaussian_ranks, standardised
from manyarms_models.state import State, Stateful

Acquisition = Callable[[np.ndarray], np.ndarray]
_MAX_FITTED = 120  # the most trials fitted, so that a suggestion's cost stays bounded
_PARENTS = 5
_MUTANTS = 200
_RANDOM_CANDIDATES = 100
_GENERATIONS = 3
_ELITE = 8
_NUDGED_SHARE = 0.4
_OFFSPRING = 120
_SCORES = {"ranks": gaussian_ranks, "values": capped_scores}


def log_expected_improvement(surrogate: Surrogate, incumbent: float) -> Acquisition:
    """Return log E[max(0, score - incumbent)], after Jones, Schonlau and Welch (1998)."""

    def acquisition(points: np.ndarray) -> np.ndarray:
        mean, deviation = surrogate.predict(points)
        z = (mean - incumbent) / deviation
        near = np.maximum(z, -6)  # below -6 the sum loses precision, so the Gaussian tail's decay is used
        expected = near * ndtr(near) + np.exp(-(near**2) / 2) / np.sqrt(2 * np.pi)
        return np.log(deviation * expected) - (z**2 - near**2) / 2

    return acquisition


def log_chance_within(
    surrogate: Surrogate, points: np.ndarray, excess: np.ndarray, steps: int, repeats: int = 4
) -> Acquisition:
    """Fit a model of a bounded metric, and return the log probability that a retest confirms the bound.

    The bound is confirmed if `repeats` new measurements pass a one-sided t-test at 95%. `excess` is above 0
    where a trial missed the bound, and NaN where that is not known.
    """
    points = points[~np.isnan(excess)]
    excess = excess[~np.isnan(excess)]
    if not len(excess) or not (scale := excess.std()):
        return lambda candidates: np.zeros(len(candidates))
    # A count with a bound of 0 is never below its bound, so put the threshold between 0 and the next count.
    bound = excess[excess > 0].min(initial=scale) / 2 if (excess == 0).any() else 0.0
    surrogate.fit(points, (excess.mean() - excess) / scale, points[:0], steps)
    t = stdtrit(repeats - 1, 0.95)
    standard_error = surrogate.noise / np.sqrt(repeats)
    lowest_score = (excess.mean() - bound) / scale + t * standard_error
    # The sampling error of the repeats' mean and standard deviation.
    luck = standard_error * np.sqrt(1 + t**2 / (2 * (repeats - 1)))

    def acquisition(candidates: np.ndarray) -> np.ndarray:
        mean, deviation = surrogate.predict(candidates)
        return log_ndtr((mean - lowest_score) / np.hypot(deviation, luck))

    return acquisition


def front_improvement(
    surrogates: Sequence[Surrogate], points: np.ndarray, costs: np.ndarray, pending: np.ndarray, steps: int
) -> Acquisition:
    """Fit each metric, and give how far an optimistic prediction stands out from the Pareto front.

    That is the maximin fitness of Balling (2003). It is largest in the front's widest gap or past its ends.
    """
    scores = np.column_stack([standardised(-_logarithmic(column)) for column in costs.T])
    for surrogate, column in zip(surrogates, scores.T, strict=True):
        surrogate.fit(points, column, pending, steps)
    front = scores[pareto_indices(-scores)]
    extent = np.maximum(np.ptp(front, axis=0), 0.5)

    def acquisition(candidates: np.ndarray) -> np.ndarray:
        optimistic = np.column_stack([np.add(*surrogate.predict(candidates)) for surrogate in surrogates])
        return ((optimistic[:, None] - front) / extent).max(axis=2).min(axis=1)

    return acquisition


def pareto_indices(costs: np.ndarray) -> list[int]:
    """Find the Pareto front: the rows that no other row dominates.

    Args:
        costs: As (rows, metrics), lower being better.

    Returns:
        Their indices, by rising first column. Of equal rows, the first is kept.
    """
    remaining = np.lexsort(costs.T[::-1])
    front = []
    while len(remaining):
        front.append(int(remaining[0]))
        remaining = remaining[(costs[remaining] < costs[front[-1]]).any(axis=1)]
    return front


def _logarithmic(costs: np.ndarray) -> np.ndarray:
    """Take logarithms of costs that all have one sign. A failure counts as the worst cost."""
    known = costs[~np.isnan(costs)]
    costs = np.fmin(costs, known.max() if len(known) else 0.0)
    return np.sign(costs) * np.log(np.abs(costs)) if (costs > 0).all() or (costs < 0).all() else costs


class History(NamedTuple):
    """The trials that an engine learns from, in the order in which they were reported.

    Attributes:
        points: Their codes, as (trials, knobs).
        costs: Lower is better, and NaN is a failure.
        pending: The codes of the trials that were suggested and not yet reported.
        excess: As (trials, bounds), above 0 where a trial missed a bound.
        metrics: As (trials, metrics), the costs that trade off against each other.
    """

    points: np.ndarray
    costs: np.ndarray
    pending: np.ndarray
    excess: np.ndarray
    metrics: np.ndarray

    def best_first(self) -> "History":
        """Select the trials to fit, best first. Trials that meet their bounds come before the others."""
        missed = np.where(np.isnan(self.costs), np.inf, np.fmax(self.excess, 0).sum(axis=1))
        rows = np.lexsort([self.costs, missed])
        if len(rows) > _MAX_FITTED:  # keep the best, and an even spread of the rest
            best = _MAX_FITTED // 3
            rows = np.append(
                rows[:best], rows[np.linspace(best, len(rows) - 1, _MAX_FITTED - best).astype(int)]
            )
        return History(
            self.points[rows], self.costs[rows], self.pending, self.excess[rows], self.metrics[rows]
        )


class Engine(Stateful):
    """The base of every engine. By itself it is random search: it proposes nothing, so the tuner samples.

    Args:
        space: The knobs.
        seed: Seeds whatever is not drawn from the generator that `candidates` gets.
    """

    def __init__(self, space: KnobSpace, seed: int) -> None:
        self.space = space
        self.seed = seed

    def openings(self, count: int) -> np.ndarray:
        """Plan the initial design.

        Args:
            count: The number of initial trials.

        Returns:
            The points to try before anything is known. If there are none, the first trials are random.
        """
        return np.zeros((0, len(self.space.knobs)))

    def candidates(self, history: History, rng: np.random.Generator) -> Iterable[Iterable[float]]:
        """Propose the next trial.

        Args:
            history: The trials so far.
            rng: This suggestion's generator.

        Returns:
            Points, the most promising first.
        """
        return ()


class SurrogateEngine(Engine):
    """An engine that maximises expected improvement under Gaussian processes.

    Two models take turns. One fits the trials' ranks, and refines the best region. The other fits their
    values. To that model the best region soon looks flat, so it explores other regions. Each bound has a
    model too, and the improvement is weighted by the chance of meeting them all. With several metrics,
    further turns widen the Pareto front.
    """

    def __init__(self, space: KnobSpace, seed: int) -> None:
        super().__init__(space, seed)
        self._surrogates: dict[str, Surrogate] = {}

    def openings(self, count: int) -> np.ndarray:
        """Draw a Latin hypercube, so that no part of a range is left out. Dense knobs start at the centre."""
        rng = np.random.default_rng(self.seed)
        knobs = len(self.space.knobs)
        strata = rng.permuted(np.tile(np.arange(count)[:, None], knobs), axis=0)
        positions = (strata + rng.random(strata.shape)) / count
        positions[:1, self.space.is_dense] = 0.5
        return self.space.redrawn(self.space.at(positions), rng)

    def get_state(self) -> State:
        return {"models": {name: model.parameters.copy() for name, model in self._surrogates.items()}}

    def set_state(self, state: State) -> None:
        for name, parameters in state["models"].items():
            self._model(name).parameters = np.array(parameters)

    def _model(self, name: str) -> Surrogate:
        if name not in self._surrogates:
            self._surrogates[name] = Surrogate(self.space)
        return self._surrogates[name]

    def _fit(self, history: History) -> tuple[Acquisition, np.ndarray]:
        """Fit the models whose turn it is. Return the acquisition, and the trials to search near."""
        count = len(history.costs) + len(history.pending)
        history = history.best_first()
        points = history.points
        # With that many trials, one more barely moves the GP's hyperparameters.
        steps = 4 if len(points) < 64 else 1
        positions = self.space.positions(points)
        outside = (positions < 0) | (positions > 1)  # hints from an earlier search may lie outside the ranges
        parents = np.where(outside, self.space.at(positions), points)
        turns = ["ranks", "values"]
        if history.metrics.shape[1] > 1:
            turns = [*turns, "front"] if history.excess.size else ["ranks", "front", "values", "front"]
        turn = turns[count % len(turns)]
        if turn == "front":
            models = [self._model(f"metric {n}") for n in range(history.metrics.shape[1])]
            return front_improvement(models, points, history.metrics, history.pending, steps), parents
        terms = [
            log_chance_within(self._model(f"bound {n}"), points, excess, steps)
            for n, excess in enumerate(history.excess.T)
        ]
        feasible = sum((term(points) for term in terms), np.zeros(len(points))) > np.log(0.5)
        if feasible.any():
            scores = _SCORES[turn](history.costs)
            self._model(turn).fit(points, scores, history.pending, steps)
            fitted = self._model(turn).predict(points)[0]  # the best score itself is partly noise
            incumbent = fitted[feasible & ~outside.any(axis=1)].max(initial=fitted.min())
            terms.append(log_expected_improvement(self._model(turn), incumbent))
        return lambda candidates: np.sum([term(candidates) for term in terms], axis=0), parents[:_PARENTS]


class BanditEngine(SurrogateEngine):
    """Maximises the acquisition by a short evolutionary search from the best trials and random points."""

    def candidates(self, history: History, rng: np.random.Generator) -> np.ndarray:
        acquisition, parents = self._fit(history)
        # Half of the mutants come from the best trial.
        chosen = rng.integers(len(parents), size=_MUTANTS) * (rng.random(_MUTANTS) < 0.5)
        mutants = self.space.projected(self._mutated(parents[chosen], rng), rng)
        points = np.vstack([mutants, self.space.random(_RANDOM_CANDIDATES, rng)])
        worth = acquisition(points)
        for _ in range(_GENERATIONS):
            elite = points[np.argsort(-worth, kind="stable")[:_ELITE]]
            mothers, fathers = elite[rng.integers(_ELITE, size=(2, _OFFSPRING))]
            crossed = (rng.random(mothers.shape) < 0.5) & (rng.random((_OFFSPRING, 1)) < 0.5)
            offspring = self.space.projected(np.where(crossed, fathers, self._mutated(mothers, rng)), rng)
            points = np.vstack([points, offspring])
            worth = np.append(worth, acquisition(offspring))
        return points[np.argsort(-worth, kind="stable")]

    def _mutated(self, parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Mutate each parent: move a few knobs to random or nearby values, or nudge all dense knobs."""
        count, knobs = parents.shape
        changed = rng.random(parents.shape) < rng.choice([0, 1, 3], (count, 1)) / max(knobs, 3)
        changed[np.arange(count), rng.integers(knobs, size=count)] = True
        finest = np.array([1 / knob.size for knob in self.space.knobs])
        reach = np.maximum(finest, 10 ** rng.uniform(-2.5, -0.5, (count, 1)))
        near = self.space.positions(parents) + reach * rng.standard_normal(parents.shape)
        has_neighbours = [knob.ordered and knob.size > 2 for knob in self.space.knobs]
        stays_near = (rng.random((count, 1)) < 0.5) & has_neighbours
        positions = np.where(stays_near, near, rng.random(parents.shape))
        # A valley that runs across the axes can be followed only by moving several knobs at once.
        nudged = rng.random(count) < _NUDGED_SHARE * self.space.is_dense.mean()
        changed[nudged] = self.space.is_dense
        positions[nudged] = near[nudged]
        return np.where(changed, self.space.at(positions), parents)
