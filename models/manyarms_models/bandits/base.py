"""`Policy`, the one interface through which jobs, stores, services and evaluations use any bandit."""

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.budget import Pacer, Spending
from manyarms_models.bandits.exploration import (
    greedy_probabilities,
    mix_with_uniform,
    position_probabilities,
    sample,
)
from manyarms_models.bandits.features import Encoding, Item, plain_tree
from manyarms_models.settings import (
    Configured,
    NonNegative,
    Probability,
    checked,
    checked_settings,
    settings_of,
)
from manyarms_models.state import State

Context: TypeAlias = np.ndarray | dict[str, Any]
"""A context in plain form: a float64 vector, or a dict of JSON values."""

Candidates: TypeAlias = Sequence[Item] | None
"""Dicts with a unique `id`. A named arm is a candidate with only an id, and `None` means all the arms."""

Budget: TypeAlias = NonNegative | None

ChoiceRule: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""Maps what is added to each option's score to probabilities. Both are shaped (decisions, options).

An option that is not allowed has the offset -inf.
"""

_WARM_UP_DECISIONS = 40
_RECENT_CANDIDATES = 64


@dataclass(slots=True)
class Scores:
    """A policy's scores for the candidates of one decision or a batch. Valid until the policy next learns.

    Each result has an entry for each candidate, and only `draw` uses random numbers.

    Attributes:
        shape: The numbers of decisions and of options, which is the shape of all arrays here.
        rule: The options' scores, if the best one wins. Otherwise the rule that gives their probabilities.
        predict: Maps a slot to the expected rewards there.
        epsilon: The share of decisions that is uniform.
        view: The index that picks the results out of those arrays, such as 0 for a single decision.
        costs: Under a budget, the predicted costs.
        prices: The one or two Lagrange multipliers on cost that are in force, each with its share of the
            decisions.
    """

    shape: tuple[int, ...]
    rule: np.ndarray | ChoiceRule
    predict: Callable[[int], np.ndarray]
    epsilon: float
    view: Any = 0
    costs: Any = 0.0
    prices: Sequence[tuple[float, float]] = ()

    def probabilities(self, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return each candidate's probability of being chosen from those that a boolean mask allows."""
        if not self.prices:
            return self.probabilities_at(0.0, allowed)
        shares = [share * self.probabilities_at(price, allowed) for price, share in self.prices]
        return np.minimum(np.sum(shares, axis=0), 1.0)

    def probabilities_at(self, price: float, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return the probabilities when each score is lowered by this price times the candidate's cost."""
        offsets = np.empty(self.shape)
        offsets.fill(-np.inf)
        offsets[self.view] = 0.0 if allowed is None else np.where(allowed, 0.0, -np.inf)
        if price:
            offsets -= price * self.costs
        rule = self.rule
        probabilities = rule(offsets) if callable(rule) else greedy_probabilities(rule + offsets)
        if self.epsilon:
            mix_with_uniform(probabilities, self.epsilon, offsets)
        return probabilities[self.view]

    def expected_rewards(self, slot: int = 0) -> np.ndarray:
        """Return each candidate's predicted reward in this slot, with no exploration bonus."""
        return self.predict(slot)[self.view]

    def preferences(self) -> np.ndarray:
        """Return the values by which to sort the candidates, where higher is better."""
        values = self.predict(0) if callable(self.rule) else self.rule
        return (values - sum(price * share for price, share in self.prices) * self.costs)[self.view]

    def position_probabilities(self, slots: int) -> np.ndarray | None:
        """Return each candidate's probability of filling each slot, whatever fills the other slots.

        Returns:
            An array shaped (slots, candidates), or `None` if the policy has no closed form for it.
        """
        if callable(self.rule) or self.prices:
            return None
        return position_probabilities(self.rule[self.view], slots, self.epsilon)

    def draw(self, slots: int, rng: np.random.Generator) -> list[tuple[int, float]]:
        """Draw a different candidate for each slot.

        Returns each slot's candidate index, with its probability given the earlier slots.
        """
        left = np.ones(self.shape, bool)[self.view]
        chosen = []
        for _ in range(slots):
            probabilities = self.probabilities(left)
            index = sample(probabilities, rng.random())
            left[index] = False
            chosen.append((index, float(probabilities[index])))
        return chosen


class Policy(Configured, ABC):
    """A contextual bandit that chooses among the candidates of one decision, and learns from the reward.

    A method that raises `ValueError`, because a context or a candidate does not fit, changes nothing.

    Attributes:
        kind: The name by which experiments ask for it.
        epsilon: The share of decisions that is uniform over the allowed candidates.
        budget: The most that a decision may cost on average, or `None`.
        limit: The largest magnitude of a feature or a reward.
        encoding: How named fields become vectors, or `None` if it takes plain vectors or nested contexts.
        columns: The column names of the first DataFrame that was learnt as plain vectors, if any.
        trained_on: Hashes that identify the log it was trained on, if any, so that an evaluation can
            recognise that log.
    """

    kind: str
    epsilon: float
    budget: float | None
    encoding: Encoding | None = None
    columns: list[str] | None = None
    trained_on: State | None = None
    limit: ClassVar[float] = checks.LARGEST
    stored: ClassVar[tuple[str, ...]] = ("rng", "_seed")

    @checked_settings
    def __init__(self, *, epsilon: Probability = 0.0, budget: Budget = None, seed: int | None = None) -> None:
        self._seed = checks.seed_or_entropy(seed)
        self._pacer = None if budget is None else Pacer(budget)
        self._recent_candidates: list[Item] = []

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """The source of every random choice. Learning never draws from it."""
        return np.random.default_rng(self._seed)

    @property
    def candidates(self) -> list[Item] | None:
        """The policy's own arms as candidates, or `None` if each decision must bring its candidates."""
        return None

    @property
    @abstractmethod
    def learnt(self) -> int:
        """The number of rewards that the policy has learnt, not counting those of removed arms."""

    @abstractmethod
    def check_context(self, context: Any) -> Context:
        """Check one decision's context.

        Args:
            context: As the user gave it.

        Returns:
            The plain form that a log can store.
        """

    @abstractmethod
    def check_decision(self, x: Any, allowed: Any = None) -> tuple[Context, Candidates, np.ndarray | None]:
        """Check the arguments of the bandit's own `choose`.

        Args:
            x: One context, or one decision's candidates.
            allowed: The options to choose from, as a list or a boolean mask.

        Returns:
            The context, the candidates, and a boolean mask or `None`.
        """

    @abstractmethod
    def score(self, context: Context, candidates: Candidates = None, slot_features: Any = None) -> Scores:
        """Score the candidates of one decision.

        Args:
            context: What `check_context` returned.
            candidates: What to choose from. The id "7" also names the arm 7.
            slot_features: A dict that describes the slot. A policy may ignore it.

        Returns:
            Scores that serve any number of slots with these features.
        """

    def score_slots(self, context: Context, candidates: Candidates, slots: Sequence[Any]) -> list[Scores]:
        """Score one decision's candidates for several slots.

        Args:
            context: What `check_context` returned.
            candidates: What to choose from.
            slots: Each slot's features, or `None`.

        Returns:
            Each slot's scores. Slots that the policy cannot tell apart share them.
        """
        return [self.score(context, candidates)] * len(slots)

    @abstractmethod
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
        """Learn the reward of a candidate that was chosen.

        Args:
            context: The decision's context.
            candidate: The chosen candidate, as it was then.
            reward: What it earned. Higher is better.
            slot: Where it was shown, from 0.
            slot_features: As they were given to `score`.
            weight: The sample weight. A weight of 2 counts like two such rewards.
        """

    @abstractmethod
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
        """Correct a reward that `update` has learnt, without counting its decision again.

        Args:
            context: The decision's context.
            candidate: The chosen candidate, as it was then.
            old: The reward that was learnt.
            new: The reward that it should have been.
            slot: Where the candidate was shown, from 0.
            slot_features: As they were given to `update`.
            age: How many rewards have been learnt since. Only a policy that forgets needs it.
        """

    def update_slate(self, context: Context, candidates: Sequence[Item], reward: float) -> None:
        """Learn one reward that several candidates earned together.

        Args:
            context: The decision's context.
            candidates: The chosen candidates, in the order of their slots.
            reward: What they earned in all.
        """
        for slot, candidate in enumerate(candidates):
            self.update(context, candidate, reward / len(candidates), slot=slot)

    def update_cost(self, context: Context, candidate: Item, cost: float) -> None:
        """Learn what a chosen candidate cost. It may come before or after its reward.

        Without a budget, the cost is checked and then ignored.

        Args:
            context: The decision's context.
            candidate: The chosen candidate, as it was then.
            cost: 0 or more, in the unit of the budget.
        """
        cost = checked("cost", cost, NonNegative)
        if self._pacer is None:
            return
        self._cost_model.update(context, candidate, self._pacer.clipped(cost))
        if self.candidates is None:  # the rivals of this candidate are unknown, so recent ones stand in
            others = [each for each in self._recent_candidates if each["id"] != candidate["id"]]
            self._recent_candidates = [*others[1 - _RECENT_CANDIDATES :], plain_tree("item", candidate)]
        if self._pacer.wants_probe:
            scores = self.score(context, self._recent_candidates or None)
            self._pacer.probe(scores.probabilities_at, scores.costs[0], self._reward_deviation())
        self._pacer.add(cost)

    def spending(self) -> Spending | None:
        """Report how the costs so far stand against the budget.

        Returns:
            The budget, the mean cost and whether the budget can be met. `None` if there is no budget.
        """
        return self._pacer.spending() if self._pacer else None

    def choose_among(self, context: Context, candidates: Candidates = None, slots: int = 1) -> list[int]:
        """Draw a different candidate for each slot.

        Args:
            context: What `check_context` returned.
            candidates: What to choose from.
            slots: How many to draw.

        Returns:
            Their indices, best slot first.
        """
        return [index for index, _ in self.score(context, candidates).draw(slots, self.rng)]

    def forget_category(self, field: str, value: str) -> None:
        """Remove a category's text from the encoder, so that no state holds it and it reads as unseen.

        Args:
            field: The field's name.
            value: The category.
        """

    @property
    def additive(self) -> bool:
        """Whether all that the policy learns is kept as sums, which `merge_descendants` requires."""
        return False

    def merge_descendants(self, descendants: Sequence[State]) -> None:
        """Merge in what copies of this policy have learnt since they were copied from it.

        Args:
            descendants: Each copy's `get_posterior`.
        """
        raise NotImplementedError("Only an additive policy can be merged.")

    def get_posterior(self) -> State:
        """Return a copy of everything that the policy has learnt.

        Returns:
            JSON values and numpy arrays. The settings and the random stream are not part of them.
        """
        if self._pacer is None:
            return {}
        costs = {"costs": self._cost_model.get_posterior(), "recent": copy.deepcopy(self._recent_candidates)}
        return {"budget": self._pacer.get_state() | costs}

    def set_posterior(self, posterior: State) -> None:
        """Replace all that was learnt.

        Args:
            posterior: What `get_posterior` returned for a bandit with the same arms, features and settings.
        """
        if self._pacer and (stored := posterior.get("budget")):
            self._pacer.set_state(stored)
            self._cost_model.set_posterior(stored["costs"])
            self._recent_candidates = copy.deepcopy(stored["recent"])

    def arguments(self) -> State:
        return {name: getattr(self, name) for name in settings_of(self._stored_class())}

    def get_state(self) -> State:
        source = {"trained_on": self.trained_on} if self.trained_on else {}
        return super().get_state() | {"posterior": self.get_posterior()} | source

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.set_posterior(state["posterior"])
        self.trained_on = state.get("trained_on")

    def copy(self) -> Self:
        """Return an independent copy on the CPU. A user's subclass is copied as its parent."""
        return self._stored_class().from_state(self.get_state())

    def blank(self, **settings: Any) -> Self:
        """Return an untrained copy with the same arms, features and random stream.

        Args:
            **settings: Settings to change in the copy.
        """
        state = Configured.get_state(self)
        features = {"features": self.encoding} if self.encoding else {}
        blank = self._stored_class()(**state["arguments"] | features | settings, seed=self._seed)
        Configured.set_state(blank, state)
        return blank

    def warm_up(self) -> None:
        """Compile every loop that deciding and learning will use, on a small stand-in for this policy."""
        policy, candidates = self._stand_in()
        for step, context in enumerate(np.random.default_rng(0).normal(size=(_WARM_UP_DECISIONS, 2))):
            scores = policy.score(context, candidates)
            scores.draw(2, policy.rng)
            scores.preferences()
            scores.position_probabilities(2)
            policy.update(context, candidates[step % 2], float(step % 3 == 0))
        policy.revise(context, candidates[step % 2], float(step % 3 == 0), 2.0)
        policy.update(context, candidates[0], 1.0, weight=1e9)  # so large that a regression is solved anew
        policy.update_cost(context, candidates[0], 1.0)
        policy.copy()
        if self.encoding and self.encoding.free_texts:
            self.encoding.encode({})

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        return f"{type(self).__name__}({arguments})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(state))  # Ray unpickles arrays as read-only

    @functools.cached_property
    def _cost_model(self) -> Self:
        """A policy of the same kind that learns the costs as its rewards. It never chooses."""
        return self.blank(budget=None)

    def _reward_deviation(self) -> float:
        """Return the rewards' standard deviation, or 0 if it is unknown."""
        return 0.0

    @abstractmethod
    def _stand_in(self) -> tuple["Policy", Sequence[Item]]:
        """Return a small policy with the same settings for contexts of two numbers, and three candidates."""

    def _stored_class(self) -> Any:
        """Return the class that `load` would give: the most basic ancestor that is not abstract."""
        ancestors = reversed(type(self).__mro__)
        return next(cls for cls in ancestors if issubclass(cls, Policy) and not inspect.isabstract(cls))
