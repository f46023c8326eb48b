"""Finding out whether the policy that made a log explored, or followed a fixed rule."""

import warnings
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.tree import DecisionTreeClassifier

from manyarms_models.offline._transitions import Transitions, moments

_MAX_ROWS = 4500
_MIN_ROWS = 12
_MAX_ACTIONS = 256
_MAX_RULE_ERROR = 0.2
_MAX_RULE_VARIANCE = 0.1  # the share of a continuous action's variance that a rule's model may miss
_SURE_SHARE = 0.3
_MAX_SURE_ERROR = 0.004
_NETWORK = {"hidden_layer_sizes": 24, "activation": "tanh", "solver": "lbfgs", "max_iter": 120, "alpha": 0.01}


class LoggingPolicy:
    """A model of the logged actions, tested on rows that it was not fitted to.

    A model of a fixed rule errs only near the rule's boundaries, and never where it is sure. A policy that
    explores makes it err there too, or else evenly over some region.

    Attributes:
        is_deterministic: Whether the log shows no exploration.
        withholds_actions: Whether there are states in which it never takes some actions.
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
        elif not np.ptp(self._training.actions):
            self.is_deterministic = True
        else:
            self._classify(rng, one_step=bool((log.terminals | log.timeouts).all()))

    @property
    def explores_everywhere(self) -> bool:
        """Whether any action seems to have had a chance in any state."""
        return not (self.is_deterministic or self.withholds_actions)

    def might_take(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Tell for each pair whether the action is about as likely as the rarest that the log has."""
        if not self.withholds_actions:
            return np.ones(len(actions), bool)
        return self._chance_of(observations, actions) >= self._least_chance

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

        # One tree is equally sure up to its boundaries, so the forest breaks the ties.
        x = self._inputs(self._test.observations)
        chances = 0.7 * self._model.predict_proba(x) + 0.3 * forest.predict_proba(x)
        surest_last = np.lexsort([rng.random(len(x)), chances.max(axis=1)])
        wrong = (forest.classes_[chances.argmax(axis=1)] != self._test.actions)[surest_last]
        sure = wrong[-int(_SURE_SHARE * len(wrong)) :]
        if sure.sum() > max(_MAX_SURE_ERROR * len(sure), len(sure) >= 50):
            return
        is_predictable = wrong.mean() < _MAX_RULE_ERROR
        self.is_deterministic = bool(is_predictable and not _are_evenly_spread(np.flatnonzero(wrong)))
        # Over a long episode, a model that errs often would stop even the logging policy.
        self.withholds_actions = bool(is_predictable or one_step)
        logged = self._chance_of(self._test.observations, self._test.actions)
        self._least_chance = float(np.clip(np.quantile(logged, 0.003), 1e-3, 0.1))

    def _unexplained_variance(self) -> float:
        """Return the least share of variance that any model leaves in any value of the action."""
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
    """Test that errors are as frequent in the surer half of their region as in the other half.

    `ranks` has each error's place among the rows, the least sure first.
    """
    ranks = ranks[: int(0.9 * len(ranks))]
    return len(ranks) > 1 and ranks.mean() / ranks[-1] - 2 / np.sqrt(12 * len(ranks)) > 0.42
