"""A bandit whose estimates come from the nearest contexts that it remembers."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm, as_labels
from manyarms_models.bandits.auto._statistics import RewardStats
from manyarms_models.bandits.base import Budget
from manyarms_models.bandits.exploration import Alpha
from manyarms_models.bandits.named import Bandit
from manyarms_models.settings import Count, Probability, checked_settings
from manyarms_models.state import State

if TYPE_CHECKING:
    import torch

_LARGEST = 1e15  # the memory adds up squares in float32
_SHARPNESS = 8.0
_WIDTH = 0.6  # in standard deviations of the reward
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
        alpha: The width of exploration, in units of reward. `"auto"` follows the scale of the rewards, keeps
            trying neglected arms, and ignores outliers.
        ridge: The strength of the prior that every reward is 0, in pulls.
        neighbours: How many contexts a decision rests on.
        capacity: How many different contexts it keeps. The context that it learnt from longest ago is evicted
            first.
        epsilon: The exploration floor: this share of decisions is uniform.
        budget: The most that a decision may cost on average. Report each cost to `learn`.
        seed: Seeds the floor and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or arms × capacity is over 2²⁸.

    Examples:
        >>> bandit = EpisodicBandit(["left", "right"], features=1, seed=0)
        >>> bandit.learn([[1.0], [1.0]], ["left", "right"], [0.0, 1.0])
        >>> bandit.expected_rewards([1.0]).round(1).tolist()
        [0.0, 0.9]
    """

    kind = "episodic"
    limit = _LARGEST
    alpha: float | Literal["auto"]
    ridge: float
    neighbours: int
    capacity: int

    @checked_settings
    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        alpha: Alpha = "auto",
        ridge: Annotated[float, Field(ge=1 / _LARGEST, le=_LARGEST)] = 0.1,
        neighbours: Count = 50,
        capacity: Count = 50_000,
        epsilon: Probability = 0.0,
        budget: Budget = None,
        seed: int | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        from manyarms_models.episodic import NeuralDictionary  # it imports torch

        checks.whole_number("capacity", capacity, at_least=neighbours)
        self._clips_outliers = alpha == "auto"
        super().__init__(arms, features, epsilon=epsilon, budget=budget, seed=seed)
        self._rewards = RewardStats(0)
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
        """Each arm's weighted number of pulls, in the contexts that are still stored."""
        return self._totals[: len(self._memory), 0].sum(axis=0)

    def get_posterior(self) -> State:
        return super().get_posterior() | {
            "rewards": self._rewards.get_state(),
            "memory": self._memory.get_state(),
            "totals": self._totals[: len(self._memory)].copy(),
            "spread": {"seen": self._seen, "mean": self._mean.copy(), "scatter": self._scatter},
        }

    def set_posterior(self, posterior: State) -> None:
        super().set_posterior(posterior)
        self._rewards.set_state(posterior["rewards"])
        self._memory = type(self._memory).from_state(posterior["memory"], device=self._memory.device)
        self._totals[: len(self._memory)] = posterior["totals"]
        self._identities = dict(enumerate(map(np.ndarray.tobytes, posterior["memory"]["keys"])))
        self._slots = {known: slot for slot, known in self._identities.items()}
        spread = posterior["spread"]
        self._seen = spread["seen"]
        self._mean = spread["mean"].copy()
        self._scatter = spread["scatter"]

    def _index(self, arm: Any) -> int:
        return super()._index(as_labels(arm, 1)[0])  # one context may come with a list of one arm

    def _check_size(self, arms: int) -> None:
        if arms * self.capacity > _MAX_CELLS:
            raise ValueError(f"arms × capacity may be at most {_MAX_CELLS:,}. Lower the capacity.")

    def _resize(self, kept: Sequence[int], added: int) -> None:
        """Keep the `kept` arms and add `added` new arms.

        `_totals` is a view of an array with spare columns, which are never written and so stay 0.
        """
        count = len(kept) + added
        base = self._totals.base
        storage = base if isinstance(base, np.ndarray) and base.ndim == 3 else self._totals
        if storage.shape[2] < count or kept != range(self._totals.shape[2]):
            stored = len(self._memory)
            columns = min(2 * count, _MAX_CELLS // self.capacity) if added else count
            storage = np.zeros((self.capacity, 2, columns))
            storage[:stored, :, : len(kept)] = self._totals[:stored, :, list(kept)]
        self._totals = storage[..., :count]

    def _learn(self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        for context, arm, reward, weight in zip(x.astype(np.float32), arms, rewards, weights, strict=True):
            if not weight:
                continue
            self._totals[self._slot_of(context), :, arm] += weight, weight * reward
            self._rewards.add(float(reward), float(weight))
            self._seen += float(weight)
            away = weight * (context - self._mean)  # Welford's update
            self._mean += away / self._seen
            self._scatter += float(away @ (context - self._mean))

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        slot = self._slots.get((x.astype(np.float32) + 0).tobytes())
        if slot is not None and self._totals[slot, 0, arm]:  # otherwise the decision has been forgotten
            self._totals[slot, 1, arm] += new - old
            self._rewards.revise(old, new, 1.0)

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        return self._bounds(x, explore=False)

    def _rule(self, x: np.ndarray) -> np.ndarray:
        return self._bounds(x, explore=True)

    def _reward_deviation(self) -> float:
        return self._rewards.deviation

    def _bounds(self, x: np.ndarray, *, explore: bool) -> np.ndarray:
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
            prior = self._rewards.origin + self._rewards.lowest if self.alpha == "auto" else 0.0
            bounds[block] = (rewards + self.ridge * prior) / (pulls + self.ridge)
            if explore:
                bounds[block] += self._bonuses(pulls, sparseness)
        return bounds

    def _bonuses(self, pulls: np.ndarray, sparseness: np.ndarray | float) -> np.ndarray:
        if self.alpha != "auto":
            return self.alpha * sparseness / np.sqrt(pulls + self.ridge)
        # Where a context recurs, an arm that has had few of its pulls gets a bonus as in MOSS.
        neglect = np.log(np.maximum(pulls.sum(axis=1, keepdims=True) / (3 * (pulls + 1)), 1))
        widths = _WIDTH * sparseness / np.sqrt(pulls + self.ridge) + np.sqrt(2 * neglect / (pulls + 1))
        return (self._rewards.deviation or abs(self._rewards.origin)) * widths

    def _slot_of(self, context: np.ndarray) -> int:
        """Return a context's slot in the memory, adding it if it is new. Duplicates would fill the memory."""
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
