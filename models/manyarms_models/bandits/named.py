"""`Bandit`, the base of the policies whose candidates are named arms.

A new kind of bandit is a subclass of `Bandit` and a line in `kinds.KINDS`. Jobs, `LiveBandit`, evaluations,
`save` and `load` know nothing else about it.
"""

import functools
import re
import reprlib
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm, as_labels, checked_names
from manyarms_models.bandits.base import Candidates, Context, Policy, Scores
from manyarms_models.bandits.exploration import as_costs, as_mask
from manyarms_models.bandits.features import Item, plain_tree
from manyarms_models.bandits.vectors import VectorBandit
from manyarms_models.state import State


class Bandit(VectorBandit):
    """A contextual bandit with named arms.

    A context `x` is a vector, or a dict if the bandit was built from example contexts. A 2-D array, a sparse
    matrix, a DataFrame or a list of dicts is a batch. `allowed` restricts one call: it lists arms, or is a
    boolean mask with one row or a row for each context, or a dict from arms to booleans.

    A subclass sets `kind`, implements `_expected_rewards`, `_learn`, `_resize` and `pulls`, and extends
    `get_posterior` and `set_posterior`. To explore by more than `epsilon`, it overrides `_rule`. To let a
    live store correct rewards, it overrides `_revise`.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context. Or example contexts, as a DataFrame, a list of dicts, or a dict of
            lists: numbers are then standardised as in the examples, and text is one-hot.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed arms.
        budget: The most that a decision may cost on average. Report each cost to `learn`.
        seed: Seeds every random choice.

    Raises:
        ValueError: If an argument is out of range, or two arms share a name.
    """

    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        epsilon: float = 0.0,
        budget: float | None = None,
        seed: int | None = None,
    ) -> None:
        names = checked_names(arms) if isinstance(arms, Iterable) else None
        count = checks.whole_number("arms", arms if names is None else len(names), at_least=1)
        super().__init__(features, epsilon, budget, seed)
        self._check_size(count)
        self._name_arms(names or tuple(range(count)), numbered=names is None)

    @functools.cached_property
    def arms(self) -> tuple[Arm, ...]:
        """The arms' names, in order."""
        return tuple(self._indices)

    @property
    @abstractmethod
    def pulls(self) -> np.ndarray:
        """How many rewards each arm has learnt, in the order of `arms`."""

    def choose(self, x: Any, allowed: Any = None) -> Any:
        """Choose an arm.

        Args:
            x: A context, or a batch of them.
            allowed: The arms to choose from; all by default.

        Returns:
            The arm's name, or an array of names for a batch.

        Raises:
            ValueError: If `x` does not fit the features, or `allowed` is empty or has an unknown arm.
        """
        x = self._vectors("x", x)
        if x.ndim == 1 and allowed is None:
            return self.arms[self._choose_one(x)]
        best = self._choose(*self._decisions(x, allowed))
        return self._names[best] if x.ndim == 2 else self.arms[best[0]]

    def rank(self, x: Any, k: int | None = None, allowed: Any = None) -> Any:
        """Order the arms. The first is chosen as by `choose`.

        Args:
            x: A context, or a batch of them.
            k: How many arms to give; by default all that are allowed.
            allowed: The arms to choose from; all by default.

        Returns:
            A list of names, best first, or for a batch an array with a row for each context.

        Raises:
            ValueError: As `choose` does, or if `k` is below 1.
        """
        x = self._vectors("x", x)
        names = self._names[self._rank(*self._decisions(x, allowed), k)]
        return names if x.ndim == 2 else names[0].tolist()

    def probabilities(self, x: Any, allowed: Any = None) -> np.ndarray:
        """Compute each arm's probability of being chosen. It draws no random number.

        Args:
            x: A context, or a batch of them.
            allowed: The arms to choose from; all by default.

        Returns:
            A probability for each of `arms`, or a row of them for each context.

        Raises:
            ValueError: As `choose` does.
        """
        x = self._vectors("x", x)
        batch, mask = self._decisions(x, allowed)
        probabilities = self._score(batch).probabilities(mask)
        return probabilities if x.ndim == 2 else probabilities[0]

    def expected_rewards(self, x: Any) -> np.ndarray:
        """Predict each arm's reward, with no exploration bonus.

        Args:
            x: A context, or a batch of them.

        Returns:
            A reward for each of `arms`, or a row of them for each context.

        Raises:
            ValueError: If `x` does not fit the features.
        """
        x = self._vectors("x", x)
        return self._expected_rewards(x) if x.ndim == 2 else self._expected_rewards(x[None])[0]

    def learn(
        self,
        x: Any,
        arm: Arm | ArrayLike,
        reward: ArrayLike,
        weight: ArrayLike | None = None,
        cost: ArrayLike | None = None,
    ) -> None:
        """Learn the reward that an arm earned. It may come at any time after the decision, in any order.

        Args:
            x: The decision's context, or a batch of them.
            arm: The arm that was played, or one for each context.
            reward: What it earned, or one for each context. Higher is better.
            weight: The sample weight, as one number for all contexts or one for each.
            cost: What the decision cost, or one for each context. A bandit with a `budget` needs it.

        Raises:
            ValueError: If an argument does not fit, or an arm is unknown. Nothing is learnt then.
        """
        contexts = self._vectors("x", x, keep_sentinels=True)
        rows = 1 if contexts.ndim == 1 else len(contexts)
        is_single = contexts.ndim == 1 and weight is None
        arms = self._index(arm) if is_single else self._indices_of(as_labels(arm, rows))
        costs = as_costs(cost, rows, self.budget)
        self._update(contexts, arms, reward, weight)
        self._remember_columns(x)
        if costs:
            for context, index, spent in zip(np.atleast_2d(contexts), np.ravel(arms), costs, strict=True):
                self.update_cost(context, {"id": self.arms[index]}, spent)

    def encode(self, x: Any) -> np.ndarray:
        """Convert contexts to the reward model's feature vectors. Every method also accepts such vectors.

        Args:
            x: A context, or a batch of them.

        Returns:
            A vector, or a row for each context.

        Raises:
            ValueError: If `x` does not fit the features.
        """
        return self._vectors("x", x, keep_sentinels=True)

    def add_arm(self, arm: Arm) -> None:
        """Add an untrained arm after the existing arms.

        Args:
            arm: Its name.

        Raises:
            ValueError: If the name is taken, or is neither text nor a whole number.
        """
        (name,) = checked_names([arm])
        if name in self._indices:
            raise ValueError(f"The arm {name!r} is named twice.")
        count = len(self._indices)
        self._check_size(count + 1)
        if self._pacer:
            self._cost_model.add_arm(name)
        self._resize(range(count), 1)
        self._indices[name] = count
        for listing in ("arms", "_names"):  # built again when needed, so that adding many arms stays linear
            vars(self).pop(listing, None)

    def remove_arm(self, arm: Arm) -> None:
        """Remove an arm and all that it has learnt.

        Args:
            arm: Its name.

        Raises:
            ValueError: If it is unknown, or the only arm.
        """
        gone = self._index(arm)
        if len(self.arms) == 1:
            raise ValueError(f"{arm!r} is the only arm. Add another before removing it.")
        if self._pacer:
            self._cost_model.remove_arm(arm)
        self._guard.renumber_arms(gone)
        self._resize([index for index in range(len(self.arms)) if index != gone], 0)
        self._name_arms(self.arms[:gone] + self.arms[gone + 1 :])

    # The `Policy` interface.

    @property
    def candidates(self) -> list[Item]:
        return [{"id": arm} for arm in self.arms]

    @property
    def learnt(self) -> int:
        return round(float(self.pulls.sum()))

    def check_context(self, context: Any) -> Context:
        # The result has named fields exactly if the bandit has an encoding, because a log that mixed dicts
        # and vectors could not be evaluated.
        if hasattr(context, "iloc") and context.ndim == 2 and len(context) == 1:
            context = context.astype(object).iloc[0]
        if self.encoding is None:
            vector = self.encode(context)
            if vector.ndim != 1 and not (len(vector) == 1 and hasattr(context, "toarray")):
                raise ValueError("A decision takes one context: a 1-D array, or a row of a DataFrame.")
            self._remember_columns(context)
            return vector.ravel()
        if not (isinstance(context, Mapping) or (hasattr(context, "iloc") and context.ndim == 1)):
            raise ValueError("A decision takes one context with named fields: a dict, or a DataFrame's row.")
        return plain_tree("context", dict(context))

    def check_decision(self, x: Any, allowed: Any = None) -> tuple[Context, None, np.ndarray | None]:
        mask = as_mask(allowed, (1, len(self.arms)), self._index)
        return self.check_context(x), None, None if mask is None else mask[0]

    def score(self, context: Context, candidates: Candidates = None, slot_features: Any = None) -> Scores:
        x = self._vectors("x", context, (1,))[None]
        if candidates is None:
            return self._score(x, 0)
        arms = [self._arm_of(candidate) for candidate in candidates]
        if len(set(arms)) < len(arms):
            raise ValueError("Two items name the same arm.")
        return self._score(x, (0, np.array(arms, np.int64)))

    def choose_among(self, context: Context, candidates: Candidates = None, slots: int = 1) -> list[int]:
        if slots == 1 and candidates is None:
            return [self._choose_one(self._vectors("x", context, (1,)))]
        return super().choose_among(context, candidates, slots)

    def update_batch(self, contexts: Any, arms: np.ndarray, rewards: np.ndarray) -> None:
        """Learn the rewards of many decisions, in order, as repeated calls of `update` would.

        Args:
            contexts: A batch of contexts.
            arms: Each decision's index into `arms`.
            rewards: What each earned.
        """
        self._update(self.encode(contexts), arms, rewards, None)

    def arguments(self) -> State:
        numbered = self._names.dtype != object
        return {"arms": len(self.arms) if numbered else list(self.arms)} | super().arguments()

    @abstractmethod
    def _resize(self, kept: Sequence[int], added: int) -> None:
        """Keep the arms with the indices `kept`, and append `added` untrained arms."""

    def _check_size(self, arms: int) -> None:
        """Raise `ValueError` if that many arms would take too much memory."""

    def _row_of(self, context: Context, candidate: Item) -> tuple[np.ndarray, int]:
        return self._vectors("x", context, (1,), keep_sentinels=True), self._arm_of(candidate)

    def _shape(self, x: np.ndarray) -> tuple[int, ...]:
        return len(x), len(self.arms)

    @functools.cached_property
    def _names(self) -> np.ndarray:
        return np.array(self.arms, dtype=object)

    def _name_arms(self, names: tuple[Arm, ...], *, numbered: bool = False) -> None:
        self.arms = names
        self._indices = {name: index for index, name in enumerate(names)}
        self._names = np.array(names, dtype=None if numbered else object)

    def _decisions(self, x: np.ndarray, allowed: Any) -> tuple[np.ndarray, np.ndarray | None]:
        batch = x if x.ndim == 2 else x[None]
        return batch, as_mask(allowed, (len(batch), len(self.arms)), self._index)

    def _index(self, arm: Any) -> int:
        try:
            return self._indices[arm]
        except (KeyError, TypeError):
            if getattr(arm, "ndim", None) == 0 and hasattr(arm, "item") and not isinstance(arm, np.generic):
                return self._index(arm.item())
            raise ValueError(f"Unknown arm {arm!r}. The arms are {reprlib.repr(self.arms)}.") from None

    def _indices_of(self, arms: list[Any]) -> np.ndarray:
        try:
            return np.fromiter(map(self._indices.__getitem__, arms), np.int64, len(arms))
        except (KeyError, TypeError):
            return np.array([self._index(arm) for arm in arms], np.int64)

    def _arm_of(self, candidate: Item) -> int:
        """Return the index of the arm that a candidate names. Over HTTP ids are text, so "7" names 7 too."""
        id = candidate["id"]
        if id not in self._indices and isinstance(id, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,99}", id):
            id = int(id) if int(id) in self._indices else id
        if id not in self._indices:
            raise ValueError(
                f"The item {id!r} is not one of the bandit's arms. Add it, or use an ItemBandit."
            )
        return self._indices[id]

    def _stand_in(self) -> tuple[Policy, Sequence[Item]]:
        bandit = self._stored_class()(**self.arguments() | {"arms": 3, "features": 2})
        return bandit, bandit.candidates
