"""What the discrete and the parametric bandit share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

import numpy as np

from manyarms_models import checks
from manyarms_models.bandits.exploration import greedy_probabilities, masked
from manyarms_models.bandits.linear import _scale, _simulation
from manyarms_models.bandits.linear._posterior import Posterior
from manyarms_models.bandits.linear._ridge import RidgeRegression
from manyarms_models.bandits.vectors import ChoiceRule, VectorBandit
from manyarms_models.state import State

if TYPE_CHECKING:
    from manyarms_models.bandits.linear._regression import OnlineLinearRegression

Kind = Literal["ucb", "thompson", "greedy", "random"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Alpha = float | Literal["auto"]


class LinearBandit(VectorBandit):
    """An exploration rule, `kind`, on top of a ridge regression."""

    _stacked: ClassVar[bool]
    """Whether each arm has a regression of its own."""

    _auto = False
    _alpha_unchecked = False
    _rewards_seen = 0
    """By this object, while its α is unchecked. Stored pulls do not count: their rewards are unknown."""

    def _build(
        self, arms: int, kind: Kind, alpha: Alpha, ridge: float, forgetting: float, device: Any
    ) -> None:
        self.kind = checks.one_of("kind", kind, KINDS)
        self.forgetting = checks.forgetting(forgetting)
        if isinstance(alpha, str) and alpha != "auto":
            raise ValueError(f'alpha is {alpha!r}; it must be a number or "auto".')
        self._auto = isinstance(alpha, str)
        self._model = RidgeRegression(self.features, 0 if alpha == "auto" else alpha, ridge, arms, self._seed)
        self._reward_sums = np.zeros(3)
        self._alpha_unchecked = kind in ("ucb", "thompson") and (self._auto or self._model.alpha > 0)
        if device != "cpu":
            self._as_module(device)

    @property
    def regression(self) -> "OnlineLinearRegression":
        """The reward model itself, as a torch module. Only asking for it imports torch."""
        return self._as_module("cpu")

    @regression.setter
    def regression(self, regression: "OnlineLinearRegression") -> None:
        self._model = regression

    @property
    def rng(self) -> np.random.Generator:
        """The source of every random choice, which the regression shares."""
        return self._model.rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self._model.rng = rng

    @property
    def alpha(self) -> Alpha:
        """The width of exploration, as given. `regression.alpha` is what `auto` stands at."""
        return "auto" if self._auto else self._model.alpha

    @property
    def ridge(self) -> float:
        """The strength of the prior."""
        return self._model.lambda_

    def get_posterior(self) -> State:
        return self._model.get_arrays() | ({"reward_sums": self._reward_sums.copy()} if self._auto else {})

    def set_posterior(self, posterior: State) -> None:
        self._model.set_arrays(posterior)
        if self._auto:
            self._reward_sums = np.array(posterior["reward_sums"])
            self._follow_rewards()

    def merge_descendants(self, descendants: Sequence[State]) -> None:
        """Learn all that copies of this bandit have learnt since they were taken.

        Args:
            descendants: Each copy's `get_posterior`.
        """
        self._model.merge_descendants(descendants)
        if self._auto:
            self._reward_sums += sum(other["reward_sums"] - self._reward_sums for other in descendants)
            self._follow_rewards()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reward_sums = self._reward_sums.copy()  # Ray unpickles arrays as read-only

    def _as_module(self, device: Any) -> "OnlineLinearRegression":
        from manyarms_models.bandits.linear._regression import OnlineLinearRegression, as_module

        if not isinstance(self._model, OnlineLinearRegression):
            self._model = as_module(self._model, stacked=self._stacked, device=device)
        return self._model

    @abstractmethod
    def _thompson_scores(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _thompson_rule(self, x: np.ndarray) -> ChoiceRule: ...

    def _with_prior(self, scores: np.ndarray, x: np.ndarray) -> np.ndarray:
        if self._auto:
            rows = x.reshape(-1, self.features)
            priors = _scale.prior_means(
                rows, self._model.posterior.deviations(rows), self.ridge, self._reward_sums
            )
            scores += priors.reshape(scores.shape)
        return scores

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        means = self._model.posterior.means(x.reshape(-1, self.features))
        return self._with_prior(means.reshape(self._shape(x)), x)

    def _scores(self, x: np.ndarray) -> np.ndarray:
        if self.kind == "ucb":
            bounds = self._model.posterior.scores(x.reshape(-1, self.features), self._model.alpha)
            return self._with_prior(bounds.reshape(self._shape(x)), x)
        if self.kind == "thompson":
            return self._with_prior(self._thompson_scores(x), x)
        return self._expected_rewards(x) if self.kind == "greedy" else self.rng.random(self._shape(x))

    @property
    def _is_plain_ucb(self) -> bool:
        """Whether the posterior's own shortcuts to the best bound give the choice."""
        return self.kind == "ucb" and not (self.epsilon or self._auto)

    def _choice_rule(self, x: np.ndarray) -> ChoiceRule:
        if self.kind == "thompson" and self._model.alpha:
            return self._thompson_rule(x)
        if self.kind == "random":
            scores = np.zeros(self._shape(x))
        else:
            scores = self._scores(x) if self.kind == "ucb" else self._expected_rewards(x)
        return lambda allowed: greedy_probabilities(masked(scores, allowed))

    def _learn(
        self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray | None
    ) -> None:
        targets = rewards
        if weights is not None:
            roots = np.sqrt(weights)
            x = x * roots[:, None]
            targets = rewards * roots
        if self.forgetting == 1:
            self._model.posterior.learn_rows(x, targets, arms)
        elif len(x):
            self._model.posterior.learn_forgetting(x, targets, arms, self.forgetting)
        if self._auto or self._alpha_unchecked:
            _scale.add_rewards(self._reward_sums, rewards, weights, self.forgetting)
            self._follow_rewards(len(rewards))

    def _learn_one(self, x: np.ndarray, arm: int, reward: float) -> None:
        if self.forgetting < 1:
            self._learn(x[None], np.array([arm]), np.array([reward]), None)
            return
        self._model.posterior.learn_row(x, reward, arm)
        if self._auto or self._alpha_unchecked:
            _scale.add_rewards(self._reward_sums, np.array([reward]), None, 1.0)
            self._follow_rewards(1)

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        weight = self.forgetting**age
        self._model.posterior.shift_reward(x, weight * (new - old), arm)
        self._reward_sums[1:] += weight * (new - old), weight * (new**2 - old**2)
        self._follow_rewards()

    def _simulate(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        model = self._model
        if type(model.posterior) is not Posterior:
            return self._simulate_on_gpu(x, rewards, batch)
        kind = KINDS.index(self.kind)
        rule = _simulation.Rule(
            kind, model.alpha, self._auto, self.ridge, self.forgetting, self.epsilon, self._stacked
        )
        x = x.reshape(len(x), -1, self.features)
        chosen = _simulation.simulate(
            x, rewards, batch, rule, model.posterior.buffers, self._reward_sums, self.rng
        )
        self._follow_rewards(len(chosen))
        return chosen

    def _simulate_on_gpu(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        chosen = np.empty(len(x), np.int64)
        for first in range(0, len(x), batch):
            steps = np.arange(first, min(first + batch, len(x)))
            chosen[steps] = choices = self._choose_in_turn(x[steps])
            earned = rewards[steps, choices]
            if self._stacked:
                self._learn(x[steps], choices, earned, None)
            else:
                self._learn(x[steps, choices], np.zeros_like(choices), earned, None)
        return chosen

    def _choose_in_turn(self, x: np.ndarray) -> np.ndarray:
        """A batch's choices, with the random draws that single calls would make."""
        draws_twice = self.epsilon or (self.kind == "thompson" and not self._model.alpha)  # then it has ties
        if len(x) == 1 or not draws_twice:
            return self._choose(x, None)
        # A batch would make those draws in another order, so this decides on a copy on the host.
        on_gpu = self._model.posterior
        self._model.posterior = Posterior(on_gpu.on_host(), self.ridge)
        try:
            return np.array([self._choose_one(step) for step in x])
        finally:
            self._model.posterior = on_gpu

    def _follow_rewards(self, new_rewards: int = 0) -> None:
        model = self._model
        sums = self._reward_sums
        if self._auto:
            model.alpha = _scale.auto_alpha(sums)
        if not self._alpha_unchecked:
            return
        self._rewards_seen += new_rewards
        if self._rewards_seen >= _scale.MIN_REWARDS_TO_WARN and sums[2]:
            self._alpha_unchecked = False
            if not self._auto:
                _scale.check_alpha(model.alpha, sums, model.posterior.read("counts"))
            elif self.features > 1:  # with one feature, the prior's mean is exact
                _scale.check_offset(sums)

    def _add_sums(self, other: "LinearBandit", arms: Sequence[int]) -> None:
        self._model.add_sums(other._model, arms)
        if self._auto:
            self._reward_sums += other._reward_sums
            self._follow_rewards()

    def _require_mergeable(self, other: Any) -> None:
        if type(other) is not type(self) or other is self:
            raise ValueError(f"A {type(self).__name__} merges with another {type(self).__name__} only.")
        if self.forgetting < 1 or other.forgetting < 1:
            raise ValueError("Bandits that forget cannot be merged: their sums have aged apart.")
        if self._auto and not other._auto:
            raise ValueError(
                'A bandit with alpha="auto" merges only with another, which knows its rewards\' scale.'
            )
        ours = self.encoding
        alike = ours.same_as(other.encoding) if ours and other.encoding else ours is other.encoding
        reordered = self.columns != other.columns and set(self.columns or ()) == set(other.columns or ())
        if self.features != other.features or not alike or reordered:
            raise ValueError("The bandits have different features. Build both from the same ones.")
