"""A bandit whose estimates come from the nearest contexts that it remembers."""

import copy
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm, as_labels
from manyarms_models.bandits.named import Bandit
from manyarms_models.episodic import LARGEST, NeuralDictionary
from manyarms_models.state import State

if TYPE_CHECKING:
    import torch

_SHARPNESS = 8.0
_MAX_CELLS = 2**28
_ROWS_PER_BLOCK = 256


class EpisodicBandit(Bandit):
    """A nearest-neighbour bandit. It stores each context with every arm's pulls and rewards there.

    The nearest contexts to x, at distances d of which the largest is h, have the weights exp(-8 d² / h²).
    With n an arm's weighted pulls and s its weighted rewards, its score is

        s / (n + ridge) + α (h² / v) / √(n + ridge)

    where v is the variance of all contexts, summed over the features. So an arm is tried where it has seldom
    been, and less so as the neighbourhood fills up.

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

    Raises:
        ValueError: If an argument is out of range, or arms × capacity is over 2²⁸.

    Example:
        >>> bandit = EpisodicBandit(["left", "right"], features=1, seed=0)
        >>> bandit.learn([[-1.0], [1.0]], ["left", "right"], [1.0, 1.0])
        >>> bandit.expected_rewards([1.0]).round(1).tolist()
        [0.0, 0.9]
    """

    kind = "episodic"
    limit = LARGEST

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
        device: "str | torch.device" = "cpu",
    ) -> None:
        self.alpha = checks.number("alpha", alpha, at_least=0, at_most=LARGEST)
        self.ridge = checks.number("ridge", ridge, at_least=1 / LARGEST, at_most=LARGEST)
        self.neighbours = checks.whole_number("neighbours", neighbours, at_least=1)
        self.capacity = checks.whole_number("capacity", capacity, at_least=self.neighbours)
        super().__init__(arms, features, epsilon=epsilon, seed=seed)
        self._memory = NeuralDictionary(self.capacity, self.features, seed=0, device=device)
        self._totals = np.zeros((self.capacity, 2, len(self.arms)))
        """For each slot of the memory, every arm's pulls and the sum of its rewards."""
        self._slots: dict[bytes, int] = {}
        self._identities: dict[int, bytes] = {}
        """The slot of each remembered context by its bytes, and the reverse."""
        self._seen = 0.0
        self._mean = np.zeros(self.features)
        self._scatter = 0.0

    @property
    def pulls(self) -> np.ndarray:
        """Each arm's rewards in the contexts that are still stored, by weight."""
        return self._totals[: len(self._memory), 0].sum(axis=0)

    def get_posterior(self) -> State:
        return {
            "memory": self._memory.get_state(),
            "totals": self._totals[: len(self._memory)].copy(),
            "spread": {"seen": self._seen, "mean": self._mean.copy(), "scatter": self._scatter},
        }

    def set_posterior(self, posterior: State) -> None:
        self._memory = NeuralDictionary.from_state(posterior["memory"], device=self._memory.device)
        self._totals[: len(self._memory)] = posterior["totals"]
        self._identities = dict(enumerate(map(np.ndarray.tobytes, posterior["memory"]["keys"])))
        self._slots = {known: slot for slot, known in self._identities.items()}
        spread = posterior["spread"]
        self._seen = spread["seen"]
        self._mean = spread["mean"].copy()
        self._scatter = spread["scatter"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(state))  # Ray unpickles arrays as read-only

    def _index(self, arm: Any) -> int:
        return super()._index(as_labels(arm, 1)[0])  # one context may come with a list of one arm

    def _check_size(self, arms: int) -> None:
        if arms * self.capacity > _MAX_CELLS:
            raise ValueError(f"arms × capacity may be at most {_MAX_CELLS:,}. Lower the capacity.")

    def _resize(self, kept: Sequence[int], added: int) -> None:
        """`_totals` is a view of an array with spare columns. Those are never written, so they stay 0."""
        count = len(kept) + added
        base = self._totals.base
        storage = base if isinstance(base, np.ndarray) and base.ndim == 3 else self._totals
        if storage.shape[2] < count or kept != range(self._totals.shape[2]):
            stored = len(self._memory)
            columns = min(2 * count, _MAX_CELLS // self.capacity) if added else count
            storage = np.zeros((self.capacity, 2, columns))
            storage[:stored, :, : len(kept)] = self._totals[:stored, :, list(kept)]
        self._totals = storage[..., :count]

    def _learn(
        self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray | None
    ) -> None:
        weights = np.ones(len(x)) if weights is None else weights
        for context, arm, reward, weight in zip(x.astype(np.float32), arms, rewards, weights, strict=True):
            if not weight:
                continue
            self._totals[self._slot_of(context), :, arm] += weight, weight * reward
            self._seen += float(weight)
            away = weight * (context - self._mean)  # Welford's update
            self._mean += away / self._seen
            self._scatter += float(away @ (context - self._mean))

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        slot = self._slots.get((x.astype(np.float32) + 0).tobytes())
        if slot is not None and self._totals[slot, 0, arm]:  # otherwise the decision has been forgotten
            self._totals[slot, 1, arm] += new - old

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        return self._bounds(x, 0.0)

    def _scores(self, x: np.ndarray) -> np.ndarray:
        return self._bounds(x, self.alpha)

    def _randomize(self, scores: np.ndarray, rows: np.ndarray) -> None:
        scores[rows] = 0  # the tie is broken at random, and a seed's draws depend on that

    def _bounds(self, x: np.ndarray, alpha: float) -> np.ndarray:
        bounds = np.zeros((len(x), len(self.arms)))
        if not len(self._memory):
            return bounds
        for first in range(0, len(x), _ROWS_PER_BLOCK):
            block = slice(first, first + _ROWS_PER_BLOCK)
            found = self._memory.query(x[block], min(self.neighbours, len(self._memory)), touch=False)
            squared = np.square(found.distances, dtype=float)  # (contexts, neighbours)
            radius = squared[:, -1:]
            weights = np.exp(-_SHARPNESS * squared / np.where(radius > 0, radius, 1))
            pulls, rewards = np.einsum("cn,cnta->tca", weights, self._totals[found.indices])
            sparseness = radius * self._seen / self._scatter if self._scatter else 1.0
            bounds[block] = rewards / (pulls + self.ridge) + alpha * sparseness / np.sqrt(pulls + self.ridge)
        return bounds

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
