"""LinUCB and linear Thompson sampling: what both linear bandits share, and the one with named arms."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import Field

from manyarms_models import checks
from manyarms_models.bandits.arms import Arm, restacked
from manyarms_models.bandits.base import Budget, ChoiceRule
from manyarms_models.bandits.exploration import Alpha, Forgetting, best_of_each, masked, unique_argmax
from manyarms_models.bandits.linear import _scale, _simulation
from manyarms_models.bandits.linear._posterior import SUMS, Posterior, RidgeRegression, check_size
from manyarms_models.bandits.linear._thompson import normal_argmax_probabilities
from manyarms_models.bandits.named import Bandit
from manyarms_models.bandits.vectors import VectorBandit
from manyarms_models.settings import Probability, checked_settings
from manyarms_models.state import State

if TYPE_CHECKING:
    import torch

    from manyarms_models.bandits.linear._regression import OnlineLinearRegression

Kind = Literal["ucb", "thompson", "greedy", "random"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Ridge = Annotated[float, Field(gt=0, le=checks.LARGEST)]

_FLOAT64: np.dtype = np.dtype(np.float64)
_SEARCHED_CANDIDATES = 2048  # with more candidates, skip branch and bound and score all by matrix products


class LinearBandit(VectorBandit):
    """An exploration rule, `kind`, on top of a ridge regression."""

    alpha: float | Literal["auto"]
    ridge: float
    forgetting: float

    _stacked: ClassVar[bool]
    """Whether each arm has a regression of its own."""

    def _build(self, arms: int, device: Any) -> None:
        self._auto = self.alpha == "auto"
        alpha = 0.0 if self.alpha == "auto" else self.alpha
        self._model = RidgeRegression(self.features, alpha, self.ridge, arms, self._seed)
        self._reward_sums = np.zeros((1 + arms, 3))
        self._rewards_until_check = _scale.MIN_REWARDS_TO_WARN * (alpha > 0 and self.kind in KINDS[:2])
        self._searches = self.kind == "ucb" and self.budget is None
        self._viewed: Posterior | None = None
        if device != "cpu":
            self._as_module(device)

    @property
    def _clips_outliers(self) -> bool:  # type: ignore[override]
        return self.alpha == "auto"

    @property
    def _fixed_alpha(self) -> float:
        return math.nan if self._auto else self._model.alpha

    @property
    def regression(self) -> "OnlineLinearRegression":
        """The reward model, as a torch module. torch is not imported until this property is read."""
        self._update_alpha()
        return self._as_module("cpu")

    @property
    def rng(self) -> np.random.Generator:
        """The source of every random choice, which the regression shares."""
        return self._model.rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self._model.rng = rng

    @property
    def additive(self) -> bool:
        return self.forgetting == 1 and self.budget is None

    def get_posterior(self) -> State:
        sums = {"reward_sums": self._reward_sums.copy()} if self._auto else {}
        return super().get_posterior() | self._model.get_arrays() | sums

    def set_posterior(self, posterior: State) -> None:
        self._model.set_arrays(posterior)
        super().set_posterior(posterior)
        if self._auto:
            self._reward_sums = np.array(posterior["reward_sums"])
        self._viewed = None

    def merge_descendants(self, descendants: Sequence[State]) -> None:
        start = self.get_posterior()
        first, *others = descendants
        self.set_posterior(first)
        if others:
            names = start.keys() & {*SUMS, "reward_sums"}
            gains = {name: sum(other[name] - start[name] for other in others) for name in names}
            self._add_sums(gains, range(self._model.arms))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_viewed": None, "_view": None}

    def _as_module(self, device: Any) -> "OnlineLinearRegression":
        from manyarms_models.bandits.linear._regression import OnlineLinearRegression, as_module

        if not isinstance(self._model, OnlineLinearRegression):
            self._model = as_module(self._model, stacked=self._stacked, device=device)
        return self._model

    @abstractmethod
    def _thompson_scores(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _thompson_rule(self, x: np.ndarray) -> ChoiceRule: ...

    def _reward_deviation(self) -> float:
        return _scale.mean_and_deviation(self._reward_sums)[1] if self._auto else 1.0

    def _update_alpha(self) -> None:
        if self._auto:
            theta, moment = map(self._model.posterior.on_cpu, ("weights", "moment"))
            self._model.alpha = _scale.sampling_width(self._reward_sums, theta, moment, self.ridge)

    def _arrays(self) -> _simulation.Model | None:
        """Return the arrays for the compiled loops, or `None` on a GPU. They are gathered once for speed."""
        posterior = self._model.posterior
        if posterior is not self._viewed:
            self._viewed = posterior
            self._view = None
            if type(posterior) is Posterior:
                gram, moment, inverse, theta, counts = posterior.buffers
                options = len(counts) if self._stacked else _SEARCHED_CANDIDATES
                self._view = _simulation.Model(
                    *(gram, counts, self._guard.reward_range, moment, inverse, theta),
                    self._reward_sums,
                    self._guard.ranges,
                    np.zeros(3 * options + inverse.shape[1] + 5 * self.features),
                    np.zeros((len(counts), _simulation.TERMS)),
                )
        return self._view

    # Deciding.

    def _means_and_bonuses(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each option's expected reward and its exploration bonus."""
        if self._stacked and len(x) == 1 and (model := self._arrays()):
            return _simulation.means_and_bonuses(x, self._fixed_alpha, self.ridge, *model[3:-2])
        rows = x.reshape(-1, self.features)
        posterior = self._model.posterior
        means = posterior.means(rows)
        bonuses = posterior.variances(rows)
        if self._auto:
            terms = np.empty((self._model.arms, _simulation.TERMS))
            theta, moment = map(posterior.on_cpu, ("weights", "moment"))
            state = self._reward_sums, self._guard.ranges, theta, moment
            constant = _scale.score_terms(math.nan, self.ridge, *state, terms)
            inverse = posterior.on_cpu("inverse") if constant >= 0 else terms
            _scale.explore(rows, means, bonuses, terms, constant, inverse)
        else:
            np.sqrt(bonuses, out=bonuses)
            bonuses *= self._fixed_alpha
        shape = self._shape(x)
        return means.reshape(shape), bonuses.reshape(shape)

    def _expected_rewards(self, x: np.ndarray) -> np.ndarray:
        if self._auto:
            return self._means_and_bonuses(x)[0]
        return self._model.posterior.means(x.reshape(-1, self.features)).reshape(self._shape(x))

    def _rule(self, x: np.ndarray) -> np.ndarray | ChoiceRule:
        if self.kind == "thompson" and self.alpha and self._reward_deviation():
            return self._thompson_rule(x)
        if self.kind == "ucb":
            return np.add(*self._means_and_bonuses(x))
        return np.zeros(self._shape(x)) if self.kind == "random" else self._expected_rewards(x)

    def _ranking_scores(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """Return scores to rank by.

        Thompson's are sampled, which is far quicker than computing probabilities.
        """
        if self._pacer:
            return super()._ranking_scores(x, allowed)
        scores: Any
        if self.kind == "random":
            scores = self.rng.random(self._shape(x))
        else:
            scores = self._thompson_scores(x) if self.kind == "thompson" else self._rule(x)
        if self.epsilon:
            uniform = self.rng.random(len(scores)) < self.epsilon
            scores[uniform] = self.rng.random((int(uniform.sum()), scores.shape[1]))
        return masked(scores, allowed)

    def _choose(self, x: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        searches = self._searches and not self.epsilon and self._stacked and allowed is None and len(x) > 1
        if not (searches and (model := self._arrays())):
            return best_of_each(self._ranking_scores(x, allowed), self.rng)
        best = _simulation.best_arms(x, self._model.posterior.means(x), self._fixed_alpha, self.ridge, model)
        if (unclear := best < 0).any():
            best[unclear] = best_of_each(self._ranking_scores(x[unclear], None), self.rng)
        return best

    def _choose_one(self, x: np.ndarray) -> int:
        if self._searches and (best := self._search(x.ravel())) >= 0:
            return best
        scores = self._ranking_scores(x[None], None)
        best = unique_argmax(scores[0])
        return best if best >= 0 else int(best_of_each(scores, self.rng)[0])

    def _search(self, x: np.ndarray) -> int:
        """Find the option with the highest upper confidence bound. Return -1 to defer to the general path."""
        if not self.epsilon and (model := self._arrays()):
            return _simulation.best_option(x, self._fixed_alpha, self.ridge, *model[3:])
        return -1

    # Learning.

    def _learn(self, x: np.ndarray, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray) -> None:
        targets = rewards
        if (weights != 1).any():
            roots = np.sqrt(weights)
            x = x * roots[:, None]
            targets = rewards * roots
        if self.forgetting == 1:
            self._model.posterior.learn_rows(x, targets, arms)
        else:
            self._model.posterior.learn_forgetting(x, targets, arms, self.forgetting)
        _scale.add_rewards(self._reward_sums, arms, rewards, weights, self.forgetting)
        self._check_alpha(len(rewards))

    def _learn_one(self, x: np.ndarray, arm: int, reward: float) -> None:
        if not self._learn_if_usual(x, arm, reward):
            super()._learn_one(x, arm, reward)

    def _learn_if_usual(self, x: np.ndarray, arm: int, reward: float) -> bool:
        """Learn a row in one compiled call if no special handling is needed. Return whether it was learnt."""
        if self.forgetting < 1 or self._rewards_until_check or not (model := self._arrays()):
            return False
        outcome = _simulation.learn_if_usual(x, reward, arm, *model[:-1])
        if outcome > 0:
            self._model.posterior.solve(np.array([arm]))
        return outcome >= 0

    def _revise(self, x: np.ndarray, arm: int, old: float, new: float, age: int) -> None:
        weight = self.forgetting**age
        self._model.posterior.shift_reward(x, weight * (new - old), arm)
        self._reward_sums[[0, 1 + arm], 1:] += weight * (new - old), weight * (new**2 - old**2)

    def _simulate(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        if self._pacer:
            return super()._simulate(x, rewards, batch)
        if not self._arrays():
            return self._simulate_on_gpu(x, rewards, batch)
        chosen = []
        while len(x) and self._guard.rows_until_review:
            chosen.append(super()._simulate(x[:batch], rewards[:batch], batch))
            x, rewards = x[batch:], rewards[batch:]
        if len(x) and (model := self._arrays()):
            settings = self._fixed_alpha, self.ridge, self.forgetting, self.epsilon, self._stacked
            rule = _simulation.Rule(KINDS.index(self.kind), *settings)
            steps = x.reshape(len(x), -1, self.features)
            played, found = _simulation.simulate(steps, rewards, batch, rule, model, self.rng)
            self._guard.has_sentinel |= found
            chosen.append(played)
            self._check_alpha(len(x))
        return np.concatenate(chosen)

    def _simulate_on_gpu(self, x: np.ndarray, rewards: np.ndarray, batch: int) -> np.ndarray:
        chosen = np.empty(len(x), np.int64)
        for first in range(0, len(x), batch):
            steps = np.arange(first, min(first + batch, len(x)))
            chosen[steps] = choices = self._choose_in_turn(self._guard.without_sentinels(x[steps]))
            self._update(*self._played(x, steps, choices), rewards[steps, choices], None)
        return chosen

    def _choose_in_turn(self, x: np.ndarray) -> np.ndarray:
        """Choose for a batch, with the random draws that single calls would make."""
        has_ties = self.kind == "thompson" and not (self.alpha and self._reward_deviation())
        draws_twice = self.epsilon or has_ties
        if len(x) == 1 or not draws_twice:
            return self._choose(x, None)
        # A batch would make those draws in another order, so this decides on a copy on the host.
        on_gpu = self._model.posterior
        self._model.posterior = Posterior(on_gpu.on_host(), self.ridge)
        try:
            return np.array([self._choose_one(step) for step in x])
        finally:
            self._model.posterior = on_gpu

    def _check_alpha(self, new_rewards: int) -> None:
        """Warn if a fixed α does not suit the scale of the rewards, once enough rewards have been seen."""
        if self._rewards_until_check:
            self._rewards_until_check = max(
                self._rewards_until_check - new_rewards, not self._reward_sums[0, 2]
            )
            if not self._rewards_until_check:
                _scale.check_alpha(self._model.alpha, self._reward_sums)

    def _add_sums(self, posterior: State, arms: Sequence[int]) -> None:
        self._model.add_sums(posterior, arms)
        if self._auto:
            self._reward_sums[[0, *(1 + arm for arm in arms)]] += posterior["reward_sums"]

    def _require_mergeable(self, other: Any) -> None:
        if type(other) is not type(self) or other is self:
            raise ValueError(f"A {type(self).__name__} merges with another {type(self).__name__} only.")
        if self.forgetting < 1 or other.forgetting < 1:
            raise ValueError(
                "Bandits that forget cannot be merged, since the order of their rewards is unknown."
            )
        if self._auto and not other._auto:
            raise ValueError(
                'A bandit with alpha="auto" merges only with another bandit that has alpha="auto".'
            )
        ours = self.encoding
        alike = ours.same_as(other.encoding) if ours and other.encoding else ours is other.encoding
        reordered = self.columns != other.columns and set(self.columns or ()) == set(other.columns or ())
        if self.features != other.features or not alike or reordered:
            raise ValueError("The bandits have different features. Build both from the same ones.")


class DiscreteBandit(LinearBandit, Bandit):
    """A linear contextual bandit, with one ridge regression for each arm.

    `ucb` scores an arm xᵀθ + α σ(x) (Li et al. 2010), `thompson` draws the score from N(xᵀθ, α²σ(x)²)
    (Agrawal and Goyal 2013), `greedy` takes xᵀθ, and `random` learns but chooses uniformly.

    Args:
        arms: The arms' names, or their number, which names them 0, 1, 2 and so on.
        features: The length of a context, which is used as given: add a constant 1 for an intercept. Or
            example contexts, as a DataFrame, a list of dicts, or a dict of lists. Contexts are then dicts
            or DataFrames: numbers are standardised as in the examples, categories are one-hot, and free
            text is hashed.
        kind: The exploration rule.
        alpha: The width of exploration. `"auto"` follows the scale of the rewards, keeps trying neglected
            options, and ignores outliers. A number is in units of reward, and gives the textbook's rule.
        ridge: The strength of the prior that every weight is 0.
        forgetting: With each reward learnt, every earlier one's weight is multiplied by this.
        epsilon: The exploration floor: this share of decisions is uniform over the allowed arms.
        budget: The most that a decision may cost on average. Report each cost to `learn`.
        seed: Seeds Thompson's draws, the floor and the breaking of ties.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or the bandit would take more than 4 GiB.

    Examples:
        >>> bandit = DiscreteBandit(["news", "sport"], features=2, seed=0)
        >>> for arm, reward in [("news", 20.0), ("sport", 30.0)] * 49:
        ...     bandit.learn([1.0, 0.0], arm, reward)
        >>> bandit.choose([1.0, 0.0])
        'sport'
        >>> bandit.expected_rewards([1.0, 0.0]).round(1).tolist()
        [20.1, 29.9]
    """

    _stacked = True

    @checked_settings
    def __init__(
        self,
        arms: int | Iterable[Arm],
        features: Any,
        *,
        kind: Kind = "ucb",
        alpha: Alpha = "auto",
        ridge: Ridge = 1.0,
        forgetting: Forgetting = 1.0,
        epsilon: Probability = 0.0,
        budget: Budget = None,
        seed: int | None = None,
        device: "str | torch.device" = "cpu",
    ) -> None:
        super().__init__(arms, features, epsilon=epsilon, budget=budget, seed=seed)
        self._build(len(self.arms), device)

    @property
    def pulls(self) -> np.ndarray:
        return self._model.posterior.on_cpu("counts").copy()

    # `choose` and `learn` skip the Python checks for a plain float64 vector, since the compiled loops make
    # the same checks.

    def choose(self, x: Any, allowed: Any = None) -> Any:
        is_plain = self._searches and allowed is None and self._is_plain(x)
        if is_plain and (best := self._search(x)) >= 0:
            return self.arms[best]
        return super().choose(x, allowed)

    def learn(self, x: Any, arm: Any, reward: Any, weight: Any = None, cost: Any = None) -> None:
        is_plain = weight is None and cost is None and isinstance(reward, float) and self._is_plain(x)
        if not (is_plain and self._pacer is None and self._learn_if_usual(x, self._index(arm), reward)):
            super().learn(x, arm, reward, weight, cost)

    def merge(self, other: Self) -> None:
        """Add everything that another bandit has learnt to this bandit.

        Args:
            other: The bandit to merge in. Arms are matched by name, and arms that this bandit lacks are
                added.

        Raises:
            ValueError: If the features differ, or either bandit forgets.
        """
        self._require_mergeable(other)
        if added := [arm for arm in other.arms if arm not in self._indices]:
            self._check_size(len(self.arms) + len(added))
            for arm in added:
                self.add_arm(arm)
        self._add_sums(other.get_posterior(), [self._indices[arm] for arm in other.arms])

    def _is_plain(self, x: Any) -> bool:
        is_vector = type(x) is np.ndarray and x.dtype is _FLOAT64 and x.shape == (self.features,)
        return is_vector and x.flags.carray

    def _check_size(self, arms: int) -> None:
        check_size(arms, self.features)

    def _resize(self, kept: Sequence[int], added: int) -> None:
        self._model.restack(kept, added)
        unchanged = kept == range(len(self._reward_sums) - 1)
        rows = range(len(self._reward_sums)) if unchanged else [0, *(1 + arm for arm in kept)]
        self._reward_sums = restacked(self._reward_sums, rows, np.zeros((added, 3)))

    def _thompson_scores(self, x: np.ndarray) -> np.ndarray:
        means, deviations = self._thompson_moments(x)
        return means + self.rng.standard_normal(means.shape) * deviations

    def _thompson_rule(self, x: np.ndarray) -> ChoiceRule:
        means, deviations = self._thompson_moments(x)
        return lambda offsets: normal_argmax_probabilities(means + offsets, deviations)

    def _thompson_moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, bonuses = self._means_and_bonuses(x)
        return means, _simulation.SAMPLING_SHARE * bonuses if self._auto else bonuses
