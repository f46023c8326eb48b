"""A bandit whose estimates come from the nearest contexts that it remembers."""

import reprlib
from collections.abc import Iterable
from numbers import Number
from typing import Any, Self

import numpy as np
import torch

from manyarms_models import checks
from manyarms_models.episodic._dictionary import NeuralDictionary
from manyarms_models.episodic._inputs import LARGEST, as_rows, as_values
from manyarms_models.linear import Arm, Encoding, as_labels, best_of_each, checked_names
from manyarms_models.state import State

_SHARPNESS = 8.0
_MAX_CELLS = 2**28
_ROWS_AT_ONCE = 256
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)


class EpisodicBandit:
    """It remembers each context with every arm's pulls and rewards there, and assumes no form of reward.

    The nearest contexts to x, at distances d of which the largest is h, have the weights exp(-8 d² / h²).
    With n an arm's weighted pulls and s its weighted rewards, its score is

        s / (n + ridge) + α (h² / v) / √(n + ridge)

    where v is the variance of all contexts, summed over the features. So an arm is tried where it has seldom
    been, and less so as the neighbourhood fills up. `x` is one context or a batch of them.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context, or example contexts with named fields, as for `DiscreteBandit`.
        alpha: The width of exploration, in units of reward.
        ridge: The strength of the prior that every reward is 0, in pulls.
        neighbours: How many contexts a decision rests on.
        capacity: How many different contexts it keeps. The one that it learnt from longest ago goes first.
        epsilon: The exploration floor: this share of decisions is uniform.
        seed: Seeds the floor and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.
    """

    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        alpha: float = 0.25,
        ridge: float = 0.1,
        neighbours: int = 50,
        capacity: int = 50_000,
        epsilon: float = 0.0,
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        names = checked_names(arms) if isinstance(arms, Iterable) else None
        count = checks.whole_number("arms", arms if names is None else len(names), at_least=1)
        self.encoding: Encoding | None = None
        if not isinstance(features, Number):
            self.encoding = features if isinstance(features, Encoding) else Encoding.of(features)
            features = self.encoding.width
        self.features = checks.whole_number("features", features, at_least=1)
        self.alpha = checks.number("alpha", alpha, at_least=0, at_most=LARGEST)
        self.ridge = checks.number("ridge", ridge, at_least=1 / LARGEST, at_most=LARGEST)
        self.neighbours = checks.whole_number("neighbours", neighbours, at_least=1)
        self.capacity = checks.whole_number("capacity", capacity, at_least=self.neighbours)
        self.epsilon = checks.number("epsilon", epsilon, at_least=0, at_most=1)
        if count * self.capacity > _MAX_CELLS:
            raise ValueError(f"arms × capacity may be at most {_MAX_CELLS:,}. Lower the capacity.")
        self.arms: tuple[Arm, ...] = names or tuple(range(count))
        self.rng = np.random.default_rng(checks.seed_or_entropy(seed))
        self._names = np.array(self.arms, dtype=None if names is None else object)
        self._indices = {name: index for index, name in enumerate(self.arms)}
        self._memory = NeuralDictionary(self.capacity, self.features, seed=0, device=device)
        self._totals = np.zeros((self.capacity, 2, count))
        """For each slot of the memory, every arm's pulls and the sum of its rewards."""
        self._slots: dict[bytes, int] = {}
        self._identities: dict[int, bytes] = {}
        """The slot of each remembered context by its bytes, and the reverse."""
        self._seen = 0
        self._mean = np.zeros(self.features)
        self._scatter = 0.0

    def choose(self, x: Any) -> Any:
        """The arm to play for a context, or an array of arms for a batch."""
        contexts, batch = self._contexts(x)
        scores = np.empty((len(contexts), len(self.arms)))
        for first in range(0, len(contexts), _ROWS_AT_ONCE):
            scores[first : first + _ROWS_AT_ONCE] = self._scores(contexts[first : first + _ROWS_AT_ONCE])
        if self.epsilon:
            scores[self.rng.random(len(scores)) < self.epsilon] = 0
        best = best_of_each(scores, self.rng)
        return self._names[best] if batch else self.arms[best[0]]

    def learn(self, x: Any, arm: Any, reward: Any) -> None:
        """Learn the reward that an arm earned in a context. A batch has one a row."""
        contexts = self._contexts(x)[0]
        indices = [self._index(name) for name in as_labels(arm, len(contexts))]
        rewards = as_values("reward", reward, len(contexts), _FLOAT64)
        for context, index, earned in zip(contexts, indices, rewards, strict=True):
            self._totals[self._slot_of(context), :, index] += 1, earned
            self._seen += 1
            away = context - self._mean  # Welford's update
            self._mean += away / self._seen
            self._scatter += float(away @ (context - self._mean))

    def get_knowledge(self) -> State:
        """A copy of all that was learnt. The random stream is no part of it."""
        return {
            "memory": self._memory.get_state(),
            "totals": self._totals[: len(self._memory)].copy(),
            "spread": {"seen": self._seen, "mean": self._mean.copy(), "scatter": self._scatter},
        }

    def set_knowledge(self, knowledge: State) -> None:
        self._memory = NeuralDictionary.from_state(knowledge["memory"], device=self._memory.device)
        self._totals[: len(self._memory)] = knowledge["totals"]
        self._identities = dict(enumerate(map(np.ndarray.tobytes, knowledge["memory"]["keys"])))
        self._slots = {known: slot for slot, known in self._identities.items()}
        spread = knowledge["spread"]
        self._seen = spread["seen"]
        self._mean = spread["mean"].copy()
        self._scatter = spread["scatter"]

    def get_state(self) -> State:
        """Everything that `from_state` needs to go on with identical choices."""
        return {
            "arguments": self._arguments(),
            "encoding": self.encoding and self.encoding.recipe,
            "knowledge": self.get_knowledge(),
            "rng": self.rng.bit_generator.state,
        }

    @classmethod
    def from_state(cls, state: State, *, device: str | torch.device = "cpu") -> Self:
        encoding = {"features": Encoding(state["encoding"])} if state["encoding"] else {}
        bandit = cls(**state["arguments"] | encoding, device=device)
        bandit.set_knowledge(state["knowledge"])
        bandit.rng.bit_generator.state = state["rng"]
        return bandit

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"EpisodicBandit({arguments})"

    def _scores(self, contexts: np.ndarray) -> np.ndarray:
        if not len(self._memory):
            return np.zeros((len(contexts), len(self.arms)))
        found = self._memory.query(contexts, min(self.neighbours, len(self._memory)), touch=False)
        squared = np.square(found.distances, dtype=float)  # (contexts, neighbours)
        reach = squared[:, -1:]
        weights = np.exp(-_SHARPNESS * squared / np.where(reach > 0, reach, 1))
        pulls, rewards = np.einsum("cn,cnta->tca", weights, self._totals[found.indices])
        sparseness = reach * self._seen / self._scatter if self._scatter else 1.0
        return rewards / (pulls + self.ridge) + self.alpha * sparseness / np.sqrt(pulls + self.ridge)

    def _slot_of(self, context: np.ndarray) -> int:
        """A context that comes again keeps its entry. Copies would crowd out all later evidence."""
        context = context + 0  # which turns -0.0 into 0.0
        known = context.tobytes()
        if (slot := self._slots.get(known)) is not None:
            self._memory._slots.use(np.array([slot]))
            return slot
        slot = self._memory.add(context, 0.0)
        if slot in self._identities:
            del self._slots[self._identities[slot]]
        self._slots[known] = slot
        self._identities[slot] = known
        self._totals[slot] = 0
        return slot

    def _contexts(self, x: Any) -> tuple[np.ndarray, bool]:
        return as_rows("x", self.encoding.encode(x) if self.encoding else x, self.features, _FLOAT32)

    def _index(self, arm: Any) -> int:
        try:
            return self._indices[arm]
        except (KeyError, TypeError):
            raise ValueError(f"Unknown arm {arm!r}. The arms are {reprlib.repr(self.arms)}.") from None

    def _arguments(self) -> State:
        arms = list(self.arms) if self._names.dtype == object else len(self.arms)
        names = ("features", "alpha", "ridge", "neighbours", "capacity", "epsilon")
        return {"arms": arms} | {name: getattr(self, name) for name in names}
