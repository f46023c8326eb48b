"""What the bandits whose reward model reads fixed-length vectors share, with named arms or without."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any, ClassVar, Protocol, TypeAlias, runtime_checkable

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.base import Policy, Scores
from manyarms_models.bandits.exploration import (
    best_of,
    best_of_each,
    greedy_probabilities,
    masked,
    mix_with_uniform,
    top_of_each,
)
from manyarms_models.bandits.features import Encoding
from manyarms_models.state import State

ChoiceRule: TypeAlias = Callable[[np.ndarray | None], np.ndarray]
"""Maps a mask of the allowed options, or `None`, to probabilities. Both are (decisions, options)."""


class VectorBandit(Policy):
    """Encodes features, and turns a reward model's scores into choices and probabilities.

    An option is an arm or, for a `ParametricBandit`, a candidate.

    Attributes:
        features: The length of a feature vector.
        encoding: How named fields become vectors, or `None` if only vectors are taken.
        columns: The column names of the first DataFrame that was learnt as plain vectors, if any.
    """

    stored: ClassVar[tuple[str, ...]] = ("rng", "columns", "_recipe")
    _batch_rank: ClassVar[int] = 2

    def __init__(self, features: Any, epsilon: float, seed: int | None) -> None:
        super().__init__(epsilon=epsilon, seed=seed)
        self.columns: list[str] | None = None
        self.encoding: Encoding | None = None
        if not isinstance(features, Number):
            self.encoding = features if isinstance(features, Encoding) else Encoding.of(features)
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

    def forget_category(self, field: str, value: str) -> None:
        if self.encoding:
            self.encoding = self.encoding.without_category(field, value)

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
        steps = self._vectors("x", x, (self._batch_rank,))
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
        """(decisions, options) of a batch."""

    @abstractmethod
    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        """Return a new array, shaped (decisions, options)."""

    @abstractmethod
    def _learn_choice(self, x: np.ndarray, choice: int, reward: float) -> None:
        """Learn what the option with this index earned in one decision."""

    @abstractmethod
    def _scores(self, x: np.ndarray) -> np.ndarray:
        """What the options are ranked by, as a new array. A kind that samples draws here."""

    def _choice_rule(self, x: np.ndarray) -> ChoiceRule:
        """Score once, for any mask. The best score wins, so a kind that samples must override this."""
        scores = self._scores(x)
        return lambda allowed: greedy_probabilities(masked(scores, allowed))

    def _randomize(self, scores: np.ndarray, rows: np.ndarray) -> None:
        """Make the marked decisions uniform, in place."""
        scores[rows] = self.rng.random((int(rows.sum()), scores.shape[1]))

    def _epsilon_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        scores = self._scores(x)
        if self.epsilon:
            self._randomize(scores, self.rng.random(len(scores)) < self.epsilon)
        return masked(scores, allowed)

    def _choose(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        return best_of_each(self._epsilon_scores(x, allowed), self.rng)

    def _choose_one(self, x: np.ndarray) -> int:
        """A kind may shortcut this for speed."""
        return best_of(self._epsilon_scores(x[None], None)[0], self.rng)

    def _simulate(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        chosen: list[int] = []
        for first in range(0, len(x), batch):
            steps = range(first, min(first + batch, len(x)))
            chosen += [self._choose_one(x[step]) for step in steps]
            for step in steps:
                self._learn_choice(x[step], chosen[step], rewards[step, chosen[step]])
        return np.array(chosen)

    def _rank(self, x: np.ndarray, options: int, k: int | None, allowed: np.ndarray | None) -> np.ndarray:
        fewest = options if allowed is None else int(allowed.sum(axis=1).min(initial=options))
        k = fewest if k is None else min(fewest, checks.whole_number("k", k, at_least=1))
        return top_of_each(self._epsilon_scores(x, allowed), k, self.rng)

    def _probabilities(self, rule: ChoiceRule, allowed: np.ndarray | None) -> np.ndarray:
        probabilities = rule(allowed)
        if self.epsilon:
            mix_with_uniform(probabilities, self.epsilon, allowed)
        return probabilities

    def _vectors(self, name: str, x: Any, ranks: tuple[int, ...] = (1, 2)) -> np.ndarray:
        """The caller's contexts or candidates as a checked array."""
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
        return checks.as_features(name, x, self.features, ranks, limit=self.limit)


class VectorScores(Scores):
    """The scores of one decision, a batch of one. `options` picks the candidates out of all the arms."""

    def __init__(self, bandit: VectorBandit, x: np.ndarray, options: np.ndarray | None = None) -> None:
        self._bandit = bandit
        self._x = x
        self._options = options
        self._rule = bandit._choice_rule(x)

    def probabilities(self, allowed: np.ndarray | None = None) -> np.ndarray:
        if self._options is None:
            return self._bandit._probabilities(self._rule, None if allowed is None else allowed[None])[0]
        mask = np.zeros(self._bandit._shape(self._x), bool)
        mask[0, self._options] = True if allowed is None else allowed
        return self._bandit._probabilities(self._rule, mask)[0, self._options]

    def expected_rewards(self, slot: int = 0) -> np.ndarray:
        rewards = self._bandit._expected_rewards(self._x)[0]
        return rewards if self._options is None else rewards[self._options]


@runtime_checkable
class Additive(Protocol):
    """A bandit whose knowledge is sums. Workers with any other are merged by learning their rows again."""

    def merge_descendants(self, descendants: Sequence[State]) -> None: ...


def _column_names(x: Any) -> list[str] | None:
    """The names of a DataFrame's columns, or of the fields of one of its rows, if they are distinct texts."""
    labels = x.columns if hasattr(x, "columns") else x.index if hasattr(x, "iloc") else ()
    names = list(labels)
    named = names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if named else None
