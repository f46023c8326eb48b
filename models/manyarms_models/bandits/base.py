"""`Policy`, the one interface through which jobs, stores, services and evaluations use any bandit."""

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.budget import Pacer, Spending
from manyarms_models.bandits.exploration import sample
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

_WARM_UP_DECISIONS = 40
_RECENT_CANDIDATES = 64


class Scores(ABC):
    """What a policy makes of one decision's candidates. It is valid until the policy next learns.

    Each result has an entry for each candidate, and none of them draws a random number.
    """

    @abstractmethod
    def probabilities(self, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return each candidate's probability of being chosen from those that a boolean mask allows."""

    @abstractmethod
    def expected_rewards(self, slot: int = 0) -> np.ndarray:
        """Return each candidate's predicted reward in this slot, with no exploration bonus."""

    def preferences(self) -> np.ndarray:
        """Return the values by which to sort the candidates, where higher is better."""
        return self.expected_rewards()

    def position_probabilities(self, slots: int) -> np.ndarray | None:
        """Return each candidate's probability of filling each slot, whatever fills the other slots.

        Returns:
            An array shaped (slots, candidates), or `None` if the policy has no closed form for it.
        """
        return None

    def penalized(self, penalties: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        """Return what `probabilities` would if each candidate's score were lowered by its penalty."""
        raise NotImplementedError("This policy cannot keep a budget.")


class PricedScores(Scores):
    """The scores of a policy with a budget, each lowered by the price of the candidate's predicted cost."""

    def __init__(self, scores: Scores, costs: np.ndarray, pacer: Pacer) -> None:
        self._scores = scores
        self._penalties = [(price * costs, share) for price, share in pacer.prices]

    def probabilities(self, allowed: np.ndarray | None = None) -> np.ndarray:
        each = [share * self._scores.penalized(penalties, allowed) for penalties, share in self._penalties]
        return np.minimum(np.sum(each, axis=0), 1.0)

    def expected_rewards(self, slot: int = 0) -> np.ndarray:
        return self._scores.expected_rewards(slot)

    def preferences(self) -> np.ndarray:
        return self._scores.preferences() - sum(share * penalties for penalties, share in self._penalties)

    def penalized(self, penalties: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        return self._scores.penalized(penalties, allowed)


class Policy(Configured, ABC):
    """A contextual bandit that chooses among the candidates of one decision, and learns from the reward.

    A method that raises `ValueError`, because a context or a candidate does not fit, changes nothing.

    Attributes:
        kind: The name by which experiments ask for it.
        epsilon: The share of decisions that is uniform over the allowed candidates.
        budget: The most that a decision may cost on average, or `None`.
        simulates: Whether it has `simulate`, which plays many decisions at once from arrays.
        limit: The largest magnitude of a feature or a reward.
        encoding: How named fields become vectors, or `None` if it takes plain vectors or nested contexts.
        columns: The column names of the first DataFrame that was learnt as plain vectors, if any.
        trained_on: Hashes by which an evaluation knows the log that it was fitted from, if it was.
    """

    kind: str
    epsilon: float
    budget: float | None
    encoding: Encoding | None = None
    columns: list[str] | None = None
    trained_on: State | None = None
    simulates: ClassVar[bool] = False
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
        """How many rewards it has learnt. Those of a removed arm no longer count."""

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
            allowed: As `choose` takes it.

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
            weight: Learn it as if this many times.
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
        self._cost_model.update(context, candidate, cost)
        if self.candidates is None:  # the rivals of this candidate are unknown, so recent ones stand in
            others = [each for each in self._recent_candidates if each["id"] != candidate["id"]]
            self._recent_candidates = [*others[1 - _RECENT_CANDIDATES :], plain_tree("item", candidate)]
        if self._pacer.wants_probe:
            rivals = self._recent_candidates or None
            costs = self._cost_model.score(context, rivals).expected_rewards()
            self._pacer.probe(self.score(context, rivals).penalized, costs, self._reward_deviation())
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
        scores = self.score(context, candidates)
        left = np.ones(len(candidates or self.candidates or ()), bool)
        chosen: list[int] = []
        for _ in range(slots):
            chosen.append(sample(scores.probabilities(left), self.rng.random()))
            left[chosen[-1]] = False
        return chosen

    def forget_category(self, field: str, value: str) -> None:
        """Remove a category's text from the encoder, so that no state holds it and it reads as unseen.

        Args:
            field: The field's name.
            value: The category.
        """

    def probabilities_batch(
        self, contexts: Any, candidates: Candidates = None, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute the probabilities of many decisions among the same candidates.

        Args:
            contexts: A list of contexts, a 2-D array or a DataFrame.
            candidates: What each decision chooses from.
            allowed: A boolean mask, shaped (decisions, candidates).

        Returns:
            An array shaped (decisions, candidates).
        """
        scores = [self.score(context, candidates) for context in self._each_context(contexts)]
        masks = [None] * len(scores) if allowed is None else allowed
        return np.array([each.probabilities(mask) for each, mask in zip(scores, masks, strict=True)])

    def expected_rewards_batch(self, contexts: Any, candidates: Candidates = None) -> np.ndarray:
        """Predict the rewards of many decisions among the same candidates.

        Args:
            contexts: A list of contexts, a 2-D array or a DataFrame.
            candidates: What each decision chooses from.

        Returns:
            An array shaped (decisions, candidates).
        """
        scores = (self.score(context, candidates) for context in self._each_context(contexts))
        return np.array([each.expected_rewards() for each in scores])

    def update_batch(
        self, contexts: Any, candidates: Sequence[Item], chosen: np.ndarray, rewards: np.ndarray
    ) -> None:
        """Learn many decisions in order.

        Args:
            contexts: A list of contexts, a 2-D array or a DataFrame.
            candidates: What each decision chose from.
            chosen: Each decision's index into `candidates`.
            rewards: What each earned.
        """
        for context, index, reward in zip(self._each_context(contexts), chosen, rewards, strict=True):
            self.update(context, candidates[index], float(reward))

    @property
    def additive(self) -> bool:
        """Whether `merge_descendants` works, because all that the policy learns is sums."""
        return False

    def merge_descendants(self, descendants: Sequence[State]) -> None:
        """Learn all that copies of this policy have learnt since they were taken.

        Args:
            descendants: Each copy's `get_posterior`.
        """
        raise NotImplementedError("Only an additive policy can be merged.")

    def get_posterior(self) -> State:
        """Copy all that was learnt.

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
        """Return a copy with the same arms, features and random stream that has learnt nothing.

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
        allowed = np.arange(len(candidates)) > 0
        for step, context in enumerate(np.random.default_rng(0).normal(size=(_WARM_UP_DECISIONS, 2))):
            scores = policy.score(context, candidates)
            sample(scores.probabilities(), 0.5)
            scores.probabilities(allowed)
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

    @functools.cached_property
    def _cost_model(self) -> Self:
        """A policy of the same kind that learns the costs as its rewards. It never chooses."""
        return self.blank(budget=None)

    @property
    def _cost_follows(self) -> list[float] | None:
        """The `cost` for a call of `learn` whose cost is reported through `update_cost`."""
        return None if self.budget is None else []

    def _reward_deviation(self) -> float:
        """Return the rewards' standard deviation, or 0 if it is unknown."""
        return 0.0

    @abstractmethod
    def _stand_in(self) -> tuple["Policy", Sequence[Item]]:
        """Return a small policy with the same settings for contexts of two numbers, and three candidates."""

    def _stored_class(self) -> Any:
        """Return the class that `load` would give: the first in the line of descent that is not abstract."""
        ancestors = reversed(type(self).__mro__)
        return next(cls for cls in ancestors if issubclass(cls, Policy) and not inspect.isabstract(cls))

    def _each_context(self, contexts: Any) -> list[Context]:
        rows = contexts.to_dict("records") if hasattr(contexts, "columns") else contexts
        return [self.check_context(context) for context in rows]
