"""The log's coverage: which state-action pairs it has evidence on, and whether its policy explored."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree
from sklearn.decomposition import TruncatedSVD
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.tree import DecisionTreeClassifier

from manyarms_models.offline._transitions import Transitions, moments

_ROUNDING = 1e-3
_RADIUS_QUANTILE = 0.99
_RADIUS_FACTOR = 3.0
_MAX_DIMENSIONS = 10
_MAX_VALUES = 100_000
_MIN_WEIGHT = 0.1
_RETURN_STEPS = 10
_APART = 1e6  # the distance between two discrete actions
_NEIGHBOURS = 4

_MAX_ROWS = 4500
_MIN_ROWS = 12
_MAX_ACTIONS = 256
_MAX_RULE_ERROR = 0.2
# A deterministic policy's model leaves less than this share of a continuous action's variance.
_MAX_RULE_VARIANCE = 0.1
_MAX_PERIOD = 31
_SURE_SHARE = 0.3
_MAX_SURE_ERROR = 0.004
_NETWORK = {"hidden_layer_sizes": 24, "activation": "tanh", "solver": "lbfgs", "max_iter": 120, "alpha": 0.01}


@dataclass(frozen=True)
class Embedding:
    """Maps state-action pairs to points, between which Euclidean distance makes sense.

    Features are standardised. If there are many, they are reduced to their principal components, so that a
    k-d tree can search them.
    """

    centre: np.ndarray
    factors: np.ndarray
    components: np.ndarray | None
    action_factors: np.ndarray | float

    @classmethod
    def fit(cls, log: Transitions, rng: np.random.Generator, weights: np.ndarray | float = 1.0) -> Self:
        observations = log.observations
        centre, deviation = moments(observations)
        low = observations.min(axis=0)
        high = observations.max(axis=0)
        # A rare category has a tiny deviation, and would lie far from all others.
        is_flag = (high > low) & ((observations == low) | (observations == high)).all(axis=0)
        factors = weights / np.where(is_flag, (high - low) / 2, deviation)
        components = None
        if len(centre) > _MAX_DIMENSIONS and (high > low).any():
            # Count each distinct state once, or the projection would collapse rare states onto one point.
            distinct = np.unique(observations[_sample(log, rng)], axis=0)
            svd = TruncatedSVD(_MAX_DIMENSIONS, random_state=int(rng.integers(2**31)))
            with np.errstate(all="ignore"):
                components = svd.fit((distinct - centre) * factors).components_.T
        return cls(centre, factors, components, 1 / moments(log.actions)[1] if log.continuous else _APART)

    def __call__(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        x = (observations - self.centre) * self.factors
        return np.column_stack(
            [x if self.components is None else x @ self.components, actions * self.action_factors]
        )


class Coverage:
    """Tells whether the log has evidence on a state-action pair: a logged step must lie near it.

    With several features, the radius that counts as near spans most of the log. So the logging policy must
    also be likely enough to take the action.

    Args:
        log: The steps that count as known.
        others: Steps of other episodes, whose distances to `log` set the radius.
        rng: Draws the samples on which the models are fitted.
    """

    def __init__(self, log: Transitions, others: Transitions, rng: np.random.Generator) -> None:
        self._embed = Embedding.fit(log, rng)
        self._tree = KDTree(np.unique(self._embed(log.observations, log.actions), axis=0))
        others = others[_sample(others, rng)]
        distances = self._tree.query(self._embed(others.observations, others.actions))[0]
        distances = distances[distances < _APART / 2]
        usual = float(np.quantile(distances, _RADIUS_QUANTILE)) if len(distances) else 0.0
        self.radius = _ROUNDING + _RADIUS_FACTOR * usual
        self.logger = LoggingPolicy(log[_sample(log, rng)], rng)

    def covers(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        distances = self._tree.query(self._embed(observations, actions), distance_upper_bound=self.radius)[0]
        return (distances < np.inf) & self.logger.might_take(observations, actions)


class Neighbours:
    """Draws one of the logged rows near a point. Every row at one point has the same chance."""

    def __init__(self, points: np.ndarray) -> None:
        distinct, groups, self._sizes = np.unique(points, axis=0, return_inverse=True, return_counts=True)
        self._tree = KDTree(distinct)
        self._rows = np.argsort(groups, kind="stable")
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._ranks = list(range(1, min(_NEIGHBOURS, len(distinct)) + 1))

    def draw(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        distances, groups = self._tree.query(points, self._ranks)
        near = (distances <= 2 * distances[:, :1]).sum(axis=1)  # an exact match excludes all other neighbours
        chosen = groups[np.arange(len(points)), rng.integers(near)]
        return self._rows[self._starts[chosen] + rng.integers(self._sizes[chosen])]


def relevance(log: Transitions, gamma: float, rng: np.random.Generator) -> np.ndarray:
    """Weigh each feature by its importance to a forest that predicts the next few rewards.

    Without these weights, a few irrelevant features would decide which rows are near.
    """
    rows = _sample(log, rng)
    ends = log.terminals | log.timeouts
    ends[-1] = True
    ahead = rows.copy()
    running = np.ones(len(rows), bool)
    returns = np.zeros(len(rows))
    for step in range(_RETURN_STEPS):
        # An episode that timed out would have gone on, so its last reward is repeated.
        returns += gamma**step * running * log.rewards[ahead]
        running &= ~log.terminals[ahead]
        ahead += ~ends[ahead]
    forest = ExtraTreesRegressor(16, min_samples_leaf=10, random_state=int(rng.integers(2**31)))
    forest.fit(np.column_stack([log.observations[rows], log.actions[rows]]), returns)
    importances = forest.feature_importances_[: log.observations.shape[1]]
    if not importances.any():
        return np.ones(len(importances))
    return np.sqrt(importances / importances.max()).clip(min=_MIN_WEIGHT)


def _sample(log: Transitions, rng: np.random.Generator) -> np.ndarray:
    """Draw a random sample of row numbers that is small enough to fit a model quickly."""
    return rng.permutation(len(log))[: np.clip(_MAX_VALUES // log.observations.shape[1], 1000, 10_000)]


class LoggingPolicy:
    """A model of the logged actions, tested on rows that it was not fitted to.

    A model of a deterministic policy errs only near the decision boundaries, and never where it is confident.
    If the policy explores, the model also errs where it is confident, or errs evenly over some region.

    Attributes:
        is_deterministic: Whether the log shows no exploration.
        withholds_actions: Whether there are states in which the logging policy never takes some actions.
    """

    def __init__(self, log: Transitions, rng: np.random.Generator) -> None:
        self.is_deterministic = False
        self.withholds_actions = False
        log = log[rng.permutation(len(log))[:_MAX_ROWS]]
        if len(log) < _MIN_ROWS or (not log.continuous and len(np.unique(log.actions)) > _MAX_ACTIONS):
            return
        self._centre, self._scale = moments(log.observations)
        self._training = log[len(log) // 3 :]
        self._test = log[: len(log) // 3]
        if log.continuous:
            self.is_deterministic = self._unexplained_variance() < _MAX_RULE_VARIANCE
        elif not np.ptp(self._training.actions) or self._follows_a_whole_number():
            self.is_deterministic = True
        else:
            self._classify(rng, one_step=bool((log.terminals | log.timeouts).all()))

    @property
    def explores_everywhere(self) -> bool:
        """Whether any action seems to have had a chance in any state."""
        return not (self.is_deterministic or self.withholds_actions)

    def might_take(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Tell for each pair whether the action is about as likely as the rarest logged actions, or more."""
        if not self.withholds_actions:
            return np.ones(len(actions), bool)
        return self._chance_of(observations, actions) >= self._least_chance

    def _follows_a_whole_number(self) -> bool:
        """Tell whether an integer feature, such as a day or an id, or its remainder decides the action.

        The classifiers would miss such a rule.
        """
        actions = np.unique(np.append(self._training.actions, self._test.actions), return_inverse=True)[1]
        features = np.vstack([self._training.observations, self._test.observations]).T
        known = len(self._training)
        rule_error = _MAX_SURE_ERROR * (np.bincount(actions).max() < 0.98 * len(actions))
        for values in (each for each in features if np.ptp(each) > 1 and (each == each.round()).all()):
            for keys in (values, *(values % period for period in range(2, _MAX_PERIOD + 1))):
                groups = np.unique(keys, return_inverse=True)[1]
                table = np.full(groups.max() + 1, -1)
                table[groups[:known]] = actions[:known]
                is_seen = (predicted := table[groups[known:]]) >= 0
                if is_seen.sum() >= 50 and (predicted != actions[known:])[is_seen].mean() < rule_error:
                    return True
        return False

    def _classify(self, rng: np.random.Generator, *, one_step: bool) -> None:
        forest = ExtraTreesClassifier(16, min_samples_leaf=2, random_state=0)
        models = [
            DecisionTreeClassifier(min_samples_leaf=10, random_state=0),
            LogisticRegression(C=1e3),
            forest,
        ]
        errors = list(map(self._error_rate, models))
        if 0.02 < min(errors) < 2 * _MAX_RULE_ERROR:  # the boundary may be curved
            models.append(MLPClassifier(**_NETWORK, random_state=0))
            errors.append(self._error_rate(models[-1]))
        self._model = models[np.argmin(errors)]

        # A single tree is equally confident right up to its boundaries, so the forest breaks the ties.
        x = self._inputs(self._test.observations)
        chances = 0.7 * self._model.predict_proba(x) + 0.3 * forest.predict_proba(x)
        surest_last = np.lexsort([rng.random(len(x)), chances.max(axis=1)])
        wrong = (forest.classes_[chances.argmax(axis=1)] != self._test.actions)[surest_last]
        sure = wrong[-int(_SURE_SHARE * len(wrong)) :]
        if sure.sum() > max(_MAX_SURE_ERROR * len(sure), len(sure) >= 50):
            return
        is_predictable = wrong.mean() < _MAX_RULE_ERROR
        self.is_deterministic = bool(is_predictable and not _are_evenly_spread(np.flatnonzero(wrong)))
        # Over a long episode, a model that errs often would flag even the logging policy's own actions.
        self.withholds_actions = bool(is_predictable or one_step)
        logged = self._chance_of(self._test.observations, self._test.actions)
        self._least_chance = float(np.clip(np.quantile(logged, 0.003), 1e-3, 0.1))

    def _unexplained_variance(self) -> float:
        """Return the smallest share of variance that any model leaves unexplained in any action dimension."""
        varies = np.ptp(self._test.actions, axis=0) > 0
        if not varies.any():
            return 0.0
        centre, scale = moments(self._training.actions)
        targets = ((self._test.actions - centre) / scale)[:, varies]

        def share(model: Any) -> float:
            self._fit(model, ((self._training.actions - centre) / scale)[:, varies].squeeze())
            predicted = model.predict(self._inputs(self._test.observations)).reshape(targets.shape)
            return float((np.square(predicted - targets).mean(axis=0) / targets.var(axis=0)).min())

        least = min(share(Ridge()), share(ExtraTreesRegressor(16, min_samples_leaf=2, random_state=0)))
        is_unclear = _MAX_RULE_VARIANCE < least < 0.9
        return min(least, share(MLPRegressor(**_NETWORK, random_state=0))) if is_unclear else least

    def _error_rate(self, model: Any) -> float:
        self._fit(model, self._training.actions)
        return 1 - model.score(self._inputs(self._test.observations), self._test.actions)

    def _fit(self, model: Any, targets: np.ndarray) -> None:
        with warnings.catch_warnings(action="ignore"):  # on a separable log, the weights never converge
            model.fit(self._inputs(self._training.observations), targets)

    def _chance_of(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        chances = self._model.predict_proba(self._inputs(observations))
        return (chances * (actions[:, None] == self._model.classes_)).sum(axis=1)

    def _inputs(self, observations: np.ndarray) -> np.ndarray:
        return (observations - self._centre) / self._scale


def _are_evenly_spread(ranks: np.ndarray) -> bool:
    """Test whether errors are as frequent in the more confident half of their region as in the other.

    `ranks` holds each error's rank among the rows, from the least confident prediction to the most.
    """
    ranks = ranks[: int(0.9 * len(ranks))]
    return len(ranks) > 1 and ranks.mean() / ranks[-1] - 2 / np.sqrt(12 * len(ranks)) > 0.42
