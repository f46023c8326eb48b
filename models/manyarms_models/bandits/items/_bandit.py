"""A bandit that ranks a changing catalogue."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.features import Item, ItemCache, ItemId, hashed_entries, plain_tree
from manyarms_models.bandits.items import _kernels
from manyarms_models.bandits.items._rewards import RewardStats
from manyarms_models.bandits.items._slates import draw, slot_probabilities
from manyarms_models.state import State

MAX_SLOTS = 100
MAX_PRODUCTS = 10**7
"""Of a context's values and its candidates', in one ranking."""

_MAX_PRODUCTS_OF_AN_ITEM = 10**6
_PRIOR_ROWS = 2**14
_PSEUDO_REWARDS_PER_SLOT = 50
_FIELD_ROWS = 2**14
_ENTRY_BYTES = 24


@dataclass(frozen=True)
class Ranking:
    """What `rank` chose.

    Attributes:
        items: The ids of the chosen items, best slot first.
        propensities: The probability that each had of filling its slot, given the slots before it.
        id: From a `LiveBandit`, what `reward` knows the ranking by.
        probabilities: From a `LiveBandit`, each candidate's probability of filling the first slot, by id.
            They are in the order of preference.
    """

    items: list[ItemId]
    propensities: list[float]
    id: int | str | None = None
    probabilities: dict[ItemId, float] = field(default_factory=dict, repr=False)


class ItemBandit:
    """A contextual bandit for items that have features, and that come and go. It needs no tuning.

    Contexts and items are nested dicts in raw units. Text and the members of lists are categories; numbers
    are standardised as they come. The reward is modelled as linear in all products of a context entry and an
    item entry, hashed into 2^bits weights (Weinberger et al. 2009) with independent Gaussian posteriors.
    The prior of each pair of fields is learnt too, so that fields which say nothing soon cost little.
    An item's score is its mean plus an exploration bonus. A slot's own effect is taken out before learning.

    Args:
        epsilon: The share of slots that are filled uniformly. It is what lets a log judge other policies.
        bits: The logarithm of the number of weights, from 8 to 26. Each weight takes 16 bytes.
        forgetting: Each time that a weight learns, its earlier evidence is multiplied by this.
        ignore: Dotted paths in contexts or items that are no features, such as `user.email`.
        categorical: Dotted paths that are categories even where they hold numbers, such as `postcode`. They
            are read as a table's cells are: spaces around them do not count, and `NA` is missing.
        seed: Seeds every random choice.

    Attributes:
        learnt: How many rewards it has learnt.

    Raises:
        ValueError: If an argument is out of range.

    Example:
        >>> bandit = ItemBandit(seed=0)
        >>> items = [{"id": "boots", "price": 89.0}, {"id": "sandals", "price": 25.0, "tags": ["sale"]}]
        >>> winter = {"weather": {"snow": True}}
        >>> for item, reward in zip(items * 20, [1, 0] * 20):
        ...     bandit.learn(winter, item, reward)
        >>> bandit.rank(winter, items, slots=2).items
        ['boots', 'sandals']
    """

    kind: ClassVar[str] = "items"
    limit: ClassVar[float] = checks.LARGEST
    """The largest magnitude of a reward."""
    _slots: list[RewardStats]

    def __init__(
        self,
        *,
        epsilon: float = 0.05,
        bits: int = 18,
        forgetting: float = 0.9995,
        ignore: Iterable[str] = (),
        categorical: Iterable[str] = (),
        seed: int | None = None,
    ) -> None:
        self.epsilon = checks.number("epsilon", epsilon, at_least=0, at_most=1)
        self.bits = int(checks.number("bits", checks.whole_number("bits", bits, at_least=8), at_most=26))
        self.forgetting = checks.forgetting(forgetting)
        self.ignore = _paths("ignore", ignore)
        self.categorical = _paths("categorical", categorical)
        self.rng = np.random.default_rng(checks.seed_or_entropy(seed))
        self._forget()
        self._cache: ItemCache[bytes] = ItemCache()

    def rank(self, context: Any, items: Sequence[Item], *, slots: int = 1) -> Ranking:
        """Choose an item for each slot, best slot first.

        Args:
            context: What is known before the decision, as a dict. It may be nested, or `None`.
            items: The candidates, each a dict with a unique `id`.
            slots: How many different items to choose.

        Returns:
            The chosen items, each with the probability that it had of filling its slot.

        Raises:
            ValueError: If two items share an id, there are fewer items than slots, or a value is no JSON.
        """
        scores = self.scores(context, items)
        if checks.whole_number("slots", slots, at_least=1) > min(len(items), MAX_SLOTS):
            raise ValueError(
                f"slots is {slots}; there are {len(items)} item(s), and the limit is {MAX_SLOTS}."
            )
        ranking = Ranking([], [])
        left = np.ones(len(items), bool)
        for _ in range(slots):
            probabilities = slot_probabilities(scores, left, self.epsilon)
            index = draw(probabilities, self.rng.random())
            left[index] = False
            ranking.items.append(items[index]["id"])
            ranking.propensities.append(float(probabilities[index]))
        return ranking

    def learn(self, context: Any, item: Item, reward: float, slot: int = 0) -> None:
        """Learn the reward of an item that was shown. It may come at any time, in any order and any unit.

        Args:
            context: The decision's.
            item: The item's dict, as it was then.
            reward: What it earned. Higher is better.
            slot: Where it was shown, from 0.

        Raises:
            ValueError: If an argument does not fit. Nothing is learnt then.
        """
        reward = checks.as_reward(reward, self.limit)
        if checks.whole_number("slot", slot, at_least=0) >= MAX_SLOTS:
            raise ValueError(f"slot is {slot}; slots are numbered from 0 to {MAX_SLOTS - 1}.")
        context_entries, item_entries, _ = self._entries(context, [item])
        _kernels.observe(self._moments, context_entries)
        _kernels.observe(self._moments, item_entries)
        reward = self._overall.winsorized(reward)
        self._slots += [RewardStats() for _ in range(len(self._slots), slot + 1)]
        for stats in (self._overall, self._slots[slot]):
            stats.add_reward(reward)

        level, gain = self._slot_effect(slot)
        target = (reward - level) / gain
        effect = _kernels.update(
            self._table,
            self._priors,
            self._moments,
            context_entries,
            item_entries,
            target,
            self._overall.variance,
            self.forgetting,
        )
        for stats in (self._overall, self._slots[slot]):
            stats.add_effect(effect)
        self.learnt += 1

    def scores(self, context: Any, items: Sequence[Item]) -> np.ndarray:
        """Compute what the items are ranked by. It draws no random number.

        Args:
            context: What is known before the decision.
            items: The candidates.

        Returns:
            For each item, its expected gain over an average one, plus a bonus for what is unknown of it.

        Raises:
            ValueError: As `rank` does.
        """
        means, deviations = self._effects(context, items)
        return means + (math.sqrt(self._overall.variance) or 1.0) * deviations

    def probabilities(self, context: Any, items: Sequence[Item]) -> np.ndarray:
        """Compute each item's probability of filling the first slot. It draws no random number.

        Args:
            context: What is known before the decision.
            items: The candidates.

        Returns:
            A probability for each item.

        Raises:
            ValueError: As `rank` does.
        """
        return slot_probabilities(self.scores(context, items), np.ones(len(items), bool), self.epsilon)

    def expected_rewards(self, context: Any, items: Sequence[Item], slot: int = 0) -> np.ndarray:
        """Predict each item's reward, with no exploration bonus.

        Args:
            context: What is known before the decision.
            items: The candidates.
            slot: Where they would be shown.

        Returns:
            A reward for each item.

        Raises:
            ValueError: As `rank` does.
        """
        level, gain = self._slot_effect(checks.whole_number("slot", slot, at_least=0))
        return level + gain * self._effects(context, items)[0]

    def get_knowledge(self) -> State:
        """Copy all that was learnt. It holds hashes and sums, and none of the text that it has seen.

        Returns:
            JSON values and numpy arrays.
        """
        learnt = {
            "table": self._table.any(axis=1),
            "priors": self._priors[:, 1] > 0,
            "moments": self._moments[:, 0] > 0,
        }
        return {
            **{f"{name}_rows": np.flatnonzero(rows).astype(np.int32) for name, rows in learnt.items()},
            **{name: getattr(self, f"_{name}")[rows] for name, rows in learnt.items()},
            "rewards": [vars(stats).copy() for stats in (self._overall, *self._slots)],
            "learnt": self.learnt,
        }

    def set_knowledge(self, knowledge: State) -> None:
        """Replace all that was learnt.

        Args:
            knowledge: What `get_knowledge` gave for a bandit with the same `bits`.
        """
        self._forget()
        for name in ("table", "priors", "moments"):
            getattr(self, f"_{name}")[knowledge[f"{name}_rows"]] = knowledge[name]
        self._overall, *self._slots = (RewardStats(**stats) for stats in knowledge["rewards"])
        self.learnt = knowledge["learnt"]

    def get_state(self) -> State:
        """Copy the whole bandit.

        Returns:
            JSON values and numpy arrays, from which `from_state` goes on with identical choices.
        """
        rng = self.rng.bit_generator.state
        return {"arguments": self._arguments(), "knowledge": self.get_knowledge(), "rng": rng}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild a bandit.

        Args:
            state: What `get_state` gave.

        Returns:
            A bandit that shares nothing with `state`.
        """
        bandit = cls(**state["arguments"])
        bandit.set_knowledge(state["knowledge"])
        bandit.rng.bit_generator.state = state["rng"]
        return bandit

    def __repr__(self) -> str:
        return f"ItemBandit({', '.join(f'{name}={value!r}' for name, value in self._arguments().items())})"

    def _arguments(self) -> State:
        names = ("epsilon", "bits", "forgetting")
        return {name: getattr(self, name) for name in names} | {
            "ignore": list(self.ignore),
            "categorical": list(self.categorical),
        }

    def _forget(self) -> None:
        self._table = np.zeros((2**self.bits, 2))
        self._priors = np.tile([1.0, 0.0], (_PRIOR_ROWS, 1))
        self._moments = np.zeros((_FIELD_ROWS, 4))
        self._overall = RewardStats()
        self._slots = []
        self.learnt = 0

    def _effects(self, context: Any, items: Sequence[Item]) -> np.ndarray:
        return _kernels.predict(self._table, self._priors, self._moments, *self._entries(context, items))

    def _entries(self, context: Any, items: Sequence[Item]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The context's entries, those of all items, and where each item's end."""
        context = plain_tree("context", {} if context is None else context)
        if not isinstance(context, Mapping):
            raise ValueError(f"context is a {type(context).__name__}; give a dict, which may be nested.")
        own = np.frombuffer(hashed_entries("context", context, self.ignore, self.categorical)).reshape(-1, 3)
        hashed = self._cache.lookup(
            items, lambda item: hashed_entries("item", item, self.ignore, self.categorical)
        )
        ends = np.fromiter(accumulate(map(len, hashed)), np.int64, len(hashed)) // _ENTRY_BYTES
        if len(own) * ends[-1] > _MAX_PRODUCTS_OF_AN_ITEM:
            largest = max(map(len, hashed)) // _ENTRY_BYTES
            if len(own) * ends[-1] > MAX_PRODUCTS or len(own) * largest > _MAX_PRODUCTS_OF_AN_ITEM:
                raise ValueError(
                    f"The context's {len(own):,} values times the items' {ends[-1]:,} are too many. "
                    f"The limit is {MAX_PRODUCTS:,}, and {_MAX_PRODUCTS_OF_AN_ITEM:,} for one item."
                )
        return own, np.frombuffer(b"".join(hashed)).reshape(-1, 3), ends

    def _slot_effect(self, slot: int) -> tuple[float, float]:
        """The reward of an average item in that slot, and by how much the slot magnifies an item's effect.

        Better slots get better items, so what the model expected of a slot's items is not the slot's doing.
        """
        overall = self._overall
        if slot >= len(self._slots) or not (own := self._slots[slot]).count or not overall.variance:
            return overall.mean, 1.0
        trust = own.count / (own.count + _PSEUDO_REWARDS_PER_SLOT)
        gain = max(0.1, math.sqrt(1 - trust + trust * own.variance / overall.variance))
        return own.mean - gain * (own.effect - overall.effect), gain


def _paths(name: str, given: Iterable[str]) -> list[str]:
    paths = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(path, str) for path in paths):
        raise ValueError(f"{name} is {given!r}; give a list of dotted paths, such as ['user.email'].")
    return paths
