"""What the bandits whose reward model reads fixed-length vectors share, with named arms or without."""

from abc import abstractmethod
from collections.abc import Callable
from numbers import Number
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.base import Policy, PricedScores, Scores
from manyarms_models.bandits.exploration import (
    best_of,
    best_of_each,
    greedy_probabilities,
    masked,
    mix_with_uniform,
    sample,
    top_of_each,
)
from manyarms_models.bandits.features import TEXT_WIDTH, Encoding
from manyarms_models.bandits.outliers import OutlierGuard
from manyarms_models.state import State

ChoiceRule: TypeAlias = Callable[[np.ndarray | None, np.ndarray | float], np.ndarray]
"""Maps a mask of the allowed options or `None`, and a penalty on each option's score, to probabilities.

The mask and the probabilities are shaped (decisions, options).
"""


class VectorBandit(Policy):
    """Encodes features, and turns a reward model's scores into choices and probabilities.

    An option is an arm or, for a `ParametricBandit`, a candidate.

    Attributes:
        features: The length of a feature vector.
    """

    features: int
    stored: ClassVar[tuple[str, ...]] = ("rng", "_seed", "columns", "_recipe")
    simulates = True
    _batch_rank: ClassVar[int] = 2
    _text_width: ClassVar[int] = TEXT_WIDTH
    _guard: OutlierGuard | None = None
    """A kind sets this to be protected from outliers."""

    def __init__(self, features: Any, epsilon: float, budget: float | None, seed: int | None) -> None:
        super().__init__(epsilon=epsilon, budget=budget, seed=seed)
        if not isinstance(features, Number):
            encoding = features if isinstance(features, Encoding) else Encoding.of(features)
            self.encoding = encoding.with_text_width(self._text_width)
            features = self.encoding.width
        self.features = checks.whole_number("features", features, at_least=1)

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
        return super().get_posterior() | ({"outliers": self._guard.get_state()} if self._guard else {})

    def set_posterior(self, posterior: State) -> None:
        super().set_posterior(posterior)
        if self._guard:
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
        self.remember_columns(x)
        return self._simulate(steps, rewards, batch) if len(steps) else np.zeros(0, np.int64)

    def remember_columns(self, x: Any) -> None:
        """Fix the features' order by a DataFrame's column names, once. `learn` calls this.

        Args:
            x: A DataFrame, or one of its rows. Anything else is ignored.
        """
        if type(x) is not np.ndarray and not (self.columns or self.encoding):
            self.columns = _column_names(x)

    @abstractmethod
    def _shape(self, x: np.ndarray) -> tuple[int, ...]:
        """Return the numbers of decisions and of options in a batch."""

    @abstractmethod
    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        """Return a new array, shaped (decisions, options)."""

    @abstractmethod
    def _learn_choice(self, x: np.ndarray, choice: int, reward: float) -> None:
        """Learn what the option with this index earned in one decision."""

    @abstractmethod
    def _learn(
        self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray | None
    ) -> None:
        """Learn the rows in order. They are checked, and free of outliers if the kind has a guard."""

    def _learn_one(self, x: np.ndarray, arm: int, reward: float) -> None:
        """Learn one row that may hold outliers. A kind may shortcut this for speed."""
        self._learn_rows(x[None], np.array([arm]), np.array([reward]), None)

    def _learn_rows(
        self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray | None
    ) -> None:
        """Learn rows that may hold outliers."""
        if self._guard is None:
            self._learn(x, arms, rewards, weights)
            return
        weights = np.ones(len(x)) if weights is None else weights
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
        """If the first rows held an outlier, and nothing else was learnt, learn them again without it."""
        assert self._guard
        clean_x, clean_rewards = self._guard.admit(x, self._guard.without_mistakes(rewards), weights)
        if self.learnt == len(x) and ((clean_x != x).any() or (clean_rewards != rewards).any()):
            self.set_posterior(self.blank().get_posterior() | VectorBandit.get_posterior(self))
            self._learn(clean_x, arms, clean_rewards, weights)

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        """Correct a reward. This default learns a second one, so that the two average to `new`."""
        self._learn(x[None], np.array([arm]), np.array([2 * new - old]), None)

    def _revise_checked(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        old, new = (checks.as_reward(reward, self.limit) for reward in (old, new))
        if self._guard:
            x, old, new = self._guard.revise(x, arm, old, new)
        self._revise(x, arm, old, new, age)

    @abstractmethod
    def _scores(self, x: np.ndarray) -> np.ndarray:
        """Compute what the options are ranked by, as a new array. A kind that samples draws here."""

    def _choice_rule(self, x: np.ndarray) -> ChoiceRule:
        """Score once, for any mask. The best score wins, so a kind that samples must override this."""
        scores = self._scores(x)
        return greedy_rule(scores)

    def _randomize(self, scores: np.ndarray, rows: np.ndarray) -> None:
        """Make the marked decisions uniform, in place."""
        scores[rows] = self.rng.random((int(rows.sum()), scores.shape[1]))

    def _decision(self, x: np.ndarray, options: np.ndarray | None = None) -> Scores:
        """Score one decision, at the price of its costs if there is a budget."""
        scores = VectorScores(self, x[None], options)
        if self._pacer is None:
            return scores
        costs = self._cost_model._expected_rewards(x[None])[0]
        return PricedScores(scores, costs if options is None else costs[options], self._pacer)

    def _epsilon_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Return scores whose order is the ranking, with all exploration and masks applied."""
        if self._pacer:  # the first option is drawn, since the price is a mixture
            scores = np.empty(self._shape(x))
            for row, decision in enumerate(map(self._decision, x)):
                probabilities = decision.probabilities(None if allowed is None else allowed[row])
                scores[row] = decision.preferences()
                scores[row, sample(probabilities, self.rng.random())] = np.inf
            return masked(scores, allowed)
        scores = self._scores(x)
        if self.epsilon:
            self._randomize(scores, self.rng.random(len(scores)) < self.epsilon)
        return masked(scores, allowed)

    def _choose(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        return best_of_each(self._epsilon_scores(x, allowed), self.rng)

    def _choose_one(self, x: np.ndarray) -> int:
        """Choose for one decision. A kind may shortcut this for speed."""
        return best_of(self._epsilon_scores(x[None], None)[0], self.rng)

    def _simulate(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        chosen: list[int] = []
        for first in range(0, len(x), batch):
            steps = range(first, min(first + batch, len(x)))
            chosen += [self._choose_one(self._without_sentinels(x[step])) for step in steps]
            for step in steps:
                self._learn_choice(x[step], chosen[step], rewards[step, chosen[step]])
        return np.array(chosen)

    def _rank(self, x: np.ndarray, options: int, k: int | None, allowed: np.ndarray | None) -> np.ndarray:
        fewest = options if allowed is None else int(allowed.sum(axis=1).min(initial=options))
        k = fewest if k is None else min(fewest, checks.whole_number("k", k, at_least=1))
        return top_of_each(self._epsilon_scores(x, allowed), k, self.rng)

    def _probabilities(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if self._pacer is None:
            return self._with_floor(self._choice_rule(x)(allowed, 0.0), allowed)
        masks = [None] * len(x) if allowed is None else allowed
        rows = [self._decision(each).probabilities(mask) for each, mask in zip(x, masks, strict=True)]
        return np.reshape(rows, self._shape(x))

    def _with_floor(self, probabilities: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        if self.epsilon:
            mix_with_uniform(probabilities, self.epsilon, allowed)
        return probabilities

    def _without_sentinels(self, x: np.ndarray) -> np.ndarray:
        return self._guard.without_sentinels(x) if self._guard else x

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
        return x if keep_sentinels or self._guard is None else self._guard.without_sentinels(x)


class VectorScores(Scores):
    """The scores of one decision, a batch of one. `options` picks the candidates out of all the arms."""

    def __init__(self, bandit: VectorBandit, x: np.ndarray, options: np.ndarray | None) -> None:
        self._bandit = bandit
        self._x = x
        self._options = options
        self._rule = bandit._choice_rule(x)

    def probabilities(self, allowed: np.ndarray | None = None) -> np.ndarray:
        return self.penalized(np.zeros(1), allowed)

    def penalized(self, penalties: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        if self._options is None:
            mask = None if allowed is None else allowed[None]
            return self._bandit._with_floor(self._rule(mask, penalties), mask)[0]
        mask = np.zeros(self._bandit._shape(self._x), bool)
        mask[0, self._options] = True if allowed is None else allowed
        of_all_arms = np.zeros(mask.size)
        of_all_arms[self._options] = penalties
        return self._bandit._with_floor(self._rule(mask, of_all_arms), mask)[0, self._options]

    def expected_rewards(self, slot: int = 0) -> np.ndarray:
        rewards = self._bandit._expected_rewards(self._x)[0]
        return rewards if self._options is None else rewards[self._options]


def greedy_rule(scores: np.ndarray) -> ChoiceRule:
    """Return the rule by which the best allowed score wins, and ties share."""
    return lambda allowed, penalties: greedy_probabilities(masked(scores - penalties, allowed))


def _column_names(x: Any) -> list[str] | None:
    """Return the column names of a DataFrame or of one of its rows, if they are distinct texts."""
    labels = x.columns if hasattr(x, "columns") else x.index if hasattr(x, "iloc") else ()
    names = list(labels)
    named = names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if named else None
