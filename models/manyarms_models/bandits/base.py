"""What bandits with fixed arms and bandits over candidates share."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Number
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.exploration import (
    best_of,
    best_of_each,
    greedy_probabilities,
    masked,
    mix_with_uniform,
    top_of_each,
)
from manyarms_models.bandits.features import Encoding
from manyarms_models.bandits.kinds import keywords
from manyarms_models.state import State


class BaseBandit(ABC):
    """Reads features, turns a reward model's scores into choices and probabilities, and stores its state.

    The keyword-only arguments of the constructor, less `seed` and `device`, are the bandit's options. Each
    must be kept in an attribute of the same name.

    Attributes:
        kind: The name by which experiments ask for it.
        features: The length of a feature vector.
        encoding: How named fields become vectors, or `None` if only vectors are taken.
        columns: The column names of the first DataFrame that was learnt as plain vectors, if any.
        epsilon: The share of decisions that is uniform over the allowed options.
        limit: The largest magnitude of a feature or a reward.
    """

    kind: str
    features: int = 0
    columns: list[str] | None = None
    limit: ClassVar[float] = checks.LARGEST
    _knowledge_key: ClassVar[str] = "knowledge"
    _batch_rank: ClassVar[int] = 2

    def __init__(self, features: Any, epsilon: float, seed: int | None) -> None:
        self.epsilon = checks.number("epsilon", epsilon, at_least=0, at_most=1)
        self.encoding: Encoding | None = None
        if not isinstance(features, Number):
            self.encoding = features if isinstance(features, Encoding) else Encoding.of(features)
            features = self.encoding.width
        self.features = checks.whole_number("features", features, at_least=1)
        self._seed = checks.seed_or_entropy(seed)

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """The source of every random choice. Learning never draws from it."""
        return np.random.default_rng(self._seed)

    @abstractmethod
    def get_knowledge(self) -> State:
        """Copy all that was learnt.

        Returns:
            JSON values and numpy arrays. The options and the random stream are no part of them.
        """

    @abstractmethod
    def set_knowledge(self, knowledge: State) -> None:
        """Replace all that was learnt.

        Args:
            knowledge: What `get_knowledge` gave for a bandit with the same arms, features and options.
        """

    def get_state(self) -> State:
        """Copy the whole bandit.

        Returns:
            JSON values and numpy arrays, from which `from_state` goes on with identical choices.
        """
        return {
            "arguments": self._arguments(),
            "encoding": self.encoding and self.encoding.recipe,
            "columns": self.columns,
            self._knowledge_key: self.get_knowledge(),
            "rng": self.rng.bit_generator.state,
        }

    @classmethod
    def from_state(cls, state: State, *, device: Any = "cpu") -> Self:
        """Rebuild a bandit.

        Args:
            state: What `get_state` gave.
            device: `cpu`, `cuda` or `auto`, for a kind that can use a GPU.

        Returns:
            A bandit that shares nothing with `state`.
        """
        encoding = {"features": Encoding(state["encoding"])} if state.get("encoding") else {}
        placement = {"device": device} if "device" in keywords(cls) else {}
        bandit = cls(**state["arguments"] | encoding | placement)
        bandit.columns = state.get("columns")
        bandit.set_knowledge(state[cls._knowledge_key])
        bandit.rng.bit_generator.state = state["rng"]
        return bandit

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

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"

    def _arguments(self) -> State:
        names = [name for name in keywords(self._stored_class()) if name not in ("seed", "device")]
        return {name: getattr(self, name) for name in ("features", *names)}

    def _stored_class(self) -> type:
        """The class that `load` gives, which for a user's subclass is its parent."""
        return type(self)

    @abstractmethod
    def _shape(self, x: np.ndarray) -> tuple[int, ...]:
        """(decisions, options) of a batch."""

    @abstractmethod
    def _learn_choice(self, x: np.ndarray, choice: int, reward: float) -> None:
        """Learn what the option with this index earned in one decision."""

    @abstractmethod
    def _scores(self, x: np.ndarray) -> np.ndarray:
        """What the options are ranked by, as a new array. A kind that samples draws here."""

    def _score_probabilities(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Each option's probability of having the best score. A kind that samples must override this."""
        return greedy_probabilities(masked(self._scores(x), allowed))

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

    def _probabilities(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        probabilities = self._score_probabilities(x, allowed)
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
                found, known = next(
                    pair for pair in zip(names, self.columns, strict=True) if len(set(pair)) > 1
                )
                warnings.warn(
                    f"{name} has the column {found!r} where the bandit learnt {known!r}. Columns are being "
                    "read by position; rename them, or pass an array.",
                    stacklevel=4,
                )
        return checks.as_features(name, x, self.features, ranks, limit=self.limit)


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
