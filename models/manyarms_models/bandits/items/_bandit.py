"""A bandit that ranks a changing catalogue."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NoReturn

import numpy as np
from pydantic import BeforeValidator, Field

from manyarms_models import checks
from manyarms_models.bandits.base import Budget, Candidates, Context, Policy, Scores
from manyarms_models.bandits.exploration import Forgetting, as_costs
from manyarms_models.bandits.features import Item, ItemCache, ItemId, merged, nested_context
from manyarms_models.bandits.items._entries import MAX_PRODUCTS, Entries, Hashed, hashed
from manyarms_models.bandits.items._regression import HashedRegression, RecentRewards
from manyarms_models.bandits.items._revenue import SizeModel
from manyarms_models.settings import NonNegative, Probability, checked, checked_settings
from manyarms_models.state import State

MAX_SLOTS = 100

_PSEUDO_REWARDS_PER_SLOT = 50
_EXPLAINED = 0.08  # the share of the reward's variance that the features are at first expected to explain
_SIZED_BONUS = 0.3  # the exploration bonus when scores are multiplied by reward sizes, in standard deviations
_FIRST_REWARDS = 8  # the first this many nonzero rewards are checked for an outlier
_MISTAKEN = 30.0  # the largest is an outlier if it is over this many times the next largest


def _as_list(paths: Any) -> Any:
    return list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]


Paths = Annotated[list[str], BeforeValidator(_as_list)]


@dataclass(frozen=True)
class Ranking:
    """What `rank` chose.

    Attributes:
        items: The ids of the chosen items, best slot first.
        propensities: The probability that each had of filling its slot, given the slots before it.
        id: From a `LiveBandit`, the id to pass to `reward`.
        probabilities: From a `LiveBandit`, each candidate's probability of filling the first slot, by id. The
            candidates are in order of preference.
    """

    items: list[ItemId]
    propensities: list[float]
    id: int | str | None = None
    probabilities: dict[ItemId, float] = field(default_factory=dict, repr=False)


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
        text: Whether to read the words of titles and other texts, and how similar an item's texts and
            vectors are to the context's.
        revenue: Whether to learn the chance of a reward apart from its size, while most rewards are 0.
        budget: The most that a slot may cost on average. Report each cost to `learn`.
        seed: Seeds every random choice.

    Raises:
        ValueError: If an argument is out of range.

    Examples:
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
    text: bool
    revenue: bool
    _slots: list[RecentRewards]
    _first_rewards: list[float]

    @checked_settings
    def __init__(
        self,
        *,
        epsilon: Probability = 0.05,
        bits: Annotated[int, Field(ge=8, le=26)] = 18,
        forgetting: Forgetting = 0.9995,
        ignore: Paths = [],  # noqa: B006 (the check copies it)
        categorical: Paths = [],  # noqa: B006
        text: bool = True,
        revenue: bool = True,
        budget: Budget = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(epsilon=epsilon, budget=budget, seed=seed)
        self._start_afresh()
        self._learnt = 0
        self._cache: ItemCache[Hashed] = ItemCache()

    def rank(self, context: Any, items: Sequence[Item], *, slots: int = 1) -> Ranking:
        """Choose an item for each slot, best slot first.

        Args:
            context: What is known before the decision, as a dict. It may be nested, or `None`.
            items: The candidates, each a dict with a unique `id`.
            slots: How many different items to choose.

        Returns:
            The chosen items, each with the probability that it had of filling its slot.

        Raises:
            ValueError: If two items share an id, there are fewer items than slots, or a value cannot be
                converted to JSON.
        """
        scores = self.score(context, items)
        if checks.whole_number("slots", slots, at_least=1) > min(len(items), MAX_SLOTS):
            raise ValueError(
                f"slots is {slots}; there are {len(items)} item(s), and the limit is {MAX_SLOTS}."
            )
        chosen = scores.draw(slots, self.rng)
        return Ranking([items[index]["id"] for index, _ in chosen], [propensity for _, propensity in chosen])

    def learn(
        self, context: Any, item: Item, reward: float, slot: int = 0, cost: float | None = None
    ) -> None:
        """Learn the reward of an item that was shown. It may come at any time, in any order and any unit.

        Args:
            context: The context of the decision.
            item: The item's dict, as it was then.
            reward: What it earned. Higher is better.
            slot: Where it was shown, from 0.
            cost: What showing it cost. A bandit with a `budget` needs it.

        Raises:
            ValueError: If an argument does not fit. Nothing is learnt then.
        """
        costs = as_costs(cost, 1, self.budget)
        self.update(context, item, reward, slot=slot)
        for spent in costs:
            self.update_cost(context, item, spent)

    def scores(self, context: Any, items: Sequence[Item]) -> np.ndarray:
        """Compute the scores by which the items are ranked. This draws no random number.

        Args:
            context: What is known before the decision.
            items: The candidates.

        Returns:
            A score for each item. It rises with the expected reward and with the uncertainty about that
            reward.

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
        return self.score_slots(context, candidates, [slot_features])[0]

    def score_slots(self, context: Context, candidates: Candidates, slots: Sequence[Any]) -> list[Scores]:
        distinct = [features for index, features in enumerate(slots) if features not in slots[:index]]
        decisions = []
        products = 0
        for features in distinct:
            decisions.append(self._decision(context, candidates, features))
            products += decisions[-1].products().sum() if len(distinct) > 1 else 0
            if products > MAX_PRODUCTS:
                raise ValueError(
                    f"The slots' contexts times the items have over {MAX_PRODUCTS:,} values, the limit."
                )
        scores = [self._scores(decision) for decision in decisions]
        if self._pacer:
            costs = self._cost_model.score(context, candidates).predict(0)
            scores = [replace(each, costs=costs, prices=self._pacer.prices) for each in scores]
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
        decision = self._decision(context, [candidate], slot_features)
        self._stats_of(slot)  # raises if the slot is out of range
        if not weight:
            return
        self._review_first_rewards(reward)
        both_stats = self._overall, self._stats_of(slot)
        if self.revenue:
            self._size_model.add(decision, reward)
        reward = self._target(decision, reward)
        decision = self._size_model.with_log_price(decision)
        self._regression.observe(decision)
        for stats in both_stats:
            stats.add_reward(reward)
        level, gain = self._slot_effect(slot)
        effect = self._regression.update(decision, (reward - level) / gain, weight, self._overall.variance)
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
        old, new = (checks.as_reward(reward, self.limit) for reward in (old, new))
        decision = self._decision(context, [candidate], slot_features)
        both_stats = self._overall, self._stats_of(slot)
        if self._review_first_rewards(new):
            return
        if self.revenue:
            self._size_model.add(decision, new, replaces=old)
        old, new = (self._target(decision, each) for each in (old, new))
        decision = self._size_model.with_log_price(decision)
        for stats in both_stats:
            stats.revise_reward(old, new)
        _, gain = self._slot_effect(slot)
        self._regression.update(decision, (new - old) / gain, 0.0, self._overall.variance)

    def get_posterior(self) -> State:
        """Return a copy of everything learnt. Contexts appear in it only as hashes and sums, never as text.

        Returns:
            JSON values and numpy arrays.
        """
        rewards = [stats.get_state() for stats in (self._overall, *self._slots)]
        sizes = {"sizes": self._size_model.get_state()} if self.revenue else {}
        own = {"rewards": rewards, "learnt": self._learnt, "first_rewards": [*self._first_rewards]} | sizes
        return super().get_posterior() | self._regression.get_state() | own

    def set_posterior(self, posterior: State) -> None:
        super().set_posterior(posterior)
        self._regression.set_state(posterior)
        self._overall, *self._slots = (RecentRewards(**stats) for stats in posterior["rewards"])
        self._learnt = posterior["learnt"]
        self._first_rewards = [*posterior["first_rewards"]]
        if self.revenue:
            self._size_model.set_state(posterior["sizes"])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the stored state, which leaves out the weights that have learnt nothing."""
        return type(self).from_state, (self.get_state(),)

    def _stand_in(self) -> tuple[Policy, Sequence[Item]]:
        return ItemBandit(bits=8, budget=self.budget), [{"id": id, "price": float(id)} for id in range(3)]

    def _scores(self, decision: Entries) -> Scores:
        means, deviations = self._regression.predict(self._size_model.with_log_price(decision))[:, None]
        sizes = self._size_model.factors(decision) if self.revenue else None
        bonuses = (self._reward_unit or 1.0) * deviations
        if sizes is None:
            scores = means + bonuses
        else:
            # Multiplied by a price, a bonus would favour expensive items that seldom sell. So with a price
            # and ε > 0, only ε explores.
            share = 0.0 if self._size_model.price and self.epsilon else _SIZED_BONUS
            scores = sizes * (self._overall.mean + means + share * bonuses)

        def predict(slot: int) -> np.ndarray:
            level, gain = self._slot_effect(checks.whole_number("slot", slot, at_least=0))
            rewards = level + gain * means
            return rewards if sizes is None else sizes * np.maximum(rewards, 0)

        return Scores(scores.shape, scores, predict, self.epsilon)

    def _target(self, decision: Entries, reward: float) -> float:
        return self._overall.winsorized(self._size_model.without_size(decision, reward))

    def _start_afresh(self) -> None:
        self._regression = HashedRegression(self.bits, self.forgetting, _EXPLAINED)
        self._size_model = SizeModel(self.forgetting)
        self._overall = RecentRewards()
        self._slots = []
        self._first_rewards = []

    def _review_first_rewards(self, reward: float) -> bool:
        """Reset the model, and return True, if one of the first rewards is far larger than the others.

        That reward came too early to be clipped as an outlier, and would set the scale for all later rewards.
        """
        if not reward or len(self._first_rewards) >= _FIRST_REWARDS:
            return False
        self._first_rewards = sizes = sorted([*self._first_rewards, abs(reward)])
        if is_mistaken := len(sizes) == _FIRST_REWARDS and sizes[-1] > _MISTAKEN * sizes[-2]:
            self._start_afresh()
        return is_mistaken

    def _stats_of(self, slot: int) -> RecentRewards:
        if checks.whole_number("slot", slot, at_least=0) >= MAX_SLOTS:
            raise ValueError(f"slot is {slot}; slots are numbered from 0 to {MAX_SLOTS - 1}.")
        self._slots += [RecentRewards() for _ in range(len(self._slots), slot + 1)]
        return self._slots[slot]

    @property
    def _reward_unit(self) -> float:
        """The standard deviation of what the regression learns."""
        return math.sqrt(self._overall.variance)

    def _reward_deviation(self) -> float:
        sizes = self._size_model
        return self._reward_unit * (
            sizes.largest / sizes.first_sizes[0] if sizes.applies and sizes.largest else 1
        )

    def _decision(self, context: Any, items: Candidates, slot_features: Any) -> Entries:
        context = nested_context(context)
        if slot_features:
            context = merged([context, nested_context({"slot": slot_features})])
        settings = self.ignore, self.categorical, self.text
        own = hashed("context", context, *settings)
        return Entries.of(own, self._cache.lookup(items, lambda item: hashed("item", item, *settings)))

    def _slot_effect(self, slot: int) -> tuple[float, float]:
        """Return the reward of an average item in a slot, and the slot's factor on an item's effect.

        Better slots get better items, so the predicted effect of a slot's items is not credited to the slot.
        """
        overall = self._overall
        if slot >= len(self._slots) or not (own := self._slots[slot]).count or not overall.variance:
            return overall.mean, 1.0
        trust = own.count / (own.count + _PSEUDO_REWARDS_PER_SLOT)
        gain = max(0.1, math.sqrt(1 - trust + trust * own.variance / overall.variance))
        return own.mean - gain * (own.effect - overall.effect), gain
