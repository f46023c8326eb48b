"""A bandit that ranks a changing catalogue."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any, NoReturn

import numpy as np
from pydantic import BeforeValidator, Field

from manyarms_models import checks
from manyarms_models.bandits.base import Candidates, Context, Policy, Scores
from manyarms_models.bandits.exploration import Forgetting
from manyarms_models.bandits.features import (
    Item,
    ItemCache,
    ItemId,
    hashed_entries,
    leaves,
    merged,
    nested_context,
)
from manyarms_models.bandits.items import _kernels
from manyarms_models.bandits.items._rewards import RewardStats
from manyarms_models.bandits.items._slates import draw, position_probabilities, slot_probabilities
from manyarms_models.settings import NonNegative, Probability, checked, checked_settings
from manyarms_models.state import State

MAX_SLOTS = 100
MAX_PRODUCTS = 10**7
"""Of a context's values and its candidates', in one ranking."""

_MAX_PRODUCTS_OF_AN_ITEM = 10**6
_PRIOR_ROWS = 2**14
_PSEUDO_REWARDS_PER_SLOT = 50
_FIELD_ROWS = 2**14
_ENTRY_BYTES = 24


def _as_list(paths: Any) -> Any:
    return list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]


Paths = Annotated[list[str], BeforeValidator(_as_list)]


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


class ItemScores(Scores):
    """The items' effects. The best allowed score fills a slot, or with probability ε any allowed item."""

    def __init__(self, bandit: "ItemBandit", means: np.ndarray, scores: np.ndarray) -> None:
        self._bandit = bandit
        self._means = means
        self._scores = scores

    def probabilities(self, allowed: np.ndarray | None = None) -> np.ndarray:
        left = np.ones(len(self._scores), bool) if allowed is None else allowed
        return slot_probabilities(self._scores, left, self._bandit.epsilon)

    def expected_rewards(self, slot: int = 0) -> np.ndarray:
        level, gain = self._bandit._slot_effect(checks.whole_number("slot", slot, at_least=0))
        return level + gain * self._means

    def preferences(self) -> np.ndarray:
        return self._scores

    def position_probabilities(self, slots: int) -> np.ndarray:
        return position_probabilities(self._scores, slots, self._bandit.epsilon)


