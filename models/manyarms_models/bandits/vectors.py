"""`VectorBandit`, the base of the bandits whose reward model reads fixed-length vectors."""

from abc import abstractmethod
from numbers import Number
from typing import Any, ClassVar, Self

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.base import ChoiceRule, Context, Policy, Scores
from manyarms_models.bandits.exploration import as_weights, masked, sample, top_of_each
from manyarms_models.bandits.features import TEXT_WIDTH, Encoding, Item
from manyarms_models.bandits.outliers import OutlierGuard
from manyarms_models.state import State

_ONE = np.ones(1)


class VectorBandit(Policy):
    """Encodes features, and turns a reward model's scores into choices and probabilities.

    An option is an arm or, for a `ParametricBandit`, a candidate.

    Attributes:
        features: The length of a feature vector.
    """

    features: int
    stored: ClassVar[tuple[str, ...]] = ("rng", "_seed", "columns", "_recipe")
    _batch_rank: ClassVar[int] = 2
    """The number of axes of a batch of decisions."""
    _text_width: ClassVar[int] = TEXT_WIDTH
    _clips_outliers = False
    """A subclass sets this to True to have outliers clipped before it learns them."""

    def __init__(self, features: Any, epsilon: float, budget: float | None, seed: int | None) -> None:
        super().__init__(epsilon=epsilon, budget=budget, seed=seed)
        if not isinstance(features, Number):
            encoding = features if isinstance(features, Encoding) else Encoding.of(features)
            self.encoding = encoding.with_text_width(self._text_width)
            features = self.encoding.width
        self.features = checks.whole_number("features", features, at_least=1)
        self._guard = OutlierGuard(self.features, active=self._clips_outliers)

    @property
    def _recipe(self) -> list[State] | None:
        return self.encoding.recipe if self.encoding else None

    @_recipe.setter
    def _recipe(self, recipe: list[State] | None) -> None:
        self.encoding = Encoding(recipe) if recipe else None

    def arguments(self) -> State:
        return {"features": self.features} | super().arguments()

    @classmethod
    def from_state(cls, state: State, **arguments: Any) -> Self:
        features = {"features": Encoding(state["recipe"])} if state["recipe"] else {}
        return super().from_state(state, **features | arguments)

    def get_posterior(self) -> State:
        return super().get_posterior() | ({"outliers": self._guard.get_state()} if self._guard.active else {})

    def set_posterior(self, posterior: State) -> None:
        super().set_posterior(posterior)
        if self._guard.active:
            self._guard = OutlierGuard(self.features)
            if "outliers" in posterior:
                self._guard.set_state(posterior["outliers"])

    def forget_category(self, field: str, value: str) -> None:
        if self.encoding:
            self.encoding = self.encoding.without_category(field, value)
            if self._pacer:
                self._cost_model.encoding = self.encoding

    def simulate(self, x: Any, rewards: Any, *, batch: int = 1) -> np.ndarray:
        """Decide and learn in turns, where every option's reward is known but only the chosen one is learnt.

        It does what a loop of `choose` and `learn` would, and is faster.

        Args:
            x: Each step's context, or its candidates.
            rewards: What each option would earn, shaped (steps, options).
            batch: How many decisions are made between updates.

        Returns:
            The index of the option that was chosen at each step.

        Raises:
            ValueError: If a shape does not fit, or a value is not finite. Nothing is learnt then.
        """
        steps = self._vectors("x", x, (self._batch_rank,), keep_sentinels=True)
        rewards = checks.as_floats("rewards", rewards, limit=self.limit)
        if rewards.shape != (shape := self._shape(steps)) or not shape[1]:
            raise ValueError(f"rewards has shape {rewards.shape}; it must be (steps, options), here {shape}.")
        batch = checks.whole_number("batch", batch, at_least=1)
        self._remember_columns(x)
        return self._simulate(steps, rewards, batch) if len(steps) else np.zeros(0, np.int64)

    def update(
        self,
        context: Context,
        candidate: Item,
        reward: float,
        *,
        slot: int = 0,
        slot_features: Any = None,
        weight: float = 1.0,
    ) -> None:
        self._update(*self._row_of(context, candidate), reward, None if weight == 1 else weight)

    def revise(
        self,
        context: Context,
        candidate: Item,
        old: float,
        new: float,
        *,
        slot: int = 0,
        slot_features: Any = None,
        age: int = 0,
    ) -> None:
        x, arm = self._row_of(context, candidate)
        old, new = (checks.as_reward(reward, self.limit) for reward in (old, new))
        x, old, new = self._guard.revise(x, arm, old, new)
        self._revise(x, arm, old, new, age)

    @abstractmethod
    def _row_of(self, context: Context, candidate: Item) -> tuple[np.ndarray, int]:
        """Check a chosen candidate, and return the features and the arm under which it is learnt."""

    # Methods that a subclass implements. Arguments are already checked, x is a batch, and arms are indices.

    @abstractmethod
    def _shape(self, x: np.ndarray) -> tuple[int, ...]:
        """Return the numbers of decisions and of options in a batch."""

    @abstractmethod
    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        """Predict each option's reward, as a new array shaped (decisions, options)."""

    @abstractmethod
    def _learn(self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        """Learn the rows in order. If `_clips_outliers` is set, their outliers have been clipped."""

    def _rule(self, x: np.ndarray) -> np.ndarray | ChoiceRule:
        """Return scores, of which the highest wins. A subclass that samples returns a `ChoiceRule`."""
        return self._expected_rewards(x)

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        """Correct one row's reward. By default, learn the row again so that the two average to `new`."""
        self._learn(x[None], np.array([arm]), np.array([2 * new - old]), _ONE)

    # Deciding. A subclass may override these with faster versions.

    def _score(self, x: np.ndarray, view: Any = slice(None)) -> Scores:
        scores = Scores(
            self._shape(x), self._rule(x), lambda _: self._expected_rewards(x), self.epsilon, view
        )
        if self._pacer:
            scores.costs = self._cost_model._expected_rewards(x)
            scores.prices = self._pacer.prices
        return scores

    def _choose(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        return self._draw(self._score(x), allowed)

    def _choose_one(self, x: np.ndarray) -> int:
        return int(self._choose(x[None], None)[0])

    def _ranking_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Return scores whose order is a ranking. The drawn option comes first."""
        scores = self._score(x)
        preferences = masked(scores.preferences(), allowed)
        preferences[np.arange(len(x)), self._draw(scores, allowed)] = np.inf
        return preferences

    def _draw(self, scores: Scores, allowed: np.ndarray | None) -> np.ndarray:
        return np.array([sample(row, self.rng.random()) for row in scores.probabilities(allowed)], np.int64)

    def _rank(self, x: np.ndarray, allowed: np.ndarray | None, k: int | None) -> np.ndarray:
        options = self._shape(x)[1]
        fewest = options if allowed is None else int(allowed.sum(axis=1).min(initial=options))
        k = fewest if k is None else min(fewest, checks.whole_number("k", k, at_least=1))
        return top_of_each(self._ranking_scores(x, allowed), k, self.rng)

    def _simulate(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        chosen: list[int] = []
        for first in range(0, len(x), batch):
            steps = range(first, min(first + batch, len(x)))
            chosen += [self._choose_one(self._guard.without_sentinels(x[step])) for step in steps]
            for step in steps:
                self._learn_one(*self._played(x, step, chosen[step]), rewards[step, chosen[step]])
        return np.array(chosen)

    def _played(self, x: np.ndarray, steps: Any, options: Any) -> tuple[np.ndarray, Any]:
        """Return the features and the arms to learn from, given the option chosen at each step."""
        return x[steps], options

    # Learning.

    def _update(self, x: np.ndarray, arms: Any, reward: Any, weight: Any) -> None:
        """Check the rewards and weights of a row or of a batch, and learn them."""
        if x.ndim == 1 and weight is None:
            self._learn_one(x, arms, checks.as_reward(reward, self.limit))
            return
        x = np.atleast_2d(x)
        rewards = checks.as_values("reward", reward, len(x), limit=self.limit)
        self._learn_rows(x, np.full(len(x), arms, np.int64), rewards, as_weights(weight, len(x)))

    def _learn_one(self, x: np.ndarray, arm: int, reward: float) -> None:
        """Learn one row that may hold outliers. A subclass may override this with a faster version."""
        self._learn_rows(x[None], np.array([arm]), np.array([reward]), _ONE)

    def _learn_rows(self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        """Learn rows that may hold outliers."""
        while len(x) and (count := self._guard.rows_until_review):
            first = x[:count], arms[:count], rewards[:count], weights[:count]
            x, arms, rewards, weights = x[count:], arms[count:], rewards[count:], weights[count:]
            self._learn(*first)
            if kept := self._guard.keep(first):
                self._review(*kept)
        if len(x):
            x, rewards = self._guard.admit(x, rewards, weights)
            self._learn(x, arms, rewards, weights)

    def _review(self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        """If the first rows held outliers and nothing else was learnt, reset and learn them cleaned."""
        clean_x, clean_rewards = self._guard.admit(x, self._guard.without_mistakes(rewards), weights)
        if self.learnt == len(x) and ((clean_x != x).any() or (clean_rewards != rewards).any()):
            self.set_posterior(self.blank().get_posterior() | VectorBandit.get_posterior(self))
            self._learn(clean_x, arms, clean_rewards, weights)

    # Reading contexts.

    def _remember_columns(self, x: Any) -> None:
        """Record the column order of the first DataFrame, or DataFrame row, that is learnt."""
        if type(x) is not np.ndarray and not (self.columns or self.encoding):
            self.columns = _column_names(x)

    def _vectors(
        self, name: str, x: Any, ranks: tuple[int, ...] = (1, 2), keep_sentinels: bool = False
    ) -> np.ndarray:
        """Convert the caller's contexts or candidates to a checked array."""
        if self.encoding:
            x = self.encoding.encode(x)
        elif self.columns and (names := _column_names(x)) and names != self.columns:
            if sorted(names) == sorted(self.columns):
                x = x[self.columns]
            elif len(names) == self.features:
                unknown = next(column for column in names if column not in self.columns)
                missing = next(column for column in self.columns if column not in names)
                raise ValueError(
                    f"{name} has the unknown column {unknown!r} and lacks {missing!r}, which the bandit "
                    "learnt from. Rename it, or pass an array to have the columns read by position."
                )
        x = checks.as_features(name, x, self.features, ranks, limit=self.limit)
        return x if keep_sentinels else self._guard.without_sentinels(x)


def _column_names(x: Any) -> list[str] | None:
    """Return the column names of a DataFrame or of one of its rows, if they are distinct texts."""
    labels = x.columns if hasattr(x, "columns") else x.index if hasattr(x, "iloc") else ()
    names = list(labels)
    named = names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if named else None