class ItemBandit(Policy):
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

    kind = "items"
    bits: int
    forgetting: float
    ignore: list[str]
    categorical: list[str]
    _slots: list[RewardStats]

    @checked_settings
    def __init__(
        self,
        *,
        epsilon: Probability = 0.05,
        bits: Annotated[int, Field(ge=8, le=26)] = 18,
        forgetting: Forgetting = 0.9995,
        ignore: Paths = [],  # noqa: B006 (the check copies it)
        categorical: Paths = [],  # noqa: B006
        seed: int | None = None,
    ) -> None:
        super().__init__(epsilon=epsilon, seed=seed)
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
        scores = self.score(context, items)
        if checks.whole_number("slots", slots, at_least=1) > min(len(items), MAX_SLOTS):
            raise ValueError(
                f"slots is {slots}; there are {len(items)} item(s), and the limit is {MAX_SLOTS}."
            )
        ranking = Ranking([], [])
        left = np.ones(len(items), bool)
        for _ in range(slots):
            probabilities = scores.probabilities(left)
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
        self.update(context, item, reward, slot=slot)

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
        return self.score(context, items).preferences()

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
        return self.score(context, items).probabilities()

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
        return self.score(context, items).expected_rewards(slot)

    # The `Policy` interface.

    @property
    def learnt(self) -> int:
        return self._learnt

    def check_context(self, context: Any) -> Context:
        return nested_context(context)

    def check_decision(self, x: Any, allowed: Any = None) -> NoReturn:
        raise ValueError("An ItemBandit chooses among the items that it is given. Call rank(context, items).")

    def score(self, context: Context, candidates: Candidates = None, slot_features: Any = None) -> Scores:
        entries = self._entries(context, candidates, slot_features)
        means, deviations = _kernels.predict(self._table, self._priors, self._moments, *entries)
        return ItemScores(self, means, means + (math.sqrt(self._overall.variance) or 1.0) * deviations)

    def score_slots(self, context: Context, candidates: Candidates, slots: Sequence[Any]) -> list[Scores]:
        distinct = [features for index, features in enumerate(slots) if features not in slots[:index]]
        if len(distinct) > 1 and candidates:
            context_values = sum(1 + _count_values([context, features]) for features in distinct)
            if context_values * (len(candidates) + _count_values(list(candidates))) > MAX_PRODUCTS:
                raise ValueError(
                    f"The slots' contexts times the items have over {MAX_PRODUCTS:,} values, the limit."
                )
        scores = [self.score(context, candidates, features) for features in distinct]
        return [scores[distinct.index(features)] for features in slots]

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
        reward = checks.as_reward(reward, self.limit)
        weight = 1.0 if weight == 1 else checked("weight", weight, NonNegative)
        context_entries, item_entries, _ = self._entries(context, [candidate], slot_features)
        both_stats = self._overall, self._stats_of(slot)
        if not weight:
            return
        _kernels.observe(self._moments, context_entries)
        _kernels.observe(self._moments, item_entries)
        reward = self._overall.winsorized(reward)
        for stats in both_stats:
            stats.add_reward(reward)
        level, gain = self._slot_effect(slot)
        effect = self._step(context_entries, item_entries, (reward - level) / gain, weight)
        for stats in both_stats:
            stats.add_effect(effect)
        self._learnt += 1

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
        old, new = (self._overall.winsorized(checks.as_reward(reward, self.limit)) for reward in (old, new))
        context_entries, item_entries, _ = self._entries(context, [candidate], slot_features)
        for stats in (self._overall, self._stats_of(slot)):
            stats.revise_reward(old, new)
        _, gain = self._slot_effect(slot)
        self._step(context_entries, item_entries, (new - old) / gain, 0.0)

    def get_posterior(self) -> State:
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
            "learnt": self._learnt,
        }

    def set_posterior(self, posterior: State) -> None:
        self._forget()
        for name in ("table", "priors", "moments"):
            getattr(self, f"_{name}")[posterior[f"{name}_rows"]] = posterior[name]
        self._overall, *self._slots = (RewardStats(**stats) for stats in posterior["rewards"])
        self._learnt = posterior["learnt"]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the stored state, which leaves out the weights that have learnt nothing."""
        return type(self).from_state, (self.get_state(),)

    def _stand_in(self) -> tuple[Policy, Sequence[Item]]:
        return ItemBandit(bits=8), [{"id": id, "price": float(id)} for id in range(3)]

    def _stats_of(self, slot: int) -> RewardStats:
        if checks.whole_number("slot", slot, at_least=0) >= MAX_SLOTS:
            raise ValueError(f"slot is {slot}; slots are numbered from 0 to {MAX_SLOTS - 1}.")
        self._slots += [RewardStats() for _ in range(len(self._slots), slot + 1)]
        return self._slots[slot]

    def _step(self, context: np.ndarray, item: np.ndarray, target: float, weight: float) -> float:
        model = self._table, self._priors, self._moments
        return _kernels.update(*model, context, item, target, weight, self._overall.variance, self.forgetting)

    def _forget(self) -> None:
        self._table = np.zeros((2**self.bits, 2))
        self._priors = np.tile([1.0, 0.0], (_PRIOR_ROWS, 1))
        self._moments = np.zeros((_FIELD_ROWS, 4))
        self._overall = RewardStats()
        self._slots = []
        self._learnt = 0

    def _entries(
        self, context: Any, items: Candidates, slot_features: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the context's hashed entries, those of all the items, and where each item's entries end."""
        context = nested_context(context)
        if slot_features:
            context = merged([context, nested_context({"slot": slot_features})])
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


def _count_values(tree: Any) -> int:
    return sum(1 for _ in leaves(tree))
